"""The reference cases on whatever device is present, and then ever more samples, to fill it."""

import functools
import json
import pathlib
import sys

import jax
import numpy as np

import dmft

from ._harness import ENDS, PAPER_TRAINING, paper_arrays, show, timed

REFERENCE = pathlib.Path(__file__).parents[1] / "tests" / "reference"
LONGEST = 10  # seconds


def outputs(problem: tuple, solver: object, key: int) -> jax.Array:
    return dmft.solve(*problem, solver, record=ENDS, key=key).outputs[1:]


def references(paper: list[dmft.Task]) -> bool:
    rows = []
    for path in sorted(REFERENCE.glob("*.json")):
        case = json.loads(path.read_text())
        if "outputs_after_each_task" not in case:
            continue
        kind = dmft.GradientFlow if "duration" in case["training"] else dmft.GradientDescent
        tasks = [dmft.Task(t["x"], t["y"]) for t in case["tasks"] or ()] or paper
        problem = dmft.MLP(**case["network"]), tasks, kind(**case["training"])
        size = dict(samples=4096, replicas=16)
        if path.stem.startswith(("lazy", "deep_linear")):
            solvers = [dmft.Exact()]
        else:
            iterates = problem[0].depth == 1 or jax.default_backend() != "cpu"
            solvers = [dmft.Causal(**size)] + [dmft.FixedPoint(**size)] * iterates
        for solver in solvers:
            found = outputs(problem, solver, 0)
            error = np.sqrt(np.mean((found - np.array(case["outputs_after_each_task"])) ** 2))
            verdict = "met" if error < case["tolerance_rms"] else "MISSED"
            rows.append(
                [
                    path.stem,
                    type(solver).__name__,
                    f"{error:.1e}",
                    f"{case['tolerance_rms']:g}",
                    verdict,
                ]
            )
    show(f"On {jax.devices()[0].device_kind}", ["case", "solver", "RMS error", "allowed", ""], rows)
    return all(row[-1] == "met" for row in rows)


def throughput(paper: list[dmft.Task]) -> None:
    """Four times the samples, until a solve is long or is refused for its memory."""
    rows = []
    for samples in 4 ** np.arange(5, 13):
        solver = dmft.Causal(samples=int(samples), replicas=4)
        try:
            timing = timed(
                functools.partial(outputs, (dmft.MLP(), paper, PAPER_TRAINING), solver), 1
            )
        except MemoryError:
            break
        rows.append(
            [f"4 × {samples:,}", f"{timing.warm:.2f}", f"{8e3 * samples / timing.warm:.2g}"]
        )
        if timing.warm > LONGEST / 4:
            break
    show("Causal on the paper's setting", ["samples", "warm (s)", "samples × steps a second"], rows)


if __name__ == "__main__":
    tasks = [dmft.Task(x, y) for x, y in paper_arrays()]
    met = references(tasks)
    throughput(tasks)
    sys.exit(not met)

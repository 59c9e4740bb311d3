"""Ever more samples, until they fill whatever device is present."""

import functools

import jax
import numpy as np

import dmft

from ._harness import ENDS, PAPER_TRAINING, paper_arrays, show, timed

LONGEST = 10  # seconds


def outputs(problem: tuple, solver: object, key: int) -> jax.Array:
    return dmft.solve(*problem, solver, record=ENDS, key=key).outputs[1:]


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
    throughput([dmft.Task(x, y) for x, y in paper_arrays()])

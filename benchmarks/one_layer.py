"""Causal and FixedPoint beside the textbook, on the paper's setting with 4,096 samples."""

import argparse
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import dmft

from ._harness import (
    COLUMNS,
    ENDS,
    PAPER_TRAINING,
    Timing,
    in_turns,
    isolated,
    paper_arrays,
    quartiles,
    rms_error,
    show,
    timed,
)
from .textbook import textbook

SAMPLES = 4096
METHODS = ("textbook", "Causal", "FixedPoint")


def outputs(arrays: list, richness: float, solver: dmft.Causal, key: int) -> jax.Array:
    tasks, network = [dmft.Task(x, y) for x, y in arrays], dmft.MLP(richness=richness)
    solution = dmft.solve(network, tasks, PAPER_TRAINING, solver, record=ENDS, key=key)
    return solution.outputs[1:, :, 0]


def runner(method: str, arrays: list, richness: float) -> Callable[[int], jax.Array]:
    if method != "textbook":
        solver = getattr(dmft, method)(samples=SAMPLES, replicas=1)
        return lambda key: outputs(arrays, richness, solver, key)
    x, y = map(np.stack, zip(*arrays, strict=True))
    sizes = dict(steps=1000, samples=SAMPLES)
    return lambda key: textbook(x, y, richness, 0.25, jax.random.key(key), **sizes)


def cold(method: str, arrays: list) -> Timing:
    return timed(runner(method, arrays, 1.0), 1)


def floor(arrays: list, repeats: int) -> None:
    """A step cannot cost less than its product of Kˣ with the fields."""
    kernel, fields = jnp.eye(30), jnp.ones((30, SAMPLES))
    products = jax.jit(
        lambda k, f: jax.lax.fori_loop(0, 2000, lambda _, f: jnp.dot(k, f, precision="highest"), f)
    )
    solver, values = dmft.Causal(samples=SAMPLES, replicas=1), np.geomspace(0.01, 1, 16)
    runs = {
        "2,000 products alone": lambda _: products(kernel, fields),
        "Causal": runner("Causal", arrays, 1.0),
        "a sweep of 16 richness values": lambda key: [
            outputs(arrays, v, solver, key) for v in values
        ],
    }
    found = {
        name: np.array([t for t, _ in pairs]) for name, pairs in in_turns(runs, repeats).items()
    }
    rows = [[name, quartiles(t), quartiles(t / found["Causal"])] for name, t in found.items()]
    show("The floor, and a sweep", ["", "warm (s)", "in Causal runs"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--richness", type=float, nargs="+", default=[0.01, 1.0])
    parser.add_argument("--repeats", type=int, default=7)
    arguments, arrays = parser.parse_args(), paper_arrays()
    alone = {method: isolated(cold, method, arrays) for method in METHODS}
    for richness in arguments.richness:
        truth = np.asarray(outputs(arrays, richness, dmft.Causal(samples=8192, replicas=16), 1000))
        found = in_turns({m: runner(m, arrays, richness) for m in METHODS}, arguments.repeats)
        rows, baseline = [], None
        for method, pairs in found.items():
            seconds, results = zip(*pairs, strict=True)
            error, spread = rms_error(results, truth)
            baseline = baseline or (np.array(seconds), error)
            compiling, _, peak = alone[method].cells
            ratios = quartiles(baseline[0] / seconds), f"{error / baseline[1]:.2f}"
            # The textbook's samples are independent: its time grows as 1 / error².
            equal = np.median(baseline[0] / seconds) * (baseline[1] / error) ** 2
            rows.append(
                [
                    method,
                    compiling,
                    quartiles(seconds),
                    peak,
                    f"{error:.4f} ± {spread:.4f}",
                    *ratios,
                    f"{equal:.0f}",
                ]
            )
        columns = ["method", *COLUMNS, "RMS error", "speed-up", "error ratio", "at equal error"]
        show(
            f"Richness {richness:g}: medians (quartiles), and errors against 16 × 8,192 samples",
            columns,
            rows,
        )
    floor(arrays, 3)


if __name__ == "__main__":
    main()

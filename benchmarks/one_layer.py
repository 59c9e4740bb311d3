"""Causal and FixedPoint beside the textbook, on the paper's setting with 4,096 samples."""

import argparse
from collections.abc import Callable

import jax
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--richness", type=float, nargs="+", default=[0.1])
    parser.add_argument("--repeats", type=int, default=7)
    arguments, arrays = parser.parse_args(), paper_arrays()
    alone = {method: isolated(cold, method, arrays) for method in METHODS}
    for richness in arguments.richness:
        truth = np.asarray(outputs(arrays, richness, dmft.Causal(samples=16384, replicas=8), 1000))
        found = in_turns({m: runner(m, arrays, richness) for m in METHODS}, arguments.repeats)
        rows, baseline = [], None
        for method, pairs in found.items():
            seconds, results = zip(*pairs, strict=True)
            error, spread = rms_error(results, truth)
            baseline = baseline or (np.array(seconds), error)
            compiling, _, peak = alone[method].cells
            ratios = quartiles(baseline[0] / seconds), f"{error / baseline[1]:.2f}"
            rows.append(
                [
                    method,
                    compiling,
                    quartiles(seconds),
                    peak,
                    f"{error:.4f} ± {spread:.4f}",
                    *ratios,
                ]
            )
        columns = ["method", *COLUMNS, "RMS error", "speed-up", "error ratio"]
        show(
            f"Richness {richness:g}: medians (quartiles), and errors against 8 × 16,384 samples",
            columns,
            rows,
        )


if __name__ == "__main__":
    main()

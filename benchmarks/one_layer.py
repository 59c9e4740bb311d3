"""Causal and FixedPoint beside the textbook, on the paper's setting with 4,096 samples."""

import argparse

import jax
import numpy as np

import dmft

from ._harness import (
    COLUMNS,
    ENDS,
    PAPER_TRAINING,
    Timing,
    isolated,
    paper_arrays,
    rms_error,
    show,
    timed,
)
from .textbook import textbook

SAMPLES = 4096


def outputs(arrays: list, richness: float, solver: dmft.Causal, key: int) -> jax.Array:
    tasks, network = [dmft.Task(x, y) for x, y in arrays], dmft.MLP(richness=richness)
    solution = dmft.solve(network, tasks, PAPER_TRAINING, solver, record=ENDS, key=key)
    return solution.outputs[1:, :, 0]


def measure(method: str, arrays: list, richness: float, repeats: int) -> Timing:
    if method != "textbook":
        solver = getattr(dmft, method)(samples=SAMPLES, replicas=1)
        return timed(lambda key: outputs(arrays, richness, solver, key), repeats)
    x, y = map(np.stack, zip(*arrays, strict=True))
    sizes = dict(steps=1000, samples=SAMPLES)
    return timed(lambda key: textbook(x, y, richness, 0.25, jax.random.key(key), **sizes), repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--richness", type=float, nargs="+", default=[0.1, 1.0])
    parser.add_argument("--repeats", type=int, default=7)
    arguments, arrays = parser.parse_args(), paper_arrays()
    for richness in arguments.richness:
        truth = np.asarray(outputs(arrays, richness, dmft.Causal(samples=16384, replicas=8), 1000))
        rows, baseline = [], None
        for method in ("textbook", "Causal", "FixedPoint"):
            timing = isolated(measure, method, arrays, richness, arguments.repeats)
            error, spread = rms_error(timing.results, truth)
            baseline = baseline or (timing.warm, error)
            ratios = f"{baseline[0] / timing.warm:.1f}", f"{error / baseline[1]:.2f}"
            rows.append([method, *timing.cells, f"{error:.4f} ± {spread:.4f}", *ratios])
        columns = ["method", *COLUMNS, "RMS error", "speed-up", "error ratio"]
        show(f"Richness {richness:g}, against 8 × 16,384 samples", columns, rows)


if __name__ == "__main__":
    main()

"""Timing, peak memory, and the problems that the benchmarks share."""

import argparse
import dataclasses
import functools
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
from rich.console import Console
from rich.table import Table

import dmft

ENDS = dmft.Record(per_phase=1)
PAPER_TRAINING = dmft.GradientDescent(learning_rate=0.25, steps=1000)


@dataclasses.dataclass
class Timing:
    """`warm` is a median over runs, and `spread` half their range."""

    compile: float
    warm: float
    spread: float
    peak: float
    results: list[Any]

    @property
    def cells(self) -> list[str]:
        return [f"{self.compile:.1f}", f"{self.warm:.3g} ± {self.spread:.1g}", f"{self.peak:,.0f}"]


COLUMNS = ["compile (s)", "warm (s)", "peak (MB)"]


def timed(run: Callable[[int], Any], repeats: int) -> Timing:
    """Call `run(key)` once cold, and then `repeats` times."""
    seconds, results = [], []
    for key in range(repeats + 1):
        start = time.perf_counter()
        results.append(jax.tree.map(np.asarray, run(key)))
        seconds.append(time.perf_counter() - start)
    warm = statistics.median(seconds[1:])
    spread = (max(seconds[1:]) - min(seconds[1:])) / 2
    return Timing(seconds[0] - warm, warm, spread, _peak_megabytes(), results)


def once(run: Callable[[], Any]) -> Timing:
    """For a long run: `warm` is then its whole time, compiling included."""
    start = time.perf_counter()
    result = jax.tree.map(np.asarray, run())
    return Timing(0, time.perf_counter() - start, 0, _peak_megabytes(), [result])


def in_turns(runs: dict[str, Callable[[int], Any]], repeats: int) -> dict[str, list[tuple]]:
    """Warm (seconds, result) pairs. The runs take turns, so a busy machine slows all alike."""
    found: dict[str, list[tuple]] = {name: [] for name in runs}
    for key in range(repeats + 1):
        for name, run in runs.items():
            timing = once(functools.partial(run, key))
            found[name].append((timing.warm, timing.results[0]))
    return {name: pairs[1:] for name, pairs in found.items()}


def quartiles(values: Any) -> str:
    low, middle, high = np.quantile(values, [0.25, 0.5, 0.75])
    return f"{middle:.3g} ({low:.3g}-{high:.3g})"


def _peak_megabytes() -> float:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    with open("/proc/self/status") as status:  # getrusage would count the parent's peak too
        return next(int(line.split()[1]) for line in status if "VmHWM" in line) * 1024 / 1e6


def isolated(function: Callable[..., Timing], *arguments: Any) -> Timing:
    """In a process of its own, so that its compile time and peak memory are its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_parts(description: str | None, *parts: Callable[[], None]) -> None:
    """All of them, or the one that `--only` names."""
    named = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", choices=named)
    only = parser.parse_args().only
    for part in [named[only]] if only else parts:
        part()


def show(title: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*columns, title=title)
    for row in rows:
        table.add_row(*row)
    Console(width=120).print(table)


def rms_error(results: Sequence[np.ndarray], truth: np.ndarray) -> tuple[float, float]:
    """The RMS distance from `truth` over all runs, and its standard error."""
    squares = np.array([np.mean((result - truth) ** 2) for result in results])
    error = np.sqrt(squares.mean())
    return error, squares.std(ddof=1) / len(squares) ** 0.5 / (2 * error)


@functools.cache
def paper_arrays() -> list[tuple[np.ndarray, np.ndarray]]:
    """The first 3 MNIST images of each digit, plain and permuted, with the digit as the target."""
    mnist = dmft.data.load("mnist")
    labels = np.asarray(mnist.labels)
    rows = np.concatenate([np.flatnonzero(labels == digit)[:3] for digit in range(10)])
    x, y = np.asarray(mnist.x[rows]).reshape(30, -1), labels[rows].astype(np.float32)
    return [(x, y), (x[:, np.random.default_rng(0).permutation(784)], y)]


def random_tasks(examples: int, inputs: int = 16) -> list[dmft.Task]:
    rng = np.random.default_rng(0)
    return [
        dmft.Task(rng.normal(size=(examples, inputs)), rng.choice([-1.0, 1.0], examples))
        for _ in range(2)
    ]

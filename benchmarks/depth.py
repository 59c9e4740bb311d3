"""Deep networks: time to a given error on few examples, and how costs grow."""

import functools
import math
from typing import Any

import numpy as np

import dmft

from ._harness import (
    ENDS,
    Timing,
    in_turns,
    isolated,
    quartiles,
    random_tasks,
    rms_error,
    run_parts,
    show,
    timed,
)


def problem(depth: int = 3, activation: str = "tanh", examples: int = 5, steps: int = 50) -> tuple:
    training = dmft.GradientDescent(learning_rate=0.5, steps=steps)
    return dmft.MLP(depth=depth, activation=activation), random_tasks(examples), training


def small_problems() -> dict[str, tuple]:
    network, digits = problem()[0], dmft.data.load("digits", normalize=True)
    x, y = np.reshape(digits.x[:10], (2, 5, -1)), np.reshape(digits.labels[:10] % 2, (2, 5))
    slower = dmft.GradientDescent(learning_rate=0.4, steps=50)
    return {
        "16 random inputs": problem(),
        "25 random inputs": (network, random_tasks(5, 25), slower),
        "digits": (network, list(map(dmft.Task, x, 2.0 * y - 1)), slower),
    }


def run(setting: tuple, solver: Any, key: int) -> dict:
    solution = dmft.solve(*setting, solver, record=ENDS, key=key)
    return dict(solution.stats, outputs=solution.replicas.outputs[:, 1:])


def measure_cold() -> Timing:
    return timed(functools.partial(run, problem(), dmft.Causal(replicas=2)), 1)


def compare(title: str, setting: tuple, target: float, truth: Any, solvers: dict) -> None:
    """An ensemble's mean square error is bias² + variance / replicas, and its time is linear.

    Wide networks' bias is lost in their scatter, so it is scaled from the narrowest's as 1 / width.
    """
    truth = run(setting, truth, 1000)["outputs"]
    truth, noise = np.mean(truth, axis=0), np.var(truth, axis=0, ddof=1).mean() / len(truth)
    found = in_turns({n: functools.partial(run, setting, s) for n, s in solvers.items()}, 3)
    rows, best, narrowest = [], {}, None
    for name, solver in solvers.items():
        outputs = np.concatenate([result["outputs"] for _, result in found[name]])
        variance = np.var(outputs, axis=0, ddof=1).mean()
        bias = max(
            0, np.mean((outputs.mean(axis=0) - truth) ** 2) - variance / len(outputs) - noise
        )
        if isinstance(solver, dmft.FiniteWidth):
            narrowest = narrowest or bias * solver.width**2
            bias = narrowest / solver.width**2
        row = [name, f"{variance**0.5:.4f}", f"{bias**0.5:.4f}", "never", "-"]
        if bias < target**2:
            needed = math.ceil(variance / (target**2 - bias))
            seconds = np.array([time for time, _ in found[name]]) * needed / solver.replicas
            row[3:] = f"{needed}", quartiles(seconds)
            best[type(solver)] = min(best.get(type(solver), seconds), seconds, key=np.median)
        rows.append(row)
    columns = ["solver", "scatter", "bias", "replicas needed", "warm (s)"]
    show(f"{title}, to an RMS error of {target}", columns, rows)
    if len(best) == 2:
        print(f"Causal is {quartiles(best[dmft.FiniteWidth] / best[dmft.Causal])} times sooner.")


def ensembles(*sizes: tuple[int, int]) -> dict[str, dmft.FiniteWidth]:
    return {f"width {n:,}": dmft.FiniteWidth(width=n, replicas=count) for n, count in sizes}


def race() -> None:
    solvers = {"Causal()": dmft.Causal(replicas=8)} | ensembles((64, 256), (256, 32), (512, 16))
    for name, setting in small_problems().items():
        truth = dmft.Causal(samples=8192, replicas=16, rank=128, rank_tolerance=0.02)
        compare(f"3 tanh layers, {name}", setting, 0.005, truth, solvers)
    print(f"Its first solve compiles in {isolated(measure_cold).compile:.1f} s.")


def fixed_point() -> None:
    truth = run(problem(), dmft.Causal(samples=8192, replicas=8, rank=96), 1000)["outputs"]
    solvers = dict(FixedPoint=dmft.FixedPoint(replicas=1), Causal=dmft.Causal(replicas=1))
    found = in_turns({n: functools.partial(run, problem(), s) for n, s in solvers.items()}, 3)
    rows = []
    for name, pairs in found.items():
        seconds, results = zip(*pairs, strict=True)
        error, spread = rms_error([result["outputs"] for result in results], truth.mean(axis=0))
        iterations = [int(one["iterations"][0]) for one in results if "iterations" in one]
        rows.append([name, quartiles(seconds), f"{iterations}", f"{error:.4f} ± {spread:.4f}"])
    show("One replica of 2,048 samples", ["solver", "warm (s)", "iterations", "RMS error"], rows)


def growth() -> None:
    rows = []
    for depth, samples in ((3, 2048), (6, 2048), (3, 8192)):
        solver = dmft.Causal(samples=samples, replicas=2, rank=128)
        timing = timed(functools.partial(run, problem(depth), solver), 3)
        unit = 1e6 * timing.warm / (2 * samples * (depth - 1))
        rows.append([f"{depth}", f"{samples:,}", timing.cells[1], f"{unit:.0f}"])
    columns = ["depth", "samples", "warm (s)", "µs per sample and hidden matrix"]
    show("At a fixed rank of 128", columns, rows)

    rows = []
    for activation in ("tanh", "relu"):
        for examples, steps in ((5, 50), (5, 500), (40, 50)):
            setting = problem(3, activation, examples, steps)
            timing = timed(functools.partial(run, setting, dmft.Causal(replicas=1)), 1)
            rank = max(result["rank"].max() for result in timing.results)
            rows.append([activation, f"{2 * examples}", f"{2 * steps}", f"{rank}", timing.cells[1]])
    columns = ["activation", "examples", "steps", "rank", "warm (s)"]
    show("3 layers, 2,048 samples", columns, rows)


if __name__ == "__main__":
    run_parts(__doc__, race, fixed_point, growth)

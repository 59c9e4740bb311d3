"""How often the outputs' 95% intervals hold the limit."""

import warnings

import numpy as np
import optax

import dmft

from ._harness import ENDS, random_tasks, run_parts, show
from .real_sizes import problem as real_problem

KEYS = 8
WIDE, WIDEST = dmft.FiniteWidth(width=2048, replicas=16), dmft.FiniteWidth(width=32768, replicas=16)
COLUMNS = [
    "problem",
    "samples",
    "RMS error",
    "error bar",
    "covered (%)",
    "by the scatter alone (%)",
]


def report(
    name: str, problem: tuple, reference: dmft.Exact | dmft.FiniteWidth, *sizes: int
) -> None:
    """The intervals are widened by the reference's own error bar. Large sizes get fewer keys."""
    truth, rows = dmft.solve(*problem, reference, record=ENDS, key=1000), []
    for samples in sizes:
        solver, found = dmft.Causal(samples=samples), []
        for key in range(KEYS if samples < 2048 else KEYS // 2):
            with warnings.catch_warnings(action="ignore"):
                solution = dmft.solve(*problem, solver, record=ENDS, key=100 + key, progress=False)
            gap = (solution.outputs - truth.outputs)[1:]
            plain = np.std(solution.replicas.outputs, axis=0, ddof=1) / solver.replicas**0.5
            bars = [
                np.hypot(one, truth.outputs_stderr)[1:] for one in (solution.outputs_stderr, plain)
            ]
            ends = [dmft.Estimate(gap, bar, solver.replicas).interval() for bar in bars]
            covered = [100 * np.mean((low <= 0) & (high >= 0)) for low, high in ends]
            found.append((np.mean(gap**2), np.mean(bars[0] ** 2), *covered))
        mean, spread = np.mean(found, axis=0), np.std(found, axis=0, ddof=1) / len(found) ** 0.5
        shares = [f"{mean[n]:.0f} ± {spread[n]:.0f}" for n in (2, 3)]
        rows.append([name, f"{samples}", f"{mean[0] ** 0.5:.4f}", f"{mean[1] ** 0.5:.4f}", *shares])
    show(f"Against {reference!r}".split("(")[0], COLUMNS, rows)


def linear_problem(learning_rate: float) -> tuple:
    training = dmft.GradientDescent(learning_rate=learning_rate, steps=40)
    return dmft.MLP(depth=3, activation="linear"), random_tasks(60, 80), training


def linear() -> None:
    report("3 linear layers", linear_problem(0.3), dmft.Exact(rank=256), 64, 256, 2048)


def oscillating() -> None:
    report("3 linear layers, oscillating", linear_problem(1.1), dmft.Exact(rank=256), 256)


def one_layer() -> None:
    training = dmft.GradientDescent(learning_rate=0.5, steps=40)
    report(
        "1 ReLU layer, 40 examples",
        (dmft.MLP(), random_tasks(20), training),
        WIDEST,
        16,
        64,
        256,
        2048,
    )
    report("1 ReLU layer, digits", real_problem("digits", 1, False), WIDEST, 64, 1024)


def scatter() -> None:
    """How a replica's deviation falls with the samples, in calm and in oscillating training."""
    tasks = dmft.data.permuted(dmft.data.load("digits", normalize=True), num_tasks=2, per_class=3)
    sizes, rows = (64, 256, 1024), []
    for richness, rate in ((0.1, 0.5), (0.1, 2), (1, 0.5), (1, 2), (1, 4), (3, 0.5), (3, 2)):
        problem = (
            dmft.MLP(richness=richness),
            tasks,
            dmft.GradientDescent(learning_rate=rate, steps=60),
        )
        with warnings.catch_warnings(action="ignore"):
            found = [dmft.solve(*problem, dmft.Causal(samples=size)) for size in sizes]
        cells = [f"{float(s.stats['scatter'][0]):.0%}, {s.status.name}" for s in found]
        rows.append([f"{richness}", f"{rate}", *cells])
    show("Scatter and status", ["richness", "rate", *(f"{size} samples" for size in sizes)], rows)


def many_examples() -> None:
    report("2 ReLU layers, digits", real_problem("digits", 2, False), WIDE, 64, 256, 2048)


def adam() -> None:
    training = dmft.GradientDescent(optimizer=dmft.MuP(optax.adam(0.02, eps=1e-3)), steps=25)
    report(
        "2 ReLU layers, Adam", (dmft.MLP(depth=2), random_tasks(10), training), WIDE, 64, 256, 2048
    )


if __name__ == "__main__":
    run_parts(__doc__, linear, oscillating, one_layer, scatter, many_examples, adam)

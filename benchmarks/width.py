"""How often the outputs' 95% intervals hold the limit, with and without `extrapolate=True`."""

import warnings
from collections.abc import Iterator

import numpy as np
import optax

import dmft
from dmft.app._commands import show

KEYS = 12
WIDE = dmft.FiniteWidth(width=2048, replicas=32)
LINEAR = "3 linear layers, against Exact"
RELU = "2 ReLU layers, against 32 networks of width 2,048"
COLUMNS = ["problem", "samples", "extrapolate", "scatter", "RMS error", "error bar", "covered (%)"]


def rows_of(
    name: str, problem: tuple, reference: dmft.Exact | dmft.FiniteWidth, *sizes: int
) -> Iterator[list[str]]:
    """The intervals are widened by the reference's own error bar. Keys that diverge are counted."""
    truth = dmft.solve(*problem, reference, record=ENDS, key=1000)
    for samples in sizes:
        for extrapolate in (False, True):
            solver, found = dmft.Causal(samples=samples, extrapolate=extrapolate), []
            for key in range(KEYS):
                with warnings.catch_warnings(action="ignore"):
                    solution = dmft.solve(*problem, solver, record=ENDS, key=key, throw=False)
                if solution.status:
                    gap = (solution.outputs - truth.outputs)[1:]
                    error = np.hypot(solution.outputs_stderr, truth.outputs_stderr)[1:]
                    low, high = dmft.Estimate(gap, error, solver.replicas).interval()
                    covered = 100 * np.mean((low < 0) & (high > 0))
                    squares = np.mean(gap**2), np.mean(error**2)
                    found.append((solution.stats["scatter"][0], *squares, covered))
            row = [name, f"{samples}", f"{extrapolate}"]
            if len(found) < KEYS:
                yield [*row, "", "", "", f"{KEYS - len(found)} keys diverge"]
                continue
            scatter, gap, error, covered = np.mean(found, axis=0)
            spread = np.std(np.array(found)[:, -1], ddof=1) / KEYS**0.5
            sizes_of_error = f"{gap**0.5:.4f}", f"{error**0.5:.4f}"
            yield [*row, f"{scatter:.0%}", *sizes_of_error, f"{covered:.0f} ± {spread:.0f}"]


def linear_rows(learning_rate: float, *sizes: int) -> Iterator[list[str]]:
    training = dmft.GradientDescent(learning_rate=learning_rate, steps=40)
    problem = dmft.MLP(depth=3, activation="linear"), random_tasks(60, 80), training
    return rows_of(f"rate {learning_rate}", problem, dmft.Exact(rank=256), *sizes)


def linear() -> None:
    show(LINEAR, COLUMNS, [*linear_rows(0.3, 64, 256)])


def oscillating() -> None:
    show(LINEAR, COLUMNS, [*linear_rows(0.8, 256), *linear_rows(1.1, 256)])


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
    training = dmft.GradientDescent(learning_rate=0.7, steps=25)
    problem = dmft.MLP(depth=2), random_tasks(150, 32), training
    show(RELU, COLUMNS, [*rows_of("300 examples", problem, WIDE, 64, 256)])


def adam() -> None:
    training = dmft.GradientDescent(optimizer=dmft.MuP(optax.adam(0.02, eps=1e-3)), steps=25)
    problem = dmft.MLP(depth=2), random_tasks(10), training
    show(RELU, COLUMNS, [*rows_of("Adam", problem, WIDE, 64, 256)])


if __name__ == "__main__":
    run_parts(__doc__, linear, oscillating, scatter, many_examples, adam)

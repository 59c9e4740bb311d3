"""`tolerance=`: more samples and replicas, until the error bar and the bias are under it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._arrays import concrete_or_none, precision, unreachable
from ..problem._training import above_zero
from ..results._solution import Solution

_FEWEST_REPLICAS = 4
_CACHED_SAMPLES = 2**14  # up to here a larger population is the cheaper way to a smaller error
_MOST_SAMPLES = 2**25  # over all replicas
_MARGIN = 1.3


def as_sampling_tolerance(value: float | None, replicas: int) -> float | None:
    if value is None:
        return None
    if replicas < _FEWEST_REPLICAS:
        raise ValueError(
            f"`tolerance` needs an error bar from at least {_FEWEST_REPLICAS} `replicas`"
        )
    return above_zero(value, "tolerance")


def refined(
    solve: Callable[[Any], Solution], solver: Any, *, is_random: bool
) -> tuple[Any, Solution]:
    """Return the solver that meets the tolerance, and its solution.

    The bias falls as 1 / samples, so a quarter of them adds three times as much again. Where
    training `is_random`, the replicas differ at any number of samples.
    """
    tolerance, solver = solver.tolerance, dataclasses.replace(solver, tolerance=None)
    if tolerance < 16 * precision():
        raise unreachable("tolerance", tolerance, 16 * precision())
    while True:
        solution = solve(solver)
        if concrete_or_none(solution.status.ok) is None:
            raise ValueError(
                "`tolerance` chooses array sizes, so it cannot work under `jit` or `vmap`. Solve "
                "once outside them, and take the sizes from `solution.settings['solver']`."
            )
        if solution.status.name != "success":
            return solver, solution
        variance = _mean_square(solution.outputs_stderr)
        error, bias = math.sqrt(variance.max()), 0.0
        if error <= tolerance:
            if (truncation := _truncation(solve, solver, solution)) > tolerance / 2:
                solver = dataclasses.replace(solver, rank_tolerance=solver.rank_tolerance / 2)
                continue
            coarse = solve(dataclasses.replace(solver, samples=max(1, solver.samples // 4)))
            # The two share a key, and so some noise: the paired bar takes out what is left.
            gap = coarse.estimate(lambda a, b: a.outputs - b.outputs, solution)
            squares = _mean_square(gap.value) - _mean_square(gap.stderr)
            bias = math.sqrt(max(0, squares.max())) / 3 if coarse.status else math.inf
            bias += truncation
            if bias <= tolerance:
                found = dict(error=jnp.asarray(error), bias=jnp.asarray(bias))
                return solver, dataclasses.replace(solution, stats=solution.stats | found)
        solver = _larger(solver, (error / tolerance) ** 2, bias / tolerance, is_random)
        if solver.samples * solver.replicas > _MOST_SAMPLES:
            raise ValueError(
                f"`tolerance`={tolerance:g} would need about {solver.samples * solver.replicas:,} "
                f"samples in all. The error bar is now {error:.2g}: raise `tolerance`, or give "
                "`samples` and `replicas` in its place."
            )


def _truncation(solve: Callable[[Any], Solution], solver: Any, solution: Solution) -> float:
    """Bound the error of a truncated rank by the effect of doubling `rank_tolerance`."""
    if not np.any(concrete_or_none(solution.stats.get("truncated", 0))):  # type: ignore[arg-type]
        return 0.0
    looser = solve(dataclasses.replace(solver, rank_tolerance=2 * solver.rank_tolerance))
    gap = _mean_square(looser.outputs - solution.outputs).max()
    return math.sqrt(gap) if looser.status else math.inf


def _mean_square(values: Any) -> np.ndarray:
    return np.mean(np.square(concrete_or_none(values)), axis=(1, 2))  # type: ignore[arg-type]


def _larger(solver: Any, variance: float, bias: float, is_random: bool) -> Any:
    """`variance` and `bias` are multiples of what is allowed. Sizes grow by powers of 2."""

    def doubled(factor: float) -> int:
        return 2 ** max(0, math.ceil(math.log2(max(factor, 1))))

    work = doubled(_MARGIN * variance) if variance > 1 else 1
    wider = max(
        min(work, _CACHED_SAMPLES // solver.samples) * (not is_random), doubled(min(bias, 4))
    )
    replicas = solver.replicas * (work if is_random else -(-work // wider))
    return dataclasses.replace(solver, samples=solver.samples * wider, replicas=replicas)

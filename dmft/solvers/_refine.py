"""`tolerance=`: more samples and replicas, until the error bar and the bias are under it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._arrays import concrete_or_none, precision, unreachable
from ..problem._problem import Problem
from ..problem._training import above_zero
from ..results._estimate import Estimate
from ..results._solution import Solution
from ._solver import FEWEST_REPLICAS

_CACHED_SAMPLES = 2**14  # up to here a larger population is the cheaper way to a smaller error
_MOST_SAMPLES = 2**25  # over all replicas
_MARGIN = 1.3


def as_sampling_tolerance(value: float | None, replicas: int) -> float | None:
    if value is None:
        return None
    if replicas < FEWEST_REPLICAS:
        raise ValueError(
            f"`tolerance` needs an error bar from at least {FEWEST_REPLICAS} `replicas`"
        )
    return above_zero(value, "tolerance")


def refined(
    solve: Callable[[Any], Solution], solver: Any, problem: Problem
) -> tuple[Any, Solution]:
    """Return the solver that meets the tolerance, and its solution.

    The bias falls as 1 / samples, so a quarter of them adds three times as much again.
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
        variance = _mean_square(dataclasses.replace(solution, _narrow={}).outputs_stderr)
        error, bias = math.sqrt(variance.max()), 0.0
        if error <= tolerance:
            bias = _bias(solve, solver, solution, problem)
            if bias <= tolerance:
                found = dict(error=jnp.asarray(error), bias=jnp.asarray(bias))
                return solver, dataclasses.replace(solution, stats=solution.stats | found)
        solver = _larger(solver, (error / tolerance) ** 2, bias / tolerance, problem.is_random)
        if solver.samples * solver.replicas > _MOST_SAMPLES:
            raise ValueError(
                f"`tolerance`={tolerance:g} would need about {solver.samples * solver.replicas:,} "
                f"samples in all. The error bar is now {error:.2g}: raise `tolerance`, or give "
                "`samples` and `replicas` in its place."
            )


def _bias(
    solve: Callable[[Any], Solution], solver: Any, solution: Solution, problem: Problem
) -> float:
    """Return the outputs' RMS bias at the worst record, with its own noise taken off."""
    if solution.width_bias is not None:
        gap = Estimate(solution.width_bias, solution.width_bias_stderr, solver.replicas)
    elif not solver._narrow_samples:
        return math.inf
    else:
        narrower, gain = solver._narrower(problem), solver.samples / solver._narrow_samples - 1
        if solver._extrapolates:  # what is left is of second order, so this errs on the safe side
            narrower = dataclasses.replace(narrower, extrapolate=True)
        pair = (dataclasses.replace(one, _narrow={}) for one in (solve(narrower), solution))
        # The two share a key, and so some noise: the paired bar takes out what is left.
        gap = next(pair).estimate(lambda a, b: (a.outputs - b.outputs) / gain, *pair)
    square = (_mean_square(gap.value) - _mean_square(gap.stderr)).max()
    return math.sqrt(max(0, square)) if np.isfinite(square) else math.inf


def _mean_square(values: Any) -> np.ndarray:
    return np.mean(np.square(concrete_or_none(values)), axis=(1, 2))  # type: ignore[arg-type]


def _larger(solver: Any, variance: float, bias: float, is_random: bool) -> Any:
    """`variance` and `bias` are multiples of what is allowed. Sizes grow by powers of 2.

    Where training `is_random`, the replicas differ at any number of samples.
    """

    def doubled(factor: float) -> int:
        return 2 ** max(0, math.ceil(math.log2(max(factor, 1))))

    work = doubled(_MARGIN * variance) if variance > 1 else 1
    wider = max(
        min(work, _CACHED_SAMPLES // solver.samples) * (not is_random), doubled(min(bias, 4))
    )
    replicas = solver.replicas * (work if is_random else -(-work // wider))
    return dataclasses.replace(solver, samples=solver.samples * wider, replicas=replicas)

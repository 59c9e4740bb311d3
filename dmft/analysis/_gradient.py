"""A gradient with its error bar, checked against a finite difference."""

import dataclasses
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, PRNGKeyArray, PyTree

from .._arrays import as_int, precision
from ..problem._status import SolveError
from ..problem._training import above_zero
from ..results._estimate import Estimate, mean_of
from ..solvers._solver import Solver
from ..solvers._stages import draw
from ..solvers.derivatives._policy import Derivative
from ..solvers.population._sampling import as_key
from ..training._record import Record
from ._objective import Quantity, Setup, objective_of


@dataclasses.dataclass(frozen=True)
class Gradient:
    """What `dmft.gradient` returns.

    Attributes:
        value, stderr: the gradient and its standard error, each shaped like the settings.
        objective: the objective itself.
        predicted, measured: the objective's slope along the gradient, from the gradient and from
            a finite difference. `measured` is None where no solve nearby succeeded.
        passed: whether the two are shown to agree: the whole 95% interval of their gap is within
            the tolerance.
        bias: `predicted` less `measured`, paired on the same draws, as a share of `measured`. It
            is None where that is None, or too near 0 to tell from it.
        inconclusive: whether the check did not pass only because its error bar is too wide.
    """

    value: PyTree
    stderr: PyTree
    objective: Estimate
    predicted: Estimate
    measured: Estimate | None
    passed: bool
    bias: Estimate | None = None
    inconclusive: bool = False

    def __str__(self) -> str:
        leaves = jax.tree.leaves_with_path(self.value), jax.tree.leaves(self.stderr)
        with np.printoptions(threshold=8):
            lines = [
                f"gradient{jax.tree_util.keystr(path)}: {Estimate(value, stderr, 1)}"
                for (path, value), stderr in zip(*leaves, strict=True)
            ]
        verdict = "passed" if self.passed else "INCONCLUSIVE" if self.inconclusive else "FAILED"
        check = f"check {verdict}: slope {self.predicted}, finite difference {self.measured}"
        bias = [] if self.bias is None else [f"relative bias: {self.bias}"]
        return "\n".join([f"objective: {self.objective}", *lines, *bias, check])


def gradient(
    objective: Quantity,
    problem: Setup,
    settings: PyTree,
    *,
    solver: Solver | None = None,
    record: Record = Record(per_phase=1),  # noqa: B008 (it is immutable)
    derivative: Derivative | None = None,
    draws: int = 8,
    step: float = 0.05,
    tolerance: float = 0.1,
    key: PRNGKeyArray | int | None = None,
) -> Gradient:
    """Differentiate `objective(solve(*problem(settings)))`, with an error bar and a check.

    The check moves the settings along the gradient, each in proportion to its own size, and warns
    unless the objective is shown to change as predicted. It tests that one direction only.

    Args:
        objective: from a Solution to a number or an Estimate, such as `analysis.forgetting`.
        problem: from the settings to (network, tasks, training).
        settings: a number, an array, or any pytree of them.
        solver: `Causal(replicas=4)` by default.
        record: what the objective needs. By default the ends of the phases.
        derivative: as for `solve`.
        draws: independent solves, whose scatter gives the error bars. `Exact` makes one.
        step: the largest relative move of a setting in the check.
        tolerance: the relative disagreement that the check allows, its error bar included.
        key: a JAX key or an integer seed.

    Returns:
        The gradient and its standard error, arranged like `settings`, with the check's result.
    """
    function, arrays = objective_of(objective, problem, settings, solver, record, derivative)
    step, tolerance = above_zero(step, "step"), above_zero(tolerance, "tolerance")
    draws = 1 if function.solver._exact else as_int(draws, "draws", minimum=2)
    keys = jax.random.split(as_key(key), draws)
    point, unravel = ravel_pytree(arrays)
    found = [function.with_gradient(arrays, key) for key in keys]
    values = np.array([value for value, _ in found], float)
    slopes = np.array([ravel_pytree(slope)[0] for _, slope in found], float)

    directions = _directions(arrays, slopes)
    predicted = np.sum(directions * slopes, axis=1)
    differences = np.array(
        [
            _difference(lambda h, d=d, k=k: function(unravel(point + h * d), k), value, step)  # type: ignore[misc]
            for d, k, value in zip(directions, keys, values, strict=True)
        ]
    )
    rounding = 16 * precision() * abs(values.mean()) / step
    check = _judge(predicted, differences, tolerance, rounding)
    mean = _mean(slopes)
    assert mean.stderr is not None
    result = Gradient(unravel(mean.value), unravel(mean.stderr), _mean(values), *check)
    if not result.passed:
        warnings.warn(_complaint(result), stacklevel=2)
    return result


def _judge(
    predicted: Float[np.ndarray, " draw"],
    differences: Float[np.ndarray, "draw 2"],
    tolerance: float,
    rounding: float,
) -> tuple[Estimate, Estimate | None, bool, Estimate | None, bool]:
    """Return the fields of a `Gradient` from `predicted` on."""
    if not np.isfinite(differences).all():
        return _mean(predicted), None, False, None, False
    slopes, truncation = differences.T
    measured, gap, bias = _mean(slopes), _mean(predicted - slopes), None
    # At a stationary point there is no slope to take a share of, only the difference's own error.
    allowed = rounding + abs(truncation.mean())
    if abs(measured.value) > allowed:
        allowed = tolerance * abs(measured.value)
        # To first order, the scatter of a ratio of means is that of these numbers.
        ratio = predicted.mean() / measured.value
        bias = _mean(ratio - 1 + (predicted - ratio * slopes) / measured.value)
    # Noise counts against passing: a wide error bar shows nothing.
    low, high = gap.interval(0.95)
    passed = bool(-allowed <= low and high <= allowed)
    may_agree = bool(low <= allowed and high >= -allowed)
    return _mean(predicted), measured, passed, bias, may_agree and not passed


def _mean(draws: Float[np.ndarray, "draw *shape"]) -> Estimate:
    """One draw is `Exact`'s, and has no error."""
    mean = mean_of(draws)
    return mean if len(draws) > 1 else Estimate(mean.value, jnp.zeros_like(mean.value), 1)


def _directions(
    arrays: PyTree, slopes: Float[np.ndarray, "draw setting"]
) -> Float[np.ndarray, "draw setting"]:
    """The gradient in the settings' logarithms, so that no weight or rate crosses 0.

    A draw's direction comes from the other draws, lest its own noise count as slope.
    """
    sizes = jax.tree.map(lambda leaf: abs(leaf) if leaf.any() else jnp.ones_like(leaf), arrays)
    size = np.asarray(ravel_pytree(sizes)[0])
    relative = size * (slopes.sum(axis=0) - slopes if len(slopes) > 1 else slopes)
    relative = np.where(relative.any(axis=1, keepdims=True), relative, 1.0)
    return size * relative / np.abs(relative).max(axis=1, keepdims=True)


def _difference(along: Callable, value: float, step: float) -> tuple[float, float]:
    """The slope of `along` at 0, and the scale of its truncation error.

    It is one-sided at the edge of a setting's range, and NaN if neither side can be solved.
    """

    def at(move: float) -> float:
        try:
            return float(along(move))
        except (ValueError, SolveError):
            return np.nan

    above, below = at(step), at(-step)
    if np.isfinite(above + below):
        return (above - below) / (2 * step), above + below - 2 * value
    step, far = (step, above) if np.isfinite(above) else (-step, below)
    near = at(step / 2)
    return (4 * near - far - 3 * value) / step, 4 * (far + value - 2 * near)


def _complaint(result: Gradient) -> str:
    if result.measured is None:
        return (
            "The gradient could not be checked: the solves on both sides of these settings failed. "
            "Pass a smaller `step`, or lower `learning_rate`."
        )
    found = (
        f"it predicts a slope of {result.predicted} along itself, and a finite difference finds "
        f"{result.measured}"
    )
    if result.inconclusive:
        return (
            f"The gradient's check is inconclusive: {found}. Use more `draws` or `samples`, to "
            "tell whether they agree within `tolerance`."
        )
    return (
        f"The gradient fails its check: {found}. Likely causes are the bias of `Crossings` or "
        "`Smoothing` (leave out `derivative=`), an objective with steps (such as accuracy), "
        "training at the edge of stability, and a `step` over which the objective bends."
    )

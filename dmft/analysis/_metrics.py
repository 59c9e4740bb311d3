"""The standard continual-learning metrics, each with its error bar.

All take a Solution and the name of a score: "loss", "accuracy" or "error" (1 − accuracy), with
"test_" or "validation_" before it for held-out examples. A plain [task, task] matrix of that
score may stand in for the Solution.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..problem._arrays import Scalar, divide, known, real, unknown_name
from ..solvers._estimate import Estimate, jackknife
from ..solvers._solution import Solution

Matrix = Float[Array, "phase task"]

SCORES = tuple(
    split + name for split in ("", "test_", "validation_") for name in ("loss", "accuracy", "error")
)


def score_matrix(solution: Solution, score: str) -> Matrix:
    matrix = getattr(solution, score.replace("error", "accuracy") + "_matrix")
    if matrix is None:
        raise ValueError(f"There is no {score!r}: the tasks have no {score.split('_')[0]} set")
    return 1 - matrix if score.endswith("error") else matrix


def own_phases(weights: Float[Array, "phase task"]) -> Int[Array, " task"]:
    """The first phase whose main task each one is; failing that, where its share is largest."""
    return jnp.argmax(divide(weights, weights.max(axis=-1, keepdims=True)), axis=-2)


def _measure(source: Any, score: str, metric: Callable[[Matrix, Array], Scalar]) -> Estimate:
    if score not in SCORES:
        raise unknown_name("score", score, SCORES)
    if isinstance(source, Solution):
        if source.steps.ndim > 1:
            raise ValueError("This is a batch of solutions: compute the metric inside `jax.vmap`")
        own = own_phases(source.task_weights)
        value, count = metric(score_matrix(source, score), own), source.num_replicas
        if count == 1:
            return Estimate(value, jnp.zeros_like(value) if source._exact else None, 1)
        # As `Solution.estimate` would, with all the left-out replicas at once.
        name = score.replace("error", "accuracy")
        left_out = score_matrix(source._with({name: source._without_each(name)}), score)
        return Estimate(value, jackknife(jax.vmap(metric, (0, None))(left_out, own)), count)
    matrix = real(source, "solution")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"Give a Solution or a [task, task] matrix, not shape {matrix.shape}")
    return Estimate(metric(matrix, jnp.arange(len(matrix))), None, 1)


def _diagonal(matrix: Matrix, own: Array) -> Float[Array, " task"]:
    return matrix[own, jnp.arange(len(own))]


def learning(solution: Any, score: str = "loss") -> Estimate:
    """LL, LA or LE: the mean of each task's score at the end of its own phase."""
    return _measure(solution, score, lambda matrix, own: _diagonal(matrix, own).mean())


def average(solution: Any, score: str = "loss") -> Estimate:
    """AL, AA or AE: the mean of the tasks' scores at the end of training."""
    return _measure(solution, score, lambda matrix, own: matrix[-1].mean())


def forgetting(solution: Any, score: str = "loss") -> Estimate:
    """CF, averaged over the tasks learned before the last phase. Above 0 means worse.

    On loss it is the final loss less that after the task's own phase. On accuracy it is the best
    accuracy from the task's own phase to the last but one, less the final one.
    """
    return _measure(solution, score, lambda m, own: _forgetting(m, own, score, relative=False))


def forgetting_rate(solution: Any, score: str = "loss") -> Estimate:
    """CFr: `forgetting`, with each task's term divided by the score that it is measured from.

    On loss that denominator vanishes as a task is learned, so show CF and AL beside it.
    """
    return _measure(solution, score, lambda m, own: _forgetting(m, own, score, relative=True))


def earlier_tasks(own: Array, phases: int, what: str) -> Array:
    """Which tasks were learned before the last phase."""
    earlier = own < phases - 1
    seen = known(earlier)
    if phases < 2 or len(own) < 2 or (seen is not None and not seen.any()):
        raise ValueError(f"{what} is undefined for one task: it needs a later phase of another")
    return earlier


def _forgetting(matrix: Matrix, own: Array, score: str, *, relative: bool) -> Scalar:
    earlier = earlier_tasks(own, len(matrix), "Forgetting")
    if score.endswith("loss"):
        reference, sign = _diagonal(matrix, own), 1
    else:
        sign = -1 if score.endswith("accuracy") else 1
        since = jnp.arange(len(matrix) - 1)[:, None] >= own
        reference = sign * jnp.min(jnp.where(since, sign * matrix[:-1], jnp.inf), axis=0)
    reference = jnp.where(earlier, reference, 1)
    terms = sign * (matrix[-1] - reference)
    if relative:
        if known(jnp.any(reference == 0)):
            raise ValueError(f"The forgetting rate is undefined: a task's {score} was exactly 0")
        terms /= reference
    return jnp.sum(jnp.where(earlier, terms, 0)) / earlier.sum()

"""The standard continual-learning metrics, each with its error bar.

All take a Solution and the name of a score: "loss", "accuracy" or "error" (1 − accuracy), with
"test_" or "validation_" before it for held-out examples. A plain [task, task] matrix of that
score may stand in for the Solution.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..problem._arrays import Numbers, Scalar, concrete_or_none, divide, real, unknown_name
from ..results._estimate import Estimate, jackknife
from ..results._solution import Solution
from ..solvers._compiled import bounded_jit

Matrix = Float[Array, "phase task"]

SCORES = tuple(
    split + name for split in ("", "test_", "validation_") for name in ("loss", "accuracy", "error")
)


def own_phases(weights: Float[Array, "phase task"]) -> Int[Array, " task"]:
    """The first phase whose main task each one is; failing that, where its share is largest."""
    return jnp.argmax(divide(weights, weights.max(axis=-1, keepdims=True)), axis=-2)


def _measure(source: Solution | Numbers, score: str, metric: str) -> Estimate:
    if score not in SCORES:
        raise unknown_name("score", score, SCORES)
    if isinstance(source, Solution):
        if source.steps.ndim > 1:
            raise ValueError("This is a batch of solutions: compute the metric inside `jax.vmap`")
        name, count = score.replace("error", "accuracy"), source.num_replicas
        if name not in source._values:
            raise ValueError(f"There is no {score!r}: the tasks have no {score.split('_')[0]} set")
        scores, weights, rows = source._values[name], source.task_weights, source.phase_ends
        left_out = source._without_each(name) if count > 1 else None
        exact, flipped = source._exact, score.endswith("error")
    else:
        scores = real(source, "solution")
        if scores.ndim != 2 or scores.shape[0] != scores.shape[1]:
            raise ValueError(f"Give a Solution or a [task, task] matrix, not shape {scores.shape}")
        weights, rows = jnp.eye(len(scores)), tuple(range(len(scores)))
        left_out, count, exact, flipped = None, 1, False, False
    if metric.startswith("forgetting"):
        check_later_phase(weights, "Forgetting")
    value, stderr, undefined = _evaluate(scores, left_out, weights, rows, flipped, score, metric)
    if concrete_or_none(undefined):
        raise ValueError(f"The forgetting rate is undefined: a task's {score} was exactly 0")
    return Estimate(value, stderr if count > 1 or exact else None, count)


@bounded_jit  # as one program, since its many small operations would each be compiled
def _evaluate(
    scores: Float[Array, "time task"],
    left_out: Float[Array, "replica time task"] | None,
    weights: Float[Array, "phase task"],
    rows: tuple[int, ...],
    flipped: bool,
    score: str,
    metric: str,
) -> tuple[Scalar, Scalar, Bool[Array, ""]]:
    """Return the metric, its standard error, and whether it divides by 0."""
    own = own_phases(weights)

    def evaluate(scores: Array) -> tuple[Scalar, Bool[Array, ""]]:
        matrix = (1 - scores if flipped else scores)[np.array(rows)]
        if metric.startswith("forgetting"):
            return _forgetting(matrix, own, score, relative=metric == "forgetting_rate")
        row = _diagonal(matrix, own) if metric == "learning" else matrix[-1]
        return row.mean(), jnp.array(False)

    value, undefined = evaluate(scores)
    stderr = jnp.zeros(()) if left_out is None else jackknife(jax.vmap(evaluate)(left_out)[0])
    return value, stderr, undefined


def _diagonal(matrix: Matrix, own: Array) -> Float[Array, " task"]:
    return matrix[own, jnp.arange(len(own))]


def learning(solution: Solution | Numbers, score: str = "loss") -> Estimate:
    """Average each task's score at the end of its own phase: LL, LA or LE in the papers.

    Args:
        solution: a Solution; or a plain [task, task] matrix of the score.
        score: "loss", "accuracy" or "error", with "test_" or "validation_" before it for held-out
            examples.

    Returns:
        The metric, with its standard error.
    """
    return _measure(solution, score, "learning")


def average(solution: Solution | Numbers, score: str = "loss") -> Estimate:
    """Average the tasks' scores at the end of training: AL, AA or AE in the papers.

    Args:
        solution: a Solution; or a plain [task, task] matrix of the score.
        score: "loss", "accuracy" or "error", with "test_" or "validation_" before it for held-out
            examples.

    Returns:
        The metric, with its standard error.
    """
    return _measure(solution, score, "average")


def forgetting(solution: Solution | Numbers, score: str = "loss") -> Estimate:
    """Measure CF: how much worse the tasks before the last phase have become, on average.

    On loss it is the final loss less that after the task's own phase. On accuracy it is the best
    accuracy from the task's own phase to the last but one, less the final one.

    Args:
        solution: a Solution; or a plain [task, task] matrix of the score.
        score: "loss", "accuracy" or "error", with "test_" or "validation_" before it for held-out
            examples.

    Returns:
        The metric, with its standard error.
    """
    return _measure(solution, score, "forgetting")


def forgetting_rate(solution: Solution | Numbers, score: str = "loss") -> Estimate:
    """Measure CFr: `forgetting`, with each task's term divided by the score it is measured from.

    On loss that denominator vanishes as a task is learned, so show CF and AL beside it.

    Args:
        solution: a Solution; or a plain [task, task] matrix of the score.
        score: "loss", "accuracy" or "error", with "test_" or "validation_" before it for held-out
            examples.

    Returns:
        The metric, with its standard error.
    """
    return _measure(solution, score, "forgetting_rate")


def check_later_phase(weights: Float[Array, "phase task"], what: str) -> None:
    """Raise unless some task was learned before the last phase."""
    seen = concrete_or_none(_any_earlier(weights))
    if min(weights.shape) < 2 or (seen is not None and not seen):
        raise ValueError(f"{what} is undefined for one task: it needs a later phase of another")


@jax.jit
def _any_earlier(weights: Float[Array, "phase task"]) -> Bool[Array, ""]:
    return jnp.any(own_phases(weights) < len(weights) - 1)


def _forgetting(
    matrix: Matrix, own: Array, score: str, *, relative: bool
) -> tuple[Scalar, Bool[Array, ""]]:
    earlier = own < len(matrix) - 1
    if score.endswith("loss"):
        reference, sign = _diagonal(matrix, own), 1
    else:
        sign = -1 if score.endswith("accuracy") else 1
        since = jnp.arange(len(matrix) - 1)[:, None] >= own
        reference = sign * jnp.min(jnp.where(since, sign * matrix[:-1], jnp.inf), axis=0)
    reference = jnp.where(earlier, reference, 1)
    terms = sign * (matrix[-1] - reference)
    terms = terms / reference if relative else terms
    undefined = relative & jnp.any(reference == 0)
    return jnp.sum(jnp.where(earlier, terms, 0)) / earlier.sum(), undefined

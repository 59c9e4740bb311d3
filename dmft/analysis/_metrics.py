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
_NEED_MORE_RECORDS = ("forward_transfer", "stability_gap", "recovered_gap")
_NEED_LATER_PHASE = dict(
    forgetting="Forgetting",
    forgetting_rate="Forgetting",
    backward_transfer="Transfer",
    forward_transfer="Transfer",
    stability_gap="The stability gap",
    recovered_gap="The stability gap",
)


def own_phases(weights: Float[Array, "phase task"]) -> Int[Array, " task"]:
    """The first phase whose main task each one is; failing that, where its share is largest."""
    return jnp.argmax(divide(weights, weights.max(axis=-1, keepdims=True)), axis=-2)


def learned_before(weights: Float[Array, "phase task"]) -> Bool[Array, "phase task"]:
    """Whether each task's own phase came before each phase."""
    return own_phases(weights) < jnp.arange(len(weights))[:, None]


def _measure(source: Solution | Numbers, score: str, metric: str) -> Estimate:
    if score not in SCORES:
        raise unknown_name("score", score, SCORES)
    kind = score.split("_")[-1]
    if isinstance(source, Solution):
        if source.steps.ndim > 1:
            raise ValueError("This is a batch of solutions: compute the metric inside `jax.vmap`")
        name, count = score.replace("error", "accuracy"), source.num_replicas
        if name not in source._values:
            raise ValueError(f"There is no {score!r}: the tasks have no {score.split('_')[0]} set")
        if metric != "learning":
            source._need_every_task(f"`{metric}`")
        elif source._follows_task:
            metric = "at_phase_ends"
        scores, weights, rows = source._values[name], source.task_weights, source.phase_ends
        left_out = source._without_each(name) if count > 1 else None
        exact, flipped = source._exact, kind == "error"
    elif metric in _NEED_MORE_RECORDS:
        raise ValueError(f"`{metric}` needs a Solution: it reads more than the phases' ends")
    else:
        scores = real(source, "solution")
        if scores.ndim != 2 or scores.shape[0] != scores.shape[1]:
            raise ValueError(f"Give a Solution or a [task, task] matrix, not shape {scores.shape}")
        weights, rows = jnp.eye(len(scores)), tuple(range(len(scores)))
        left_out, count, exact, flipped = None, 1, False, False
    if metric in _NEED_LATER_PHASE:
        check_later_phase(weights, _NEED_LATER_PHASE[metric])
    values, errors, has_zero = _evaluate(scores, left_out, weights, rows, flipped, kind)
    if metric == "forgetting_rate" and concrete_or_none(has_zero):
        raise ValueError(f"The forgetting rate is undefined: a task's {score} was exactly 0")
    return Estimate(values[metric], errors[metric] if count > 1 or exact else None, count)


@bounded_jit  # all metrics as one program, since its many small operations would each be compiled
def _evaluate(
    scores: Float[Array, "time task"],
    left_out: Float[Array, "replica time task"] | None,
    weights: Float[Array, "phase task"],
    rows: tuple[int, ...],
    flipped: bool,
    kind: str,
) -> tuple[dict[str, Scalar], dict[str, Scalar], Bool[Array, ""]]:
    """Return the metrics, their standard errors, and whether the forgetting rate divides by 0."""

    def evaluate(scores: Array) -> tuple[dict[str, Scalar], Bool[Array, ""]]:
        return _all_metrics(1 - scores if flipped else scores, np.array(rows), weights, kind)

    values, has_zero = evaluate(scores)
    if left_out is None:
        return values, jax.tree.map(jnp.zeros_like, values), has_zero
    errors = jackknife(jnp.stack([*jax.vmap(evaluate)(left_out)[0].values()], axis=1))
    return values, dict(zip(sorted(values), errors, strict=True)), has_zero


def _all_metrics(
    scores: Float[Array, "time task"], ends: np.ndarray, weights: Matrix, kind: str
) -> tuple[dict[str, Scalar], Bool[Array, ""]]:
    def mean(terms: Array, among: Array) -> Scalar:
        return divide(jnp.sum(jnp.where(among, terms, 0)), jnp.sum(among, dtype=float))

    own, sign = own_phases(weights), -1 if kind == "accuracy" else 1
    tasks, phases = jnp.arange(len(own)), jnp.arange(len(ends))[:, None]
    badness, before = sign * scores, learned_before(weights)
    last, first = badness[ends], badness[np.append(0, ends[:-1])]  # of each phase
    learned, earlier = last[own, tasks], before[-1]
    best = jnp.min(last, axis=0, where=(phases >= own) & (phases < len(ends) - 1), initial=jnp.inf)
    reference = jnp.where(earlier, learned if kind == "loss" else best, 1)
    phase_of = np.searchsorted(ends, np.arange(1, len(scores)))
    worst = first.at[phase_of].max(badness[1:], mode="drop")
    metrics = dict(
        learning=sign * learned.mean(),
        at_phase_ends=sign * last.mean(),
        average=sign * last[-1].mean(),
        forgetting=mean(last[-1] - reference, earlier),
        forgetting_rate=mean(divide(last[-1] - reference, sign * reference), earlier),
        backward_transfer=mean(learned - last[-1], earlier),
        forward_transfer=mean(badness[0] - first[own, tasks], own > 0),
        stability_gap=mean(worst - first, before),
        recovered_gap=mean(worst - jnp.maximum(first, last), before),
    )
    return metrics, jnp.any(reference == 0)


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


def backward_transfer(solution: Solution | Numbers, score: str = "loss") -> Estimate:
    """Measure BWT: how much better the tasks before the last phase have become since their own.

    It is negative where they are forgotten, whatever the score.

    Args:
        solution, score: as for `forgetting`.

    Returns:
        The metric, with its standard error.
    """
    return _measure(solution, score, "backward_transfer")


def forward_transfer(solution: Solution, score: str = "loss") -> Estimate:
    """Measure FWT: how much better the later tasks are as their phase begins than at time 0.

    Args:
        solution: a Solution.
        score: as for `forgetting`.

    Returns:
        The metric, with its standard error.
    """
    return _measure(solution, score, "forward_transfer")


def stability_gap(solution: Solution, score: str = "loss", *, recovered: bool = False) -> Estimate:
    """Measure how far an earlier task's score dips in a phase, below where that phase found it.

    It is the mean over all pairs of a phase and an earlier task. A dip can be brief, so solve with
    `Record(after_switch=)`.

    Args:
        solution: a Solution.
        score: as for `forgetting`.
        recovered: count only the part of the dip that is regained by the end of the phase.

    Returns:
        The metric, with its standard error.
    """
    found = _measure(solution, score, "recovered_gap" if recovered else "stability_gap")
    steps, switches = concrete_or_none(solution.steps), np.array(solution.phase_ends[:-1])
    if steps is not None and np.any(np.append(np.diff(steps), 1)[switches] > 1):
        raise ValueError(
            "The dip may lie between these records: solve with `Record(after_switch=50)`, say, to "
            "record each of the first steps of a phase"
        )
    return found


def check_later_phase(weights: Float[Array, "phase task"], what: str) -> None:
    """Raise unless some task was learned before the last phase."""
    seen = concrete_or_none(_any_earlier(weights))
    if min(weights.shape) < 2 or (seen is not None and not seen):
        raise ValueError(f"{what} is undefined for one task: it needs a later phase of another")


@jax.jit
def _any_earlier(weights: Float[Array, "phase task"]) -> Bool[Array, ""]:
    return learned_before(weights)[-1].any()

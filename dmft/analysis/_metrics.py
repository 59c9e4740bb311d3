"""The standard continual-learning metrics, each with its error bar.

All take a Solution and the name of a score: "loss", "accuracy" or "error" (1 − accuracy), with
"test_" or "validation_" before it for held-out examples. A plain [task, task] matrix of that
score may stand in for the Solution. After `start=`, the earlier solves' phases count too.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..problem._arrays import Numbers, Scalar, concrete_or_none, divide, real, unknown_name
from ..problem._status import guarded
from ..results._estimate import Estimate, jackknife
from ..results._solution import Earlier, Solution
from ..solvers._compiled import bounded_jit

Matrix = Float[Array, "phase task"]

SCORES = tuple(
    split + name for split in ("", "test_", "validation_") for name in ("loss", "accuracy", "error")
)
_NEED_MORE_RECORDS = ("forward_transfer", "stability_gap", "recovered_gap")
_ROUNDING = float(np.finfo(np.float32).eps)  # under this share of its largest value, a score is 0
_ONE_TASK, _NO_SCORE, _NOT_RECORDED = 1, 2, 3
_FLAWS = {
    _ONE_TASK: "{metric} is undefined for one task: it needs a later phase of another. After "
    "`start=`, list the earlier task too, and leave it out of `phases`.",
    _NO_SCORE: "{metric} is undefined: it divides by a task's {score} as that task was learned, "
    "which is 0 to within rounding or its error bar. Use `forgetting`.",
    _NOT_RECORDED: "{metric} is undefined: it needs a task's {score} in a solve before `start=`, "
    "which did not record it. Give all the solves the same tasks and `loss`.",
}


def own_phases(weights: Float[Array, "phase task"]) -> Int[Array, " task"]:
    """The first phase whose main task each one is; failing that, where its share is largest.

    A task that is never trained gets the number of phases.
    """
    shares = divide(weights, weights.max(axis=-1, keepdims=True))
    return jnp.where(shares.max(axis=-2) > 0, jnp.argmax(shares, axis=-2), weights.shape[-2])


def learned_before(weights: Float[Array, "phase task"]) -> Bool[Array, "phase task"]:
    """Whether each task's own phase came before each phase."""
    return own_phases(weights) < jnp.arange(len(weights))[:, None]


def _after(
    earlier: Earlier | None, weights: Float[Array, "phase task"]
) -> Float[Array, "all known"]:
    if earlier is None:
        return weights
    others = earlier.task_weights.shape[1] - weights.shape[1]
    return jnp.concatenate([earlier.task_weights, jnp.pad(weights, ((0, 0), (0, others)))])


def own_phases_in(solution: Solution) -> Int[Array, " task"]:
    """Return `own_phases` with those before `start=` counted too, which get negative numbers."""
    earlier, weights = solution._earlier, solution.task_weights
    past = 0 if earlier is None else len(earlier.task_weights)
    return own_phases(_after(earlier, weights))[: weights.shape[1]] - past


class _Course(NamedTuple):
    """One score through training. `earlier` has it alone, under the name "score"."""

    scores: Float[Array, "time task"]
    left_out: Float[Array, "replica time task"] | None
    weights: Float[Array, "phase task"]
    ends: tuple[int, ...]
    earlier: Earlier | None = None


class _Metric(NamedTuple):
    value: Scalar
    flaw: Int[Array, ""]  # why it is undefined, or 0


def _course(solution: Solution, score: str) -> _Course:
    name, earlier = score.replace("error", "accuracy"), solution._earlier
    if name not in solution._values:
        raise ValueError(f"There is no {score!r}: the tasks have no {score.split('_')[0]} set")
    if earlier is not None:
        blank: Any = np.full((solution.num_replicas, *earlier.task_weights.shape), np.nan)
        found = earlier.scores.get(name, blank[0]), earlier.left_out.get(name, blank)
        earlier = Earlier(earlier.task_weights, *(dict(score=part) for part in found))
    left_out = solution._without_each(name) if solution.num_replicas > 1 else None
    own = solution._values[name], left_out, solution.task_weights, solution.phase_ends
    return _Course(*own, earlier)


def _measure(source: Solution | Numbers, score: str, metric: str) -> Estimate:
    if score not in SCORES:
        raise unknown_name("score", score, SCORES)
    kind = score.split("_")[-1]
    if isinstance(source, Solution):
        if source.steps.ndim > 1:
            raise ValueError("This is a batch of solutions: compute the metric inside `jax.vmap`")
        course, count = _course(source, score), source.num_replicas
        if metric != "learning":
            source._need_every_task(f"`{metric}`")
        elif source._follows_task:
            metric = "at_phase_ends"
        exact, flipped = source._exact, kind == "error"
        is_positive = source._loss_name is not None
    elif metric in _NEED_MORE_RECORDS:
        raise ValueError(f"`{metric}` needs a Solution: it reads more than the phases' ends")
    else:
        scores = real(source, "solution")
        if scores.ndim != 2 or scores.shape[0] != scores.shape[1]:
            raise ValueError(f"Give a Solution or a [task, task] matrix, not shape {scores.shape}")
        course = _Course(scores, None, jnp.eye(len(scores)), tuple(range(len(scores))))
        count, exact, flipped, is_positive = 1, False, False, False
    (value, flaw), stderr = _evaluate(course, metric, flipped, kind)

    def check(flaw: Int[np.ndarray, "*batch"]) -> None:
        if np.any(flaw):
            name = metric.replace("recovered", "stability").replace("_", " ").capitalize()
            raise ValueError(_FLAWS[int(np.max(flaw))].format(metric=name, score=score))

    value = guarded(value, flaw == 0, check, flaw)
    limits = _range(metric, kind, is_positive)
    return Estimate(value, stderr if count > 1 or exact else None, count, limits)


def _range(metric: str, kind: str, is_positive: bool) -> tuple[float, float]:
    most = np.inf if kind == "loss" else 1.0
    if metric == "forgetting_rate":
        return (-np.inf, 1.0) if kind == "accuracy" else (-1.0 if is_positive else -np.inf, np.inf)
    is_mean = metric in ("learning", "at_phase_ends", "average")
    return 0.0 if metric.endswith("gap") or (
        is_mean and (is_positive or kind != "loss")
    ) else -most, most


@bounded_jit  # one program, since its many small operations would each be compiled
def _evaluate(course: _Course, metric: str, flipped: bool, kind: str) -> tuple[_Metric, Scalar]:
    """Return the metric and its standard error."""
    scores, left_out, weights, ends, earlier = course
    stack = scores[None] if left_out is None else jnp.concatenate([scores[None], left_out])
    is_known, tasks, past = jnp.ones(scores.shape, bool), scores.shape[1], 0
    if earlier is not None:
        before = jnp.concatenate([earlier.scores["score"][None], earlier.left_out["score"]])
        before, past = before[: len(stack), :, :tasks], len(earlier.task_weights)
        is_known = jnp.concatenate([~jnp.isnan(before[0]), is_known])
        stack = jnp.concatenate([jnp.where(jnp.isnan(before), 0, before), stack], axis=1)
    own = own_phases(_after(earlier, weights))[:tasks]
    # An earlier phase has one record, at its start. The last of them ends at this solve's time 0.
    rows = np.array([*range(1, past + 1), *(past + end for end in ends)])
    stack = 1 - stack if flipped else stack
    noise = 0 if left_out is None else jax.lax.stop_gradient(jackknife(stack[1:]))

    def evaluate(scores: Array) -> _Metric:
        return _metric(metric, scores, is_known, noise, rows, own, past, kind)

    values, flaws = jax.vmap(evaluate)(stack)
    stderr = jnp.zeros(()) if left_out is None else jackknife(values[1:])
    return _Metric(values[0], flaws[0]), stderr


def _metric(
    name: str,
    scores: Float[Array, "time task"],
    is_known: Bool[Array, "time task"],
    noise: Float[Array, "time task"] | int,
    ends: np.ndarray,
    own: Int[Array, " task"],
    past: int,
    kind: str,
) -> _Metric:
    """`past` phases came before `start=`, and `own` has each task's own phase."""

    def mean(terms: Array, among: Array, is_recorded: Array | bool = True) -> _Metric:
        value = divide(jnp.sum(jnp.where(among, terms, 0)), jnp.sum(among, dtype=float))
        flaw = jnp.where(
            jnp.any(among), _NOT_RECORDED * jnp.any(among & ~jnp.array(is_recorded)), _ONE_TASK
        )
        return _Metric(value, flaw)

    sign, count = -1 if kind == "accuracy" else 1, len(ends)
    tasks, phases = jnp.arange(len(own)), jnp.arange(count)[:, None]
    badness, starts, place = sign * scores, np.append(0, ends[:-1]), jnp.minimum(own, count - 1)
    last, first = badness[ends], badness[starts]  # of each phase
    at_own, is_earlier = jnp.asarray(ends)[place], own < count - 1
    if name == "learning":
        return mean(scores[at_own, tasks], own < count, is_known[at_own, tasks])
    if name in ("average", "at_phase_ends"):
        chosen = scores[ends[-1] if name == "average" else ends]
        return mean(chosen, jnp.ones(chosen.shape, bool))
    if name == "backward_transfer":
        return mean(last[place, tasks] - last[-1], is_earlier, is_known[at_own, tasks])
    if name == "forward_transfer":
        origin, begun = jnp.argmax(is_known, axis=0), jnp.asarray(starts)[place]
        is_later = (own < count) & ((origin < begun) | ((origin == 0) & (own > 0)))
        return mean(badness[origin, tasks] - first[place, tasks], is_later, is_known[begun, tasks])
    if name.endswith("gap"):
        phase_of = np.searchsorted(ends, np.arange(1, len(scores)))
        worst = first.at[phase_of].max(badness[1:], mode="drop")
        dips = worst - (first if name == "stability_gap" else jnp.maximum(first, last))
        return mean(dips, (own < phases) & (phases >= past))
    # The loss is measured from the task's own phase, and the others from their best since.
    among = phases == own if kind == "loss" else (phases >= own) & (phases < count - 1)
    best = jnp.argmin(jnp.where(among, last, jnp.inf), axis=0)
    at, is_recorded = (jnp.asarray(ends)[best], tasks), jnp.all(is_known[ends], axis=0, where=among)
    if name == "forgetting":
        return mean(last[-1] - badness[at], is_earlier, is_recorded)
    floor = jnp.maximum(_ROUNDING * jnp.abs(scores).max(axis=0), 2 * (noise + 0 * scores)[at])
    vanishes = is_earlier & is_recorded & (jnp.abs(scores[at]) <= floor)
    value, flaw = mean(divide(last[-1] - badness[at], scores[at]), is_earlier, is_recorded)
    return _Metric(value, jnp.maximum(flaw, _NO_SCORE * vanishes.any()))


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

    On loss that denominator vanishes as a task is learned, so show CF and AL beside it. Where it
    is 0 to within rounding or two standard errors, the rate is undefined, and this raises.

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

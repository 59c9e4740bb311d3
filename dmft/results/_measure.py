"""From what each replica observed to a Solution."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..equations._lazy import initial_diagonal
from ..problem._arrays import Scalar, divide, frozen, root
from ..problem._checks import is_valid
from ..problem._problem import SPLITS, Problem
from ..problem._standard import StandardMLP
from ..problem._status import Code, Status
from ..rules._base import UpdateRule
from ..training._model import Run
from ..training._probe import as_recorded, recorded_rows, recorded_sizes
from ..training._record import Record, Timeline
from ._accuracy import at_most, doubt_in_networks, doubt_in_the_limit, judged
from ._estimate import leave_one_out
from ._settings import Description
from ._solution import Solution


def _by_task(problem: Problem, name: str, each: Float[Array, "*lead example"]) -> dict[str, Array]:
    """Each split's mean over the examples of each task, [..., task]."""
    found = {}
    for split, sizes in zip(SPLITS, problem.sizes, strict=True):
        if sum(sizes):
            tasks = jnp.split(each[..., problem.rows(split)], np.cumsum(sizes)[:-1], axis=-1)
            found[_named(split, name)] = jnp.stack([task.mean(axis=-1) for task in tasks], axis=-1)
    return found


def _scores(
    problem: Problem, outputs: Float[Array, "replica *time example output"], pooled: bool
) -> tuple[dict[str, Array], dict[str, Array], dict[str, Array]]:
    """Losses and accuracies: their values, each replica's own, and those without each replica."""

    def losses(outputs: Array) -> dict[str, Array]:
        y, heads = (jnp.broadcast_to(part, outputs.shape) for part in (problem.y, problem.heads))
        return _by_task(problem, "loss", problem.training.loss(outputs, y, heads))

    def unseen(doubts: Array, examples: float) -> dict[str, Array]:
        """What so few replicas may have missed. Past a few examples, their own scatter shows it."""
        found = _by_task(problem, "accuracy", doubts)
        sizes = [sizes for sizes in problem.sizes if sum(sizes)]
        return {
            name: leave_one_out(at_most(found[name], examples / np.array(size)))
            for name, size in zip(found, sizes, strict=True)
        }

    count, mean = len(outputs), outputs.mean(axis=0, keepdims=True)
    if pooled and count > 1:
        right, margins = judged(problem, jnp.concatenate([outputs, mean]), mean)
        near, far = doubt_in_the_limit(margins[:-1])
        unsure = right[-1] + leave_one_out(near)
        stacks = losses(jnp.concatenate([outputs, mean, leave_one_out(outputs)]))
        stacks |= _by_task(problem, "accuracy", jnp.concatenate([right, unsure]))
        parts = count, slice(count), slice(count + 1, None)
        values, replicas, left_out = ({n: x[part] for n, x in stacks.items()} for part in parts)
        left_out |= {n: left_out[n] + x for n, x in unseen(far, count**0.5).items()}
        return values, replicas, left_out
    right, margins = judged(problem, outputs, mean)
    replicas, left_out = losses(outputs) | _by_task(problem, "accuracy", right), {}
    if count > 1:
        doubts = unseen(doubt_in_networks(margins, right), 1)
        left_out = {name: leave_one_out(replicas[name]) + x for name, x in doubts.items()}
    return {name: x.mean(axis=0) for name, x in replicas.items()}, replicas, left_out


def _named(split: str, name: str) -> str:
    return name if split == "train" else f"{split}_{name}"


def measure(
    run: Run,
    problem: Problem,
    record: Record,
    timeline: Timeline,
    task_names: tuple[str, ...],
    *,
    pooled: bool,
    exact: bool,
    width_bias: Float[Array, "replica time example output"] | None,
) -> Solution:
    """Return the Solution, as yet without its notes, its settings and its checkpoint."""
    seen = dataclasses.replace(run.observations, outputs=problem.at_heads(run.observations.outputs))
    count, recorded = len(seen.outputs), as_recorded(problem, record)
    replicas: dict[str, Any] = {
        _named(split, "outputs"): seen.outputs[..., recorded.rows(split), :]
        for split, sizes in zip(SPLITS, recorded.sizes, strict=True)
        if sum(sizes)
    }
    if seen.kernels is not None:
        kernels = seen.kernels
        ntk = kernels.ntk if kernels.ntk is None else kernels.ntk * problem.network._base_width
        replicas |= _present(
            feature_kernel=kernels.feature, gradient_kernel=kernels.gradient, ntk=ntk
        )
    if seen.plasticity is not None:
        replicas |= seen.plasticity._asdict()
    if run.two_time is not None:
        replicas["two_time"] = run.two_time
    if width_bias is not None:
        bias = frozen(problem.at_heads(width_bias))[..., recorded.rows("train"), :]
        # Narrow networks may diverge where these do not: the bias is then unbounded.
        replicas["width_bias"] = jnp.where(jnp.isnan(bias), jnp.inf, bias)

    task_weights = problem.task_weights
    if record.current_task:
        task_weights, task_names = jnp.ones((problem.num_phases, 1)), ("current task",)
        values, own, left_out = jax.vmap(
            lambda phase, outputs: _scores(as_recorded(problem, record, phase), outputs, pooled),
            in_axes=(0, 1),
            out_axes=(0, 1, 1),
        )(timeline.records[0], seen.outputs)
    else:
        values, own, left_out = _scores(recorded, seen.outputs, pooled)
    values |= jax.tree.map(lambda x: x.mean(axis=0), replicas)
    replicas |= own
    replicas |= _present(preactivations=seen.preactivations, gradients=seen.gradients)

    return Solution(
        steps=jnp.asarray(timeline.steps),
        times=_times(problem, timeline),
        task_weights=task_weights,
        status=_first_failure(run.status, problem),
        stats=jax.lax.stop_gradient(run.stats),
        _values=values,
        _replicas=replicas,
        _left_out=left_out,
        _checkpoint=None,
        _context={} if record.current_task else _context(problem, record),
        _description=Description("{}"),
        task_names=task_names,
        phase_ends=timeline.phase_ends,
        task_sizes=recorded.sizes[0],
        num_replicas=count,
        notes=(),
        _exact=exact,
    )


def _present(**arrays: Array | None) -> dict[str, Array]:
    return {name: array for name, array in arrays.items() if array is not None}


def _context(problem: Problem, record: Record) -> dict[str, Array]:
    members = jnp.arange(problem.num_phases)[:, None], problem.members
    weights = jnp.zeros((problem.num_phases, problem.trained))
    weights = weights.at[members].add(problem.member_weights, mode="drop")
    rows, counts = recorded_rows(problem, record).inspected, recorded_sizes(problem, record)[0]
    if record.probe is not None:  # each example stands for its share of those that are left out
        weights = weights[:, rows] * np.repeat(np.divide(problem.sizes[0], counts), counts)
    scales = problem.at_heads(jnp.ones(problem.num_outputs)) * problem.network._base_width**-0.5
    return dict(
        targets=problem.y[rows],
        heads=problem.heads[rows],
        example_weights=weights,
        head_scales=scales,
    )


def _times(problem: Problem, timeline: Timeline) -> Float[Array, " time"]:
    phases, marks = timeline.records
    if timeline.flow:
        lengths = problem.durations
        within = lengths[phases] * marks
    else:
        rates = problem.rates()
        lengths = rates.elapsed(jnp.arange(problem.num_phases), jnp.array(problem.steps))
        within = rates.elapsed(jnp.asarray(phases), jnp.asarray(marks))
    return jnp.concatenate([jnp.zeros(1), jnp.cumsum(lengths)])[phases] + within


def _first_failure(statuses: Status, problem: Problem) -> Status:
    first = jax.tree.map(lambda x: x[jnp.argmin(statuses.ok)], statuses)
    problem = frozen(problem)
    return Status(
        code=jnp.where(is_valid(problem), first.code, int(Code.INVALID)),
        phase=first.phase,
        task=jnp.argmax(problem.task_weights[first.phase]).astype(jnp.int32),
        step=first.step,
        stable_rate=_stable_rate(problem),
        _advice=_advice(problem),
    )


def _advice(problem: Problem) -> str:
    """Say what to do about divergence, where the stable rate of plain descent is no guide."""
    if problem.methods:
        remedies = "; or ".join(f"{type(m).__name__}: {m._remedy()}" for m in problem.methods)
        return f"If it is stable without its methods, the cause is {remedies}."
    own_rate = isinstance(problem.optimizer, UpdateRule) or isinstance(problem.network, StandardMLP)
    return "Lower the learning rate." * own_rate


def _stable_rate(problem: Problem) -> Scalar:
    """Descent is stable below 2 / λ_max of the weighted NTK, and its trace bounds λ_max.

    To fit targets y, a rich network's kernel grows by about (γ y / √trace)^(2L / (L + 1)).
    """
    network = problem.network
    diagonal = initial_diagonal(network, problem.x[: problem.trained])
    trace = jnp.max(jnp.sum(problem.member_weights * diagonal[problem.members], axis=1))
    reach = divide(network.richness * jnp.max(jnp.abs(problem.y)), root(trace))
    growth = (1 + reach) ** (2 * network.depth / (network.depth + 1))
    hyperparameters, gain = problem.hyperparameters, jnp.ones(())
    if problem.scales is not None:
        gain = jnp.max(problem.scales) ** 2
    if problem.minibatches is not None:
        trace = jnp.max(problem.member_weights.sum(axis=1)) * jnp.max(diagonal)
    if hyperparameters.layer_rates is not None:
        gain *= jnp.max(hyperparameters.layer_rates)
    stiffness = gain * trace * growth
    for term in (hyperparameters.weight_decay, hyperparameters.pull):
        stiffness += 0 if term is None else jnp.max(term)
    return divide(jnp.array(0.5), stiffness)

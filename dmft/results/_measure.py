"""From what each replica observed to a Solution."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._arrays import frozen
from ..problem._problem import SPLITS, Problem
from ..problem._status import Code, Status
from ..training._course import Course
from ..training._model import Run
from ..training._probe import recorded_rows, recorded_sizes
from ..training._record import Record
from ._encoding import Encoded
from ._scores import Scores, named, split_rows
from ._solution import Solution

# What `measure` reads of a problem, beyond what scoring does.
MEASURED = ("members", "member_weights", "subsets", "rates", "is_valid")


def measure(
    run: Run,
    scores: Scores,
    problem: Problem,
    record: Record,
    course: Course,
    keys: PRNGKeyArray,
    width_bias: Float[Array, "replica time example output"] | None,
) -> Solution:
    """Return the Solution's arrays. It still lacks its names, its settings and its checkpoint."""
    seen = dataclasses.replace(run.observations, outputs=problem.at_heads(run.observations.outputs))
    count, sizes = len(seen.outputs), recorded_sizes(problem, record)
    phases, shown = jnp.asarray(course.phases), seen.outputs
    if record.current_task:
        counted = jax.vmap(lambda phase: recorded_rows(problem, record, phase).counted)(phases)
        assert counted is not None
        shown = jnp.where(counted[..., None], shown, jnp.nan)
    replicas: dict[str, Any] = {
        named(split, "outputs"): shown[..., rows, :]
        for split, rows in zip(SPLITS, split_rows(sizes), strict=False)
        if rows.stop > rows.start
    }
    if seen.kernels is not None:
        kernels = seen.kernels
        replicas |= _present(
            feature_kernel=kernels.feature, gradient_kernel=kernels.gradient, ntk=kernels.ntk
        )
    if seen.plasticity is not None:
        replicas |= seen.plasticity._asdict()
    if run.two_time is not None:
        replicas["two_time"] = run.two_time
    if width_bias is not None:
        bias = frozen(problem.at_heads(width_bias))[..., : sum(sizes[0]), :]
        # Narrow networks may diverge where these do not: the bias is then unbounded.
        replicas["width_bias"] = jnp.where(jnp.isnan(bias), jnp.inf, bias)

    task_weights, task_names, (values, own, left_out) = problem.task_weights, tuple[str](), scores
    if record.current_task:
        task_weights, task_names = jnp.ones((problem.num_phases, 1)), ("current task",)
    values = values | jax.tree.map(lambda x: x.mean(axis=0), replicas)
    replicas |= own
    replicas |= _present(preactivations=seen.preactivations, gradients=seen.gradients)

    return Solution(
        steps=jnp.asarray(course.steps),
        times=_times(problem, course),
        task_weights=task_weights,
        status=_first_failure(run.status, problem),
        stats=jax.lax.stop_gradient(run.stats),
        _values=values,
        _replicas=replicas,
        _left_out=left_out,
        _checkpoint=None,
        _context={} if record.current_task else _context(problem, record, keys),
        _description=Encoded("{}"),
        task_names=task_names,
        phase_ends=(),
        task_sizes=sizes[0],
        num_replicas=count,
        notes=(),
        _exact=False,
    )


def _present(**arrays: Array | None) -> dict[str, Array]:
    return {name: array for name, array in arrays.items() if array is not None}


def _context(problem: Problem, record: Record, keys: PRNGKeyArray) -> dict[str, Array]:
    def weights_in(own: Problem) -> Float[Array, "phase example"]:
        members = jnp.arange(own.num_phases)[:, None], own.members
        blank = jnp.zeros((own.num_phases, own.trained))
        return blank.at[members].add(own.member_weights, mode="drop")

    weights = weights_in(problem)
    if problem.subsets is not None:
        weights = jax.lax.map(lambda key: weights_in(problem.for_replica(key)), keys).mean(axis=0)
    rows, counts = recorded_rows(problem, record).inspected, recorded_sizes(problem, record)[0]
    if record.probe is not None:  # each example stands for its share of those that are left out
        weights = weights[:, rows] * np.repeat(np.divide(problem.sizes[0], counts), counts)
    scales = problem.at_heads(jnp.ones(problem.num_outputs))
    return dict(
        targets=problem.y[rows],
        heads=problem.heads[rows],
        example_weights=weights,
        head_scales=scales,
    )


def _times(problem: Problem, course: Course) -> Float[Array, " time"]:
    phases, marks = course.phases, course.marks
    if problem.rates is None:
        lengths = problem.durations
        within = lengths[phases] * marks
    else:
        rates = problem.rates
        lengths = rates.elapsed(jnp.arange(problem.num_phases), rates.steps)
        within = rates.elapsed(jnp.asarray(phases), jnp.asarray(marks))
    return jnp.concatenate([jnp.zeros(1), jnp.cumsum(lengths)])[phases] + within


def _first_failure(statuses: Status, problem: Problem) -> Status:
    assert problem.is_valid is not None
    first = jax.tree.map(lambda x: x[jnp.argmin(statuses.ok)], statuses)
    return dataclasses.replace(
        first,
        code=jnp.where(problem.is_valid, first.code, int(Code.INVALID)),
        task=jnp.argmax(problem.task_weights[first.phase]).astype(jnp.int32),
    )

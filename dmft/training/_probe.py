"""The examples that a record looks at."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ..problem._problem import Problem, phases_of
from ._record import Record


class Rows(NamedTuple):
    """Examples by their numbers: those of every split, and the training ones among them."""

    evaluated: Int[Array, " example"]
    inspected: Int[Array, " trained"]


def _counts(problem: Problem, record: Record) -> np.ndarray:
    counts = np.array(problem.sizes)
    counts[0] = np.minimum(counts[0], record.probe or counts[0])
    return counts.min(axis=1, keepdims=True) if record.current_task else counts


def recorded_sizes(problem: Problem, record: Record) -> tuple[tuple[int, ...], ...]:
    """Return the recorded examples' counts, [split][task]."""
    return tuple(map(tuple, _counts(problem, record).tolist()))


def recorded_rows(problem: Problem, record: Record, phase: Int[Array, ""] | int = 0) -> Rows:
    counts, sizes = _counts(problem, record), np.array(problem.sizes)
    if not record._is_partial:
        return Rows(jnp.arange(counts.sum()), jnp.arange(counts[0].sum()))
    starts = np.cumsum(sizes).reshape(sizes.shape) - sizes
    each = np.broadcast_to(counts, sizes.shape)

    def drawn(split: int, task: int) -> np.ndarray:
        order = np.random.default_rng(0).permutation(sizes[split, task])
        return starts[split, task] + np.sort(order[: each[split, task]])

    if record.current_task:
        table = [[drawn(split, task) for split in range(3)] for task in range(sizes.shape[1])]
        rows = jnp.asarray(np.block(table))[_taught_tasks(problem)[phase]]
    else:
        rows = jnp.asarray(np.concatenate([drawn(*place) for place in np.ndindex(sizes.shape)]))
    return Rows(rows, rows[: counts[0].sum()])


def _taught_tasks(problem: Problem) -> Int[Array, " phase"]:
    """The task that replay lists first; or else the last of those with the largest weight."""
    tasks = problem.task_weights.shape[1]
    phases = phases_of(problem.training, tasks)
    listed = np.array([-1 if phase.limits is None else phase.tasks[0] for phase in phases])
    heaviest = tasks - 1 - jnp.argmax(problem.task_weights[:, ::-1], axis=1)
    return jnp.where(listed < 0, heaviest, listed)


def as_recorded(problem: Problem, record: Record, phase: Int[Array, ""] | int = 0) -> Problem:
    """Return the problem with only the recorded examples' targets, for scoring their outputs."""
    rows = recorded_rows(problem, record, phase).evaluated
    sizes = recorded_sizes(problem, record)
    return dataclasses.replace(problem, y=problem.y[rows], heads=problem.heads[rows], sizes=sizes)

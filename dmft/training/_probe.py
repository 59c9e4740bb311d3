"""The examples that a record looks at.

Those that are *shown* have their outputs kept, so they are the same in all replicas. Where they
are only a part of a task's training examples, others are *scored* in their place: all of them, or
a probe that each replica draws for itself, so that the error bar includes that draw.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from ..problem._draws import PROBED, salted, shuffled
from ..problem._problem import Problem, phases_of
from ._record import Record

Sizes = tuple[tuple[int, ...], ...]  # [split][task]


class Rows(NamedTuple):
    """Examples by their numbers.

    Attributes:
        evaluated: the shown examples of every split, and then the scored ones.
        inspected: the shown training examples.
        counted: false for those that only pad a small task to the size of the largest.
    """

    evaluated: Int[Array, " example"]
    inspected: Int[Array, " trained"]
    counted: Bool[Array, " example"] | None = None


def has_own_probe(problem: Problem, record: Record) -> bool:
    is_cut = record.probe is not None and record.probe < max(problem.sizes[0])
    return is_cut and getattr(problem.training, "seed", None) is None


def _counts(problem: Problem, record: Record) -> np.ndarray:
    """[split, task], for the three shown splits and then the scored examples."""
    counts = np.array([*problem.sizes, problem.sizes[0]])
    counts[[0, -1]] = np.minimum(counts[0], record.probe or counts[0])
    if record.current_task:
        # Kernels and diagnostics need real examples, so the training ones cannot be padded.
        counts = np.array([[counts[0].min()], *counts[1:].max(axis=1, keepdims=True)])
    counts[-1] *= has_own_probe(problem, record) or not np.array_equal(counts[0], counts[-1])
    return counts


def recorded_sizes(problem: Problem, record: Record) -> Sizes:
    """Return the counts of each split's shown examples, and lastly of the scored ones."""
    return tuple(map(tuple, _counts(problem, record).tolist()))


def recorded_rows(problem: Problem, record: Record, phase: Int[Array, ""] | int = 0) -> Rows:
    counts, sizes = _counts(problem, record), np.array(problem.sizes)
    if not record._is_partial:
        return Rows(jnp.arange(counts.sum()), jnp.arange(counts[0].sum()))
    starts = np.cumsum(sizes).reshape(sizes.shape) - sizes

    def part(split: int, task: int) -> np.ndarray:
        """For each place: its task's first example and size, its own example, and if it counts."""
        count, size = counts[split, 0 if record.current_task else task], sizes[split % 3, task]
        chosen = np.sort(np.random.default_rng(0).permutation(size)[:count])
        first, real = starts[split % 3, task], np.arange(count) < size
        return np.stack(np.broadcast_arrays(first, size, np.resize(chosen, count), real))

    splits, tasks = range(len(counts)), range(sizes.shape[1])
    if record.current_task:
        table = np.stack([np.hstack([part(split, task) for split in splits]) for task in tasks])
        first, size, place, real = jnp.asarray(table)[_taught_tasks(problem)[phase]]
    else:
        first, size, place, real = jnp.asarray(
            np.hstack([part(s, t) for s in splits for t in tasks])
        )
    if has_own_probe(problem, record) and problem.salt is not None:
        own = slice(counts[:-1].sum(), None)
        order = salted(problem.salt, PROBED, first[own])
        place = place.at[own].set(shuffled(place[own], size[own], order))
    return Rows(first + place, (first + place)[: counts[0].sum()], real > 0)


def _taught_tasks(problem: Problem) -> Int[Array, " phase"]:
    """The task that replay lists first; or else the last of those with the largest weight."""
    tasks = problem.task_weights.shape[1]
    phases = phases_of(problem.training, tasks)
    listed = np.array([-1 if phase.limits is None else phase.tasks[0] for phase in phases])
    heaviest = tasks - 1 - jnp.argmax(problem.task_weights[:, ::-1], axis=1)
    return jnp.where(listed < 0, heaviest, listed)

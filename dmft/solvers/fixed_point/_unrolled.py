"""All of training laid out by time and example, as two-time kernels need it.

They span the whole past, so their checkpoint is this schedule itself: going on solves it again.
"""

import dataclasses
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._arrays import Outputs, Scalar
from ...equations._lazy import typical_field
from ...networks._network import Stack
from ...problem._batch import Batch
from ...problem._losses import Head, Loss
from ...problem._problem import Problem
from ...problem._protocol import Hyperparameters, StepInfo

_NO_PHASE = 2**30  # of a past step: it counts towards none of this training's phases
_NEUTRAL = dict(
    momentum=0, weight_decay=0, pull=0, layer_rates=1, stop_loss=-np.inf, reset=0, epoch=1
)


class UnrolledSchedule(eqx.Module):
    """Every step's examples and settings, and one last time at which nothing trains."""

    x: Float[Array, "example input"]
    batch: Batch
    weights: Float[Array, "time example"]
    trained: Bool[Array, "time example"]
    infos: StepInfo
    field_size: Scalar  # of the first training, so that a kink is smoothed alike ever after


class TwoLosses(Loss):
    """One loss on the first examples, and another on the rest."""

    losses: tuple[Loss, ...] = ()
    count: int = eqx.field(static=True, default=0)

    def __call__(self, f: Outputs, y: Outputs, head: Head) -> Array:
        parts = zip(self.losses, (slice(self.count), slice(self.count, None)), strict=True)
        return jnp.concatenate([loss(f[rows], y[rows], head[rows]) for loss, rows in parts])


def clocks(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """The phase of each time from 0 to the end, and its step in that phase."""
    steps = [*problem.steps[:-1], problem.steps[-1] + 1]
    return np.repeat(np.arange(len(steps)), steps), np.concatenate([np.arange(n) for n in steps])


def past_size(problem: Problem) -> tuple[int, int]:
    """The steps and the examples of the schedule that this problem goes on from."""
    past = problem.start and problem.start.schedule
    return (len(past.weights) - 1, len(past.x)) if past else (0, 0)


def unroll(problem: Problem) -> UnrolledSchedule:
    """Lay out the steps so far. The problem's own examples come first, and its own steps last."""
    phases, steps = clocks(problem)
    infos = problem.step_info(jnp.asarray(phases), jnp.asarray(steps))
    members = np.arange(len(phases))[:, None], problem.members[phases]
    blank = jnp.zeros((len(phases), len(problem.x)))
    each = jax.vmap(lambda *now: problem.batch_at(*now).weights)(infos.phase, infos.step)
    weights = blank.at[members].add(each)
    own = UnrolledSchedule(
        problem.x,
        problem.examples(jnp.arange(len(problem.x)), weights[0]),
        weights,
        blank.at[members].set(1) > 0,
        dataclasses.replace(infos, rate=infos.rate.at[-1].set(0)),
        typical_field(cast(Stack, problem.network), problem.x[: problem.trained]),
    )
    start = problem.start
    if start is None:
        return own
    return _joined(start.schedule, own, start.junction.keeps_state is not False)


def _joined(past: UnrolledSchedule, own: UnrolledSchedule, uninterrupted: bool) -> UnrolledSchedule:
    def both(old: Array, new: Array) -> Array:
        before = jnp.pad(old[:-1], ((0, 0), (new.shape[1], 0)))
        return jnp.concatenate([before, jnp.pad(new, ((0, 0), (0, old.shape[1])))])

    hyperparameters: dict[str, Any] = {}
    for name, neutral in _NEUTRAL.items():
        old, new = (
            getattr(past.infos.hyperparameters, name),
            getattr(own.infos.hyperparameters, name),
        )
        if old is not None or new is not None:
            shape = (new if old is None else old).shape[1:]
            old = jnp.full((len(past.weights), *shape), neutral, float) if old is None else old
            new = jnp.full((len(own.weights), *shape), neutral, float) if new is None else new
            new = new.at[0].set(0) if name == "momentum" and not uninterrupted else new
            hyperparameters[name] = jnp.concatenate([old[:-1], new])
    infos = StepInfo(
        jnp.concatenate([jnp.full_like(past.infos.phase[:-1], _NO_PHASE), own.infos.phase]),
        jnp.concatenate([past.infos.step[:-1], own.infos.step]),
        jnp.concatenate([past.infos.rate[:-1], own.infos.rate]),
        jnp.concatenate([past.infos.is_last[:-1], own.infos.is_last]),
        Hyperparameters(**hyperparameters),
    )
    x, weights = jnp.concatenate([own.x, past.x]), both(past.weights, own.weights)
    batch = Batch(
        jnp.arange(len(x)),
        weights[0],
        jnp.concatenate([own.batch.targets, past.batch.targets]),
        jnp.concatenate([own.batch.heads, past.batch.heads]),
        TwoLosses("joined", losses=(own.batch.loss, past.batch.loss), count=len(own.x)),
        None if own.batch.scales is None else jnp.concatenate([_scales(own), _scales(past)]),
    )
    return UnrolledSchedule(
        x, batch, weights, both(past.trained, own.trained), infos, past.field_size
    )


def _scales(schedule: UnrolledSchedule) -> Float[Array, "example output"]:
    """For each example, since it keeps the heads' richness of the training that it belongs to."""
    batch = schedule.batch
    return jnp.broadcast_to(1.0 if batch.scales is None else batch.scales, batch.targets.shape)

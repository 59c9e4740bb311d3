"""A step of descent, for anything that has a force on it.

Every term is linear, so one rule moves the learned weights, the share α that is left of the
initial ones, and the kernel through which a past signal acts on the present.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..problem._arrays import Scalar, divide
from ..problem._protocol import Pace, Terms
from ._loops import moved, select, zeros


class Watch(eqx.Module):
    """What `stop_loss` remembers: the last step's start, and the steps taken in each phase."""

    position: Any
    loss: Scalar
    stopped: Bool[Array, ""]
    taken: Float[Array, " phase"]


class Inertia(eqx.Module):
    """The optimiser's state. Whatever the training does not use is None."""

    velocity: Any = None
    anchor: Any = None
    watch: Watch | None = None


def at_rest(position: Any, terms: Terms, phases: int) -> Inertia:
    watch = Watch(position, jnp.zeros(()), jnp.array(False), jnp.zeros(phases))
    return Inertia(
        velocity=None if terms.momentum is None else zeros(position),
        anchor=None if terms.pull is None else position,
        watch=None if terms.stop_loss is None else watch,
    )


Update = Callable[[Any, Any, Any, Any, Pace], tuple[Any, Any]]


def linear_update(position: Any, force: Any, velocity: Any, anchor: Any, pace: Pace) -> Any:
    """v ← β v + force − λ θ − κ (θ − θ*), and θ ← θ + η a v with each layer's factor a."""
    terms = pace.terms
    if terms.weight_decay is not None:
        force = moved(force, position, -terms.weight_decay)
    if terms.pull is not None:
        force = moved(force, moved(anchor, position, -1), terms.pull)
    if terms.momentum is not None:
        force = velocity = moved(force, velocity, terms.momentum)
    if terms.layer_rates is not None:
        force = force.by_layer(terms.layer_rates)
    return moved(position, force, pace.rate), velocity


def descend(
    position: Any,
    inertia: Inertia,
    force: Any,
    loss: Scalar,
    pace: Pace,
    update: Update = linear_update,
) -> tuple[Any, Inertia]:
    """One `update`, unless `loss` has reached the phase's `stop_loss`.

    The step that crossed it is then cut back to where the loss met it. That makes the end of a
    phase move smoothly with the settings, so that gradients see it move.
    """
    fresh, terms, watch = pace.step == 0, pace.terms, inertia.watch
    anchor = None if inertia.anchor is None else select(fresh, position, inertia.anchor)
    new, velocity = update(position, force, inertia.velocity, anchor, pace)
    if watch is None:
        return new, Inertia(velocity, anchor)

    assert terms.stop_loss is not None and terms.epoch is not None
    loss = jnp.where(fresh, loss, watch.loss + (loss - watch.loss) / terms.epoch)
    already = watch.stopped & ~fresh
    stopped = already | (loss <= terms.stop_loss)
    crossed = stopped & ~already & ~fresh
    back = divide(
        jnp.where(crossed, terms.stop_loss - loss, 0), jnp.where(crossed, watch.loss - loss, 0)
    )
    cut = jax.tree.map(lambda now, before: now + back * (before - now), position, watch.position)
    new, velocity = select(stopped, (cut, inertia.velocity), (new, velocity))
    taken = watch.taken.at[pace.phase].add(jnp.where(stopped, -back, pace.rate > 0))
    return new, Inertia(velocity, anchor, Watch(position, loss, stopped, taken))

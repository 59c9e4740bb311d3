"""What gradient descent does at each step: its rate, its other terms, and its minibatch."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ._arrays import Scalar


class Rates(eqx.Module):
    """Learning rates by phase and step. A constant one is stored once."""

    values: Float[Array, " value"]
    starts: Int[Array, " phase"]
    scheduled: Bool[Array, " phase"]

    def at(self, phase: Int[Array, "*shape"], step: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
        index = self.starts[phase] + jnp.where(self.scheduled[phase], step, 0)
        return self.values.at[index].get(mode="clip")

    def elapsed(self, phase: Array, step: Array) -> Array:
        """The time that a phase has run after `step` steps."""
        start = self.starts[phase]
        total = jnp.concatenate([jnp.zeros(1), jnp.cumsum(self.values)])
        summed = total.at[start + step].get(mode="clip") - total[start]
        return jnp.where(self.scheduled[phase], summed, step * self.values[start])


class Hyperparameters(eqx.Module):
    """The settings of a step besides its rate, with or without a leading axis. None is unused."""

    momentum: Array | None = None
    weight_decay: Array | None = None
    pull: Array | None = None
    layer_rates: Array | None = None
    stop_loss: Array | None = None
    reset: Array | None = None  # 1 where the rule's state starts afresh
    epoch: Array | None = None  # in steps: `stop_loss` watches a mean over about so many


class StepInfo(eqx.Module):
    """Where training stands.

    Attributes:
        phase: the number of the phase, from 0.
        step: the number of the step within its phase, from 0.
        rate: the learning rate η.
        is_last: whether this is the last step of its phase.
        hyperparameters: the phase's momentum, weight decay and so on, where they are set.
        loss: the weighted loss on the batch. It is None in the hooks that come before it.
        network: an `Evaluator`, through which a method can run the network.
    """

    phase: Int[Array, ""]
    step: Int[Array, ""]
    rate: Scalar
    is_last: Bool[Array, ""]
    hyperparameters: Hyperparameters = Hyperparameters()
    loss: Scalar | None = None
    network: Any = None
    _objective: Callable[[PyTree], Scalar] | None = None  # of the parameters, for a line search


class Minibatches(eqx.Module):
    """Each step's places among its phase's members, and what multiplies their weights."""

    places: Int[Array, "step slot"]
    factors: Float[Array, "phase slot"]
    starts: Int[Array, " phase"]

    def at(self, phase: Array, step: Array) -> tuple[Int[Array, " slot"], Float[Array, " slot"]]:
        return self.places.at[self.starts[phase] + step].get(mode="clip"), self.factors[phase]


def minibatches(
    groups: list[list[int]], steps: tuple[int, ...], size: int, seed: int, first_phase: int
) -> Minibatches:
    """`groups` has, for each phase, how many members each of its tasks has.

    Every task gives up to `size` examples to every step, from its own stream of shuffled epochs,
    so a batch's weighted loss is an unbiased estimate of the phase's.
    """
    slots = max(sum(min(size, count) for count in counts) for counts in groups)
    places, factors = [], []
    for phase, (counts, length) in enumerate(zip(groups, steps, strict=True), first_phase):
        columns, weights, first = [], [], 0
        for number, count in enumerate(counts):
            if not count:  # a buffer that is still empty
                continue
            taken, rng = min(size, count), np.random.default_rng([seed, phase, number])
            epochs = np.tile(np.arange(count, dtype=np.int32), (length * taken // count + 1, 1))
            stream = rng.permuted(epochs, axis=1).ravel()[: length * taken]
            columns.append(first + stream.reshape(length, taken))
            weights += [count / taken] * taken
            first += count
        places.append(np.pad(np.hstack(columns), ((0, 0), (0, slots - len(weights)))))
        factors.append(np.pad(weights, (0, slots - len(weights))))
    table = np.concatenate([*places, np.zeros((1, slots), np.int32)])
    starts = np.cumsum(steps) - np.array(steps)
    return Minibatches(jnp.asarray(table), jnp.asarray(np.stack(factors)), jnp.asarray(starts))

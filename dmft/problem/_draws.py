"""The draws of examples: minibatches and replay buffers.

A training's `seed` fixes them for all replicas, and NumPy then draws them as the problem is laid
out. Without one, each replica draws its own from its key, which may be traced.
"""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, UInt32

from .._arrays import rounded_up

Salt = UInt32[Array, "*shape"]  # names one random order

_ROUNDS = 24  # a place stays untouched with a chance of 2⁻²⁴
_MINIBATCHES, _REPLAYED, _KEPT, PROBED = range(4)


def salted(salt: ArrayLike, *numbers: ArrayLike) -> Salt:
    """Hash whole numbers into a salt, entry by entry."""
    mixed = jnp.asarray(salt).astype(jnp.uint32)
    for number in numbers:
        mixed = mixed + (jnp.asarray(number).astype(jnp.uint32) + 1) * np.uint32(0x9E3779B9)
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            mixed = (mixed ^ (mixed >> shift)) * np.uint32(factor)
    return mixed


def salt_of(key: PRNGKeyArray) -> Salt:
    return salted(0, *jax.random.key_data(key))


def shuffled(place: Int[Array, "*shape"], count: ArrayLike, salt: Salt) -> Int[Array, "*shape"]:
    """Return what stands at `place` in the order of 0, …, `count` − 1 that `salt` names.

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway 2012). It finds each entry alone, so
    one loop serves all tasks and epochs, where sorting would compile once for each size.
    """
    size = jnp.asarray(count).astype(jnp.uint32)

    def swap(number: Array, place: Array) -> Array:
        coins = salted(salt, number)
        partner = coins % size + size - place
        partner = jnp.where(partner < size, partner, partner - size)
        return jnp.where(salted(coins, jnp.maximum(place, partner)) & 1, partner, place)

    return jax.lax.fori_loop(0, _ROUNDS, swap, jnp.asarray(place).astype(jnp.uint32)).astype(int)


class Streams(NamedTuple):
    """For each phase, the number of its order of minibatches, and the steps already taken in it."""

    numbers: Int[np.ndarray, " phase"]
    taken: Int[np.ndarray, " phase"]


def streams(tasks: Sequence[tuple[int, ...]], steps: Sequence[int]) -> Streams:
    """A phase that has the tasks of the one before goes on through their epochs."""
    numbers, taken = np.zeros((2, len(steps)), int)
    for phase in range(1, len(steps)):
        repeats = tasks[phase] == tasks[phase - 1]
        numbers[phase] = numbers[phase - 1] + (not repeats)
        taken[phase] = repeats * (taken[phase - 1] + steps[phase - 1])
    return Streams(numbers, taken)


class Slots(NamedTuple):
    """What fills each slot of a minibatch: a group of the phase's members, such as one task."""

    group: Int[ArrayLike, "phase slot"]
    first: Int[ArrayLike, "phase slot"]  # the group's first member
    members: Int[ArrayLike, "phase slot"]  # how many it has
    size: Int[ArrayLike, "phase slot"]  # its slots
    column: Int[ArrayLike, "phase slot"]  # which of them this one is


class Minibatches(eqx.Module):
    """Each step's places among its phase's members, and what multiplies their weights.

    Either the `places` have been drawn for all replicas, or each finds its own from `undrawn`.
    """

    places: Int[Array, "step slot"] | None
    factors: Float[Array, "phase slot"]
    starts: Int[Array, " phase"]
    undrawn: tuple[Slots, Streams] | None

    def at(
        self, phase: Array, step: Array, salt: Salt | None
    ) -> tuple[Int[Array, " slot"], Float[Array, " slot"]]:
        if self.places is not None:
            return self.places.at[self.starts[phase] + step].get(mode="clip"), self.factors[phase]
        assert salt is not None
        slot, stream = jax.tree.map(lambda x: x[phase], self.undrawn)
        epoch, place = jnp.divmod((stream.taken + step) * slot.size + slot.column, slot.members)
        order = salted(salt, _MINIBATCHES, stream.numbers, slot.group, epoch)
        return slot.first + shuffled(place, slot.members, order), self.factors[phase]


def minibatches(
    groups: list[list[int]], steps: tuple[int, ...], size: int, seed: int | None, stream: Streams
) -> Minibatches:
    """`groups` has, for each phase, how many members each of its tasks has.

    Every task gives up to `size` examples to every step, from its own stream of shuffled epochs,
    so a batch's weighted loss is an unbiased estimate of the phase's.
    """
    most = max(sum(min(size, count) for count in counts) for counts in groups)
    table = np.tile(np.array(Slots(0, 0, 1, 1, 0)), (len(groups), most, 1))
    factors = np.zeros((len(groups), most))
    places = np.zeros((0 if seed is None else rounded_up(sum(steps) + 1, 256), most), np.int32)
    starts = np.cumsum(steps) - np.array(steps)
    for phase, (counts, start, length) in enumerate(zip(groups, starts, steps, strict=True)):
        first = slot = 0
        for group, count in enumerate(counts):
            if not count:  # a buffer that is still empty
                continue
            taken = min(size, count)
            own = slice(slot, slot + taken)
            table[phase, own] = [Slots(group, first, count, taken, n) for n in range(taken)]
            factors[phase, own] = count / taken
            if seed is not None:
                number, skipped = (int(part[phase]) for part in stream)
                needed = (skipped + length) * taken
                epochs = np.tile(np.arange(count, dtype=np.int32), (needed // count + 1, 1))
                order = np.random.default_rng([seed, number, group]).permuted(epochs, axis=1)
                rows = order.ravel()[skipped * taken : needed].reshape(length, taken)
                places[start : start + length, own] = first + rows
            first, slot = first + count, slot + taken
    shared = jnp.asarray(factors), jnp.asarray(starts)
    if seed is not None:
        return Minibatches(jnp.asarray(places), *shared, None)
    undrawn = Slots(*np.moveaxis(table, -1, 0)), stream
    return Minibatches(None, *shared, jax.tree.map(jnp.asarray, undrawn))


class Subset(NamedTuple):
    """Members of a phase that are drawn from one task, whose `size` examples start at `first`.

    A task has one `order`, so that a shrinking buffer keeps examples that it had. The weights of
    one `group` in a phase have a fixed sum.
    """

    phase: ArrayLike
    places: ArrayLike
    first: ArrayLike
    size: ArrayLike
    order: ArrayLike
    group: ArrayLike
    is_kept: ArrayLike  # by a method, and not by the protocol


class Subsets(eqx.Module):
    """All the problem's `Subset`s, with an entry for each of their members."""

    entries: Subset
    shares: Float[Array, " example"] | None  # each example's weight, where tasks have their own

    @staticmethod
    def of(subsets: Sequence[Subset], shares: Array | None) -> "Subsets | None":
        if not subsets:
            return None
        groups = np.unique([(s.phase, s.group) for s in subsets], axis=0, return_inverse=True)[1]
        numbered = (s._replace(group=n) for s, n in zip(subsets, groups.ravel(), strict=True))
        columns = zip(*(np.broadcast_arrays(*subset) for subset in numbered), strict=True)
        return Subsets(Subset(*(jnp.asarray(np.concatenate(c)) for c in columns)), shares)

    def drawn(
        self, salt: Salt, members: Int[Array, "phase member"]
    ) -> tuple[Int[Array, "phase member"], Float[Array, "phase member"]]:
        """Return other members, and what multiplies their equal weights."""
        own, factors = self.entries, jnp.ones(members.shape)
        order = salted(salt, jnp.where(own.is_kept, _KEPT, _REPLAYED), own.order)
        rows = own.first + shuffled(members[own.phase, own.places] - own.first, own.size, order)
        if self.shares is not None:
            totals = jnp.zeros((2, len(rows))).at[0, own.group].add(self.shares[rows])
            total, count = totals.at[1, own.group].add(1)[:, own.group]
            shares = self.shares[rows] * count / jnp.where(total > 0, total, 1)
            factors = factors.at[own.phase, own.places].set(shares)
        return members.at[own.phase, own.places].set(rows), factors

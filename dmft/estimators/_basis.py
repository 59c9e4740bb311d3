"""An orthonormal basis that grows, within a fixed capacity, to span the vectors that it meets."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._arrays import Scalar, contract, divide
from .._loops import when

Vectors = Float[Array, "vector sample"]


_UNROLLED = 3


_MOST_COMPARED = 256  # rows, among which the strongest directions are found


class Growth(NamedTuple):
    """How a basis takes in a batch, once some vector has a remainder above `tolerance`.

    Attributes:
        room: the rank at which it stops for now.
        most: take only so many of the remainders' strongest directions, and not all the vectors.
    """

    tolerance: float
    room: Int[Array, ""] | None = None
    most: int | None = None


class Basis(eqx.Module):
    """Rows are orthonormal under the mean over samples; those past `rank` are 0.

    `truncated` is the largest remainder left out so far, relative to the RMS of its batch. Unless
    its `Growth` has a `room`, `rank` goes on counting past the capacity, so that exhaustion shows.
    """

    vectors: Float[Array, "capacity sample"]
    rank: Int[Array, ""]
    truncated: Scalar

    @staticmethod
    def empty(capacity: int, samples: int) -> "Basis":
        return Basis(jnp.zeros((capacity, samples)), jnp.zeros((), jnp.int32), jnp.zeros(()))

    @property
    def exhausted(self) -> Bool[Array, ""]:
        return self.rank > len(self.vectors)

    def coordinates(self, x: Vectors) -> Float[Array, "vector capacity"]:
        return contract("is,rs->ir", x, self.vectors) / x.shape[-1]

    def remainder(self, x: Vectors) -> Vectors:
        return x - contract("ir,rs->is", self.coordinates(x), self.vectors)

    def worst_remainder(self, x: Vectors, tolerance: float) -> Scalar:
        """Return the largest mean square of a row's remainder, over the mean square of x."""
        squares = jnp.mean(x**2, axis=1)
        if tolerance > 5e-3:  # Pythagoras is enough, and the step needs these coordinates anyway
            missed = squares - jnp.sum(self.coordinates(x) ** 2, axis=1)
        else:
            missed = jnp.mean(self.remainder(x) ** 2, axis=1)
        return jax.lax.stop_gradient(divide(missed.max(), jnp.mean(squares)))

    def is_lacking(self, worst: Scalar, growth: Growth) -> Bool[Array, ""]:
        return (worst > growth.tolerance**2) & (growth.room is None or self.rank < growth.room)

    def extension(self, x: Vectors, worst: Scalar, growth: Growth) -> "Extension":
        def extend() -> Extension:
            size = jax.lax.stop_gradient(jnp.mean(jnp.mean(x**2, axis=1)))
            # Half the tolerance, so that one costly extension serves many steps.
            least = (growth.tolerance / 2) ** 2 * size
            rest = self.remainder(_strongest(self.remainder(x), growth.most))
            new, kept, dropped = _orthonormalize(rest, least)
            left_out = divide(dropped, size)
            if growth.room is not None:
                fits = self.rank + jnp.cumsum(kept) <= growth.room
                kept, left_out = (
                    kept & fits,
                    jnp.where(fits[-1] & (len(rest) == len(x)), left_out, worst),
                )
            return Extension(new, kept, left_out)

        # Only the new rows pass through the branch: it would copy the whole basis.
        return when(self.is_lacking(worst, growth), extend, _no_extension(x, worst, growth))

    def extended(self, extension: "Extension") -> "Basis":
        new, kept, left = extension
        rows = jnp.where(kept, self.rank + jnp.cumsum(kept) - 1, len(self.vectors))
        vectors = self.vectors.at[rows].add(new, mode="drop")
        rank = self.rank + kept.sum(dtype=jnp.int32)
        return Basis(vectors, rank, jnp.maximum(self.truncated, jnp.sqrt(jnp.maximum(left, 0))))

    def grow(self, x: Vectors, growth: Growth) -> "Basis":
        """Only the choice of rows is hidden from autodiff, so a gradient is that of the value."""
        return self.extended(self.extension(x, self.worst_remainder(x, growth.tolerance), growth))


class Extension(NamedTuple):
    """New orthonormal rows, which of them count, and the relative square that is still left out."""

    vectors: Vectors
    kept: Bool[Array, " vector"]
    left_out: Scalar


def _no_extension(x: Vectors, worst: Scalar, growth: Growth) -> Extension:
    blank = jnp.zeros_like(x[: growth.most])
    return Extension(blank, jnp.zeros(len(blank), bool), worst)


def _strongest(rest: Vectors, count: int | None) -> Vectors:
    """Return the rows' leading principal components.

    Their weights are constants to autodiff, which could not follow close eigenvalues. The blocks
    make up for any basis, so that changes a gradient by no more than their own noise.
    """
    if count is None or len(rest) <= count:
        return rest
    rest = rest[:: -(-len(rest) // _MOST_COMPARED)]
    overlaps = jax.lax.stop_gradient(contract("is,js->ij", rest, rest))
    return contract("ik,is->ks", jnp.linalg.eigh(overlaps)[1][:, : -count - 1 : -1], rest)


def grow_all(bases: Sequence[Basis], xs: Sequence[Vectors], growth: Growth) -> tuple[Basis, ...]:
    """Grow each layer's basis. Many layers share one loop, which is then compiled only once."""
    pairs = list(zip(bases, xs, strict=True))
    if len(pairs) <= _UNROLLED or len({x.shape for x in xs}) > 1:
        return tuple(basis.grow(x, growth) for basis, x in pairs)
    worsts = [basis.worst_remainder(x, growth.tolerance) for basis, x in pairs]

    def extend() -> list[Extension]:
        stacked = jax.tree.map(
            lambda *parts: jnp.stack(parts), *zip(bases, xs, worsts, strict=True)
        )
        found = jax.lax.map(lambda layer: layer[0].extension(*layer[1:], growth=growth), stacked)
        return [jax.tree.map(operator.itemgetter(number), found) for number in range(len(pairs))]

    # Stacking copies the bases, so it happens only in the steps that extend one.
    needed = jnp.stack([b.is_lacking(w, growth) for b, w in zip(bases, worsts, strict=True)]).any()
    idle = [_no_extension(x, worst, growth) for x, worst in zip(xs, worsts, strict=True)]
    extensions = when(needed, extend, idle)
    return tuple(map(Basis.extended, bases, extensions))


def _orthonormalize(rest: Vectors, least: Scalar) -> tuple[Vectors, Bool[Array, " vector"], Scalar]:
    """Gram-Schmidt on the rows whose mean square stays above `least`; the others become 0."""
    samples = rest.shape[1]

    def take(done: Vectors, item: tuple[Array, Array]) -> tuple[Vectors, Any]:
        index, row = item
        for _ in range(2):
            row -= contract("i,is->s", contract("is,s->i", done, row) / samples, done)
        square = jnp.mean(row**2)
        kept = square > least
        unit = jnp.where(kept, row * jax.lax.rsqrt(jnp.where(kept, square, 1)), 0)
        return done.at[index].set(unit), (kept, jnp.where(kept, 0, square))

    rows = jnp.arange(len(rest)), rest
    new, (kept, dropped) = jax.lax.scan(take, jnp.zeros_like(rest), rows)
    return new, kept, jax.lax.stop_gradient(dropped.max())

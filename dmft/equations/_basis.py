"""An orthonormal basis that grows, within a fixed capacity, to span the vectors that it meets."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..problem._arrays import Scalar, contract, divide

Vectors = Float[Array, "vector sample"]


class Basis(eqx.Module):
    """Rows are orthonormal under the mean over samples; those past `rank` are 0.

    `truncated` is the largest remainder left out so far, relative to the RMS of its batch.
    `rank` goes on counting past the capacity, which is how exhaustion shows.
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

    def grow(self, x: Vectors, tolerance: float) -> "Basis":
        """Take in the rows of x, once one of them has a remainder above `tolerance`.

        Only the choice of rows is hidden from autodiff, so a gradient is that of the value.
        """
        squares = jax.lax.stop_gradient(jnp.mean(x**2, axis=1))
        size = jnp.mean(squares)
        if tolerance > 5e-3:  # Pythagoras is enough, and the step needs these coordinates anyway
            missed = squares - jnp.sum(self.coordinates(x) ** 2, axis=1)
        else:
            missed = jnp.mean(self.remainder(x) ** 2, axis=1)
        worst = divide(jax.lax.stop_gradient(missed.max()), size)

        def extend() -> tuple[Array, Array, Array]:
            # Half the tolerance, so that one costly extension serves many steps.
            least = (tolerance / 2) ** 2 * size
            new, kept, dropped = _orthonormalize(self.remainder(self.remainder(x)), least)
            return new, kept, divide(dropped, size)

        # Only the new rows pass through the branch: it would copy the whole basis.
        new, kept, left = jax.lax.cond(
            worst > tolerance**2,
            extend,
            lambda: (jnp.zeros_like(x), jnp.zeros(len(x), bool), worst),
        )
        rows = jnp.where(kept, self.rank + jnp.cumsum(kept) - 1, len(self.vectors))
        vectors = self.vectors.at[rows].add(new, mode="drop")
        rank = self.rank + kept.sum(dtype=jnp.int32)
        return Basis(vectors, rank, jnp.maximum(self.truncated, jnp.sqrt(jnp.maximum(left, 0))))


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

"""A matrix between hidden layers of the limit, at a cost that is linear in the neurons.

Its learned part is û = Σ_t φ(t)ᵀ g(t), with the rates and the error signals folded into g. Each φ
is split along an orthonormal basis U, into its coordinates c and a remainder r:

    x û ≈ ⟨x, U⟩ A + x R          A = Σ_t cᵀ g          R = the diagonal blocks of Σ_t rᵀ g

A is exact. A block of n neurons estimates the overlap of x and r from those n alone. That is
unbiased, and its noise is small because r is. So no basis is wrong, and none can run out: a poor
one costs only a bias of order r² / n. Under a rule that acts on each entry, such as Adam, r is all
of φ. Each entry that is kept then follows its true path, and the blocks sample the sum over them.
"""

import abc
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arrays import Scalar, contract, product
from ..networks._layout import Site
from ._basis import Basis
from ._estimator import Estimator, Field
from ._matrices import Matrix

Rows = Float[Array, "row fan_in"]


class Sampled(Estimator):
    """θ₀ as a fast `matrix`. A subclass holds a part of û.

    Where two share a site, the second has no `matrix`, and both have the same `basis`.
    """

    matrix: Matrix | None
    basis: Basis
    site: Site = eqx.field(static=True)
    neurons: int = eqx.field(static=True)  # of the result

    @abc.abstractmethod
    def _apply(self, learned: Array, x: Rows) -> Float[Array, "row neuron"]:
        """Return x û over the fan-in, which is of order 1."""

    @abc.abstractmethod
    def _increment(self, x: Rows, gradient: Float[Array, "row neuron"]) -> Array: ...

    @property
    def fan_in(self) -> int:
        return self.basis.vectors.shape[1]

    @property
    def _base_fan_in(self) -> int:
        return self.site.taps * self.site.inputs

    def rows(self, x: Field) -> Rows:
        """Return what each result reads: for a convolution, a patch."""
        convolution = self.site.convolution
        return (x if convolution is None else convolution.patches(x)).reshape(-1, self.fan_in)

    def _shaped(self, rows: Float[Array, "row neuron"], x: Field) -> Field:
        positions = x.shape[1:-1] if self.site.convolution is None else self.site.positions
        return rows.reshape(-1, *positions, self.neurons)

    def initial(self, x: Field) -> Field:
        if self.matrix is None:
            return jnp.zeros(())
        gain = self.scale * self.init * self._base_fan_in**0.5
        return self._shaped(gain * self.matrix.apply(self.rows(x)), x)

    def learned(self, learned: Array, x: Field) -> Field:
        return self._shaped(self.scale * self._base_fan_in * self._apply(learned, self.rows(x)), x)

    def transpose(self, learned: Array, x: Field, richness: Scalar, gradient: Field) -> Field:
        g, apply = gradient.reshape(-1, self.neurons), functools.partial(self._apply, learned)
        back = richness * self._base_fan_in * jax.linear_transpose(apply, self.rows(x))(g)[0]
        if self.matrix is not None:  # JAX would transpose a real FFT into a complex one
            back += self.init * self._base_fan_in**0.5 * self.matrix.transpose(g)
        return jax.linear_transpose(self.rows, x)(self.scale * back)[0]

    def increment(self, x: Field, gradient: Field) -> Array:
        return self._increment(self.rows(x), self.scale * gradient.reshape(-1, self.neurons))


class LowRank(Sampled):
    """A, [direction, neuron]. It holds the time integral of g whole, so g needs no basis."""

    def zeros(self) -> Array:
        return jnp.zeros((len(self.basis.vectors), self.neurons))

    def _apply(self, learned: Array, x: Rows) -> Float[Array, "row neuron"]:
        return product("ir,rs->is", self.basis.coordinates(x), learned)

    def _increment(self, x: Rows, gradient: Float[Array, "row neuron"]) -> Array:
        return product("ir,is->rs", self.basis.coordinates(x), gradient)

    @property
    def measure(self) -> float:
        return self._base_fan_in * self.site.size / self.neurons


class Blocks(Sampled):
    """R, as its `count` blocks one above another. A single block is the dense û."""

    count: int = eqx.field(static=True)

    def _by_block(self, x: Rows, taps: int) -> Float[Array, "block row entry"]:
        """A block has the same channels at every position of a patch.

        With the blocks first, XLA's products on a CPU are four times as fast.
        """
        x = x.reshape(len(x), taps, self.count, -1)
        return jnp.moveaxis(x, 2, 0).reshape(self.count, len(x), -1)

    def zeros(self) -> Array:
        return jnp.zeros((self.fan_in, self.neurons // self.count))

    def entries(self) -> Array:
        assert self.matrix is not None and self.count == 1
        whole = self.matrix.apply(jnp.eye(self.fan_in))
        return self.init * self.fan_in * self._base_fan_in**-0.5 * whole

    def _apply(self, learned: Array, x: Rows) -> Float[Array, "row neuron"]:
        blocks = learned.reshape(self.count, -1, learned.shape[1])
        products = product("bik,bkn->bin", self._by_block(x, self.site.taps), blocks)
        return products.swapaxes(0, 1).reshape(len(x), -1) / blocks.shape[1]

    def _increment(self, x: Rows, gradient: Float[Array, "row neuron"]) -> Array:
        rest = self.basis.remainder(x) if len(self.basis.vectors) else x
        pair = self._by_block(rest, self.site.taps), self._by_block(gradient, 1)
        return product("bik,bin->bkn", *pair).reshape(self.fan_in, -1)

    @property
    def measure(self) -> float:
        return self._base_fan_in * self.site.size * self.count / (self.neurons * self.fan_in)


def as_dense(blocks: Float[Array, "fan_in neuron_in_block"], taps: int, neurons: int) -> Array:
    """Return the matrix that acts as these blocks do."""
    count = neurons // blocks.shape[1]
    blocks = count * blocks.reshape(count, taps, -1, blocks.shape[1])
    return contract("btkn,ab->takbn", blocks, jnp.eye(count)).reshape(-1, neurons)

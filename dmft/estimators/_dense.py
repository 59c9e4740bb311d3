"""Arrays that are held entry by entry. With these alone, a population is a real network.

`widening` is the width over the network's base width, which is m in μP's tables.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arrays import Outputs, Scalar, product
from ..networks._convolutions import Convolution
from ._estimator import Estimator, Field


class Dense(Estimator):
    """A matrix or a filter, [fan in, neuron].

    Between hidden layers its weights are θ₀/√m + γ û/m, since an update is correlated with the
    features that it acts on and the initial weights are not. Next to the data, m is 1.
    """

    values: Float[Array, "fan_in neuron"]
    widening: float = eqx.field(static=True)
    fan_widening: float = eqx.field(static=True, default=1.0)
    convolution: Convolution | None = eqx.field(static=True, default=None)

    def _product(self, x: Field, matrix: Float[Array, "fan_in neuron"]) -> Field:
        scale = self.scale / self.fan_widening
        if self.convolution is None:
            return scale * product("...i,in->...n", x, matrix)
        return scale * self.convolution.convolve(x, matrix)

    def zeros(self) -> Array:
        return jnp.zeros_like(self.values)

    def entries(self) -> Array:
        return self.init * self.fan_widening**0.5 * self.values

    def initial(self, x: Field) -> Field:
        return self.init * self.fan_widening**0.5 * self._product(x, self.values)

    def learned(self, learned: Array, x: Field) -> Field:
        return self._product(x, learned)

    def present(self, learned: Array, x: Field, richness: Scalar) -> Field:
        return self._product(x, self.entries() + richness * learned)

    def increment(self, x: Field, gradient: Field) -> Array:
        if self.convolution is None:
            return product("...i,...n->in", self.scale * x, gradient)
        convolve = functools.partial(self.convolution.convolve, x)
        return self.scale * jax.linear_transpose(convolve, self.values)(gradient)[0]

    @property
    def measure(self) -> float:
        return 1 / (self.widening * self.fan_widening)


class Bias(Estimator):
    """A number for each neuron, or for each output. It ignores x."""

    values: Float[Array, " neuron"]
    widening: float = eqx.field(static=True)

    def zeros(self) -> Array:
        return jnp.zeros_like(self.values)

    def entries(self) -> Array:
        return self.init * self.values

    def initial(self, x: Field) -> Field:
        return self.scale * self.entries()

    def learned(self, learned: Array, x: Field) -> Field:
        return self.scale * learned

    def increment(self, x: Field, gradient: Field) -> Array:
        # On a CPU a product sums over the leading axis several times as fast as `sum` does.
        flat = gradient.reshape(-1, gradient.shape[-1])
        return product("i,in->n", jnp.full(len(flat), self.scale), flat)

    @property
    def measure(self) -> float:
        return 1 / self.widening


class Readout(Estimator):
    """The weights (θ₀ + γ û)/m from the last layer to the outputs, [neuron, output × position]."""

    values: Float[Array, "neuron output*position"]
    widening: float = eqx.field(static=True)

    def _by_position(self, weights: Array, x: Field) -> Float[Array, "position*neuron output"]:
        neurons, positions = len(weights), x[0].size // len(weights)
        return jnp.moveaxis(weights.reshape(neurons, -1, positions), 2, 0).reshape(x[0].size, -1)

    def _product(self, x: Field, weights: Array) -> Outputs:
        total = product("is,sc->ic", x.reshape(len(x), -1), self._by_position(weights, x))
        return self.scale / self.widening * total

    def zeros(self) -> Array:
        return jnp.zeros_like(self.values)

    def entries(self) -> Array:
        return self.init * self.values

    def initial(self, x: Field) -> Outputs:
        return self.init * self._product(x, self.values)

    def learned(self, learned: Array, x: Field) -> Outputs:
        return self._product(x, learned)

    def present(self, learned: Array, x: Field, richness: Scalar) -> Outputs:
        return self._product(x, self.entries() + richness * learned)

    def transpose(self, learned: Array, x: Field, richness: Scalar, gradient: Outputs) -> Field:
        """It leaves out the 1/m, so that every layer's gradient is of order 1."""
        signal = self.scale * gradient
        weights = self._by_position(self.entries() + richness * learned, x)
        # With one output, a product fuses with its neighbours, unlike a contraction.
        back = (
            signal * weights.T if weights.shape[1] == 1 else product("ic,sc->is", signal, weights)
        )
        return jnp.broadcast_to(back.reshape(len(back), *x.shape[1:]), x.shape)

    def increment(self, x: Field, gradient: Outputs) -> Array:
        found = product("ipn,ic->ncp", x.reshape(len(x), -1, x.shape[-1]), self.scale * gradient)
        return found.reshape(self.values.shape)

    @property
    def measure(self) -> float:
        return 1 / self.widening


class Projection(Readout):
    """A readout that all positions share, [output, neuron]. It may be a first layer's matrix."""

    def _product(self, x: Field, weights: Array) -> Outputs:
        return self.scale / self.widening * product("...n,cn->...c", x, weights)

    def transpose(self, learned: Array, x: Field, richness: Scalar, gradient: Outputs) -> Field:
        return product("...c,cn->...n", self.scale * gradient, self.entries() + richness * learned)

    def increment(self, x: Field, gradient: Outputs) -> Array:
        return product("...c,...n->cn", self.scale * gradient, x)

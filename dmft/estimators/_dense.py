"""Arrays that are held entry by entry. With these alone, a population is a real network.

`widening` is the width over the network's base width, which is m in μP's tables.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arrays import Outputs, Scalar, contract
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
            return scale * contract("...i,in->...n", x, matrix)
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
            return contract("...i,...n->in", self.scale * x, gradient)
        product = functools.partial(self.convolution.convolve, x)
        return self.scale * jax.linear_transpose(product, self.values)(gradient)[0]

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
        return contract("i,in->n", jnp.full(len(flat), self.scale), flat)

    @property
    def measure(self) -> float:
        return 1 / self.widening


class Readout(Estimator):
    """The weights (θ₀ + γ û)/m from the last layer to the outputs, [neuron, output × position]."""

    values: Float[Array, "output position neuron"]
    widening: float = eqx.field(static=True)

    def _by_output(self, learned: Array) -> Float[Array, "output position neuron"]:
        return learned.T.reshape(self.values.shape)

    def _as_learned(self, by_output: Array) -> Float[Array, "neuron output*position"]:
        return by_output.reshape(-1, self.values.shape[-1]).T

    def _product(self, x: Field, weights: Float[Array, "output position neuron"]) -> Outputs:
        total = contract("is,cs->ic", x.reshape(len(x), -1), weights.reshape(len(weights), -1))
        return self.scale / self.widening * total

    def zeros(self) -> Array:
        return jnp.zeros_like(self.entries())

    def entries(self) -> Array:
        return self._as_learned(self.init * self.values)

    def weights(self, learned: Array, richness: Scalar) -> Float[Array, "output position neuron"]:
        return self.init * self.values + richness * self._by_output(learned)

    def initial(self, x: Field) -> Outputs:
        return self.init * self._product(x, self.values)

    def learned(self, learned: Array, x: Field) -> Outputs:
        return self._product(x, self._by_output(learned))

    def present(self, learned: Array, x: Field, richness: Scalar) -> Outputs:
        return self._product(x, self.weights(learned, richness))

    def transpose(self, learned: Array, x: Field, richness: Scalar, gradient: Outputs) -> Field:
        """It leaves out the 1/m, so that every layer's gradient is of order 1."""
        signal, weights = self.scale * gradient, self.weights(learned, richness)
        weights = weights.reshape(len(weights), -1)
        # With one output, a product fuses with its neighbours, unlike a contraction.
        back = signal * weights if len(weights) == 1 else contract("ic,cs->is", signal, weights)
        return jnp.broadcast_to(back.reshape(len(back), *x.shape[1:]), x.shape)

    def increment(self, x: Field, gradient: Outputs) -> Array:
        return self._as_learned(contract("ic,is->cs", self.scale * gradient, x.reshape(len(x), -1)))

    @property
    def measure(self) -> float:
        return 1 / self.widening

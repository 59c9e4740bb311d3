"""The operations that a network is written in. Every network with a μP limit is made of them."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax.scipy.special import erf, erfinv
from jaxtyping import Array, ArrayLike, Float

from ._activations import Activation, Elementwise, as_activation
from ._convolutions import Convolution

# An array [example, ..., neuron], in a form that only its interpreter knows.
Vector: TypeAlias = Any

TRUNCATED_STD = 0.8796256610342398  # of a standard normal that is cut off at ±2


def _orthogonal(draws: Float[Array, "row column"]) -> Float[Array, "row column"]:
    if draws.shape[0] < draws.shape[1]:
        return _orthogonal(draws.T).T
    q, r = jnp.linalg.qr(draws)
    return q * jnp.sign(jnp.diag(r)) * len(draws) ** 0.5  # the signs make it uniform


# From standard normals to each law at unit variance. Those of single entries map quantiles to
# quantiles, so that quasi-random draws stay evenly spread.
LAWS: dict[str, Callable[[Array], Array]] = dict(
    normal=lambda draws: draws,
    uniform=lambda draws: 3**0.5 * erf(draws * 0.5**0.5),
    truncated=lambda draws: 2**0.5 * erfinv(erf(2**0.5) * erf(draws * 0.5**0.5)) / TRUNCATED_STD,
    constant=jnp.ones_like,
    orthogonal=_orthogonal,
)


class Weights(NamedTuple):
    """One array of a network. Where the defaults serve, its name alone may stand for it.

    Attributes:
        name: its key among the parameters. To use a name twice is to share the array.
        scale: multiplies it, and so also sets how fast it learns.
        init: the standard deviation of its initial entries, or their value if they are constant.
        law: "normal", "uniform", "truncated" (a normal within ±2), "orthogonal" or "constant". For
            any array but a hidden matrix, it may be a function of standard normals.
    """

    name: str
    scale: ArrayLike = 1.0
    init: ArrayLike = 1.0
    law: str | Callable[[Array], Array] = "normal"


class Product(NamedTuple):
    """A call of one of the operations that have weights."""

    kind: str
    weights: Weights | str
    bias: Weights | str | None = None
    size: int | None = 1
    convolution: Convolution | None = None


class Operations(abc.ABC):
    """What `Network.forward` is given to compute with.

    Hidden vectors have the axes [example, ..., neuron], where those in the middle are positions,
    such as pixels or tokens. Only these operations can act on them. That is how one function
    serves every width and the limit, without knowing which it is run at.
    """

    def input(
        self,
        weights: Weights | str,
        x: Float[Array, "example ... input"],
        *,
        bias: Weights | str | None = None,
        size: int = 1,
        convolution: Convolution | None = None,
    ) -> Vector:
        """Return x W / √inputs + b: a vector of `size` × width neurons, from an array of data."""
        return self._product(Product("input", weights, bias, size, convolution), x)

    def hidden(
        self,
        weights: Weights | str,
        x: Vector,
        *,
        bias: Weights | str | None = None,
        size: int = 1,
        convolution: Convolution | None = None,
    ) -> Vector:
        """Return x W / √fan-in + b: a vector of `size` × width neurons, from another vector."""
        return self._product(Product("hidden", weights, bias, size, convolution), x)

    def readout(
        self, weights: Weights | str, x: Vector, *, bias: Weights | str | None = None
    ) -> Any:
        """Return the outputs, for `forward` to return. Each position has weights of its own."""
        return self._product(Product("readout", weights, bias), x)

    def project(
        self,
        weights: Weights | str,
        x: Vector,
        *,
        bias: Weights | str | None = None,
        size: int | None = None,
    ) -> Vector:
        """Return `size` outputs at each position, through weights that the positions share.

        `forward` may return this, or any `pointwise` function of several. By default it gives all
        the outputs. With the `Weights` of an `input`, it is that matrix transposed.
        """
        return self._product(Product("projection", weights, bias, size), x)

    def vector(self, weights: Weights | str, like: Vector) -> Vector:
        """Return a learned number for each neuron of `like`, such as a normalisation's gain."""
        return self._product(Product("vector", weights), like)

    def activate(
        self, activation: str | Elementwise, h: Vector, pool: Callable[[Array], Array] | None = None
    ) -> Vector:
        """Return the features φ(h), pooled over positions if `pool` is given.

        Each call ends a hidden layer, as records and `layer_rates` count them.
        """
        if not isinstance(activation, Activation):
            is_named = isinstance(activation, str)
            activation = as_activation(activation) if is_named else Activation(activation, "custom")  # type: ignore[arg-type]
        return self._activate(activation, h, pool)

    @abc.abstractmethod
    def pointwise(self, function: Callable[..., Array], *vectors: Vector) -> Vector:
        """Apply a JAX function to the vectors' arrays.

        It must treat each example by itself, and each neuron or group of neurons by itself and
        alike. It may mix positions, and may take means over the neurons.
        """

    def linear(self, function: Callable[..., Array], *vectors: Vector) -> Vector:
        """As `pointwise`, and cheaper, for a linear function such as a sum or a slice."""
        return self.pointwise(function, *vectors)

    def mean(self, x: Vector) -> Vector:
        """Return the mean over neurons, which `pointwise` broadcasts against any vector."""
        return self.linear(lambda x: x.mean(axis=-1, keepdims=True), x)

    @abc.abstractmethod
    def batch_mean(self, x: Vector) -> Vector:
        """Return each neuron's mean over examples and positions, as batch norm needs.

        In training it is over the batch, and at a record over the last examples that were trained.
        """

    @abc.abstractmethod
    def noise(self, function: Callable[[Array, Array], Array], x: Vector) -> Vector:
        """Return `function(x, u)` in training, with each u fresh and uniform on [0, 1); else x."""

    def dropout(self, x: Vector, rate: ArrayLike) -> Vector:
        """In training, set this share of the entries to 0, and scale the others up to match."""
        return self.noise(lambda x, u: jnp.where(u < rate, 0, x / (1 - rate)), x)

    @abc.abstractmethod
    def _product(self, product: Product, x: Vector) -> Vector: ...

    @abc.abstractmethod
    def _activate(
        self, activation: Activation, h: Vector, pool: Callable[[Array], Array] | None
    ) -> Vector: ...

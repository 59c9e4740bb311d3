"""How a layer is fed, and what it learns. All that is learned is in units of γ."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..problem._arrays import Scalar, contract
from ._basis import Basis

Field = Float[Array, "example sample"]
Backward = Float[Array, "*output example sample"]


class Activations(eqx.Module):
    """One layer's neurons on a batch: h, φ(h), φ′(h), q = (φ(h) − φ(h₀)) / γ, and its branch."""

    preactivation: Field
    features: Field
    slope: Field
    change: Field
    branch: Field


class InputCoupling(eqx.Module):
    """The first layer's shift (h − h₀) / γ = offset + left · learned.

    It learns either weights, with x on both sides, or a_ν = Σ_t η g_ν Δ_ν for each example, with
    Kˣ on the left. `offset` is then the fixed part that examples outside the batch contribute.
    """

    left: Float[Array, "example carried"]
    right: Float[Array, "example carried"] | None = None
    offset: Field | None = None

    def forward(self, learned: Float[Array, "carried sample"]) -> Field:
        shift = contract("ik,ks->is", self.left, learned)
        return shift if self.offset is None else shift + self.offset

    def increment(self, gradient: Field) -> Float[Array, "carried sample"]:
        return gradient if self.right is None else contract("ik,is->ks", self.right, gradient)


class Coupling(eqx.Module):
    """The weights W₀ + γ M between two hidden layers, scale included."""

    @abc.abstractmethod
    def initial(self, features: Field) -> Field:
        """Return W₀ φ₀, the field that the untrained features below give."""

    @abc.abstractmethod
    def forward(self, learned: Array, below: Activations) -> Field:
        """Return W₀ q + M φ, by which the field has moved, in units of γ."""

    @abc.abstractmethod
    def backward(
        self, learned: Array, gradient: Backward, below: Activations, richness: Scalar
    ) -> Array:
        """Return (W₀ + γ M)ᵀ g, the gradient sent back to the layer below."""

    @abc.abstractmethod
    def increment(self, gradient: Field, below: Activations) -> Array:
        """Return the rate of learning dM/dt = Σ_ν g_ν Δ_ν φ_νᵀ / S, given g Δ."""

    @abc.abstractmethod
    def shrunk(self, retained: Scalar) -> "Coupling":
        """Return the coupling whose initial weights have decayed to the share `retained`."""


class Matrix(eqx.Module):
    """An initial weight matrix, known only by its action on rows of neurons."""

    @abc.abstractmethod
    def apply(self, x: Field) -> Field: ...

    @abc.abstractmethod
    def transpose(self, g: Backward) -> Backward: ...


class Circulant(Matrix):
    """diag(signs) · circulant · diag(signs), whose singular values are a Gaussian matrix's.

    As S grows, training cannot tell it from a Gaussian matrix: both are free of everything that
    acts neuron by neuron, and have one spectrum. It costs S log S to apply, and S to store.
    """

    signs_in: Float[Array, " sample"]
    spectrum: Float[Array, "2 frequency"]  # real and imaginary parts: diffrax distrusts complex
    signs_out: Float[Array, " sample"]

    def apply(self, x: Field) -> Field:
        return self.signs_out * _convolve(jax.lax.complex(*self.spectrum), self.signs_in * x)

    def transpose(self, g: Backward) -> Backward:
        return self.signs_in * _convolve(jax.lax.complex(*self.spectrum).conj(), self.signs_out * g)


def _convolve(spectrum: Array, x: Array) -> Array:
    result = jnp.fft.irfft(spectrum * jnp.fft.rfft(x), x.shape[-1])
    # XLA's CPU FFT fails on the column-major layout that a later SVD or the like would give it.
    return jax.lax.optimization_barrier(result.ravel()).reshape(result.shape)


class Conditioned(Matrix):
    """A matrix with new images for some orthonormal `directions`, and `base`'s for all others.

    A Gaussian matrix's images of them are independent standard normals. So it keeps its law when
    they are replaced by others, which can be spread evenly.
    """

    base: Matrix
    directions: Float[Array, "direction sample"]
    corrections: Float[Array, "direction sample"]  # the new images, less `base`'s

    def apply(self, x: Field) -> Field:
        return self.base.apply(x) + _through(x, self.directions, self.corrections)

    def transpose(self, g: Backward) -> Backward:
        return self.base.transpose(g) + _through(g, self.corrections, self.directions)


def _through(x: Array, inward: Array, outward: Array) -> Array:
    return contract("...k,ks->...s", contract("...s,ks->...k", x, inward) / x.shape[-1], outward)


class SampledCoupling(Coupling):
    """W₀ as a matrix, and M = learnedᵀ U / S on the basis U of the features that it has met.

    Only the time integral of the backward signal moves anything, and `learned` holds that
    integral exactly, so the backward signal needs no basis. With no `basis`, U is √S I, and
    `learned` is a dense S × S matrix.
    """

    matrix: Matrix
    basis: Basis | None
    scale: Scalar
    init: Scalar

    def initial(self, features: Field) -> Field:
        return self.scale * self.init * self.matrix.apply(features)

    def forward(self, learned: Float[Array, "rank sample"], below: Activations) -> Field:
        grown = contract("ir,rs->is", self._coordinates(below.features), learned)
        return self.initial(below.change) + self.scale * grown

    def backward(
        self, learned: Array, gradient: Backward, below: Activations, richness: Scalar
    ) -> Array:
        samples = gradient.shape[-1]
        grown = contract("...s,rs->...r", gradient, learned) / samples
        if self.basis is None:
            grown *= samples**0.5
        else:
            grown = contract("...r,rs->...s", grown, self.basis.vectors)
        return self.scale * (self.init * self.matrix.transpose(gradient) + richness * grown)

    def increment(self, gradient: Field, below: Activations) -> Float[Array, "rank sample"]:
        return contract("ir,is->rs", self.scale * self._coordinates(below.features), gradient)

    def shrunk(self, retained: Scalar) -> Coupling:
        return SampledCoupling(self.matrix, self.basis, self.scale, retained * self.init)

    def _coordinates(self, features: Field) -> Float[Array, "example rank"]:
        if self.basis is None:
            return features * features.shape[-1] ** -0.5
        return self.basis.coordinates(features)


class KernelMemory(Coupling):
    """One step's view of a coupling that is known only through two-time kernels.

    Its fields already hold the Gaussian noise and the sum over the past. What is left is the
    equal-time response, through which the backward field depends on the present features.
    """

    initial_field: Field
    forward_field: Field
    backward_field: Backward
    equal_time: Float[Array, "output example"]

    def initial(self, features: Field) -> Field:
        return self.initial_field

    def forward(self, learned: Array, below: Activations) -> Field:
        return self.forward_field

    def backward(
        self, learned: Array, gradient: Backward, below: Activations, richness: Scalar
    ) -> Array:
        return self.backward_field + self.equal_time[..., None] * below.features

    def increment(self, gradient: Field, below: Activations) -> Array:
        return jnp.zeros((0, gradient.shape[-1]))

    def shrunk(self, retained: Scalar) -> Coupling:
        return self  # its fields hold α already

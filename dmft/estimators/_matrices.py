"""Stand-ins for a large Gaussian matrix, whose entries have a variance of 1 / neurons."""

import abc
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._arrays import contract
from ._estimator import Field


class Matrix(eqx.Module):
    """An initial weight matrix, known only by its action on rows of neurons."""

    @abc.abstractmethod
    def apply(self, x: Field) -> Field: ...

    @abc.abstractmethod
    def transpose(self, g: Field) -> Field: ...


class Circulant(Matrix):
    """diag(signs) · circulant · diag(signs), whose singular values are a Gaussian matrix's.

    As S grows, training cannot tell it from a Gaussian matrix: both are free of everything that
    acts neuron by neuron, and have one spectrum. It costs S log S to apply, and S to store.
    """

    signs_in: Float[Array, " sample"]
    spectrum: Float[Array, "2 frequency"]  # real and imaginary parts: diffrax distrusts complex
    signs_out: Float[Array, " sample"]

    @property
    def _spectrum(self) -> Array:
        return jax.lax.complex(self.spectrum[..., 0, :], self.spectrum[..., 1, :])

    def apply(self, x: Field) -> Field:
        return self.signs_out * _convolve(self._spectrum, self.signs_in * x)

    def transpose(self, g: Field) -> Field:
        return self.signs_in * _convolve(self._spectrum.conj(), self.signs_out * g)


def _convolve(spectrum: Array, x: Array) -> Array:
    result = jnp.fft.irfft(spectrum * jnp.fft.rfft(x), x.shape[-1])
    # XLA's CPU FFT fails on the column-major layout that a later SVD or the like would give it.
    return jax.lax.optimization_barrier(result.ravel()).reshape(result.shape)


class Rectangular(Matrix):
    """Rows and columns of a square matrix, chosen at random.

    Any part of a Gaussian matrix is Gaussian. A circulant's is like one only if that part is
    scattered, which also frees it from patterns along the neurons, such as gates or heads.

    Attributes:
        inward, outward: a permutation of the square's neurons on each side, and its inverse.
    """

    square: Circulant
    inward: Int[Array, "2 side"]
    outward: Int[Array, "2 side"]
    shape: tuple[int, int] = eqx.field(static=True)

    def apply(self, x: Field) -> Field:
        return self._through(self.square.apply, x, self.inward[0], self.outward[1, : self.shape[1]])

    def transpose(self, g: Field) -> Field:
        kept = self.inward[1, : self.shape[0]]
        return self._through(self.square.transpose, g, self.outward[0], kept)

    def _through(
        self, square: Callable[[Field], Field], x: Field, order: Array, kept: Array
    ) -> Field:
        padded = jnp.pad(x, ((0, 0), (0, len(order) - x.shape[1])))
        result = square(padded.at[:, order].get(mode="promise_in_bounds", unique_indices=True))
        chosen = result.at[:, kept].get(mode="promise_in_bounds", unique_indices=True)
        return (len(order) / self.shape[0]) ** 0.5 * chosen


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

    def transpose(self, g: Field) -> Field:
        return self.base.transpose(g) + _through(g, self.corrections, self.directions)


def _through(x: Array, inward: Array, outward: Array) -> Array:
    return contract("...k,ks->...s", contract("...s,ks->...k", x, inward) / x.shape[-1], outward)

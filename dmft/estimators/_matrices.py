"""Stand-ins for a large Gaussian matrix, whose entries have a variance of 1 / neurons."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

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


class Tiled(Matrix):
    """A rectangular matrix, as a grid [fan in, fan out] of independent square ones."""

    tiles: Circulant

    def apply(self, x: Field) -> Field:
        count, _, side = self.tiles.signs_in.shape
        return (
            self.tiles.apply(x.reshape(-1, count, 1, side)).sum(1).reshape(len(x), -1) * count**-0.5
        )

    def transpose(self, g: Field) -> Field:
        count, _, side = self.tiles.signs_in.shape
        parts = self.tiles.transpose(g.reshape(len(g), 1, -1, side))
        return parts.sum(axis=2).reshape(len(g), -1) * count**-0.5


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

"""A matrix between hidden layers of the limit, which is never formed."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._arrays import Scalar, contract
from ._basis import Basis
from ._estimator import Estimator, Field
from ._matrices import Matrix


class Sampled(Estimator):
    """θ₀ as a fast `matrix`, and û = Uᵀ `learned` on the basis U of the features that it has met.

    Only the time integral of the backward signal moves anything, and `learned` holds that
    integral exactly, so the backward signal needs no basis. With no `basis`, `learned` is û.

    Attributes:
        size: the neurons on each side at the base width.
    """

    matrix: Matrix
    basis: Basis | None
    size: int = eqx.field(static=True)
    samples: int = eqx.field(static=True)

    def zeros(self) -> Array:
        rows = self.samples if self.basis is None else len(self.basis.vectors)
        return jnp.zeros((rows, self.samples))

    def entries(self) -> Array:
        return self.init * self.samples * self.size**-0.5 * self.matrix.apply(jnp.eye(self.samples))

    def initial(self, x: Field) -> Field:
        return self.scale * self.init * self.size**0.5 * self.matrix.apply(x)

    def learned(self, learned: Array, x: Field) -> Field:
        along = x / self.samples if self.basis is None else self.basis.coordinates(x)
        return self.scale * self.size * contract("ir,rs->is", along, learned)

    def transpose(self, learned: Array, x: Field, richness: Scalar, gradient: Field) -> Field:
        grown = contract("is,rs->ir", gradient, learned) * (self.size / self.samples)
        grown = grown if self.basis is None else contract("ir,rs->is", grown, self.basis.vectors)
        initial = self.init * self.size**0.5 * self.matrix.transpose(gradient)
        return self.scale * (initial + richness * grown)

    def increment(self, x: Field, gradient: Field) -> Array:
        along = x if self.basis is None else self.basis.coordinates(x)
        return contract("ir,is->rs", self.scale * along, gradient)

    @property
    def measure(self) -> float:
        return self.size**2 / (self.samples * (self.samples if self.basis is None else 1))

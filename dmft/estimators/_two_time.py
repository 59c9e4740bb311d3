"""A hidden matrix that is known only through two-time kernels and responses."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._arrays import Scalar
from ._estimator import Estimator, Field


class KernelMemory(Estimator):
    """One step's view of it. No matrix is left, so the layers on its two sides are independent.

    The fields already hold the Gaussian noise, the sums over the past, the scale and the decay.
    What remains is the equal-time response, through which the backward field feels the present
    features. The backward field is one for each output, until `for_output` picks one.
    """

    initial_field: Field
    forward_field: Field
    backward_field: Float[Array, "*output example neuron"]
    equal_time: Float[Array, "*output example"]

    def zeros(self) -> Array:
        return jnp.zeros(0)

    def initial(self, x: Field) -> Field:
        return self.initial_field

    def learned(self, learned: Array, x: Field) -> Field:
        return self.forward_field

    def change(self, learned: Array, x: Field, moved: Field) -> Field:
        return self.forward_field

    def transpose(self, learned: Array, x: Field, richness: Scalar, gradient: Field) -> Field:
        return self.backward_field + self.equal_time[:, None] * x

    def increment(self, x: Field, gradient: Field) -> Array:
        return self.zeros()

    def for_output(self, output: Int[Array, ""]) -> Estimator:
        field, response = self.backward_field[output], self.equal_time[output]
        return dataclasses.replace(self, backward_field=field, equal_time=response)

    @property
    def measure(self) -> float:
        return 1.0

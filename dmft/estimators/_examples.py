"""A first layer that is held on the examples, where those are fewer than its inputs."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._arrays import product
from ._estimator import Estimator, Field


class KnownFields(Estimator):
    """Learned weights, and in place of the initial ones their `fields` x θ₀ on every example."""

    fields: Float[Array, "example neuron"]
    inputs: int = eqx.field(static=True)
    widening: float = eqx.field(static=True)

    def on(self, examples: Int[Array, " example"]) -> Estimator:
        return dataclasses.replace(self, fields=self.fields[examples])

    def zeros(self) -> Array:
        return jnp.zeros((self.inputs, self.fields.shape[1]))

    def initial(self, x: Field) -> Field:
        return self.scale * self.init * self.fields

    def learned(self, learned: Array, x: Field) -> Field:
        return product("id,dn->in", self.scale * x, learned)

    def increment(self, x: Field, gradient: Field) -> Array:
        return product("id,in->dn", self.scale * x, gradient)

    @property
    def measure(self) -> float:
        return 1 / self.widening


class Coefficients(Estimator):
    """The weights and the bias together, as û = Σ_ν x_ν a_ν with a_ν = Σ_t η g_ν Δ_ν.

    A neuron then carries a coefficient for each example, and x û is the inputs' kernel times them.

    Attributes:
        parts: the estimators that give the initial fields.
        places: once on a batch, each example's coefficient. None if they are the batch's own.
        offset: what coefficients outside the batch add.
    """

    parts: tuple[Estimator, ...]
    kernel: Float[Array, "example carried"]
    places: Float[Array, "example carried"] | None = None
    offset: Field | None = None

    def on(self, examples: Int[Array, " example"]) -> Estimator:
        parts = tuple(part.on(examples) for part in self.parts)
        places = jax.nn.one_hot(examples, self.kernel.shape[1])
        return dataclasses.replace(self, parts=parts, kernel=self.kernel[examples], places=places)

    def focused(self, examples: Int[Array, " example"], learned: Array) -> "Coefficients":
        """Return it for steps that start from 0, and change only this batch's coefficients."""
        offset = product("ik,kn->in", self.kernel, learned)
        return dataclasses.replace(
            self, kernel=self.kernel[:, examples], places=None, offset=offset
        )

    def zeros(self) -> Array:
        return jnp.zeros((self.kernel.shape[1], self.parts[0].zeros().shape[1]))

    def initial(self, x: Field) -> Field:
        return self.init * functools.reduce(jnp.add, (part.initial(x) for part in self.parts))

    def learned(self, learned: Array, x: Field) -> Field:
        moved = product("ik,kn->in", self.kernel, learned)
        return moved if self.offset is None else moved + self.offset

    def increment(self, x: Field, gradient: Field) -> Array:
        return gradient if self.places is None else product("ik,in->kn", self.places, gradient)

    @property
    def measure(self) -> float:
        return self.parts[0].measure

"""How a method runs the network, whichever solver holds it."""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ..problem._arrays import Scalar, contract
from ..problem._batch import Batch
from ..problem._losses import Outputs
from ..problem._networks import hidden_scales
from ..problem._units import Arrays, UnitCoordinates

Field = Float[Array, "example neuron"]
# Of the outputs, and of the last hidden layer's features.
Objective = Callable[[Outputs, Field], Scalar]
Carry = TypeVar("Carry")

_BLOCK = 512


class Cases(NamedTuple):
    """For each example, one or more derivatives in its outputs, and the weight of each."""

    signals: Float[Array, "case example output"]
    weights: Float[Array, "case example"]


class Passes(eqx.Module):
    """A model's forward and backward passes on one batch, in its own coordinates."""

    @abc.abstractmethod
    def outputs(self, parameters: PyTree) -> Outputs: ...

    @abc.abstractmethod
    def features(self, parameters: PyTree) -> list[Field]: ...

    @abc.abstractmethod
    def gradient(self, parameters: PyTree, objective: Objective) -> PyTree: ...

    @abc.abstractmethod
    def inputs(self) -> Float[Array, "example input+1"]:
        """Return the inputs and a constant, times the first layer's scales."""

    @abc.abstractmethod
    def backward(self, parameters: PyTree, signal: Outputs) -> list[Field]:
        """Return each hidden layer's Σ_c g_c × signal_c."""

    def per_example(
        self, parameters: PyTree, units: UnitCoordinates, cases: Cases, power: int
    ) -> Arrays:
        """A dense layer's gradient on one example is an outer product, as is any power of it."""
        (signals, weights), network = cases, units.network
        above = jax.vmap(lambda signal: self.backward(parameters, signal))(signals)
        features = self.features(parameters)
        x, (weight, bias) = self.inputs(), hidden_scales(network)
        weight, ones = weight * units.width**-0.5, jnp.ones(len(x))
        factors = {"weight_1": (x[:, :-1], above[0]), "bias_1": (x[:, -1], above[0])}
        for number, (below, g) in enumerate(zip(features, above[1:], strict=False), 2):
            factors |= {f"weight_{number}": (weight * below, g), f"bias_{number}": (bias * ones, g)}
        factors["readout"] = features[-1], signals
        factors["output_bias"] = network.output_bias_scale * ones, signals
        found = {}
        for name, (below, g) in factors.items():
            summed = jnp.sum(weights[..., None] * jnp.abs(units.factor(name) * g) ** power, axis=0)
            found[name] = contract("i...,is->...s", jnp.abs(below) ** power, summed)
        return found


class Evaluator(eqx.Module):
    """The network as it stands, on a batch. A method's hooks find it as `info.network`.

    In `end_phase` the batch is the whole phase, and `fold` goes through it in blocks. Parameters
    and gradients are in unit coordinates.

    Attributes:
        batch: the examples, with their weights.
    """

    batch: Batch
    _passes_on: Callable[[Batch], Passes]
    _parameters: PyTree
    _units: UnitCoordinates
    _divisible: bool = eqx.field(static=True, default=False)

    @property
    def _passes(self) -> Passes:
        return self._passes_on(self.batch)

    def _own(self, parameters: Arrays | None) -> PyTree:
        return self._parameters if parameters is None else self._units.from_unit(parameters)

    def outputs(self, parameters: Arrays | None = None) -> Outputs:
        """Return the outputs on the batch, under these `parameters` or the present ones."""
        return self.batch._at_heads(self._passes.outputs(self._own(parameters)))

    def features(self, parameters: Arrays | None = None) -> Field:
        """Return the last hidden layer's φ(h), under these `parameters` or the present ones."""
        return self._passes.features(self._own(parameters))[-1]

    def gradient(self, objective: Objective) -> Arrays:
        """Return the gradient ĝ of `objective(outputs, features)`."""
        return self._units.to_unit(self._own_gradient(objective))

    def _own_gradient(self, objective: Objective) -> PyTree:
        return self._passes.gradient(
            self._parameters, lambda f, features: objective(self.batch._at_heads(f), features)
        )

    def inner(self, a: Arrays, b: Arrays) -> Scalar:
        """Return the inner product of two gradients, which is of order 1 at any width."""
        return self._units.inner(a, b)

    def per_example(
        self,
        slopes: Float[Array, "case example output"],
        weights: Float[Array, "case example"],
        power: int,
    ) -> Arrays:
        """Sum `weights` × |ĝ|^`power` over single examples, each in one or more cases.

        ĝ is the gradient of a function of that example's outputs, whose derivative is in `slopes`.
        """
        cases = Cases(self.batch._at_heads(slopes), weights)
        return self._passes.per_example(self._parameters, self._units, cases, power)

    def fold(self, function: Callable[[Carry, "Evaluator"], Carry], initial: Carry) -> Carry:
        """Apply `function(carry, evaluator)` to a block at a time, to bound the memory."""
        count = len(self.batch.indices)
        if count <= _BLOCK or not self._divisible:
            return function(initial, self)
        blocks = -(-count // _BLOCK)

        @jax.checkpoint
        def block(carry: Carry, places: Array) -> tuple[Carry, None]:
            batch = self.batch._part(jnp.minimum(places, count - 1), places < count)
            return function(carry, dataclasses.replace(self, batch=batch)), None

        # Blocks interleave, so that batch norm sees all classes in each, however they are sorted.
        places = jnp.arange(blocks * -(-count // blocks)).reshape(-1, blocks).T
        return jax.lax.scan(block, initial, places)[0]

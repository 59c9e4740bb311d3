"""A real network's weights and its forward pass."""

import abc
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from ...problem._arrays import contract
from ...problem._batch import Batch
from ...problem._losses import Outputs
from ...problem._networks import MLP, Network, hidden_scales
from ...problem._problem import Problem
from ...problem._standard import StandardMLP
from ...training._model import Observation, inspect
from ...training._record import Record
from .._budget import float_bytes, inspected_fields, state_copies
from .._sampling import normal
from .._sharding import over_samples


class Weights(eqx.Module):
    matrices: tuple[Float[Array, "fan_in width"], ...]
    biases: Float[Array, "layer width"]
    readout: Float[Array, "output*position width"]
    output_bias: Float[Array, " output"]
    norms: Float[Array, "layer 2 width"] | None = None  # the normalisations' gains and shifts

    def by_layer(self, factors: Float[Array, " layer"]) -> "Weights":
        return Weights(
            tuple(factors[layer] * matrix for layer, matrix in enumerate(self.matrices)),
            factors[:-1, None] * self.biases,
            factors[-1] * self.readout,
            factors[-1] * self.output_bias,
            None if self.norms is None else factors[:-1, None, None] * self.norms,
        )

    def read_out(self, network: Network, features: Float[Array, "example ... width"]) -> Outputs:
        """Return wᵀ φ / N + σc c / √N, the outputs before centring and the factor 1/γ."""
        width, flat = features.shape[-1], features.reshape(len(features), -1)
        outputs = contract("in,cn->ic", flat, self.readout.reshape(-1, flat.shape[1])) / width
        return outputs + network.output_bias_scale * width**-0.5 * self.output_bias


Function = Callable[[Weights], Outputs]


class Architecture(eqx.Module):
    """A real network's forward pass. Its state is what a record needs of earlier batches."""

    problem: Problem
    block: ClassVar[int] = 256  # examples that a record evaluates at once
    is_limit: ClassVar[bool] = False  # whether it stands for an infinitely wide network

    @property
    def has_lazy_form(self) -> bool:
        """Whether the outputs have a form for a richness too small to divide by."""
        return self.is_limit or isinstance(self.problem.network, MLP)

    @property
    def readout_positions(self) -> int:
        """How many positions have readout weights of their own."""
        return 1

    def bytes(self, record: Record, width: int, replicas: int) -> float:
        """Estimate the working memory while one of so many networks trains."""
        copies = 5 + state_copies(self.problem) + 2 * replicas * record.checkpoint
        weights, fields = self.sizes(record, width)
        return float_bytes() * (copies * weights + fields + 2 * self.problem.x.size)

    @abc.abstractmethod
    def step_cost(self, record: Record, width: int) -> float:
        """Estimate the multiply-adds in one step."""

    @abc.abstractmethod
    def fans(self, width: int) -> list[int]:
        """Each layer's fan-in."""

    @abc.abstractmethod
    def sizes(self, record: Record, width: int) -> tuple[int, int]:
        """How many numbers the weights hold, and the activations at their peak."""

    @abc.abstractmethod
    def at_record(self, rows: Int[Array, " example"], model_state: PyTree) -> Function:
        """The outputs on these examples, before centring and the factor 1/γ."""

    @abc.abstractmethod
    def inspect(
        self, weights: Weights, model_state: PyTree, record: Record, rows: Array, outputs: Outputs
    ) -> Observation: ...

    @abc.abstractmethod
    def features(self, batch: Batch, weights: Weights) -> list[Float[Array, "example width"]]:
        """Each hidden layer's features in training."""

    def in_training(self, batch: Batch) -> Function:
        return self.at_record(batch.indices, None)

    def statistics(self, model_state: PyTree, weights: Weights) -> PyTree:
        """Return what `at_record` finds from the state's examples under these weights."""
        return None

    def with_statistics(self, rows: Int[Array, " example"], statistics: PyTree) -> Function:
        return self.at_record(rows, None)

    def first_memory(self) -> PyTree:
        return None

    def remember(self, model_state: PyTree, batch: Batch) -> PyTree:
        return model_state

    def initialize(self, width: int, key: PRNGKeyArray) -> Weights:
        network, outputs = self.problem.network, self.problem.num_outputs
        *keys, bias_key, readout_key = jax.random.split(key, network.layers + 2)
        shapes = zip(keys, self.fans(width), strict=True)

        def draw(key: PRNGKeyArray, *shape: int) -> Array:
            return network._from_normal(normal(key, *shape))

        first, *hidden = (network.weight_init * draw(key, fan, width) for key, fan in shapes)
        factor = network._input_factor(len(first))
        biases = (network.bias_init * draw(bias_key, network.layers, width)).at[0].divide(factor)
        readout = network.readout_init * draw(readout_key, outputs * self.readout_positions, width)
        output_bias = jnp.zeros(outputs)
        if isinstance(network, StandardMLP):
            output_bias = network.bias_init * draw(jax.random.fold_in(bias_key, 1), outputs)
        return Weights(*over_samples(((first / factor, *hidden), biases, readout)), output_bias)


class FullyConnected(Architecture):
    def fans(self, width: int) -> list[int]:
        return [self.problem.x.shape[1]] + [width] * (self.problem.network.depth - 1)

    def sizes(self, record: Record, width: int) -> tuple[int, int]:
        problem = self.problem
        batch = max(problem.batch_size, min(len(problem.x), self.block))
        fields = 4 * problem.network.depth * batch + inspected_fields(problem, record)
        return width * sum(self.fans(width)), width * fields

    def step_cost(self, record: Record, width: int) -> float:
        weights, fields = self.sizes(record, width)
        return 4 * weights * self.problem.batch_size + 16 * fields

    def at_record(self, rows: Int[Array, " example"], model_state: PyTree) -> Function:
        return eqx.Partial(_dense_outputs, self.problem.network, self.problem.x[rows])

    def features(self, batch: Batch, weights: Weights) -> list[Float[Array, "example width"]]:
        network, x = self.problem.network, self.problem.x[batch.indices]
        return [network.activation(h) for h in dense_forward(network, x, weights)[1]]

    def inspect(
        self, weights: Weights, model_state: PyTree, record: Record, rows: Array, outputs: Outputs
    ) -> Observation:
        problem, network = self.problem, self.problem.network
        x, width = problem.x[rows], weights.readout.shape[1]

        def nudged(nudges: list[Array]) -> tuple[Array, list[Array]]:
            raw, layers = dense_forward(network, x, weights, nudges)
            return width * raw.sum(axis=0), layers

        still = [jnp.zeros((len(x), width))] * network.depth
        gradients, layers = jax.jacrev(nudged, has_aux=True)(still)
        return inspect(x, network, record, outputs, layers, gradients)


def dense_forward(
    network: Network,
    x: Float[Array, "example input"],
    weights: Weights,
    nudges: list[Array] | None = None,
) -> tuple[Outputs, list[Array]]:
    """The outputs, and each layer's h. `nudges` are added to the branches, to find ∂f/∂h."""
    layers: list[Array] = []
    features, scales = x, (network.weight_scale, network.bias_scale)
    for number, (matrix, bias) in enumerate(zip(weights.matrices, weights.biases, strict=True)):
        h = contract("ij,jn->in", features, matrix) * (scales[0] * len(matrix) ** -0.5)
        h += scales[1] * bias
        h = h if nudges is None else h + nudges[number]
        layers.append(network._hidden_layer.forward(layers[-1], h) if layers else h)
        features, scales = network.activation(layers[-1]), hidden_scales(network)
    return weights.read_out(network, features), layers


def _dense_outputs(network: Network, x: Array, weights: Weights) -> Outputs:
    return dense_forward(network, x, weights)[0]


def dense_backward(
    network: Network, x: Float[Array, "example input"], weights: Weights, signal: Outputs
) -> tuple[list[Array], list[Array]]:
    """Each layer's g·Δ, by autodiff, and its h."""
    width = weights.readout.shape[1]
    _, backward, preactivations = jax.vjp(
        lambda nudges: dense_forward(network, x, weights, nudges),
        [jnp.zeros((len(x), width))] * network.depth,
        has_aux=True,
    )
    return backward(width * signal)[0], preactivations

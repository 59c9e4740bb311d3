"""A linear network of infinite width, with nothing sampled.

Every field is then a linear function of independent standard normals. Its coefficients take the
place of samples, and the population's own equations run on them unchanged.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ...equations._basis import Basis
from ...equations._couplings import Backward, Coupling, Field, Matrix, SampledCoupling
from ...equations._dynamics import InitialNetwork, Neurons, forward
from ...equations._saddle_point import SaddlePoint
from ...problem._arrays import contract, precision
from ...problem._networks import hidden_scales
from ...problem._problem import Problem
from ...training._model import Observation
from ...training._probe import Rows
from ...training._record import Record
from ...training._state import TrainState
from ..limit._inputs import make_outer_layers
from ..limit._population import Population

EXACT_FLOW_TOLERANCE = 1e-6


class _Explored(Matrix):
    """An infinite Gaussian matrix, on the directions that it has met.

    The image of each direction `sent` forward is a new standard normal, in the slots from `slot`
    on. So is the image, under the transpose, of each direction `returned`, in the slots after
    those. The other term of each product is the response, by Stein's lemma.
    """

    sent: Basis
    returned: Basis
    slot: int = eqx.field(static=True)

    def apply(self, x: Field) -> Field:
        return self._product(x, self.sent, self.returned, 0)

    def transpose(self, g: Backward) -> Backward:
        flat = g.reshape(-1, g.shape[-1])
        return self._product(flat, self.returned, self.sent, 1).reshape(g.shape)

    def _product(self, x: Field, own: Basis, other: Basis, side: int) -> Field:
        rank, unit = len(own.vectors), x.shape[1] ** 0.5
        mine, theirs = self.slot + side * rank, self.slot + (1 - side) * rank
        response = contract("ir,rs->is", x[:, theirs : theirs + rank] / unit, other.vectors)
        return response.at[:, mine : mine + rank].add(unit * own.coordinates(x))


class LinearPopulation(Population):
    """Its state has a pair of bases, sent and returned, for each hidden coupling."""

    @property
    def flow_tolerance(self) -> float:
        return EXACT_FLOW_TOLERANCE

    def initial_ntk(self, record: Record) -> None:
        return None  # there is no sampling error to correct

    def start(self) -> TrainState:
        state = super().start()
        model_state = [(basis, basis) for basis in state.model_state]
        rows = jnp.arange(self.problem.trained)
        for number, (sent, returned) in enumerate(model_state):
            initial = self.initial_network(TrainState(state.parameters, model_state), rows).initial[
                number
            ]
            model_state[number] = sent.grow(initial, self.tolerance), returned
        for number, (sent, returned) in reversed(list(enumerate(model_state))):
            gradient = self.neurons(TrainState(state.parameters, model_state), rows[:1]).gradients()
            model_state[number] = sent, returned.grow(gradient[number + 1][:, 0], self.tolerance)
        return TrainState(state.parameters, tuple(model_state))

    def couplings(self, model_state: PyTree) -> tuple[SampledCoupling, ...]:
        network, room = self.problem.network, 2 * (self.rank or 0)
        return tuple(
            SampledCoupling(
                _Explored(sent, returned, number * room),
                sent,
                hidden_scales(network)[0],
                network.weight_init,
            )
            for number, (sent, returned) in enumerate(model_state)
        )

    def explore(self, initial_network: InitialNetwork, state: TrainState) -> PyTree:
        """The bases take in the changes of φ and g over γ, so they serve a small γ as well."""
        network, parameters, model_state = (
            initial_network.network,
            state.parameters,
            list(state.model_state),
        )
        for number, (sent, returned) in enumerate(model_state):
            neurons = forward(
                dataclasses.replace(initial_network, hidden=self.couplings(model_state)), parameters
            )
            model_state[number] = sent.grow(neurons.layers[number].change, self.tolerance), returned
        change, gradient = (
            parameters.readout,
            initial_network.readout + network.richness * parameters.readout,
        )
        for number, (sent, returned) in reversed(list(enumerate(model_state))):
            model_state[number] = sent, returned.grow(change, self.tolerance)
            coupling, layer = self.couplings(model_state)[number], neurons.layers[number]

            def back(g: Array, richness: Any, c: Coupling = coupling, n: int = number) -> Array:
                return c.backward(parameters.hidden[n], g, layer, richness)  # noqa: B023

            change = network.skip * change + back(change - gradient, 0) + back(gradient, 1)
            gradient = network.skip * gradient + back(gradient, network.richness)
        return tuple(model_state)

    def grow(self, model_state: PyTree, neurons: Neurons) -> PyTree:
        return model_state

    def bases(self, state: TrainState) -> list[Basis]:
        return [basis for pair in state.model_state for basis in pair]

    def observe(self, state: TrainState, record: Record, rows: Rows) -> Observation:
        initial_network = self.initial_network(
            state, jnp.arange(self.problem.trained if record.kernels else 1)
        )
        explored = TrainState(state.parameters, self.explore(initial_network, state))
        seen = super().observe(explored, record, rows)
        return dataclasses.replace(seen, code=self.failure(explored))


def coordinates(problem: Problem, rank: int) -> int:
    depth = problem.network.depth
    return 2 * rank * (depth - 1) + problem.x.shape[1] + depth + problem.num_outputs


def linear_population(problem: Problem, rank: int) -> LinearPopulation:
    size, depth, inputs = coordinates(problem, rank), problem.network.depth, problem.x.shape[1]
    used = inputs + depth + problem.num_outputs
    normals = size**0.5 * jnp.eye(used, size, size - used)
    weights, biases, readout = jnp.split(normals, [inputs, inputs + depth])
    first = make_outer_layers(
        problem,
        lambda x: weights if x is None else contract("id,ds->is", x, weights),
        biases,
        readout,
    )
    return LinearPopulation(problem, SaddlePoint(), first, (), rank, precision() ** 0.5 / 2)

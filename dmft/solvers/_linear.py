"""A linear network of infinite width, with nothing sampled.

Every field is then a linear function of independent standard normals. Its coefficients take the
place of samples, and the population's own equations run on them unchanged.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from ..equations._basis import Basis
from ..equations._couplings import Backward, Field, Matrix, SampledCoupling
from ..equations._dynamics import Neurons, Wiring, forward
from ..equations._saddle_point import SaddlePoint
from ..problem._arrays import contract, precision
from ..problem._networks import hidden_scales
from ..problem._problem import Problem
from ._inputs import ends
from ._model import Observation, State
from ._population import Population
from ._record import Record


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
    """Its memory is a pair of bases, sent and returned, for each hidden coupling."""

    def start(self) -> State:
        state = super().start()
        memory = [(basis, basis) for basis in state.memory]
        rows = jnp.arange(self.problem.trained)
        for number, (sent, returned) in enumerate(memory):
            initial = self.wire(State(state.parameters, memory), rows).initial[number]
            memory[number] = sent.grow(initial, self.tolerance), returned
        for number, (sent, returned) in reversed(list(enumerate(memory))):
            gradient = self.neurons(State(state.parameters, memory), rows[:1]).gradients()
            memory[number] = sent, returned.grow(gradient[number + 1][:, 0], self.tolerance)
        return State(state.parameters, tuple(memory))

    def couplings(self, memory: Any) -> tuple[SampledCoupling, ...]:
        network, room = self.problem.network, 2 * (self.rank or 0)
        return tuple(
            SampledCoupling(
                _Explored(sent, returned, number * room),
                sent,
                hidden_scales(network)[0],
                network.weight_init,
            )
            for number, (sent, returned) in enumerate(memory)
        )

    def explore(self, wiring: Wiring, state: State) -> Any:
        """The bases take in the changes of φ and g over γ, so they serve a small γ as well."""
        network, parameters, memory = wiring.network, state.parameters, list(state.memory)
        for number, (sent, returned) in enumerate(memory):
            neurons = forward(
                dataclasses.replace(wiring, hidden=self.couplings(memory)), parameters
            )
            memory[number] = sent.grow(neurons.layers[number].change, self.tolerance), returned
        change, gradient = (
            parameters.readout,
            wiring.readout + network.richness * parameters.readout,
        )
        for number, (sent, returned) in reversed(list(enumerate(memory))):
            memory[number] = sent, returned.grow(change, self.tolerance)
            coupling, layer = self.couplings(memory)[number], neurons.layers[number]

            def back(g: Array, richness: Any, c: Any = coupling, n: int = number) -> Array:
                return c.backward(parameters.hidden[n], g, layer, richness)  # noqa: B023

            change = network.skip * change + back(change - gradient, 0) + back(gradient, 1)
            gradient = network.skip * gradient + back(gradient, network.richness)
        return tuple(memory)

    def grow(self, memory: Any, neurons: Neurons) -> Any:
        return memory

    def bases(self, state: State) -> list[Basis]:
        return [basis for pair in state.memory for basis in pair]

    def observe(self, state: State, record: Record) -> Observation:
        wiring = self.wire(state, jnp.arange(self.problem.trained if record.kernels else 1))
        explored = State(state.parameters, self.explore(wiring, state))
        seen = super().observe(explored, record)
        return dataclasses.replace(seen, code=self.failure(explored))


def coordinates(problem: Problem, rank: int) -> int:
    depth = problem.network.depth
    return 2 * rank * (depth - 1) + problem.x.shape[1] + depth + problem.num_outputs


def linear_population(problem: Problem, rank: int) -> LinearPopulation:
    size, depth, inputs = coordinates(problem, rank), problem.network.depth, problem.x.shape[1]
    used = inputs + depth + problem.num_outputs
    normals = size**0.5 * jnp.eye(used, size, size - used)
    weights, biases, readout = jnp.split(normals, [inputs, inputs + depth])
    first = ends(
        problem,
        lambda x: weights if x is None else contract("id,ds->is", x, weights),
        biases,
        readout,
    )
    return LinearPopulation(problem, SaddlePoint(), first, (), rank, precision() ** 0.5 / 2)

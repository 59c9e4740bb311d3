"""A linear network of infinite width, with nothing sampled.

Every field is then a linear function of independent standard normals. Its coefficients take the
place of samples, and the population's own equations run on them unchanged.
"""

import dataclasses
import functools
from typing import cast

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from ..._arrays import contract, precision
from ...equations._saddle_point import SaddlePoint
from ...estimators._basis import Basis, Growth
from ...estimators._estimator import Field
from ...estimators._matrices import Matrix
from ...interpreters._limit import Limit
from ...interpreters._passes import BatchNetwork
from ...interpreters._real import plain_pass
from ...networks._network import Stack
from ...problem._problem import Problem
from ...problem._status import Code, code_if
from ...training._model import Observation
from ...training._probe import Rows
from ...training._record import Record
from ...training._state import TrainState
from ..population._form import Form, sampled_estimators
from ..population._neurons import outer_estimators
from ..population._population import Population
from ..population._weights import random_vectors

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

    def transpose(self, g: Field) -> Field:
        flat = g.reshape(-1, g.shape[-1])
        return self._product(flat, self.returned, self.sent, 1).reshape(g.shape)

    def _product(self, x: Field, own: Basis, other: Basis, side: int) -> Field:
        rank, unit = len(own.vectors), x.shape[1] ** 0.5
        mine, theirs = self.slot + side * rank, self.slot + (1 - side) * rank
        response = contract("ir,rs->is", x[:, theirs : theirs + rank] / unit, other.vectors)
        return response.at[:, mine : mine + rank].add(unit * own.coordinates(x))


class LinearPopulation(Population):
    """Its state has a pair of bases, sent and returned, for each hidden matrix."""

    @property
    def flow_tolerance(self) -> float:
        return EXACT_FLOW_TOLERANCE

    def initial_ntk(self, record: Record) -> None:
        return None  # there is no sampling error to correct

    @property
    def _hidden(self) -> list[tuple[int, str]]:
        return [(number, site.name) for number, site in enumerate(self.problem.layout.hidden, 1)]

    def start(self) -> TrainState:
        state, rows = super().start(), jnp.arange(self.problem.trained)
        bases = {name: (basis, basis) for name, basis in state.model_state["bases"].items()}
        state = dataclasses.replace(state, model_state=dict(bases=bases))  # which the loops fill
        for number, name in self._hidden:
            initial = plain_pass(self.network(state.model_state, rows), {}).inputs[number]
            bases[name] = bases[name][0].grow(initial, Growth(self.tolerance)), bases[name][1]
        for number, name in reversed(self._hidden):
            gradient = self.neurons(state, rows[:1]).gradients()[number][:, 0]
            bases[name] = bases[name][0], bases[name][1].grow(gradient, Growth(self.tolerance))
        return state

    def with_state(self, batch: BatchNetwork, model_state: PyTree) -> BatchNetwork:
        found = {}
        for number, name in self._hidden:
            sent, returned = model_state["bases"][name]
            matrix = _Explored(sent, returned, (number - 1) * 2 * len(sent.vectors))
            found[name] = dataclasses.replace(batch.estimators[name], matrix=matrix, basis=sent)  # type: ignore[call-arg]
        return batch.with_estimators(found)

    def explore(self, network: BatchNetwork, state: TrainState) -> PyTree:
        """The bases take in the changes of φ and g over γ, so they serve a small γ as well."""
        parameters, bases = state.parameters, dict(state.model_state["bases"])
        own, mlp = dict(bases=bases), cast(Stack, network.network)
        for number, name in self._hidden:
            below = self.with_state(network, own).forward(parameters).layers[number - 1]
            bases[name] = bases[name][0].grow(below.change, Growth(self.tolerance)), bases[name][1]
        change = parameters["readout"].T
        gradient = network.estimators["readout"].entries().T + mlp.richness * change
        for _, name in reversed(self._hidden):
            bases[name] = bases[name][0], bases[name][1].grow(change, Growth(self.tolerance))
            estimator = self.with_state(network, own).estimators[name]
            back = functools.partial(estimator.transpose, parameters[name], gradient)
            moved = back(jnp.zeros(()), change - gradient) + back(jnp.ones(()), gradient)
            change = mlp.skip * change + moved
            gradient = mlp.skip * gradient + back(mlp.richness, gradient)
        return own

    def failure(self, state: TrainState) -> Int[Array, ""]:
        full = [basis.exhausted for basis in self._bases(state)]
        return code_if(jnp.any(jnp.array(full, bool)), Code.RANK_EXHAUSTED)

    def observe(self, state: TrainState, record: Record, rows: Rows) -> Observation:
        examples = jnp.arange(self.problem.trained if record.kernels else 1)
        network = self.network(state.model_state, examples).prepared()
        explored = TrainState(state.parameters, self.explore(network, state))
        seen = super().observe(explored, record, rows)
        return dataclasses.replace(seen, code=self.failure(explored))


def coordinates(problem: Problem, rank: int) -> int:
    depth = len(problem.layout.layers)
    return 2 * rank * (depth - 1) + problem.x.shape[1] + depth + problem.num_outputs


def linear_population(problem: Problem, rank: int) -> LinearPopulation:
    size, vectors, inputs = coordinates(problem, rank), random_vectors(problem), problem.x.shape[1]
    used = inputs + len(vectors) + problem.num_outputs
    normals = size**0.5 * jnp.eye(used, size, size - used)
    weights, biases, readout = jnp.split(normals, [inputs, inputs + len(vectors)])
    estimators = outer_estimators(
        problem,
        lambda x: weights if x is None else contract("id,ds->is", x, weights),
        dict(zip(vectors, biases, strict=True), readout=readout),
    )
    empty = Basis.empty(rank, size)
    unexplored = [_Explored(empty, empty, 0)] * len(problem.layout.hidden)
    estimators |= sampled_estimators(problem, unexplored, Form(rank, blocks=0), size)
    return LinearPopulation(
        problem,
        SaddlePoint(),
        estimators,
        Limit,
        tolerance=precision() ** 0.5 / 2,
        form=Form(blocks=0),
    )

"""A population of neurons, trained in time order."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..equations._basis import Basis
from ..equations._couplings import Matrix, SampledCoupling
from ..equations._dynamics import Neurons, Outputs, Parameters, Wiring, forward, initial_fields
from ..equations._kernels import sample_kernels
from ..equations._saddle_point import SaddlePoint
from ..problem._networks import Network, hidden_scales
from ..problem._problem import Batch, Problem
from ..problem._protocol import Pace
from ..problem._status import Code, code_if
from ._checkpoint import resumed
from ._inputs import Ends
from ._model import Model, Observation, Stage, State, in_blocks
from ._record import Record


class Population(Model):
    """Its memory is a basis for each hidden coupling, or None for one that is dense."""

    problem: Problem
    equations: SaddlePoint
    ends: Ends
    matrices: tuple[Matrix, ...] = ()
    rank: int | None = eqx.field(static=True, default=None)
    tolerance: float = eqx.field(static=True, default=0.0)
    earlier: State | None = None  # where its checkpoint left it

    def start(self) -> State:
        samples, hidden = self.ends.samples, self.problem.network.depth - 1
        basis = None if self.rank is None else Basis.empty(self.rank, samples)
        decays = self.problem.terms.weight_decay is not None
        fresh = State(self.ends.unlearned(self.rank or samples, decays), (basis,) * hidden)
        return fresh if self.earlier is None else resumed(self.problem, self.earlier, fresh)

    def couplings(self, memory: Any) -> tuple[SampledCoupling, ...]:
        network = self.problem.network
        return tuple(
            SampledCoupling(matrix, basis, hidden_scales(network)[0], network.weight_init)
            for matrix, basis in zip(self.matrices, memory, strict=True)
        )

    def wire(self, state: State, indices: Int[Array, " example"]) -> Wiring:
        network, ends, hidden = self.problem.network, self.ends, self.couplings(state.memory)
        initial = initial_fields(network, ends.initial(indices), hidden, ends.biases)
        return Wiring(network, ends.coupling(indices), hidden, initial, ends.readout, ends.biases)

    def explore(self, wiring: Wiring, state: State) -> Any:
        """The memory with which the next forward and backward pass can be made."""
        return state.memory

    def enter(self, state: State, batch: Batch) -> tuple["PopulationStage", State]:
        wiring, parameters = self.wire(state, batch.indices), state.parameters
        # Other terms, a user's too, act on all that was learned: none of it can be set aside.
        plain = self.problem.plain and type(self.equations) is SaddlePoint
        if self.ends.kernel is None or not plain:
            return PopulationStage(batch, self, wiring, None), state
        coupling = self.ends.focused(batch.indices, parameters.input)
        stage = PopulationStage(
            batch, self, eqx.tree_at(lambda w: w.input, wiring, coupling), parameters.input
        )
        unlearned = jnp.zeros_like(wiring.initial[0])
        return stage, eqx.tree_at(lambda s: s.parameters.input, state, unlearned)

    def neurons(self, state: State, indices: Int[Array, " example"]) -> Neurons:
        return forward(self.wire(state, indices), state.parameters)

    def observe(self, state: State, record: Record) -> Observation:
        problem = self.problem
        outputs = in_blocks(lambda rows: self.neurons(state, rows).outputs(), len(problem.x))
        if not (record.kernels or record.samples):
            return Observation(outputs)
        neurons = self.neurons(state, jnp.arange(problem.trained))
        preactivations = [layer.preactivation for layer in neurons.layers]
        return inspect(
            problem, problem.network, record, outputs, preactivations, neurons.gradients()
        )

    def failure(self, state: State) -> Int[Array, ""]:
        full = [basis.exhausted for basis in self.bases(state)]
        return code_if(jnp.any(jnp.array(full, bool)), Code.RANK_EXHAUSTED)

    def stats(self, state: State) -> dict[str, Array]:
        """For each hidden coupling, its rank and the largest remainder that it left out."""
        hidden, bases = self.problem.network.depth - 1, self.bases(state)
        if not hidden:
            return {}
        ranks = jnp.array([basis.rank for basis in bases] or [self.ends.samples] * hidden)
        truncated = jnp.array([basis.truncated for basis in bases] or [0.0] * hidden)
        return dict(
            rank=ranks.reshape(hidden, -1).max(axis=1),
            truncated=truncated.reshape(hidden, -1).max(axis=1),
        )

    def bases(self, state: State) -> list[Basis]:
        return [basis for basis in state.memory if basis is not None]

    def grow(self, memory: Any, neurons: Neurons) -> Any:
        return tuple(
            None if basis is None else basis.grow(layer.features, self.tolerance)
            for basis, layer in zip(memory, neurons.layers, strict=False)
        )


class PopulationStage(Stage):
    """With `earlier`, the state's input parameters are only what this batch has added to it."""

    population: Population
    wiring: Wiring
    earlier: Float[Array, "example sample"] | None

    def rewired(self, memory: Any) -> Wiring:
        return dataclasses.replace(self.wiring, hidden=self.population.couplings(memory))

    def velocity(self, state: State) -> tuple[Parameters, Outputs]:
        neurons = forward(self.rewired(state.memory), state.parameters)
        outputs = neurons.outputs()
        return self._velocity(neurons, outputs), outputs

    def _velocity(self, neurons: Neurons, outputs: Outputs) -> Parameters:
        equations = self.population.equations
        signal = equations._signal(self.batch, outputs)
        return equations.velocity(neurons, signal, neurons.gradients(signal))

    def step(
        self,
        state: State,
        pace: Pace,
        replace: Callable[[Outputs], Outputs] = lambda outputs: outputs,
    ) -> tuple[State, Outputs]:
        """`replace` turns the population's outputs into those that its neurons react to."""
        memory = self.population.explore(self.wiring, state)
        neurons = forward(self.rewired(memory), state.parameters)
        outputs = neurons.outputs()
        # Nothing is learned yet along a new direction, so the forward pass stays as it is.
        memory = self.population.grow(memory, neurons)
        neurons, felt = neurons.rewired(self.rewired(memory)), replace(outputs)
        state = dataclasses.replace(state, memory=memory)
        return self.moved(state, self._velocity(neurons, felt), felt, pace), outputs

    def leave(self, state: State) -> State:
        if self.earlier is None:
            return state
        total = self.earlier.at[self.batch.indices].add(state.parameters.input)
        return eqx.tree_at(lambda s: s.parameters.input, state, total)


def inspect(
    problem: Problem,
    network: Network,
    record: Record,
    outputs: Outputs,
    preactivations: Any,
    gradients: Any,
) -> Observation:
    """An observation from each layer's h [example, sample] and g [output, example, sample]."""
    kernels = kept_h = kept_g = None
    if record.kernels:
        features = [network.activation(h) for h in preactivations]
        x = problem.x[: problem.trained]
        kernels = sample_kernels(network, x, features, gradients, per_output=record.per_output)
    if record.samples:
        kept_h = jnp.stack([h[:, : record.samples] for h in preactivations])
        kept_g = jnp.stack([g[..., : record.samples].swapaxes(0, 1) for g in gradients])
    return Observation(outputs, kernels, kept_h, kept_g)

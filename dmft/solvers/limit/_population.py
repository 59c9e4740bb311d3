"""A population of neurons, trained in time order."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from ...equations._basis import Basis, grow_all
from ...equations._couplings import Conditioned, Matrix, SampledCoupling
from ...equations._dynamics import InitialNetwork, Neurons, Parameters, forward, untrained_network
from ...equations._kernels import sample_kernels
from ...equations._passes import LimitPasses, LimitUnits
from ...equations._saddle_point import SaddlePoint
from ...problem._batch import Batch
from ...problem._networks import hidden_scales
from ...problem._protocol import StepInfo
from ...problem._status import Code, code_if
from ...rules._optimizer import Optimizer, optimizer_of
from ...training._model import Model, Observation, Run, in_blocks, inspect
from ...training._probe import Rows
from ...training._record import Record
from ...training._state import TrainState
from ...training._step import Backpropagated, BatchStep, SignalOf
from ._control import is_correctable
from ._inputs import InputOutputLayers
from ._resume import resumed


class Population(Model):
    """One replica of the limit. Its state has a basis for each low-rank coupling."""

    equations: SaddlePoint
    outer_layers: InputOutputLayers
    matrices: tuple[Matrix, ...] = ()
    rank: int | None = eqx.field(static=True, default=None)
    tolerance: float = eqx.field(static=True, default=0.0)
    earlier: TrainState | None = None  # where its checkpoint left it

    def optimizer(self) -> Optimizer:
        outer = self.outer_layers
        units = LimitUnits(self.problem.network, outer.samples, outer.kernel is not None)
        return optimizer_of(self.problem, units, initial=self._initial_weights)

    def _initial_weights(self) -> Parameters:
        """Return θ₀ entry by entry, which only the explicit space can."""
        outer = self.outer_layers
        assert outer.weights is not None
        scaled = self.problem.network.weight_init * outer.samples**0.5 * jnp.eye(outer.samples)
        hidden = tuple(matrix.apply(scaled) for matrix in self.matrices)
        output_bias = jnp.zeros(len(outer.readout))
        return Parameters(outer.weights, hidden, outer.biases, outer.readout, output_bias)

    def start(self) -> TrainState:
        samples, hidden = self.outer_layers.samples, self.problem.network.depth - 1
        basis = None if self.rank is None else Basis.empty(self.rank, samples)
        decays = self.problem.hyperparameters.weight_decay is not None
        fresh = TrainState(
            self.outer_layers.unlearned(self.rank or samples, decays), (basis,) * hidden
        )
        return fresh if self.earlier is None else resumed(self.problem, self.earlier, fresh)

    def couplings(self, model_state: PyTree) -> tuple[SampledCoupling, ...]:
        network = self.problem.network
        return tuple(
            SampledCoupling(matrix, basis, hidden_scales(network)[0], network.weight_init)
            for matrix, basis in zip(self.matrices, model_state, strict=True)
        )

    def initial_network(self, state: TrainState, indices: Int[Array, " example"]) -> InitialNetwork:
        outer, hidden = self.outer_layers, self.couplings(state.model_state)
        coupling, first = outer.coupling(indices), outer.initial(indices)
        return untrained_network(
            self.problem.network, coupling, hidden, first, outer.readout, outer.biases
        )

    def explore(self, initial_network: InitialNetwork, state: TrainState) -> PyTree:
        """Return the bases with which the next forward and backward pass can be made."""
        return state.model_state

    def enter(self, state: TrainState, batch: Batch) -> tuple["PopulationStep", TrainState]:
        initial_network, parameters = self.initial_network(state, batch.indices), state.parameters
        # Other terms, a user's too, act on all that was learned: none of it can be set aside.
        plain = self.problem.plain and type(self.equations) is SaddlePoint
        if self.outer_layers.kernel is None or not plain:
            return PopulationStep(batch, self.equations, self, initial_network, None), state
        coupling = self.outer_layers.focused(batch.indices, parameters.input)
        batch_step = PopulationStep(
            batch,
            self.equations,
            self,
            eqx.tree_at(lambda w: w.input, initial_network, coupling),
            parameters.input,
        )
        unlearned = jnp.zeros_like(initial_network.initial[0])
        return batch_step, eqx.tree_at(lambda s: s.parameters.input, state, unlearned)

    def neurons(self, state: TrainState, indices: Int[Array, " example"]) -> Neurons:
        return forward(self.initial_network(state, indices), state.parameters)

    def observe(self, state: TrainState, record: Record, rows: Rows) -> Observation:
        problem = self.problem
        outputs = in_blocks(lambda block: self.neurons(state, block).outputs(), rows.evaluated)
        if not record._inspects:
            return Observation(outputs)
        neurons = self.neurons(state, rows.inspected)
        preactivations = [layer.preactivation for layer in neurons.layers]
        x = problem.x[rows.inspected]
        return inspect(x, problem.network, record, outputs, preactivations, neurons.gradients())

    def failure(self, state: TrainState) -> Int[Array, ""]:
        full = [basis.exhausted for basis in self.bases(state)]
        return code_if(jnp.any(jnp.array(full, bool)), Code.RANK_EXHAUSTED)

    def finish(self, run: Run, state: TrainState, record: Record) -> Run:
        stats = run.stats | self._ranks(state)
        known = [matrix.directions for matrix in self.matrices if isinstance(matrix, Conditioned)]
        if run.state is not None and known:
            run = dataclasses.replace(
                run, state=dataclasses.replace(run.state, summary=jnp.stack(known))
            )
        return dataclasses.replace(run, stats=stats, initial_ntk=self.initial_ntk(record))

    def initial_ntk(self, record: Record) -> Float[Array, "example output trained output"] | None:
        """Return the population's own NTK before training, if the lazy correction wants it."""
        problem = self.problem
        if not is_correctable(problem) or record._is_partial:
            return None
        neurons = self.neurons(self.start(), jnp.arange(len(problem.x)))
        features, gradients = [layer.features for layer in neurons.layers], neurons.gradients()
        given = problem.network, problem.x, features, gradients
        return sample_kernels(*given, per_output=True, columns=problem.trained).ntk

    def _ranks(self, state: TrainState) -> dict[str, Array]:
        """For each hidden coupling, its rank and the largest remainder that it left out."""
        hidden, bases = self.problem.network.depth - 1, self.bases(state)
        if not hidden:
            return {}
        ranks = jnp.array([basis.rank for basis in bases] or [self.outer_layers.samples] * hidden)
        truncated = jnp.array([basis.truncated for basis in bases] or [0.0] * hidden)
        return dict(
            rank=ranks.reshape(hidden, -1).max(axis=1),
            truncated=truncated.reshape(hidden, -1).max(axis=1),
        )

    def bases(self, state: TrainState) -> list[Basis]:
        return [basis for basis in state.model_state if basis is not None]

    def grow(self, model_state: PyTree, neurons: Neurons) -> PyTree:
        if self.rank is None:
            return model_state
        features = [layer.features for layer in neurons.layers[:-1]]
        return grow_all(model_state, features, self.tolerance)


class PopulationStep(BatchStep):
    """With `earlier`, the state's input parameters are only what this batch has added to it."""

    population: Population
    initial_network: InitialNetwork
    earlier: Float[Array, "example sample"] | None

    def _with_bases(self, bases: PyTree) -> InitialNetwork:
        return dataclasses.replace(self.initial_network, hidden=self.population.couplings(bases))

    def _forward(self, parameters: PyTree, bases: PyTree) -> Neurons:
        return forward(self._with_bases(bases), parameters)

    def passes(self, model_state: PyTree) -> LimitPasses:
        return LimitPasses(self._with_bases(model_state))

    def backpropagate(
        self, state: TrainState, signal_of: SignalOf, info: StepInfo | None
    ) -> Backpropagated:
        bases = state.model_state
        if info is not None:
            bases = self.population.explore(self.initial_network, state)
        neurons = self._forward(state.parameters, bases)
        outputs = neurons.outputs()
        if info is not None:
            # Nothing is learned yet along a new direction, so the forward pass stays as it is.
            bases = self.population.grow(bases, neurons)
            neurons = neurons.with_initial_network(self._with_bases(bases))
        signal, loss = signal_of(outputs)
        return Backpropagated(self.equations._gradient(neurons, signal), outputs, loss, bases)

    def leave(self, state: TrainState) -> TrainState:
        if self.earlier is None:
            return state
        total = self.earlier.at[self.batch.indices].add(state.parameters.input)
        return eqx.tree_at(lambda s: s.parameters.input, state, total)

"""A real network in training. It has its own forward pass, and gets its gradient by autodiff."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree

from ...equations._saddle_point import SaddlePoint
from ...methods._evaluator import Cases, Field, Objective, Passes
from ...problem._arrays import Scalar, contract, divide, precision
from ...problem._batch import Batch
from ...problem._losses import Outputs
from ...problem._protocol import StepInfo
from ...problem._standard import StandardMLP
from ...problem._status import Code
from ...problem._units import Arrays, UnitCoordinates
from ...rules._base import UpdateRule
from ...rules._optimizer import Optimizer, optimizer_of
from ...training._model import Model, Observation, Run, in_blocks
from ...training._probe import Rows
from ...training._record import Record
from ...training._state import TrainState
from ...training._step import Backpropagated, BatchStep, SignalOf
from ..limit._inputs import scaled_inputs
from ._architecture import Architecture, Function, Weights, dense_backward
from ._as_limit import RealUnits, new_velocity
from ._convolutional import Convolutional

Result = TypeVar("Result")


class RealNetwork(Model):
    """The weights are θ₀ + γ u, and u is what is stored: in θ itself, the steps of a lazy network
    would be lost to rounding. θ ← θ − η γ² N ∇_θ is then u ← u − η N ∇_u."""

    architecture: Architecture
    equations: SaddlePoint
    initial: Weights
    earlier: TrainState | None

    def weights(self, u: Weights, share: float = 1.0) -> Weights:
        return optax.tree.add_scale(self.initial, share * self.problem.network.richness, u)

    def optimizer(self) -> Optimizer:
        units = RealUnits(self.problem.network, self.initial.readout.shape[1])
        return optimizer_of(
            self.problem,
            units,
            initial=lambda: self.initial,
            is_limit=self.architecture.is_limit,
            holds_initial=True,
        )

    @property
    def starts_at_zero(self) -> bool:
        return super().starts_at_zero and not isinstance(self.problem.network, StandardMLP)

    def _subtracted(self, raw: Function) -> Outputs:
        return jnp.zeros(()) if isinstance(self.problem.network, StandardMLP) else raw(self.initial)

    def start(self) -> TrainState:
        untrained = optax.tree.zeros_like(self.initial)
        return self.earlier or TrainState(untrained, self.architecture.first_memory())

    def enter(self, state: TrainState, batch: Batch) -> tuple[BatchStep, TrainState]:
        raw = self.architecture.in_training(batch)
        return _NetworkStep(batch, self.equations, self, raw, self._subtracted(raw)), state

    def by_regime(
        self, use: Callable[[Function], Result], raw: Function, untrained: Outputs
    ) -> Result:
        """Return `use(f)`, for the outputs f(u) in the form that is accurate at this richness."""
        richness = self.problem.network.richness

        def quotient(u: Weights) -> Outputs:
            return divide(raw(self.weights(u)) - untrained, richness)

        def derivative(u: Weights) -> Outputs:
            return jax.jvp(raw, (self.weights(u, 0.5),), (u,))[1]

        if not self.architecture.has_lazy_form:
            return use(quotient)
        tiny = richness < precision() ** 0.5
        return jax.lax.cond(tiny, lambda: use(derivative), lambda: use(quotient))

    def observe(self, state: TrainState, record: Record, rows: Rows) -> Observation:
        summary = self.earlier and self.earlier.summary

        def evaluate(rows: Array) -> Outputs:
            raw = before = self.architecture.at_record(rows, state.model_state)
            if summary and self.problem.is_idle:
                raw, before = (self.architecture.with_statistics(rows, own) for own in summary)
            return self.by_regime(lambda f: f(state.parameters), raw, self._subtracted(before))

        outputs = in_blocks(evaluate, rows.evaluated, self.architecture.block)
        if not record._inspects:
            return Observation(outputs)
        weights = self.weights(state.parameters)
        return self.architecture.inspect(
            weights, state.model_state, record, rows.inspected, outputs
        )

    def finish(self, run: Run, state: TrainState, record: Record) -> Run:
        if run.state is not None and state.model_state is not None:
            both = self.weights(state.parameters), self.initial
            summary = tuple(self.architecture.statistics(state.model_state, own) for own in both)
            run = dataclasses.replace(run, state=dataclasses.replace(run.state, summary=summary))
        problem, lazy_form = self.problem, self.architecture.has_lazy_form
        # These two act on θ itself, which is of order 1/γ in these units.
        raw = not isinstance(problem.optimizer, UpdateRule | None)
        if lazy_form and not raw and problem.hyperparameters.weight_decay is None:
            return run
        least = 0 if lazy_form else precision() ** 0.7
        code = jnp.where(problem.network.richness <= least, int(Code.NO_RICHNESS), run.status.code)
        return eqx.tree_at(lambda run: run.status.code, run, code)


class _NetworkStep(BatchStep):
    network: RealNetwork
    raw: Function
    untrained: Outputs

    def objective(self, parameters: Weights) -> Scalar:
        outputs = self.passes(None).outputs(parameters)
        return parameters.readout.shape[1] * self.batch.objective(outputs)

    def passes(self, model_state: PyTree) -> Passes:
        return _RealPasses(self.network, self.batch, self.raw, self.untrained)

    def backpropagate(
        self, state: TrainState, signal_of: SignalOf, info: StepInfo | None
    ) -> Backpropagated:
        u, network = state.parameters, self.network

        def differentiate(f: Function) -> tuple[Weights, Outputs, Scalar]:
            outputs, backward = jax.vjp(f, u)
            signal, loss = signal_of(outputs)
            if not self.equations._overrides("velocity"):
                return backward(-u.readout.shape[1] * signal)[0], outputs, loss
            rows = self.batch.indices
            velocity = new_velocity(
                self.equations, network.problem, network.initial, u, rows, signal
            )
            return jax.tree.map(jnp.negative, velocity), outputs, loss

        found = network.by_regime(differentiate, self.raw, self.untrained)
        if info is None:
            return Backpropagated(*found, state.model_state)
        return Backpropagated(*found, network.architecture.remember(state.model_state, self.batch))


class _RealPasses(Passes):
    network: RealNetwork
    batch: Batch
    raw: Function
    untrained: Outputs

    def outputs(self, parameters: Weights) -> Outputs:
        return self.network.by_regime(lambda f: f(parameters), self.raw, self.untrained)

    def features(self, parameters: Weights) -> list[Field]:
        return self.network.architecture.features(self.batch, self.network.weights(parameters))

    def gradient(self, parameters: Weights, objective: Objective) -> Weights:
        width = parameters.readout.shape[1]
        return jax.grad(lambda u: width * objective(self.outputs(u), self.features(u)[-1]))(
            parameters
        )

    def inputs(self) -> Float[Array, "example input+1"]:
        return scaled_inputs(self.network.problem, self.batch.indices)

    def backward(self, parameters: Weights, signal: Outputs) -> list[Field]:
        problem, weights = self.network.problem, self.network.weights(parameters)
        return dense_backward(problem.network, problem.x[self.batch.indices], weights, signal)[0]

    def per_example(
        self, parameters: Weights, units: UnitCoordinates, cases: Cases, power: int
    ) -> Arrays:
        """A filter's gradient is a sum over positions, so each example is run by itself."""
        architecture, weights = self.network.architecture, self.network.weights(parameters)
        if not isinstance(architecture, Convolutional):
            return super().per_example(parameters, units, cases, power)
        outputs = architecture.alone(self.batch, weights)

        @jax.checkpoint
        def add(total: Arrays, number: Int[Array, ""]) -> tuple[Arrays, None]:
            backward = jax.vjp(lambda weights: outputs(weights, number), weights)[1]
            signals = units.width * cases.signals[:, number, None]
            each = jax.vmap(lambda signal: units.to_unit(backward(signal)[0]))(signals)
            shares = cases.weights[:, number]
            sums = jax.tree.map(lambda g: contract("k,k...->...", shares, abs(g) ** power), each)
            return optax.tree.add(total, sums), None

        zeros = optax.tree.zeros_like(units.to_unit(parameters))
        return jax.lax.scan(add, zeros, jnp.arange(len(self.batch.indices)))[0]

"""The training step, written once for every solver."""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
from jaxtyping import PyTree

from .._arrays import Outputs, Scalar
from ..equations._saddle_point import SaddlePoint
from ..interpreters._passes import BatchNetwork
from ..methods._evaluator import Evaluator
from ..problem._batch import Batch
from ..problem._protocol import StepInfo
from ..rules._optimizer import Optimizer
from ._state import TrainState

# From the outputs to the error signal and the loss.
SignalOf = Callable[[Outputs], tuple[Outputs, Scalar]]


class Backpropagated(NamedTuple):
    gradient: PyTree
    outputs: Outputs
    loss: Scalar
    model_state: PyTree


class BatchStep(eqx.Module):
    """A model that is set up for steps on one batch."""

    batch: Batch
    equations: SaddlePoint

    @abc.abstractmethod
    def backpropagate(
        self, state: TrainState, signal_of: SignalOf, info: StepInfo | None
    ) -> Backpropagated:
        """Run the forward pass, ask `signal_of` for the error signal, and run the backward pass.

        `info` is None inside a flow's vector field, where the model's state must stay as it is.
        """

    def train(
        self, optimizer: Optimizer, state: TrainState, info: StepInfo
    ) -> tuple[TrainState, Outputs]:
        return train_step(self, optimizer, state, info)

    def batch_at(self, info: StepInfo) -> Batch:
        return self.batch

    def network(self, model_state: PyTree) -> BatchNetwork:
        """Return the network for methods to run. Only a model that holds weights has one."""
        raise NotImplementedError

    def evaluated(self, model_state: PyTree) -> BatchNetwork:
        """Return it in evaluation mode, with no noise."""
        return self.network(model_state)

    def leave(self, state: TrainState) -> TrainState:
        """Undo what `Model.enter` did to the form of the state."""
        return state


def train_step(
    batch_step: BatchStep, optimizer: Optimizer, state: TrainState, info: StepInfo
) -> tuple[TrainState, Outputs]:
    """Return the state after one step, and the outputs on the batch before it."""

    batch, of_loss = batch_step.batch_at(info), batch_step.equations._signal

    def with_network(model_state: PyTree) -> StepInfo:
        network = Evaluator(batch, lambda _: batch_step.network(model_state), state.parameters)
        return dataclasses.replace(info, network=network)

    def signal_of(outputs: Outputs) -> tuple[Outputs, Scalar]:
        before = with_network(state.model_state)
        return optimizer.signal(state.optimizer_state, batch, outputs, before, of_loss)

    gradient, outputs, loss, model_state = batch_step.backpropagate(state, signal_of, info)
    info = with_network(model_state)  # a low-rank basis has now grown to span this batch
    parameters, optimizer_state = optimizer.step(
        state.parameters, state.optimizer_state, gradient, loss, info
    )
    return TrainState(parameters, model_state, optimizer_state), outputs


def flow_gradient(batch_step: BatchStep, state: TrainState) -> PyTree:
    """Return the gradient that gradient flow descends."""
    batch, equations = batch_step.batch, batch_step.equations
    return batch_step.backpropagate(
        state, lambda outputs: (equations._signal(batch, outputs), batch.objective(outputs)), None
    ).gradient

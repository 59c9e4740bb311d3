"""Training under a constant kernel: df/dt = NTK Δ."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._arrays import Outputs, contract
from ...equations._kernels import Kernels, with_outputs
from ...equations._saddle_point import SaddlePoint
from ...problem._batch import Batch
from ...problem._protocol import StepInfo
from ...training._model import Model, Observation
from ...training._probe import Rows
from ...training._record import Record
from ...training._state import TrainState
from ...training._step import Backpropagated, BatchStep, SignalOf


def apply_kernel(kernel: Array, signal: Outputs) -> Outputs:
    """Multiply a signal by a kernel, [row, column] or [row, output, column, output]."""
    if kernel.ndim == 2:
        return contract("ij,jc->ic", kernel, signal)
    return contract("ij,j->i", kernel.reshape(-1, signal.size), signal.ravel()).reshape(
        len(kernel), -1
    )


class KernelMachine(Model):
    """A lazy network. Its parameters are each training example's Δ, summed over time."""

    ntk: Float[Array, "example trained"] | Float[Array, "example output trained output"]
    kernels: Kernels | None = None
    code: Int[Array, ""] | None = None
    tolerance: float | None = eqx.field(static=True, default=None)

    @property
    def flow_tolerance(self) -> float:
        return self.tolerance or super().flow_tolerance

    def start(self) -> TrainState:
        return TrainState(jnp.zeros((self.problem.trained, self.problem.num_outputs)))

    def enter(self, state: TrainState, batch: Batch) -> tuple[BatchStep, TrainState]:
        rows = self.ntk[batch.indices]
        if not self.problem.plain:
            return _AllExamplesStep(batch, SaddlePoint(), rows), state
        block = jnp.take(rows, batch.indices, axis=rows.ndim // 2)
        offset = apply_kernel(rows, state.parameters)
        batch_step = _OwnExamplesStep(batch, SaddlePoint(), block, offset, state.parameters)
        return batch_step, TrainState(jnp.zeros_like(offset))

    def observe(self, state: TrainState, record: Record, rows: Rows) -> Observation:
        kernels = self.kernels if record.kernels else None
        if kernels is not None and record.per_output:
            outputs = self.problem.num_outputs
            both = jax.tree.map(lambda k: with_outputs(k, outputs), (kernels.gradient, kernels.ntk))
            kernels = Kernels(kernels.feature, *both)
        return Observation(apply_kernel(self.ntk, state.parameters), kernels, code=self.code)


class _AllExamplesStep(BatchStep):
    rows: Array

    def backpropagate(
        self, state: TrainState, signal_of: SignalOf, info: StepInfo | None
    ) -> Backpropagated:
        outputs = apply_kernel(self.rows, state.parameters)
        signal, loss = signal_of(outputs)
        gradient = jnp.zeros_like(state.parameters).at[self.batch.indices].add(-signal)
        return Backpropagated(gradient, outputs, loss, None)


class _OwnExamplesStep(BatchStep):
    """A step whose parameters are only what this batch has added to `earlier`."""

    block: Array
    offset: Outputs
    earlier: Float[Array, "trained output"]

    def backpropagate(
        self, state: TrainState, signal_of: SignalOf, info: StepInfo | None
    ) -> Backpropagated:
        outputs = self.offset + apply_kernel(self.block, state.parameters)
        signal, loss = signal_of(outputs)
        return Backpropagated(-signal, outputs, loss, None)

    def leave(self, state: TrainState) -> TrainState:
        return TrainState(self.earlier.at[self.batch.indices].add(state.parameters))

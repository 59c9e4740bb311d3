"""Training under a constant kernel: df/dt = NTK Δ."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..equations._dynamics import Outputs
from ..equations._kernels import Kernels, with_outputs
from ..problem._arrays import contract
from ..problem._problem import Batch
from ._model import Model, Observation, Stage, State
from ._record import Record


def apply_kernel(kernel: Array, signal: Outputs) -> Outputs:
    """`kernel` is [row, column], or [row, output, column, output]."""
    return contract("ij,jc->ic" if kernel.ndim == 2 else "icjd,jd->ic", kernel, signal)


class KernelMachine(Model):
    """Its parameters are each training example's Δ, summed over time."""

    ntk: Float[Array, "example trained"] | Float[Array, "example output trained output"]
    start_at: Float[Array, "trained output"]
    kernels: Kernels | None = None
    code: Int[Array, ""] | None = None
    plain: bool = eqx.field(static=True, default=True)

    def start(self) -> State:
        return State(self.start_at)

    def enter(self, state: State, batch: Batch) -> tuple[Stage, State]:
        rows = self.ntk[batch.indices]
        if not self.plain:
            return _WholeStage(batch, rows), state
        block = jnp.take(rows, batch.indices, axis=rows.ndim // 2)
        offset = apply_kernel(rows, state.parameters)
        return _KernelStage(batch, block, offset, state.parameters), State(jnp.zeros_like(offset))

    def observe(self, state: State, record: Record) -> Observation:
        kernels = self.kernels if record.kernels else None
        if kernels is not None and record.per_output:
            outputs = self.start_at.shape[1]
            gradient, ntk = (with_outputs(k, outputs) for k in (kernels.gradient, kernels.ntk))
            kernels = Kernels(kernels.feature, gradient, ntk)
        return Observation(apply_kernel(self.ntk, state.parameters), kernels, code=self.code)


class _WholeStage(Stage):
    rows: Array

    def velocity(self, state: State) -> tuple[Outputs, Outputs]:
        outputs = apply_kernel(self.rows, state.parameters)
        still = jnp.zeros_like(state.parameters)
        return still.at[self.batch.indices].add(self.batch.signal(outputs)), outputs


class _KernelStage(Stage):
    """Its state is only what this batch has added to `earlier`."""

    block: Array
    offset: Outputs
    earlier: Float[Array, "trained output"]

    def velocity(self, state: State) -> tuple[Outputs, Outputs]:
        outputs = self.offset + apply_kernel(self.block, state.parameters)
        return self.batch.signal(outputs), outputs

    def leave(self, state: State) -> State:
        return State(self.earlier.at[self.batch.indices].add(state.parameters))

"""The end of a phase at a given loss."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PyTree

from ..problem._arrays import Scalar, divide
from ..problem._protocol import StepInfo
from ..problem._spaces import Space
from ._base import Method


class EarlyStoppingState(eqx.Module):
    """The parameters and the running loss as the last step began, and each phase's steps so far."""

    parameters: PyTree
    loss: Scalar
    stopped: Bool[Array, ""]
    steps_taken: Float[Array, " phase"]


class EarlyStopping(Method):
    """Idle once the loss has reached the phase's `stop_loss`.

    The step that crossed it is then cut back to where the loss met it. That makes the end of a
    phase move smoothly with the settings, so that gradients see it move.
    """

    space: ClassVar[Space] = Space.COEFFICIENTS
    phases: int = eqx.field(static=True)

    def init(self, parameters: PyTree) -> EarlyStoppingState:
        return EarlyStoppingState(
            parameters, jnp.zeros(()), jnp.array(False), jnp.zeros(self.phases)
        )

    def update(
        self,
        state: EarlyStoppingState,
        update: PyTree,
        gradient: PyTree,
        parameters: PyTree,
        info: StepInfo,
    ) -> tuple[PyTree, EarlyStoppingState]:
        first, goal, epoch = (
            info.step == 0,
            info.hyperparameters.stop_loss,
            info.hyperparameters.epoch,
        )
        assert goal is not None and epoch is not None and info.loss is not None
        loss = jnp.where(first, info.loss, state.loss + (info.loss - state.loss) / epoch)
        already = state.stopped & ~first
        stopped = already | (loss <= goal)
        crossed = stopped & ~already & ~first
        back = divide(jnp.where(crossed, goal - loss, 0), jnp.where(crossed, state.loss - loss, 0))
        retreat = optax.tree.scale(back, optax.tree.sub(state.parameters, parameters))
        taken = state.steps_taken.at[info.phase].add(jnp.where(stopped, -back, info.rate > 0))
        new = EarlyStoppingState(parameters, loss, stopped, taken)
        return optax.tree.where(stopped, retreat, update), new

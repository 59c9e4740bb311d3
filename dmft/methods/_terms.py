"""The terms of `GradientDescent` itself, as methods. All are linear, so they act on any space."""

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PyTree

from .._arrays import Scalar, divide
from ..networks._layout import Layout
from ..problem._protocol import StepInfo
from ._base import Method


class LayerRates(Method):
    """Multiply each layer's update by its factor."""

    layout: Layout = eqx.field(static=True)

    def update(
        self, state: None, update: PyTree, gradient: PyTree, parameters: PyTree, info: StepInfo
    ) -> tuple[PyTree, None]:
        assert info.hyperparameters.layer_rates is not None
        return self.layout.by_layer(update, info.hyperparameters.layer_rates), state


class WeightDecay(Method):
    """Add λ θ to the gradient, in units of γ.

    Attributes:
        initial: θ₀ / γ in a real network, whose parameters are (θ − θ₀) / γ. The limit needs none:
            the share that is left of its initial weights is one of its parameters.
    """

    initial: PyTree = None

    def gradient(self, state: None, gradient: PyTree, parameters: PyTree, info: StepInfo) -> PyTree:
        weights = parameters if self.initial is None else optax.tree.add(parameters, self.initial)
        return optax.tree.add_scale(gradient, info.hyperparameters.weight_decay, weights)


class Pull(Method):
    """Add κ (θ − θ*) to the gradient. The state is θ*."""

    def init(self, parameters: PyTree) -> PyTree:
        return parameters

    def gradient(
        self, state: PyTree, gradient: PyTree, parameters: PyTree, info: StepInfo
    ) -> PyTree:
        moved = optax.tree.sub(parameters, self._anchor(state, parameters, info))
        return optax.tree.add_scale(gradient, info.hyperparameters.pull, moved)

    def update(
        self, state: PyTree, update: PyTree, gradient: PyTree, parameters: PyTree, info: StepInfo
    ) -> tuple[PyTree, PyTree]:
        return update, self._anchor(state, parameters, info)

    def _anchor(self, state: PyTree, parameters: PyTree, info: StepInfo) -> PyTree:
        """It moves within a step, since two-time kernels run through all phases at once."""
        return optax.tree.where(info.step == 0, parameters, state)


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

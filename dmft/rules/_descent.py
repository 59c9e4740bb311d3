"""Gradient descent, with or without momentum, and its form of second order."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from ..problem._arrays import divide
from ..problem._protocol import StepInfo
from ..problem._spaces import Space
from ._base import UpdateRule


class Descent(UpdateRule):
    """Step along −v, where v ← β v + gradient. Without momentum there is no state."""

    space: ClassVar[Space] = Space.COEFFICIENTS
    has_momentum: bool = eqx.field(static=True, default=False)

    def init(self, parameters: PyTree) -> PyTree:
        return optax.tree.zeros_like(parameters) if self.has_momentum else None

    def update(
        self, state: PyTree, gradient: PyTree, parameters: PyTree, info: StepInfo
    ) -> tuple[PyTree, PyTree]:
        if self.has_momentum:
            gradient = state = optax.tree.add_scale(gradient, info.hyperparameters.momentum, state)
        return jax.tree.map(jnp.negative, gradient), state


class AdamsBashforth(Descent):
    """Step along the gradient, extrapolated from the last step to the middle of this one."""

    def init(self, parameters: PyTree) -> PyTree:
        return optax.tree.zeros_like(parameters), jnp.zeros(())

    def update(
        self, state: PyTree, gradient: PyTree, parameters: PyTree, info: StepInfo
    ) -> tuple[PyTree, PyTree]:
        last, length = state
        ahead = jnp.where(length > 0, divide(info.rate, 2 * length), 0)
        update = jax.tree.map(lambda new, old: -new - ahead * (new - old), gradient, last)
        return update, (gradient, info.rate)

"""The pull towards the weights with which a phase began."""

from typing import ClassVar

import optax
from jaxtyping import PyTree

from ..problem._arrays import Scalar
from ..problem._protocol import StepInfo
from ..problem._spaces import Space
from ._base import Method


class Pull(Method):
    """Add κ (θ − θ*) to the gradient. The state is θ*."""

    space: ClassVar[Space] = Space.COEFFICIENTS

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

    def _penalty(self, state: PyTree, parameters: PyTree, info: StepInfo) -> Scalar:
        """Return the function whose gradient the pull adds, for a line search."""
        squared = optax.tree.norm(optax.tree.sub(parameters, state), squared=True)
        return info.hyperparameters.pull * squared / 2

"""Weight decay."""

from typing import ClassVar

import optax
from jaxtyping import PyTree

from ..problem._protocol import StepInfo
from ..problem._spaces import Space
from ._base import Method


class WeightDecay(Method):
    """Add λ θ to the gradient, in units of γ.

    Attributes:
        initial: θ₀ / γ in a real network, whose parameters are (θ − θ₀) / γ. The limit needs none:
            the share that is left of its initial weights is one of its parameters.
    """

    space: ClassVar[Space] = Space.COEFFICIENTS
    initial: PyTree = None

    def gradient(self, state: None, gradient: PyTree, parameters: PyTree, info: StepInfo) -> PyTree:
        weights = parameters if self.initial is None else optax.tree.add(parameters, self.initial)
        return optax.tree.add_scale(gradient, info.hyperparameters.weight_decay, weights)

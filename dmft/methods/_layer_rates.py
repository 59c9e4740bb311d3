"""A learning rate for each layer."""

from typing import ClassVar

from jaxtyping import PyTree

from ..problem._protocol import StepInfo
from ..problem._spaces import Space
from ._base import Method


class LayerRates(Method):
    """Multiply each layer's update by its factor. The parameters say which arrays are whose."""

    space: ClassVar[Space] = Space.COEFFICIENTS

    def update(
        self, state: None, update: PyTree, gradient: PyTree, parameters: PyTree, info: StepInfo
    ) -> tuple[PyTree, None]:
        return update.by_layer(info.hyperparameters.layer_rates), state

"""A penalty on the change of the feature kernel."""

from typing import ClassVar

import equinox as eqx
import optax
from jaxtyping import Array, ArrayLike, Float

from ..problem._arrays import Scalar, as_int, contract
from ..problem._losses import Outputs
from ..problem._problem import Problem
from ..problem._protocol import StepInfo
from ..problem._spaces import Space
from ..problem._units import Arrays
from ._base import Method, as_strength, now
from ._evaluator import Field


class KernelAnchor(Method):
    """Hold the last hidden layer's kernel Φ on kept examples to its value Φ* as the phase began.

    The penalty is λ/2 × the mean of (Φ − Φ*)² over the pairs of kept examples in a step's batch.

    Args:
        strength: λ, one value or one per phase.
        buffer: as for `DER`. By default all earlier examples are kept.
    """

    space: ClassVar[Space] = Space.COEFFICIENTS
    strength: Float[Array, "*phase"]
    buffer: int | None = eqx.field(static=True)

    def __init__(self, strength: ArrayLike, buffer: int | None = None):
        self.strength = as_strength(strength)
        self.buffer = None if buffer is None else as_int(buffer, "buffer")

    def init(self, parameters: Arrays) -> Arrays:
        return parameters

    def gradient(
        self, state: Arrays, gradient: Arrays, parameters: Arrays, info: StepInfo
    ) -> Arrays:
        anchor, kept = _kernel(info.network.features(state)), info.network.batch.kept

        def penalty(outputs: Outputs, features: Field) -> Scalar:
            return contract("i,ij,j->", kept, (_kernel(features) - anchor) ** 2, kept) / 2

        return optax.tree.add_scale(
            gradient, now(self.strength, info), info.network.gradient(penalty)
        )

    def end_phase(self, state: Arrays, parameters: Arrays, info: StepInfo) -> Arrays:
        return parameters

    def _stored(self, state: Arrays, problem: Problem) -> None:
        return None

    def _resumed(self, fresh: Arrays, stored: None, problem: Problem) -> Arrays:
        return fresh


def _kernel(features: Field) -> Float[Array, "example example"]:
    return contract("is,js->ij", features, features) / features.shape[1]

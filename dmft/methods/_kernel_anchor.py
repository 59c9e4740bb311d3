"""A penalty on the change of the feature kernel."""

from typing import ClassVar

import equinox as eqx
import optax
from jaxtyping import Array, ArrayLike, Float

from .._arrays import Arrays, Outputs, Scalar, as_int, contract
from ..estimators._estimator import Space
from ..problem._problem import Problem
from ..problem._protocol import StepInfo
from ._base import Method, as_strength, now
from ._evaluator import Features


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

        def penalty(outputs: Outputs, features: Features) -> Scalar:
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


def _kernel(features: Features) -> Float[Array, "example example"]:
    return contract("is,js->ij", features, features) / features.shape[1]

"""Learning without forgetting."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from ..problem._arrays import Scalar, concrete_or_none, scalar
from ..problem._batch import Batch
from ..problem._losses import Outputs
from ..problem._problem import Problem
from ..problem._protocol import StepInfo
from ..problem._spaces import Space
from ..problem._units import Arrays
from ._base import Method, as_strength, log_softmax, needs_known_loss, now


class Teacher(NamedTuple):
    parameters: Arrays
    trained: Bool[Array, " output"]


class LwF(Method):
    """Learning without forgetting (Li and Hoiem 2017): on the present inputs, hold the earlier
    tasks' outputs to what they were as the phase began.

    The term is λ × the mean of ½‖f − f⋆‖². Under cross-entropy it is λ × the cross-entropy between
    the two softmaxes at `temperature`, over all those outputs together.

    Args:
        strength: λ, one value or one per phase.
        temperature: divides the outputs in both softmaxes. No factor of its square is added.
    """

    space: ClassVar[Space] = Space.COEFFICIENTS
    strength: Float[Array, "*phase"]
    temperature: Scalar

    def __init__(self, strength: ArrayLike, temperature: ArrayLike = 2.0):
        self.strength, self.temperature = as_strength(strength), scalar(temperature, "temperature")
        if concrete_or_none(self.temperature) == 0:
            raise ValueError("`temperature` must be above 0")

    def init(self, parameters: Arrays) -> Teacher:
        return Teacher(parameters, jnp.zeros(len(parameters["output_bias"]), bool))

    def loss(self, state: Teacher, batch: Batch, outputs: Outputs, info: StepInfo) -> Scalar:
        old, heads = info.network.outputs(state.parameters), state.trained
        if batch.loss.name == "cross_entropy":
            old, new = (log_softmax(f / self.temperature, heads) for f in (old, outputs))
            losses = -jnp.sum(jnp.exp(old) * new, axis=1)
        else:
            losses = batch.loss(outputs, old, heads)
        return now(self.strength, info) * jnp.sum(batch.mean_weights * losses)

    def end_phase(self, state: Teacher, parameters: Arrays, info: StepInfo) -> Teacher:
        batch = info.network.batch
        return Teacher(
            parameters, state.trained | batch.heads.any(0, where=batch.weights[:, None] > 0)
        )

    def _stored(self, state: Teacher, problem: Problem) -> Array:
        return state.trained

    def _resumed(self, fresh: Teacher, stored: Array, problem: Problem) -> Teacher:
        return Teacher(fresh.parameters, stored)

    def _check(self, problem: Problem) -> None:
        super()._check(problem)
        needs_known_loss(self, problem)

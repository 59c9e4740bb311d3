"""Synaptic intelligence."""

import dataclasses

import jax
import optax
from jaxtyping import Array, ArrayLike

from .._arrays import Arrays, Scalar, concrete_or_none, flag, scalar
from ..problem._protocol import StepInfo
from ._base import as_strength
from ._importance import Anchored, ImportancePenalty


class SI(ImportancePenalty):
    """Synaptic intelligence (Zenke et al. 2017): the penalty λ Ω (û − û*)².

    Each phase adds to Ω what a weight's steps took off the task's loss, over the square of its
    whole move plus `damping`. As in the paper, Ω may be negative; its authors' code clips it at 0.

    Args:
        strength: λ, one value or one per phase.
        damping: keeps Ω finite for a weight that has hardly moved.
        implicit: as for `EWC`.
    """

    damping: Scalar

    def __init__(self, strength: ArrayLike, damping: ArrayLike = 0.1, *, implicit: bool = False):
        self.strength, self.implicit = as_strength(strength), flag(implicit, "implicit")
        self.damping = scalar(damping, "damping")
        if concrete_or_none(self.damping) == 0:
            raise ValueError("`damping` must be above 0")

    def init(self, parameters: Arrays) -> Anchored:
        zeros = optax.tree.zeros_like(parameters)
        return Anchored(zeros, parameters, path=zeros)

    def update(
        self, state: Anchored, update: Arrays, gradient: Arrays, parameters: Arrays, info: StepInfo
    ) -> tuple[Arrays, Anchored]:
        update, state = super().update(state, update, gradient, parameters, info)
        path = optax.tree.sub(state.path, optax.tree.mul(gradient, update))
        return update, dataclasses.replace(state, path=path)

    def end_phase(self, state: Anchored, parameters: Arrays, info: StepInfo) -> Anchored:
        def grown(importance: Array, path: Array, end: Array, start: Array) -> Array:
            return importance + path / ((end - start) ** 2 + self.damping)

        importance = jax.tree.map(grown, state.importance, state.path, parameters, state.anchor)
        return Anchored(importance, parameters, path=optax.tree.zeros_like(parameters))

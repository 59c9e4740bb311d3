"""Elastic weight consolidation."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import ArrayLike

from .._arrays import Arrays, Scalar, concrete_or_none, flag, scalar, unknown_name
from ..problem._problem import Problem
from ..problem._protocol import StepInfo
from ._base import as_strength, log_softmax, needs_known_loss
from ._evaluator import Evaluator
from ._importance import Anchored, ImportancePenalty, mean_over_phase

_FISHERS = ("exact", "predicted", "empirical")


class EWC(ImportancePenalty):
    """Elastic weight consolidation (Kirkpatrick et al. 2017): the penalty λ/2 Σ_k F_k (û − û*_k)².

    F_k is the diagonal Fisher information on phase k's examples, and û*_k the weights at its end.

    Args:
        strength: λ, one value or one per phase.
        online: anchor at the last phase's end only, with F ← `decay` × F + F_k.
        decay: for `online`.
        fisher: which targets the squared gradients are taken for. "exact" averages over the
            network's own distribution, "predicted" takes its likeliest class, and "empirical"
            the true targets.
        implicit: take the penalty's step implicitly, so that plain descent stays stable.
    """

    online: bool = eqx.field(static=True)
    decay: Scalar
    fisher: str = eqx.field(static=True)
    _factor: ClassVar[float] = 1.0

    def __init__(
        self,
        strength: ArrayLike,
        *,
        online: bool = False,
        decay: ArrayLike = 1.0,
        fisher: str = "exact",
        implicit: bool = False,
    ):
        self.strength, self.implicit = as_strength(strength), flag(implicit, "implicit")
        self.online, self.decay = flag(online, "online"), scalar(decay, "decay")
        if not online and concrete_or_none(self.decay) not in (None, 1):
            raise ValueError("`decay` has an effect only with `online=True`")
        if fisher not in _FISHERS:
            raise unknown_name("`fisher`", fisher, _FISHERS)
        self.fisher = fisher

    def init(self, parameters: Arrays) -> Anchored:
        zeros = optax.tree.zeros_like(parameters)
        return Anchored(zeros, parameters, None if self.online else zeros)

    def end_phase(self, state: Anchored, parameters: Arrays, info: StepInfo) -> Anchored:
        fisher = mean_over_phase(info, parameters, self._squared_gradients)
        if self.online:
            return Anchored(optax.tree.add_scale(fisher, self.decay, state.importance), parameters)
        importance = optax.tree.add(fisher, state.importance)
        return Anchored(importance, parameters, state.slope(parameters))

    def _squared_gradients(self, network: Evaluator) -> Arrays:
        batch, outputs = network.batch, network.outputs()
        each = jnp.eye(outputs.shape[1])[:, None, :] * batch.heads
        if self.fisher == "empirical":
            slopes = jax.grad(lambda f: batch.losses(f).sum())(outputs)
            return network.per_example(slopes[None], batch.weights[None], 2)
        if batch.loss.name == "squared":
            return network.per_example(each, batch.weights * batch.heads.T, 2)
        # Labels at different positions are independent, so their informations add.
        split, shares = batch.loss.split, batch.loss.shares(batch.targets)[..., None]
        chances = split(batch.heads) * jnp.exp(log_softmax(split(outputs), split(batch.heads)))
        if self.fisher == "exact":
            slopes = chances * split(each).any(axis=-1, keepdims=True) - split(each)
            weights = batch.weights * (shares * chances).reshape(outputs.shape).T
            return network.per_example(slopes.reshape(each.shape), weights, 2)
        likeliest = jax.nn.one_hot(jnp.argmax(chances, axis=-1), chances.shape[-1])
        slopes = (shares * (chances - likeliest)).reshape(1, *outputs.shape)
        return network.per_example(slopes, batch.weights[None], 2)

    def _check(self, problem: Problem) -> None:
        super()._check(problem)
        if self.fisher != "empirical":
            needs_known_loss(self, problem)
        if self.fisher == "predicted" and problem.training.loss.name != "cross_entropy":
            raise ValueError('`fisher="predicted"` picks a class, so it needs cross-entropy')

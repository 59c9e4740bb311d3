"""The examples of one step, with the weights on their losses."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ._arrays import Scalar
from ._losses import Loss, Outputs


class Batch(eqx.Module):
    """The examples that a step sees. A solver may pad it with examples of weight 0.

    Attributes:
        indices: each example's number, counted through all tasks.
        weights: m, on each example's loss.
        targets: y.
        heads: which outputs belong to each example's head.
        loss: gives each example's loss from its outputs, targets and head.
        scales: γ / γ_head, which multiplies the network's outputs, if a head has its own richness.
    """

    indices: Int[Array, " example"]
    weights: Float[Array, " example"]
    targets: Float[Array, "example output"]
    heads: Bool[Array, "example output"]
    loss: Loss
    scales: Float[Array, "*example output"] | None = None

    def objective(self, outputs: Outputs) -> Scalar:
        """Return the weighted loss Σ m_μ ℓ(f_μ, y_μ)."""
        return jnp.sum(self.weights * self.loss(self._at_heads(outputs), self.targets, self.heads))

    def signal(self, outputs: Outputs) -> Outputs:
        """Return the error signal Δ_μ = −m_μ ∂ℓ/∂f_μ."""
        return -jax.grad(self.objective)(outputs)

    def _at_heads(self, outputs: Outputs) -> Outputs:
        return outputs if self.scales is None else outputs * self.scales

    def _without_idle(self, signal: Callable[["Batch", Outputs], Outputs], f: Outputs) -> Outputs:
        """Return a user's signal, with 0 at weight 0: solvers pad with different examples."""
        # Subtracted, and not masked, so that a weight of 0 keeps its derivative.
        fixed = dataclasses.replace(self, weights=jax.lax.stop_gradient(self.weights))
        return signal(self, f) - jnp.where(self.weights[:, None] == 0, signal(fixed, f), 0)

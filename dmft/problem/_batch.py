"""The examples of one step, with the weights on their losses."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._arrays import Outputs, Scalar, divide
from ._losses import Loss


class Batch(eqx.Module):
    """The examples that a step sees. A solver may pad it with examples of weight 0.

    Attributes:
        indices: each example's number, counted through all tasks.
        weights: m, on each example's loss.
        targets: y.
        heads: which outputs belong to each example's head.
        loss: gives each example's loss from its outputs, targets and head.
        scales: γ / γ_head, which multiplies the network's outputs, if a head has its own richness.
        kept: if a method has a `buffer`, the weights that make a mean over the examples kept from
            earlier phases. Those examples have `weights` of 0.
    """

    indices: Int[Array, " example"]
    weights: Float[Array, " example"]
    targets: Float[Array, "example output"]
    heads: Bool[Array, "example output"]
    loss: Loss
    scales: Float[Array, "*example output"] | None = None
    kept: Float[Array, " example"] | None = None

    def objective(self, outputs: Outputs) -> Scalar:
        """Return the weighted loss Σ m_μ ℓ(f_μ, y_μ)."""
        return jnp.sum(self.weights * self.losses(self._at_heads(outputs)))

    def losses(self, outputs: Outputs) -> Float[Array, " example"]:
        """Return each example's loss, for outputs as a method's hooks get them."""
        return self.loss(outputs, self.targets, self.heads)

    @property
    def mean_weights(self) -> Float[Array, " example"]:
        """`weights`, scaled to a sum of 1."""
        return divide(self.weights, self.weights.sum())

    def signal(self, outputs: Outputs) -> Outputs:
        """Return the error signal Δ_μ = −m_μ ∂ℓ/∂f_μ."""
        return -jax.grad(self.objective)(outputs)

    def _part(self, places: Int[Array, " place"], counted: Bool[Array, " place"]) -> "Batch":
        return dataclasses.replace(
            self,
            indices=self.indices[places],
            weights=counted * self.weights[places],
            targets=self.targets[places],
            heads=self.heads[places],
            kept=None if self.kept is None else counted * self.kept[places],
        )

    def _at_heads(self, outputs: Outputs) -> Outputs:
        return outputs if self.scales is None else outputs * self.scales

    def _without_idle(self, signal: Callable[["Batch", Outputs], Outputs], f: Outputs) -> Outputs:
        """Return a user's signal, with 0 at weight 0: solvers pad with different examples."""
        # Subtracted, and not masked, so that a weight of 0 keeps its derivative.
        fixed = dataclasses.replace(self, weights=jax.lax.stop_gradient(self.weights))
        idle = (self.weights == 0) & (True if self.kept is None else self.kept == 0)
        return signal(self, f) - jnp.where(idle[:, None], signal(fixed, f), 0)

"""Two linear tasks of similarity ρ, each trained to the end by gradient flow.

The network is `MLP(activation="linear", richness=γ)`, and `dmft.data.similar` builds the data.
"""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._arrays import as_int, concrete_or_none, real

__all__ = ["forgetting", "residual", "transfer_loss"]


def _similarity(value: ArrayLike) -> Array:
    rho = real(value, "similarity", minimum=-1.0)
    if concrete_or_none(jnp.any(rho > 1)):
        raise ValueError(f"`similarity` must lie between -1 and 1, not {value}")
    return rho


def residual(*, similarity: ArrayLike, richness: ArrayLike, target_norm: ArrayLike = 1.0) -> Array:
    """Compute δ = y − |f₁|, the first task's error after the second, where y = `target_norm`.

    With c = √(1 + γ² y²), and p the root of ρ γ y cosh 2p + ½ (ρ² c + 1 − ρ² + c) sinh 2p = γ y,

        δ = y (1 − ρ) − (1 − ρ²) [y cosh p + ρ (c − 1) sinh p / γ]

    At γ = 0 that is −y ρ (1 − ρ). Arguments broadcast.

    Args:
        similarity: ρ, the overlap of the two tasks' inputs.
        richness: γ.
        target_norm: the length of the vector of a task's targets.

    Returns:
        δ.
    """
    rho, y = _similarity(similarity), real(target_norm, "target_norm", minimum=0.0)
    reach = y * real(richness, "richness", minimum=0.0)
    c = jnp.sqrt(1 + reach**2)
    even, odd = rho * reach, (rho**2 * c + 1 - rho**2 + c) / 2
    # The equation for p is a quadratic in exp(2p).
    p = jnp.log((reach + jnp.sqrt(reach**2 + odd**2 - even**2)) / (even + odd)) / 2
    return y * (1 - rho - (1 - rho**2) * (jnp.cosh(p) + rho * reach / (c + 1) * jnp.sinh(p)))


def forgetting(
    *, similarity: ArrayLike, richness: ArrayLike, examples: int = 4, target_norm: ArrayLike = 1.0
) -> Array:
    """Compute the first task's loss after the second.

    Args:
        similarity: ρ, the overlap of the two tasks' inputs.
        richness: γ.
        examples: how many each task has.
        target_norm: the length of the vector of a task's targets.

    Returns:
        δ² / 2P, for P examples and the `residual` δ.
    """
    delta = residual(similarity=similarity, richness=richness, target_norm=target_norm)
    return delta**2 / (2 * as_int(examples, "examples"))


def transfer_loss(
    *, similarity: ArrayLike, examples: int = 4, target_norm: ArrayLike = 1.0
) -> Array:
    """Compute the second task's loss after the first, which is the same at every richness.

    Args:
        similarity: ρ, the overlap of the two tasks' inputs.
        examples: how many each task has.
        target_norm: the length of the vector of a task's targets.

    Returns:
        y² (1 − ρ)² / 2P, for P examples.
    """
    y = real(target_norm, "target_norm", minimum=0.0)
    return (y * (1 - _similarity(similarity))) ** 2 / (2 * as_int(examples, "examples"))

"""Two signs that a network is losing its ability to learn (Dohare et al. 2024)."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..problem._activations import Activation
from ..problem._arrays import Scalar, divide

_FLAT = 0.01  # a slope at or under which a unit passes on no gradient to speak of


class Plasticity(NamedTuple):
    dead_units: Float[Array, " layer"]
    effective_rank: Float[Array, " layer"]


def plasticity(
    activation: Activation, preactivations: Sequence[Float[Array, "example neuron"]]
) -> Plasticity:
    dead = [jnp.all(jnp.abs(activation.slope(h)) <= _FLAT, axis=0) for h in preactivations]
    ranks = [_effective_rank(activation(h)) for h in preactivations]
    return Plasticity(jnp.mean(jnp.stack(dead), axis=1, dtype=float), jnp.stack(ranks))


def _effective_rank(features: Float[Array, "example neuron"]) -> Scalar:
    """The exponential of the entropy of the singular values, scaled to a sum of 1."""
    values = jnp.linalg.svd(features, compute_uv=False)
    shares = divide(values, values.sum())
    return shares.sum() * jnp.exp(-jnp.sum(shares * jnp.log(jnp.where(shares > 0, shares, 1))))

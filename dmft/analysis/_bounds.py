"""Bounded settings as smooth functions of free ones."""

import numbers
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._arrays import unknown_name


class Bounds(eqx.Module):
    """Exponential against one bound, and logistic between two."""

    low: float = eqx.field(static=True)
    high: float = eqx.field(static=True)

    def bounded(self, free: Array) -> Array:
        if np.isfinite(self.low) and np.isfinite(self.high):
            return self.low + (self.high - self.low) * jax.nn.sigmoid(free)
        if np.isfinite(self.low):
            return self.low + jnp.exp(free)
        return self.high - jnp.exp(-free) if np.isfinite(self.high) else free

    def free(self, value: Array) -> Array:
        if not jnp.all((self.low < value) & (value < self.high)):
            raise ValueError(
                f"A setting must start strictly inside its `bounds`, ({self.low:g}, "
                f"{self.high:g}), but one is {np.array2string(np.asarray(value), threshold=6)}"
            )
        if np.isinf(self.low) and np.isinf(self.high):
            return value
        above = jnp.log(value - self.low) if np.isfinite(self.low) else 0
        return jnp.asarray(above - (jnp.log(self.high - value) if np.isfinite(self.high) else 0))


def _is_one(bounds: PyTree) -> bool:
    pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    numeric = pair and all(end is None or isinstance(end, numbers.Real) for end in bounds)
    return bounds is None or isinstance(bounds, str) or numeric


def as_bounds(bounds: PyTree, arrays: PyTree) -> list[Bounds]:
    """One for each leaf of `arrays`. Bounds given for a branch hold for all its leaves."""
    if _is_one(bounds):
        if isinstance(bounds, str) and bounds != "positive":
            raise unknown_name("bounds", bounds, ["positive"], ", or give (low, high)")
        low, high = (0, None) if bounds == "positive" else bounds or (None, None)
        one = Bounds(-np.inf if low is None else low, np.inf if high is None else high)
        return [one] * len(jax.tree.leaves(arrays))
    if isinstance(bounds, dict) and isinstance(arrays, dict):
        for name in bounds.keys() - arrays.keys():
            raise unknown_name("setting in `bounds`:", name, map(str, arrays))
        bounds = type(arrays)((name, bounds.get(name)) for name in arrays)
    try:
        branches: list[tuple[Any, PyTree]] = []
        jax.tree.map(
            lambda *pair: branches.append(pair), bounds, arrays, is_leaf=lambda x: x is not bounds
        )
    except ValueError:
        branches = []
    if not branches or branches[0][0] is bounds:
        raise ValueError(
            f'`bounds` must be "positive", (low, high), or those arranged like the settings, '
            f"not {bounds!r}"
        )
    return [one for pair in branches for one in as_bounds(*pair)]

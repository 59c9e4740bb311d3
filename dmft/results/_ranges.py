"""The range of a quantity that is made of scores, so that its interval can stay within it."""

import warnings
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._arrays import library_for

Range = tuple[Array | float, Array | float]
Scores = dict[str, np.ndarray]

_CORNERS = 24


def range_of(
    quantity: Callable[[Scores], Array], shapes: dict[str, tuple[int, ...]], *, is_bounded: bool
) -> Range | None:
    """Return the range of a function that only picks and averages these scores.

    They lie between 0 and 1, or with `is_bounded=False` above 0. Such a function is extreme where
    all are 0 or all are 1, which is tried against random mixtures of the two.
    """
    rng = np.random.default_rng(0)

    def at_corner(ones: float) -> Array:
        drawn = {
            name: (rng.random(shape) < ones).astype(np.float32) for name, shape in shapes.items()
        }
        xp, found = library_for(quantity(drawn))
        return xp.asarray(found, jnp.result_type(float))

    try:
        with warnings.catch_warnings(action="ignore"):
            first, last, *mixed = [at_corner(ones) for ones in (0, 1, *[0.5] * _CORNERS)]
    except Exception:  # it reads something else too, or it is undefined at a corner
        return None
    xp, (first, last, mixed) = library_for((first, last, mixed))
    low, high, corners = xp.minimum(first, last), xp.maximum(first, last), xp.asarray(mixed)
    holds = (low < high) & ((low <= corners) & (corners <= high)).all(axis=0)
    if not is_bounded:
        holds &= (first < last) & (first == 0)
        low, high = 0.0, np.inf
    ends = xp.where(holds, low, -np.inf), xp.where(holds, high, np.inf)
    return jnp.asarray(ends[0], first.dtype), jnp.asarray(ends[1], first.dtype)

"""The range of a quantity that is made of scores, so that its interval can stay within it."""

import warnings
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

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
        return jnp.asarray(quantity(drawn), float)

    try:
        with warnings.catch_warnings(action="ignore"):
            first, last, *mixed = [at_corner(ones) for ones in (0, 1, *[0.5] * _CORNERS)]
    except Exception:  # it reads something else too, or it is undefined at a corner
        return None
    low, high, corners = jnp.minimum(first, last), jnp.maximum(first, last), jnp.asarray(mixed)
    holds = (low < high) & ((low <= corners) & (corners <= high)).all(axis=0)
    if not is_bounded:
        return jnp.where(holds & (first < last) & (first == 0), 0.0, -np.inf), np.inf
    return jnp.where(holds, low, -np.inf), jnp.where(holds, high, np.inf)

"""Columns that JAX's floats would blur: large numbers that lie close together, as Unix times do."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Real

from .._arrays import concrete_or_none
from ._axes import Names

_BLUR = 1e-3  # the rounding that a column may suffer, as a share of its standard deviation
_LARGE = 1000  # an array's smaller numbers may lie close on purpose, as saturated features do


def blurred_column(values: Real[np.ndarray, "example column"]) -> tuple[int, float, str] | None:
    """The first column that rounding would blur, a number to subtract from it, and the reason."""
    dtype = jnp.result_type(float)
    if np.can_cast(values.dtype, dtype):
        return None
    low, high = values.min(axis=0).astype(float), values.max(axis=0).astype(float)
    # A range below 1e-14 of the size is only the rounding of a constant in float64.
    narrow = (1e-14 * np.abs(low) < high - low) & (high - low < np.abs(low))
    for column in np.flatnonzero(narrow & (np.abs(high) < np.finfo(dtype).max)):
        exact = values[:, column].astype(float)
        error = np.abs(exact.astype(dtype) - exact).max()
        if error > _BLUR * exact.std():
            offset = round(float(low[column]), -math.floor(math.log10(exact.std())))
            why = (
                f"runs from {low[column]:.15g} to {high[column]:.15g}, and {dtype} would move its "
                f"values by up to {error:.2g}: subtract a number near them"
            )
            return int(column), int(offset) if offset.is_integer() else offset, why
    return None


def check_rounding(given: object, names: Names | None, what: str) -> None:
    """Raise if an array, a list or a DataFrame has such a column."""
    values = given.to_numpy() if hasattr(given, "to_numpy") else given
    if isinstance(values, list | tuple):
        values = concrete_or_none(values)
    if not isinstance(values, np.ndarray) or values.ndim > 2:
        return
    values = np.asarray(values, float if values.dtype == object else None).reshape(len(values), -1)
    large = np.flatnonzero(np.abs(values[0].astype(float)) > _LARGE)
    if found := blurred_column(values[:, large]):
        column = int(large[found[0]])
        raise ValueError(f"Column {names[column] if names else column!r} of `{what}` {found[2]}")

"""What the axes and columns of users' arrays mean, so that none is matched by position alone."""

from typing import Any

import numpy as np
from jaxtyping import Array

Names = tuple[str, ...]

_MOST_COLOURS = 4


def channels_first(shape: tuple[int, ...], channel_axis: int | None) -> bool:
    """Whether one example of this shape is [channel, row, column], as PyTorch has it."""
    if len(shape) != 3 or channel_axis is not None:
        return len(shape) == 3 and channel_axis == 1
    first, middle, last = shape
    if first != middle == last and (last not in (1, 3) or first == 1):
        return True
    return first <= _MOST_COLOURS < last and first != middle


def check_same_layout(first: tuple[int, ...], second: tuple[int, ...], what: str) -> None:
    """Raise if two shapes of an example differ in the order of their axes, so flatten unalike."""
    a, b = ([size for size in shape if size > 1] for shape in (first, second))
    if a != b and sorted(a) == sorted(b):
        raise ValueError(
            f"{what} has examples of shape {second}, and the others have {first}: "
            "transpose them into one order of axes"
        )


def column_names(table: Any) -> Names | None:
    """A DataFrame's column names. None for an array, or for columns that are only counted."""
    if not hasattr(table, "columns"):
        return None
    names = tuple(map(str, table.columns))
    counted = len(names) > 0 and list(table.columns) == list(range(len(names)))
    return None if counted else names


def by_name(values: Array, names: Names | None, wanted: Names | None, what: str) -> Array:
    """`values`, whose columns are called `names`, with those in the order of `wanted`."""
    if names is None or wanted is None or names == wanted:
        return values
    if sorted(names) != sorted(wanted) or len(set(names)) < len(names):
        apart = sorted(set(names) ^ set(wanted)) or "repeated names"
        raise ValueError(
            f"{what} and the training examples differ in their columns: {apart}. "
            "Rename them, or pass `.to_numpy()` to match them by position."
        )
    return values[:, np.array([names.index(name) for name in wanted])]

"""What the axes and columns of users' arrays mean, so that none is matched by position alone."""

import unicodedata
from collections.abc import Sequence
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


def folded(name: str) -> str:
    """A name as it is compared: without regard to case or spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def places(names: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """Where each of `wanted` is among `names`, or None if they are not the same names.

    Case and spacing count only where nothing else tells two columns apart.
    """
    for own, theirs in ((names, wanted), ([*map(folded, names)], [*map(folded, wanted)])):
        if list(own) == list(theirs):
            return [*range(len(own))]
        place = {name: number for number, name in enumerate(own)}
        if sorted(own) == sorted(theirs) and len(place) == len(own):
            return [place[name] for name in theirs]
    return None


def by_name(values: Array, names: Names | None, wanted: Names | None, what: str) -> Array:
    """`values`, whose columns are called `names`, with those in the order of `wanted`."""
    if names is None or wanted is None or names == wanted:
        return values
    order = places(names, wanted)
    if order is None:
        apart = sorted(set(names) ^ set(wanted)) or "repeated names"
        raise ValueError(
            f"{what} and the training examples differ in their columns: {apart}. Rename them, "
            "read related files in one call, or pass plain arrays to match them by position."
        )
    return values[:, np.array(order)]

"""Users' labels as the numbers of classes."""

import math
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .._arrays import as_int, check_unmasked, concrete_or_none

Classes = tuple[Hashable, ...]

IGNORED = -100  # at a position of a sequence, as in PyTorch
_LARGEST_INDEX = 1000  # a larger label among few others is a code, such as a year


def in_order(names: Iterable[str]) -> list[str]:
    """Sorted: by value if all are numbers, so that "10" follows "9"."""
    ordered = sorted(names)
    if all(re.fullmatch(r"[+-]?[0-9]+(\.[0-9]+)?", name) for name in ordered):
        ordered.sort(key=float)
    return ordered


def class_names(classes: int | Sequence[Hashable]) -> Classes:
    if np.ndim(classes) == 0:  # type: ignore[arg-type]
        return tuple(range(as_int(classes, "classes")))
    names = tuple(np.asarray(classes).tolist())
    if len(set(names)) != len(names):
        raise ValueError(f"`classes` repeats a name: {names}")
    return names


def number_labels(
    labels: Any, classes: int | Sequence[Hashable] | None
) -> tuple[Int[Array, " example"], Classes]:
    """Each example's place among the classes, and the classes."""
    names = None if classes is None else class_names(classes)
    check_unmasked(labels, "labels")
    seen = concrete_or_none(labels) if isinstance(labels, jax.Array) else np.asarray(labels)
    if seen is None:
        if names is None or names != tuple(range(len(names))):
            raise ValueError("Traced `labels` need `classes=` as a number")
        return jnp.where(labels < 0, len(names), labels).astype(jnp.int32), names
    if seen.ndim != 1 or seen.size == 0:
        raise ValueError(f"`labels` must be [example], not {seen.shape}: pass targets as `y`")
    values = seen.tolist()
    # NumPy turns a NaN in a list of words into the word "nan".
    for row, value in enumerate(labels if isinstance(labels, list | tuple) else values):
        if _is_missing(value) or (values[row] in ("nan", "") and values[row] not in (names or ())):
            raise ValueError(f"`labels` has {value!r} at example {row}, a missing value")
    names = names or _default_classes(values)
    position = {name: index for index, name in enumerate(names)}
    for row, value in enumerate(values):
        if value not in position:
            shown = names if len(names) <= 20 else f"({names[0]!r}, …, {names[-1]!r})"
            raise ValueError(
                f"`labels` has {value!r} at example {row}, which is outside `classes` {shown}"
            )
    return jnp.asarray(np.array([position[value] for value in values], np.int32)), names


def is_per_position(labels: Any, x: Array, classes: object) -> bool:
    """Whether there is a label for each position of `x`. One-hot rows are a slip for targets."""
    if np.ndim(labels) != 2 or x.ndim < 2 or not 1 < np.shape(labels)[1] == x.shape[1]:
        return False
    seen = np.asarray(labels)
    is_one_hot = np.isin(seen, (0, 1)).all() and ((seen == 1).sum(axis=1) == 1).all()
    return classes is not None or not is_one_hot


def number_positions(
    labels: Any, classes: int | Sequence[Hashable] | None
) -> tuple[Int[Array, "example position"], Classes]:
    seen = np.asarray(labels)
    counted, places = seen != IGNORED, np.full(seen.shape, IGNORED, np.int32)
    if not counted.any(axis=1).all():
        raise ValueError(f"Example {counted.any(axis=1).argmin()} has no label but {IGNORED}")
    places[counted], names = number_labels(seen[counted], classes)
    return jnp.asarray(places), names


def _is_missing(value: object) -> bool:
    if isinstance(value, float | np.floating):
        return not math.isfinite(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def _default_classes(values: list[Any]) -> Classes:
    if all(isinstance(value, str) for value in values):
        return tuple(in_order(set(values)))
    if not all(isinstance(value, int | float | np.number) for value in values):
        raise ValueError("`labels` must be all words or all integers, unless `classes` lists them")
    found = sorted({int(value) for value in values})
    if found[0] < 0 and 0 in found:
        raise ValueError(
            f"`labels` has {found[0]} at example {values.index(found[0])}, which beside 0 often "
            "means no label: remove such examples, or list the classes in `classes=`"
        )
    sparse = found[-1] > _LARGEST_INDEX and 2 * len(found) < found[-1]
    return tuple(found if found[0] < 0 or sparse else range(found[-1] + 1))

"""A module's parameters, and the matrices that its products make of them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Int


class UnmappedError(ValueError):
    """The module is no network that dmft can widen."""


def _broadcast(x: np.ndarray, shape: tuple[int, ...], broadcast_dimensions: Any, **_: Any) -> Any:
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)


def _slice(x: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


# The primitives that only move entries, in NumPy. They are run on the entries' numbers.
MOVES: dict[str, Callable[..., Any]] = dict(
    broadcast_in_dim=_broadcast,
    reshape=lambda x, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(
        new_sizes
    ),
    transpose=lambda x, permutation: x.transpose(permutation),
    squeeze=lambda x, dimensions: x.squeeze(dimensions),
    slice=_slice,
    rev=lambda x, dimensions: np.flip(x, dimensions),
    split=lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    concatenate=lambda *xs, dimension: np.concatenate(xs, dimension),
    stack=lambda *xs, axis: np.stack(xs, axis),
    unstack=lambda x, axis: [*np.moveaxis(x, axis, 0)],
)


@dataclasses.dataclass(eq=False)
class Matrix:
    """One way to use a parameter, or a part of one, in a product.

    Attributes:
        name: the array's in dmft. A matrix and its transpose have the same.
        entries: the place of each in the flattened parameter.
        taps: how many positions a convolution reads.
    """

    name: str
    parameter: str
    entries: Int[np.ndarray, "fan_in size"]
    taps: int
    is_lookup: bool
    is_transposed: bool = False

    def __repr__(self) -> str:
        return f"{self.name}{'ᵀ' * self.is_transposed}{self.entries.shape}"


class Matrices:
    """The matrices so far, which the graphs of both modes share."""

    def __init__(self, parameters: dict[str, np.ndarray]):
        self.parameters, self._names = parameters, [*parameters]
        self._starts = np.cumsum([0, *(array.size for array in parameters.values())])
        self._found: dict[str, list[Matrix]] = {name: [] for name in parameters}

    def entries(self, name: str) -> np.ndarray:
        """Number the parameter's entries, counting on through all parameters."""
        start, array = self._starts[self._names.index(name)], self.parameters[name]
        return np.arange(start, start + array.size, dtype=np.int32).reshape(array.shape)

    def of(
        self, entries: Int[np.ndarray, "fan_in size"], taps: int, is_lookup: bool
    ) -> list[Matrix]:
        """Return a matrix for each run of columns that is from one parameter."""
        first, last = (
            np.searchsorted(self._starts, ends, "right") - 1
            for ends in (entries.min(0), entries.max(0))
        )
        if (first != last).any():
            raise UnmappedError(
                f"Cannot map `{self._names[first[0]]}`: it is joined with another parameter along "
                "its inputs. Apply each by itself, and add the results."
            )
        cuts = np.flatnonzero(np.diff(first)) + 1
        parts = zip(first[np.r_[0, cuts]], np.split(entries, cuts, axis=1), strict=True)
        return [self._one(self._names[n], x - self._starts[n], taps, is_lookup) for n, x in parts]

    def _one(self, parameter: str, entries: np.ndarray, taps: int, is_lookup: bool) -> Matrix:
        found = self._found[parameter]
        for old in found:
            if np.array_equal(old.entries, entries):
                return old
        name = f"{parameter} {len(found) + 1}" if found else parameter
        new = Matrix(name, parameter, entries, taps, is_lookup)
        if twin := next((old for old in found if np.array_equal(old.entries.T, entries)), None):
            new.name, new.is_transposed = twin.name, True
        elif np.bincount(np.concatenate([m.entries.ravel() for m in (*found, new)])).max() > 1:
            raise UnmappedError(
                f"Cannot map `{parameter}`: its products share some of its entries and not all. "
                "Give each part a parameter of its own."
            )
        found.append(new)
        return new

"""Convolutions, lookups and contractions as rows times a matrix; and pooling as slices.

XLA's own convolutions and pooling are many times slower on a CPU, inside a loop.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..networks._blocks import one_hot

_LARGEST_WINDOW = 256


class Lowered(NamedTuple):
    function: Callable[..., Array]
    taps: int = 1
    is_lookup: bool = False


def lowered(
    name: str, options: dict[str, Any], inputs: Sequence[Any], weights: Sequence[bool]
) -> Lowered | None:
    """Return what stands for this primitive, if anything. `weights` says which inputs are such."""
    if name == "conv_general_dilated" and weights[1] and options["feature_group_count"] == 1:
        sides = options["dimension_numbers"].rhs_spec[2:]
        taps = math.prod(inputs[1].shape[axis] for axis in sides)
        return Lowered(functools.partial(_convolved, **options), taps)
    if name in ("reduce_window_max", "reduce_window_sum"):
        is_small = math.prod(options["window_dimensions"]) <= _LARGEST_WINDOW
        return Lowered(functools.partial(_pooled, name, **options)) if is_small else None
    if name not in ("gather", "dynamic_slice") or not weights[0] or len(inputs[0].shape) != 2:
        return None
    (count, size), numbers = inputs[0].shape, options.get("dimension_numbers")
    if options["slice_sizes"] != (1, size):
        return None
    if numbers is None:
        return Lowered(lambda table, row, _: one_hot(row[None], count) @ table, is_lookup=True)
    kept, batch = 2 - len(numbers.collapsed_slice_dims), len(inputs[1].shape) - 1
    if numbers.offset_dims != tuple(range(batch, batch + kept)) or numbers.start_index_map[0]:
        return None

    def looked_up(table: Array, rows: Array) -> Array:
        return one_hot(rows[..., 0] if kept == 1 else rows[..., :1], count) @ table

    return Lowered(looked_up, is_lookup=True)


def _windows(
    x: Array, fill: float, sizes: Any, strides: Any, padding: Any, spacing: Any, dilation: Any
) -> list[Array]:
    """Return what each entry of a window sees, over all its places."""
    widths = [(*ends, gap - 1) for ends, gap in zip(padding, spacing, strict=True)]
    x = jax.lax.pad(x, jnp.asarray(fill, x.dtype), widths) if np.any(widths) else x
    room = np.array(x.shape) - (np.array(sizes) - 1) * dilation
    starts = (np.multiply(entry, dilation) for entry in itertools.product(*map(range, sizes)))
    return [jax.lax.slice(x, start.tolist(), (start + room).tolist(), strides) for start in starts]


def _convolved(x: Array, filters: Array, *, dimension_numbers: Any, **options: Any) -> Array:
    (batch, channel, *places), (outputs, inputs, *sides), result = dimension_numbers
    x, filters = x.transpose(batch, *places, channel), filters.transpose(*sides, inputs, outputs)
    strides, spacing, dilation = (
        (1, *options[name], 1) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    sizes, padding = (1, *filters.shape[:-2], 1), ((0, 0), *options["padding"], (0, 0))
    patches = jnp.concatenate(_windows(x, 0, sizes, strides, padding, spacing, dilation), axis=-1)
    found = patches @ filters.reshape(-1, filters.shape[-1])
    return found.transpose(np.argsort([result[0], *result[2:], result[1]]).tolist())


def _pooled(name: str, x: Array, **options: Any) -> Array:
    keys = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
    shape = [options[key] for key in keys]
    if name == "reduce_window_sum":
        return functools.reduce(jnp.add, _windows(x, 0, *shape))
    # Of equal entries the first gets the gradient, as in PyTorch and XLA.
    return functools.reduce(lambda a, b: jnp.where(a >= b, a, b), _windows(x, -np.inf, *shape))


class Rows(NamedTuple):
    """A contraction as `result(factor, rows(x) @ matrix)`, where the last may be in parts."""

    rows: Callable[[Array], Array]
    matrix: np.ndarray
    result: Callable[..., Array]


def as_rows(numbers: Any, inputs: Sequence[Any], side: int, entries: np.ndarray) -> Rows | None:
    """`side` is the place of the weights among the `inputs`, and `entries` has their numbers."""
    (summed, own_summed), (batch, own_batch) = ((pair[1 - side], pair[side]) for pair in numbers)
    shape = inputs[1 - side].shape
    free = [axis for axis in range(len(shape)) if axis not in (*summed, *batch)]
    own_free = [axis for axis in range(entries.ndim) if axis not in (*own_summed, *own_batch)]
    fan_in, sizes = math.prod(shape[axis] for axis in summed), [entries.shape[a] for a in own_free]
    copies = entries.transpose(*own_batch, *own_summed, *own_free).reshape(
        -1, fan_in, math.prod(sizes)
    )
    if not summed or (copies[1:] != copies[0]).any():
        return None

    def result(factor: float, *parts: Array) -> Array:
        found = jnp.concatenate(parts, axis=1).reshape(*(shape[a] for a in (*batch, *free)), *sizes)
        if side == 0:
            found = jnp.moveaxis(
                found, range(-len(sizes), 0), range(len(batch), len(batch) + len(sizes))
            )
        return found if factor == 1 else factor * found

    return Rows(
        lambda x: x.transpose(*batch, *free, *summed).reshape(-1, fan_in), copies[0], result
    )

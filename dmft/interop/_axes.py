"""Where the neurons lie in each array of a graph.

An array's *labels* number the neuron of each entry. They have its axes, with a length of 1 along
those on which the neuron stays the same. For an array without neurons, they say in the same way
along which axes it varies.
"""

import math
from collections.abc import Iterable

import numpy as np

from ._arrays import MOVES
from ._graph import Node

# Through these the labels themselves are followed, since a reshape may join axes and part them.
_EXACT = "broadcast_in_dim", "reshape", "transpose", "squeeze"


def along(shape: tuple[int, ...], axes: Iterable[int]) -> np.ndarray:
    own = [size if axis in set(axes) else 1 for axis, size in enumerate(shape)]
    return np.arange(math.prod(own), dtype=np.int32).reshape(own)


def axes_of(labels: np.ndarray) -> set[int]:
    return {axis for axis, size in enumerate(labels.shape) if size > 1}


def varying(array: np.ndarray) -> np.ndarray:
    """Return the array with a length of 1 along each axis on which it is constant."""
    for axis in range(array.ndim):
        if array.shape[axis] > 1 and (
            not array.strides[axis] or not np.diff(array, axis=axis).any()
        ):
            array = array.take([0], axis)
    return array


def followed(node: Node, result: int, labels: dict[int, np.ndarray]) -> np.ndarray:
    """Return a result's labels, from those of some inputs by their places."""
    shape = node.outputs[result].shape
    if node.name in _EXACT:
        whole = np.broadcast_to(labels[0], node.inputs[0].shape)
        return varying(MOVES[node.name](whole, **node.options))
    axes = {new for place, own in labels.items() for new in landed(node, place, axes_of(own))}
    axes |= {node.options["dimension"]} if node.name == "iota" else set()
    fresh = along(shape, axes)
    return next((own for own in labels.values() if own.shape == fresh.shape), fresh)


def summed(node: Node, place: int) -> set[int]:
    """Return the axes of an input whose entries the node combines."""
    options = node.options
    if node.name == "dot_general":
        return set(options["dimension_numbers"][0][place])
    if node.name == "conv_general_dilated":
        is_dense = options["feature_group_count"] == 1
        return {options["dimension_numbers"][place][1]} if is_dense else set()
    if node.name.startswith("cum") or node.name == "sort":
        return {options.get("axis", options.get("dimension", -1))}
    if node.name == "top_k":
        return {len(node.inputs[0].shape) - 1}
    return set(options.get("axes", ()))


def landed(node: Node, place: int, axes: set[int]) -> set[int]:
    """Return the result's axes that these axes of an input become."""
    options, rank = node.options, len(node.inputs[place].shape)
    if node.name == "dot_general":
        contracted, batch = options["dimension_numbers"]
        order = [(place, axis) for axis in batch[place]]
        for side, value in enumerate(node.inputs):
            gone = *contracted[side], *batch[side]
            order += [(side, axis) for axis in range(len(value.shape)) if axis not in gone]
        return {new for new, (side, axis) in enumerate(order) if side == place and axis in axes}
    if node.name == "conv_general_dilated":
        numbers = options["dimension_numbers"]
        if place:
            return {numbers.out_spec[1]} if numbers.rhs_spec[0] in axes else set()
        return {
            new for old, new in zip(numbers.lhs_spec, numbers.out_spec, strict=True) if old in axes
        }
    if node.name == "gather":
        numbers, count = options["dimension_numbers"], len(node.outputs[0].shape)
        gone = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
        kept = range(rank - 1) if place else [axis for axis in range(rank) if axis not in gone]
        new = [axis for axis in range(count) if (axis in numbers.offset_dims) != bool(place)]
        found = {to for old, to in zip(kept, new, strict=True) if old in axes}
        is_shuffled = not place and axes & set(gone)  # the indices then pick among neurons
        return found | (set(range(count)) - set(new) if is_shuffled else set())
    if node.name == "stack":
        return {axis + (axis >= options["axis"]) for axis in axes}
    gone = (options["axis"],) if node.name == "unstack" else options.get("axes", ())
    if gone:
        return {axis - sum(other < axis for other in gone) for axis in axes - set(gone)}
    return axes if rank == len(node.outputs[0].shape) else set()

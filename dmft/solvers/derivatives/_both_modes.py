"""Differences as a linear operation, which JAX can evaluate or transpose.

A derivative rule cannot tell forward mode from reverse, yet one needs a single difference and the
other one for each entry. As a primitive, the choice waits until JAX uses it one way or the other.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.flatten_util import ravel_pytree
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from ...results._solution import Solution
from .._compiled import Sealed
from ._differences import Neighbours, Vectors

# Its operands are a stack of directions and the arrays of `Neighbours`. Those have `axes` in front
# of them, one for each `vmap` over the settings, and None where an array is shared.
_slopes = Primitive("differences")
_slopes.multiple_results = True
Axes = tuple[tuple[int | None, ...], ...]


class _Structure(NamedTuple):
    """How the arrays make up `Neighbours`.

    Keys travel as plain integers, since JAX cannot carry one out of a `cond` for a backward pass.
    """

    tree: jax.tree_util.PyTreeDef
    key_kinds: tuple[Any, ...]

    def filled(self, arrays: Sequence[Array]) -> Neighbours:
        leaves = [
            jnp.asarray(x) if kind is None else jax.random.wrap_key_data(x, impl=kind)
            for x, kind in zip(arrays, self.key_kinds, strict=True)
        ]
        return jax.tree.unflatten(self.tree, leaves).opened()


def _flattened(around: Neighbours) -> tuple[list[Array], _Structure]:
    leaves, tree = jax.tree.flatten(Sealed.of(around))
    is_key = [jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in leaves]
    pairs = list(zip(leaves, is_key, strict=True))
    kinds = tuple(jax.random.key_impl(x) if key else None for x, key in pairs)
    return [jax.random.key_data(x) if key else x for x, key in pairs], _Structure(tree, kinds)


def tangent_by_differences(around: Neighbours, along: PyTree) -> Solution:
    arrays, structure = _flattened(around)
    found = _slopes.bind(ravel_pytree(along)[0][None], *arrays, structure=structure, axes=())
    floats = eqx.filter(around.solution, eqx.is_inexact_array)
    return jax.tree.unflatten(jax.tree.structure(floats), [slopes[0] for slopes in found])


def _mapped(function: Any, structure: _Structure, axes: Axes) -> Any:
    def opened(linear: PyTree, *arrays: Array) -> PyTree:
        return function(structure.filled(arrays), linear)

    return functools.reduce(lambda inner, each: jax.vmap(inner, (0, *each)), axes, opened)


@_slopes.def_impl
def _evaluate(
    directions: Vectors, *arrays: Array, structure: _Structure, axes: Axes
) -> list[Array]:
    return _mapped(Neighbours.push, structure, axes)(directions, *arrays)


@_slopes.def_abstract_eval
def _shapes(*operands: Any, structure: _Structure, axes: Axes) -> list[jax.core.ShapedArray]:
    def zeros(around: Neighbours, directions: Vectors) -> list[Array]:
        return [jnp.zeros((len(directions), *x.shape), x.dtype) for x in around.values]

    given = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
    found = jax.eval_shape(_mapped(zeros, structure, axes), *given)
    return [jax.core.ShapedArray(x.shape, x.dtype) for x in found]


def _transpose(
    cotangents: Sequence[Any], directions: Any, *arrays: Array, structure: _Structure, axes: Axes
) -> list[Array | None]:
    asked = [None if isinstance(c, ad.Zero) else c for c in cotangents]
    pull = functools.partial(Neighbours.pull, entries=directions.aval.shape[-1])
    found = _mapped(pull, structure, axes)(asked, *arrays) if jax.tree.leaves(asked) else None
    return [found, *[None] * len(arrays)]


def _batch(
    operands: Sequence[Array], dims: Sequence[int | None], *, structure: _Structure, axes: Axes
) -> tuple[list[Array], list[int]]:
    size = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
    directions, *arrays = (
        x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims, strict=True)
    )
    if dims[0] is None:
        directions = jnp.broadcast_to(directions, (size, *directions.shape))
    each = tuple(None if dim is None else 0 for dim in dims[1:])
    if 0 in each:
        found = _slopes.bind(directions, *arrays, structure=structure, axes=(*axes, each))
        return found, [0] * len(found)
    # More directions at the same settings join the stack, so that they run in bounded memory.
    at, count = len(axes), directions.shape[-2]
    stack = jnp.moveaxis(directions, 0, at).reshape(*directions.shape[1:-2], size * count, -1)
    found = _slopes.bind(stack, *arrays, structure=structure, axes=axes)
    found = [x.reshape(*x.shape[:at], size, count, *x.shape[at + 1 :]) for x in found]
    return found, [at] * len(found)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **options: Any) -> tuple[list, list]:
    """For second derivatives: it is linear in the directions, and the solves have their rule."""
    directions, *arrays = primals
    moving = {
        number: tangent
        for number, tangent in enumerate(tangents[1:])
        if not isinstance(tangent, ad.Zero) and eqx.is_inexact_array(arrays[number])
    }

    def at(moved: dict[int, Array]) -> list[Array]:
        return _evaluate(directions, *(moved.get(n, x) for n, x in enumerate(arrays)), **options)

    found, change = jax.jvp(at, ({number: arrays[number] for number in moving},), (moving,))
    if not isinstance(tangents[0], ad.Zero):
        change = [*map(jnp.add, change, _slopes.bind(tangents[0], *arrays, **options))]
    return found, change


mlir.register_lowering(_slopes, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_slopes] = _jvp
ad.primitive_transposes[_slopes] = _transpose
batching.primitive_batchers[_slopes] = _batch

"""Trees that hold functions, in a form that JAX's transformations can return."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

_ARRAY = object()  # stands for one among the static leaves


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sealed:
    """A tree whose functions are static. It is flat, so passing it on costs next to nothing."""

    arrays: tuple[Any, ...]
    rest: tuple[tuple[Hashable, ...], Any] = dataclasses.field(metadata=dict(static=True))

    @staticmethod
    def of(tree: PyTree) -> "Sealed":
        leaves, structure = jax.tree.flatten(tree)
        moves = [eqx.is_array(x) or isinstance(x, jax.ShapeDtypeStruct) for x in leaves]
        pairs = list(zip(leaves, moves, strict=True))
        static = tuple(_ARRAY if is_array else x for x, is_array in pairs)
        return Sealed(tuple(x for x, is_array in pairs if is_array), (static, structure))

    def __reduce__(self) -> tuple[Any, ...]:
        return Sealed.of, (self.opened(),)  # the structure of a Module does not pickle

    def opened(self) -> PyTree:
        (leaves, structure), arrays = self.rest, iter(self.arrays)
        return jax.tree.unflatten(structure, [next(arrays) if x is _ARRAY else x for x in leaves])

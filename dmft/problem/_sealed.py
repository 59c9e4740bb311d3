"""Trees that hold functions, in a form that JAX's transformations can return."""

from collections.abc import Hashable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree


class Sealed(eqx.Module):
    """A tree whose functions are static, so that it can cross a transformation."""

    arrays: PyTree
    rest: tuple[tuple[Hashable, ...], Any] = eqx.field(static=True)

    @staticmethod
    def of(tree: PyTree) -> "Sealed":
        arrays, rest = eqx.partition(tree, eqx.is_array)
        leaves, structure = jax.tree.flatten(rest)
        return Sealed(arrays, (tuple(leaves), structure))

    def __reduce__(self) -> tuple[Any, ...]:
        return Sealed.of, (self.opened(),)  # the structure of a Module does not pickle

    def opened(self) -> PyTree:
        leaves, structure = self.rest
        return eqx.combine(self.arrays, jax.tree.unflatten(structure, leaves))

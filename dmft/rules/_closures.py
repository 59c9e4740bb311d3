"""An optax optimiser as a pytree.

optax keeps its settings in closures. As leaves, the arrays among them can be differentiated, and
can change without compiling again.
"""

import types
from collections.abc import Hashable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree


class _Template:
    """A function apart from its closure. optax's own read no global that could change."""

    def __init__(self, function: types.FunctionType):
        self.function = function
        self.key = function.__code__ if _is_from_optax(function) else function

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Template) and self.key == other.key

    def __repr__(self) -> str:
        return self.function.__qualname__


class Closure(eqx.Module):
    template: _Template = eqx.field(static=True)
    cells: dict[str, Any]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        old = self.template.function
        cells = tuple(types.CellType(self.cells[name]) for name in old.__code__.co_freevars)
        new = types.FunctionType(old.__code__, old.__globals__, None, old.__defaults__, cells)
        new.__kwdefaults__ = old.__kwdefaults__
        return new(*arguments, **keywords)


def _is_from_optax(function: types.FunctionType) -> bool:
    return function.__globals__.get("__name__", "").startswith("optax.")


def with_open_closures(tree: PyTree, inside: tuple[object, ...] = ()) -> PyTree:
    """Replace each function in `tree` by a `Closure`, where all that it holds can cross `jit`."""

    def opened(leaf: object) -> object:
        if not isinstance(leaf, types.FunctionType) or not leaf.__closure__ or leaf in inside:
            return leaf
        try:
            held = zip(leaf.__code__.co_freevars, leaf.__closure__, strict=True)
            cells = with_open_closures({n: c.cell_contents for n, c in held}, (*inside, leaf))
        except ValueError:  # an empty cell
            return leaf
        fit = all(isinstance(part, jax.Array | Hashable) for part in jax.tree.leaves(cells))
        return Closure(_Template(leaf), cells) if fit else leaf

    return jax.tree.map(opened, tree)


def transformations(tree: PyTree) -> list[dict[str, Any]]:
    """List the named parts of an optimiser, each with the numbers that it holds."""
    found = []
    for part in jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, Closure)):
        if isinstance(part, Closure):
            cells = part.cells | part.cells.get("numeric_hps", {})
            numbers = {n: x for n, x in cells.items() if isinstance(x, int | float | jax.Array)}
            found += [dict(kind=repr(part.template).split(".")[0]) | numbers]
            found += transformations(part.cells)
        elif isinstance(part, types.FunctionType):
            found.append(dict(kind=part.__qualname__.split(".")[0]))
    return [part for part in found if part["kind"] not in ("chain", "with_extra_args_support")]

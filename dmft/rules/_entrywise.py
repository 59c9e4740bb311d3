"""An optimiser's update, run one primitive at a time, so that it means the same at every width.

Three things change on the way. A sum over all parameters, as in a global norm, weights each array
by its measure. Any other mixing of entries is reported. And a square root has a slope of 0 at 0,
where Adam's would be infinite.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, PyTree

from .._arrays import root

_ENTRYWISE = frozenset(
    "abs add add_any and atan2 cbrt ceil clamp conj convert_element_type copy div eq erf exp "  # noqa: SIM905
    "expm1 floor ge gt integer_pow le log log1p logistic lt max min mul ne neg not or "
    "pow real reduce_precision round rsqrt select_n sharding_constraint sign sqrt square "
    "stop_gradient sub tanh xor".split()
)
_JUMPS = frozenset(("sign", "floor", "ceil", "round"))
_CALLS = frozenset(("jit", "pjit", "closed_call", "custom_jvp_call"))
# Checks, such as whether all entries are finite, mean the same at every width.
_FLAGS = frozenset(("is_finite", "reduce_and", "reduce_or"))


class Value(NamedTuple):
    """An array, and what it is made of.

    Attributes:
        owners: None for what all entries share. Otherwise the parameter arrays whose entries it
            follows or sums, as far as they are known.
        weighted: for a sum over some of the arrays, its value under their measures.
    """

    array: Any
    owners: frozenset[str] | None = None
    weighted: Array | None = None


@dataclasses.dataclass
class Interpreter:
    """`on_mixing` gets the name of each primitive that mixes entries in another way."""

    measures: dict[str, float]
    on_mixing: Callable[[str], None]

    def __call__(self, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        """Return `function(*arguments)`. Their leaves are `Value`s, and its are arrays."""
        values, structure = jax.tree.flatten(arguments, lambda leaf: isinstance(leaf, Value))
        plain = jax.tree.unflatten(structure, [value.array for value in values])
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*plain)
        results = self._run(jaxpr, values)
        return jax.tree.unflatten(jax.tree.structure(shapes), [r.array for r in results])

    def _run(self, closed: ClosedJaxpr, values: Sequence[Value]) -> list[Value]:
        jaxpr = closed.jaxpr
        known = dict(zip(jaxpr.constvars, map(Value, closed.consts), strict=True))
        known |= zip(jaxpr.invars, values, strict=True)

        def read(atom: Any) -> Value:
            return Value(atom.val) if isinstance(atom, Literal) else known[atom]

        for equation in jaxpr.eqns:
            results = self._apply(equation, [*map(read, equation.invars)])
            known |= zip(equation.outvars, results, strict=True)
        return [*map(read, jaxpr.outvars)]

    def _apply(self, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
        primitive, name, options = equation.primitive, equation.primitive.name, equation.params
        if name in _CALLS:
            return self._run(options.get("jaxpr") or options["call_jaxpr"], inputs)
        if name == "cond":
            return self._branch(options["branches"], inputs[0], inputs[1:])
        function: Callable[..., Any]
        function = root if name == "sqrt" else functools.partial(primitive.bind, **options)
        tracked = [value for value in inputs if value.owners is not None]
        if tracked and name in _JUMPS:
            function = _without_derivative(function)
        result = function(*(value.array for value in inputs))
        results = result if primitive.multiple_results else [result]
        if not tracked or name in _FLAGS:
            return [*map(Value, results)]
        owners = frozenset[str]().union(*(value.owners or () for value in tracked))
        sums = [value.weighted is not None for value in tracked]
        if name in _ENTRYWISE and len(owners) <= 1 and not any(sums):
            return [Value(result, owners)]
        is_total = name == "reduce_sum" and not jnp.ndim(result) and eqx.is_inexact_array(result)
        if is_total and len(owners) == 1 and not any(sums):
            return [Value(result, owners, self.measures[min(owners)] * result)]
        if name in ("add", "convert_element_type") and all(sums):
            weighted = function(*(v.array if v.weighted is None else v.weighted for v in inputs))
            whole = owners == self.measures.keys()
            return [Value(weighted) if whole else Value(result, owners, weighted)]
        self.on_mixing(name)
        return [Value(array, owners if jnp.ndim(array) else None) for array in results]

    def _branch(
        self, branches: Sequence[ClosedJaxpr], index: Value, operands: list[Value]
    ) -> list[Value]:
        seen: list[list[frozenset[str] | None]] = []

        def run(branch: ClosedJaxpr) -> list[Array]:
            results = self._run(branch, operands)
            seen.append([result.owners for result in results])
            return [result.array for result in results]

        arrays = jax.lax.switch(index.array, [functools.partial(run, b) for b in branches])
        owners = [
            max(each, key=lambda o: -1 if o is None else len(o)) for each in zip(*seen, strict=True)
        ]
        return [*map(Value, arrays, owners)]


def _without_derivative(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    guarded = jax.custom_jvp(lambda x: function(x))

    @guarded.defjvp
    def _(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
        raise ValueError(
            "This optimiser's steps jump, as those of sign descent and Lion do, so training has a "
            "derivative only by differences: pass `derivative=dmft.Differences()`"
        )

    return guarded


def reads(function: Callable[..., PyTree], argument: PyTree) -> bool:
    """Whether the result of `function(argument)` may depend on the argument's values."""
    jaxpr = jax.make_jaxpr(function)(argument).jaxpr
    _, is_read = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return any(is_read)

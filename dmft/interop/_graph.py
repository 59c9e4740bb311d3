"""A module's computation on one example, as a flat list of JAX's primitives.

Calls and scans are laid open, and equal operations are made once, so that several heads share a
trunk. Every product with a parameter, be it dense, a convolution or a lookup, becomes one kind of
node: rows times a `Matrix`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Primitive

from . import _lowering
from ._arrays import MOVES, Matrices, UnmappedError

# Two things that a reader must mark, since no primitive of JAX shows them.
# Batch norm's mean and variance, of x [row, channel].
statistics_p = Primitive("statistics")
statistics_p.multiple_results = True
statistics_p.def_abstract_eval(lambda x, **_: [jax.core.ShapedArray(x.shape[1:], x.dtype)] * 2)
# Fresh noise, uniform on [0, 1). Draws of one `identity` are the same.
uniform_p = Primitive("uniform")
uniform_p.def_abstract_eval(lambda shape, identity: jax.core.ShapedArray(shape, jnp.float32))

_CALLS = frozenset(("jit", "pjit", "closed_call", "checkpoint", "remat", "remat2"))
_CUSTOM = frozenset(("custom_jvp_call", "custom_vjp_call"))  # the check shows if that mattered
_KINKED = dict(relu=jax.nn.relu, relu6=jax.nn.relu6)  # laid open, they have a slope of ½ at 0
_MOST_NODES = 100_000


@dataclasses.dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: Any
    constant: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(eq=False)
class Node:
    name: str
    function: Callable[..., Any] | None
    options: dict[str, Any]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        assert self.function is not None
        found = self.function(*arrays, **self.options)
        return found if isinstance(found, list | tuple) else [found]


class Graph:
    """`matrices` lists the products' weights. Without it, products stay as they are."""

    def __init__(self, matrices: Matrices | None = None):
        self.nodes: list[Node] = []
        self.matrices = matrices
        self._known: dict[object, Any] = {}
        # For what only rearranges parameters: the number of each entry, and a factor on all.
        self._entries: dict[Value, tuple[np.ndarray, float]] = {}
        self._taps, self._is_lookup = 1, False

    def parameter(self, name: str) -> Value:
        assert self.matrices is not None
        entries = self.matrices.entries(name)
        value = Value(entries.shape, jnp.result_type(float))
        self._entries[value] = entries, 1.0
        self.nodes.append(Node("parameter", None, dict(name=name), (), (value,)))
        return value

    def call(self, function: Callable[..., Any], *values: Value) -> list[Value]:
        shapes = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values]
        return self._inlined(jax.make_jaxpr(function)(*shapes), values)

    def needed_for(self, results: Iterable[Value]) -> list[Node]:
        live, kept = set(results), []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs):
                live.update(node.inputs)
                kept.append(node)
        return kept[::-1]

    def _constant(self, array: Any, dtype: Any) -> Value:
        is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
        array = array if is_key else np.asarray(array, dtype)
        data = np.asarray(jax.random.key_data(array) if is_key else array).tobytes()
        return self._known.setdefault((dtype, array.shape, data), Value(array.shape, dtype, array))

    def _inlined(self, closed: Any, values: Sequence[Value]) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True)
        known = {name: self._constant(array, name.aval.dtype) for name, array in constants}
        known |= zip(jaxpr.invars, values, strict=True)

        def read(atom: Any) -> Value:
            is_literal = isinstance(atom, Literal)
            return self._constant(atom.val, atom.aval.dtype) if is_literal else known[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [*map(read, equation.invars)])
            known |= zip(equation.outvars, results, strict=True)
        return [*map(read, jaxpr.outvars)]

    def _equation(self, equation: Any, inputs: list[Value]) -> Sequence[Value]:
        name, options = equation.primitive.name, equation.params
        shapes = [Value(one.aval.shape, one.aval.dtype) for one in equation.outvars]
        if name in _CALLS and options.get("name") in _KINKED:
            return self._added(options["name"], _KINKED[options["name"]], {}, inputs, shapes)
        if name in _CALLS and options.get("name") == "_bernoulli":
            key, chance = inputs
            return self.call(functools.partial(bernoulli, shapes[0].shape, key), chance)
        if name in _CALLS | _CUSTOM:
            return self._inlined(options.get("jaxpr") or options["call_jaxpr"], inputs)
        if name == "scan":
            return self._unrolled(options, inputs, shapes)
        if name in ("copy", "convert_element_type") and inputs[0].dtype == shapes[0].dtype:
            return inputs
        weights = [value in self._entries for value in inputs]
        if lowered := _lowering.lowered(name, options, inputs, weights):
            self._taps, self._is_lookup = lowered.taps, lowered.is_lookup
            found = self.call(lowered.function, *inputs)
            self._taps, self._is_lookup = 1, False
            return found
        if name == "dot_general" and any(weights) and (product := self._product(options, inputs)):
            return product
        return self._added(name, equation.primitive.bind, options, inputs, shapes)

    def _added(
        self,
        name: str,
        function: Callable[..., Any] | None,
        options: dict[str, Any],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
    ) -> Sequence[Value]:
        described = (n if isinstance(n, Value) else repr(n) for n in options.values())
        key = name, *described, *inputs
        if key in self._known:
            return self._known[key]
        node = Node(name, function, options, tuple(inputs), tuple(outputs))
        is_number = all(value.size == 1 for value in (*inputs, *outputs)) and function is not None
        if is_number and inputs and all(value.constant is not None for value in inputs):
            results = zip(node(*(value.constant for value in inputs)), outputs, strict=True)
            outputs = [self._constant(array, value.dtype) for array, value in results]
        else:
            self.nodes.append(node)
            self._follow_entries(node)
        if len(self.nodes) > _MOST_NODES:
            raise UnmappedError(
                f"Cannot map a module of over {_MOST_NODES:,} operations: each position of a "
                "recurrence counts, so use shorter sequences"
            )
        return self._known.setdefault(key, outputs)

    def _follow_entries(self, node: Node) -> None:
        known = [self._entries[value] for value in node.inputs if value in self._entries]
        others = [value for value in node.inputs if value not in self._entries]
        if node.name in MOVES and not others and len({factor for _, factor in known}) == 1:
            moved = MOVES[node.name](*(entries for entries, _ in known), **node.options)
            results = moved if isinstance(moved, list) else [moved]
            self._entries |= {
                v: (x, known[0][1]) for v, x in zip(node.outputs, results, strict=True)
            }
        elif known and len(others) == 1 and others[0].constant is not None and others[0].size == 1:
            number, (entries, factor) = float(np.ravel(others[0].constant)[0]), known[0]
            if node.name == "mul" or (node.name == "div" and others[0] is node.inputs[1]):
                factor = factor * number if node.name == "mul" else factor / number
                self._entries[node.outputs[0]] = entries.reshape(node.outputs[0].shape), factor

    def _product(self, options: dict[str, Any], inputs: list[Value]) -> list[Value] | None:
        """Return None where each head or group has weights of its own: those are no matrix."""
        assert self.matrices is not None
        # Where both are parameters, the smaller is a learned state.
        side = max((n for n in (1, 0) if inputs[n] in self._entries), key=lambda n: inputs[n].size)
        entries, factor = self._entries[inputs[side]]
        plan = _lowering.as_rows(options["dimension_numbers"], inputs, side, entries)
        if plan is None:
            return None
        (rows,), parts = self.call(plan.rows, inputs[1 - side]), list[Value]()
        for matrix in self.matrices.of(plan.matrix, self._taps, self._is_lookup):
            result = Value((rows.shape[0], matrix.entries.shape[1]), rows.dtype)
            parts += self._added("product", None, dict(matrix=matrix), [rows], [result])
        return self.call(functools.partial(plan.result, factor), *parts)

    def _unrolled(
        self, options: dict[str, Any], inputs: list[Value], outputs: list[Value]
    ) -> list[Value]:
        body, order = options["jaxpr"], range(options["length"])
        inner = getattr(body, "jaxpr", body)

        def count_unstacked(values: list[Value], own: Sequence[Any]) -> int:
            return sum(v.shape == one.aval.shape for v, one in zip(values, own, strict=True))

        given, carried = (
            count_unstacked(inputs, inner.invars),
            count_unstacked(outputs, inner.outvars),
        )
        carry, kept = inputs[given - carried : given], {}
        for step in order[:: -1 if options["reverse"] else 1]:
            now = self.call(lambda *xs, step=step: [x[step] for x in xs], *inputs[given:])
            results = self._inlined(body, [*inputs[: given - carried], *carry, *now])
            carry, kept[step] = results[:carried], results[carried:]
        columns = zip(*(kept[step] for step in order), strict=True)
        return carry + [self.call(lambda *xs: jnp.stack(xs), *column)[0] for column in columns]


def bernoulli(shape: tuple[int, ...], identity: object, chance: Any) -> jax.Array:
    return uniform_p.bind(shape=shape, identity=identity) < chance


def batch_normalized(x: jax.Array, axes: Sequence[int], eps: float, **options: Any) -> jax.Array:
    """Return x at mean 0 and variance 1 over the batch and all but these `axes`.

    `options` are those of `Interpreter.batch_statistics`.
    """
    last = range(-len(axes), 0)
    x = jnp.moveaxis(x, axes, last)
    shape = x.shape[-len(axes) :]
    mean, variance = statistics_p.bind(x.reshape(-1, math.prod(shape)), **options)
    scaled = (x - mean.reshape(shape)) * jax.lax.rsqrt(variance.reshape(shape) + eps)
    return jnp.moveaxis(scaled, last, axes)


def evaluate(nodes: Iterable[Node], known: dict[Value, Any], run: Callable[..., Any]) -> None:
    """Add each node's results to `known`, as `run(node, *arrays)` gives them."""
    for node in nodes:
        arrays = (known[v] if v.constant is None else v.constant for v in node.inputs)
        known |= zip(node.outputs, run(node, *arrays), strict=True)

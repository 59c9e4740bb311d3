"""A widened graph as calls of dmft's operations, which any interpreter on arrays can run.

Its arrays are [example, copy, ...], without those of the two axes that their roles lack.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..interpreters._passes import Interpreter
from ..networks._layout import Site
from ..networks._operations import Product
from ._arrays import Matrix, UnmappedError
from ._graph import Node, Value, evaluate
from ._widening import Widening

Step = Callable[[Interpreter, dict[Value, Array]], None]
_OWN = "parameter", "product", "statistics", "uniform"


def _copies(ops: Interpreter) -> int:
    return round(ops.batch.widening)


def _as_vector(x: Array) -> Array:
    """From [example, copy, row, size] to [example, row, neuron], with the copies end to end."""
    return jnp.moveaxis(x, 1, -2).reshape(len(x), x.shape[2], -1)


def _as_copies(x: Array, copies: int) -> Array:
    return jnp.moveaxis(x.reshape(*x.shape[:-1], copies, -1), -2, 1)


@dataclasses.dataclass(frozen=True)
class _Segment:
    """Primitives between two operations, mapped over the examples and the copies."""

    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]
    hidden: frozenset[Value]
    batched: frozenset[Value]
    pooled: frozenset[Node]

    def _run(self, node: Node, *arrays: Array) -> Sequence[Array]:
        if node.name in ("reduce_max", "reduce_min"):
            # The derivative looks for the entries that equal the result. If XLA computes them
            # twice, rounding differently, none does.
            arrays = jax.lax.optimization_barrier(arrays)
        found = node(*arrays)
        return [jax.lax.pmean(found[0], "copy")] if node in self.pooled else found

    def __call__(self, ops: Interpreter, known: dict[Value, Array]) -> None:
        def run(*arrays: Array) -> list[Array]:
            own = dict(zip(self.inputs, arrays, strict=True))
            evaluate(self.nodes, own, self._run)
            return [own[value] for value in self.outputs]

        axes = (self.hidden, "copy", _copies(ops)), (self.batched, "example", len(ops.batch.x))
        for mapped, name, size in axes:
            given, made = (
                [0 if v in mapped else None for v in side] for side in (self.inputs, self.outputs)
            )
            run = jax.vmap(run, tuple(given), made, name, size) if 0 in given else run
        known |= zip(self.outputs, run(*(known[value] for value in self.inputs)), strict=True)


class Program:
    """One mode's steps.

    Attributes:
        sites, layers, running: as a `Layout` has them.
        matrices: those of the products, by their arrays' names, as they are first used.
    """

    def __init__(self, nodes: list[Node], x: Value, result: Value, widening: Widening):
        self.x, self.result, self._widening = x, result, widening
        self.sites: list[Site] = []
        self.layers: list[int] = []
        self.running: dict[str, tuple[int, bool]] = {}
        self.matrices: dict[str, Matrix] = {}
        self.vocabulary = 0  # of the tables in which the data is looked up
        self._steps: list[Step] = []
        self._features: set[Value] = set()
        self._waiting: list[Node] = []
        nodes = self._with_crossings(_used_late(nodes))
        self._last_use = {v: n for n, node in enumerate(nodes) for v in node.inputs}
        self._last_use[result] = len(nodes)
        for number, node in enumerate(nodes):
            if node.name in (*_OWN, "crossing"):
                self._close_segment(number)
                self._steps.append(getattr(self, f"_{node.name}")(node))
            else:
                self._waiting.append(node)
        self._close_segment(len(nodes))
        del self._widening  # its labels are large

    def __call__(self, ops: Interpreter, x: Array) -> Array:
        known = {self.x: x.reshape(len(x), -1)}
        for step in self._steps:
            step(ops, known)
        return known[self.result]

    def arrays_of(self, parameter: str) -> list[str]:
        """Name the arrays that a parameter has become."""
        found = [name for name, matrix in self.matrices.items() if matrix.parameter == parameter]
        return found or [parameter] * any(site.name == parameter for site in self.sites)

    def _with_crossings(self, nodes: list[Node]) -> list[Node]:
        """Mark where a learned value without copies, such as PReLU's slope, meets the neurons."""
        roles, found = self._widening.roles, []
        for node in nodes:
            inputs = [*node.inputs]
            for place, value in enumerate(inputs if roles[node.outputs[0]].is_hidden else ()):
                own = self._widening.role(value)
                if own.after and not own.is_hidden and jnp.issubdtype(value.dtype, jnp.floating):
                    inputs[place] = Value(value.shape, value.dtype)
                    roles[inputs[place]] = own
                    found.append(Node("crossing", None, {}, (value,), (inputs[place],)))
            found.append(node)
            node.inputs = tuple(inputs)
        return found

    def _close_segment(self, number: int) -> None:
        nodes, self._waiting, role = self._waiting, [], self._widening.role
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        read = dict.fromkeys(v for node in nodes for v in node.inputs if v.constant is None)
        inputs = [value for value in read if value not in made]
        outputs = [value for value in made if self._last_use.get(value, -1) >= number]
        hidden = frozenset(value for value in (*inputs, *outputs) if role(value).is_hidden)
        batched = frozenset(value for value in (*inputs, *outputs) if role(value).is_batched)
        pooled = frozenset(self._widening.pooled.intersection(nodes))
        self._steps += [_Segment(nodes, inputs, outputs, hidden, batched, pooled)] * bool(nodes)

    def _site(self, kind: str, name: str, inputs: int, size: int, rows: int, is_fed: bool) -> None:
        positions = (rows,) * (rows > 1)
        site = Site(kind, name, None, 1, inputs, size, positions, None, len(self.layers), is_fed)
        self.sites.append(site)

    def _crossing(self, node: Node) -> Step:
        return lambda ops, known: known.update(
            {node.outputs[0]: ops.to_neurons(known[node.inputs[0]])}
        )

    def _parameter(self, node: Node) -> Step:
        (value,), name = node.outputs, node.options["name"]
        kind = "vector" if self._widening.role(value).is_hidden else "fixed"
        self._site(kind, name, value.size, value.size, 1, False)
        shape = (-1,) * (kind == "vector") + value.shape

        def step(ops: Interpreter, known: dict[Value, Array]) -> None:
            x = ops.batch.x
            known[value] = ops._product(Product(kind, name), x[:, :0]).reshape(len(x), *shape)

        return step

    def _uniform(self, node: Node) -> Step:
        (value,), is_hidden = node.outputs, self._widening.role(node.outputs[0]).is_hidden

        def step(ops: Interpreter, known: dict[Value, Array]) -> None:
            shape = len(ops.batch.x), *[_copies(ops)] * is_hidden, *value.shape
            known[value] = ops.noise(lambda _, u: u, jnp.zeros(shape)).astype(value.dtype)

        return step

    def _statistics(self, node: Node) -> Step:
        (value,), is_hidden = node.inputs, self._widening.role(node.inputs[0]).is_hidden
        self.running[node.options["name"]] = value.shape[1], is_hidden

        def step(ops: Interpreter, known: dict[Value, Array]) -> None:
            x = known[value]
            both = ops.batch_statistics(x=_as_vector(x) if is_hidden else x, **node.options)
            for result, own in zip(node.outputs, both, strict=True):
                own = own.reshape(-1, value.shape[1]) if is_hidden else own
                known[result] = jnp.broadcast_to(own, (len(x), *own.shape))

        return step

    def _product(self, node: Node) -> Step:
        (value,), matrix = node.inputs, node.options["matrix"]
        role, kind = self._widening.role(value), self._widening.kind_of(matrix)
        assert kind is not None
        # A hidden layer ends where a matrix first reads its features.
        is_new = all(site.name != matrix.name or site.kind != kind for site in self.sites)
        fed = [number for number, site in enumerate(self.sites) if site.kind in ("input", "hidden")]
        ends_layer = is_new and role.is_hidden and bool(fed) and value not in self._features
        if ends_layer:
            self._features.add(value)
            self.layers.append(fed[-1])
        if self.matrices.setdefault(matrix.name, matrix) is not matrix and kind != "projection":
            raise UnmappedError(
                f"Cannot map `{matrix.parameter}`: it is also used transposed, which only a head "
                "may do, with the matrix of the embedding"
            )
        if matrix.is_lookup and role.is_batched:
            self.vocabulary = max(self.vocabulary, len(matrix.entries))
        rows, is_fed = value.shape[0], kind == "input" and role.after is not None
        self._site(kind, matrix.name, value.shape[1], node.outputs[0].shape[1], rows, is_fed)

        def step(ops: Interpreter, known: dict[Value, Array]) -> None:
            x, count = known[value] if value.constant is None else value.constant, len(ops.batch.x)
            x = jnp.broadcast_to(x, (count, *value.shape)) if not role.is_batched else x
            if kind != "input":  # which may begin on a state of zeros, without copies
                x = _as_vector(x) if role.is_hidden else jnp.tile(x, _copies(ops))
            x = x[:, 0] if rows == 1 else x
            x = ops.activate("linear", x) if ends_layer else x
            found = ops._product(Product(kind, matrix.name), x).reshape(count, rows, -1)
            known[node.outputs[0]] = (
                found if kind == "projection" else _as_copies(found, _copies(ops))
            )

        return step


def _used_late(nodes: list[Node]) -> list[Node]:
    """Put each parameter just before its first use, so that it belongs to that layer."""
    waiting: dict[Value, Any] = {n.outputs[0]: n for n in nodes if n.name == "parameter"}
    found = []
    for node in nodes:
        if node.name != "parameter":
            found += [
                waiting.pop(value) for value in dict.fromkeys(node.inputs) if value in waiting
            ]
            found.append(node)
    return found

"""Which parts of a graph grow with the width.

A network that is m times as wide has m *copies* of every hidden array. Matrices mix the copies, and
a sum over all the neurons becomes their mean too. Anything else acts on each copy as the module has
it, so attention gains heads, group norm gains groups, and no size in the graph has to change.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ._arrays import MOVES, Matrix, UnmappedError
from ._axes import along, axes_of, followed, landed, summed, varying
from ._graph import Node, Value

_ASK = "pass `wider=`, the same module at a larger width, to show which sizes grow"
_OPAQUE = "while", "cond"


@dataclasses.dataclass(frozen=True)
class Role:
    """What an array of the graph is.

    Attributes:
        labels: see `_axes`.
        sources: the parameters and draws of noise that it is made of, if of nothing else.
        after: the last parameter on which it depends, which names its place in the module.
        is_hidden: whether it has copies.
        is_batched: whether it has an axis for the examples.
        joined: the parts that it was concatenated from, if it has only been moved since.
    """

    labels: np.ndarray
    sources: frozenset[object] | None
    after: str | None = None
    is_hidden: bool = False
    is_batched: bool = True
    joined: tuple["Role", ...] = ()

    @property
    def axes(self) -> set[int]:
        return axes_of(self.labels)


class Widening:
    """The choices that the graphs of both modes share.

    `grown_axes` counts, for each parameter, the axes that a wider module has longer. Without it, a
    product's result is hidden if another product follows, and a vector if it meets neurons.
    """

    def __init__(self, grown_axes: dict[str, int] | None):
        self.grown_axes = grown_axes
        self.grown: set[object] = {name for name, count in (grown_axes or {}).items() if count}
        self.reads_hidden: set[Matrix] = set()
        self.followed: set[Matrix] = set()
        self.pooled: set[Node] = set()  # the sums over all neurons
        self.mixed: set[Matrix] = set()  # those that read data beside neurons
        self.roles: dict[Value, Role] = {}
        self._scalars: set[object] = set()

    def settle(self, graphs: Sequence[tuple[list[Node], Value, Value]]) -> None:
        """Give a role to each value of some graphs, each with its input and its result."""
        for nodes, _, _ in graphs:
            self._note_followed(nodes)
        while True:
            before = len(self.grown), len(self.reads_hidden)
            self._problems: list[str] = []
            for nodes, x, result in graphs:
                self._pass(nodes, x, result)
            if before == (len(self.grown), len(self.reads_hidden)):
                break
        if self._problems:
            raise UnmappedError(self._problems[0])

    def kind_of(self, matrix: Matrix) -> str | None:
        reads = matrix in self.reads_hidden
        if self.grown_axes is not None:
            grows = self.grown_axes[matrix.parameter] > reads
        else:  # one number in the middle of a network is a score, such as a weight for pooling
            grows = matrix in self.followed and not (
                reads and matrix.entries.shape[1] == 1 < len(matrix.entries)
            )
        if grows:
            return "hidden" if reads else "input"
        return "projection" if reads else None

    def role(self, value: Value) -> Role:
        if value not in self.roles:
            is_plain = isinstance(value.constant, np.ndarray)  # and no key
            labels = along(value.shape, axes_of(varying(value.constant)) if is_plain else ())
            self.roles[value] = Role(labels, frozenset(), is_batched=False)
        return self.roles[value]

    def _note_followed(self, nodes: list[Node]) -> None:
        feeding: set[Value] = set()
        for node in reversed(nodes):
            is_feeding = not feeding.isdisjoint(node.outputs)
            if node.name == "product" and is_feeding:
                self.followed.add(node.options["matrix"])
            if node.name == "product" or is_feeding:
                feeding.update(node.inputs)

    def _pass(self, nodes: list[Node], x: Value, result: Value) -> None:
        self.roles[x] = Role(along(x.shape, range(len(x.shape))), None)
        for node in nodes:
            given = [*map(self.role, node.inputs)]
            if node.name in ("parameter", "uniform"):
                source, shape = node.options.get("name", node), node.outputs[0].shape
                labels, after = along(shape, range(len(shape))), node.options.get("name")
                self._scalars |= {source} if labels.size == 1 else set()
                roles = [Role(labels, frozenset([source]), after, source in self.grown)]
            elif node.name == "product":
                roles = [self._product(node, given[0])]
            elif node.name == "statistics":
                roles = [self._statistics(node, given[0])] * 2
            else:
                roles = self._primitive(node, given)
            self.roles |= zip(node.outputs, roles, strict=True)
        end = self.role(result)
        if end.is_hidden:
            self._refuse(end, "the module returns hidden features. It must end in a head.")
        sizes = [n.outputs[0].shape[1] for n in nodes if n.name == "product"]
        if sizes and sizes[-1] > 1 and not end.axes and self.grown_axes is None:
            self._refuse(
                end, f"its results are summed into one output. If they are the head's, {_ASK}."
            )

    def _refuse(self, role: Role, cause: str) -> None:
        """A later pass may find more of the graph to be hidden, so only the last one raises."""
        place = "the forward pass" if role.after is None else f"what follows `{role.after}`"
        self._problems.append(f"Cannot map {place}: {cause}")

    def _grow(self, role: Role) -> None:
        """Give copies to what `role` is made of. One number is shared by all the neurons."""
        free = (role.sources or frozenset()) - self._scalars
        self.grown |= {one for one in free if isinstance(one, Node) or self.grown_axes is None}

    def _product(self, node: Node, x: Role) -> Role:
        matrix = node.options["matrix"]
        if x.sources and x.after:  # a learned state, or learned queries
            self._grow(x)
        if x.is_hidden:
            self.reads_hidden.add(matrix)
        if matrix in self.reads_hidden:  # it may read a position's data beside the state
            for part in x.joined:
                self._grow(part)
                self.mixed |= {matrix} if part.sources is None and not part.is_hidden else set()
        kind = self.kind_of(matrix)
        if x.is_hidden and x.sources is None and 0 in x.axes:
            self._problems.append(
                f"Cannot map `{matrix.parameter}`: it mixes positions, or acts within each head. "
                "Its size then stays as it is, so its random draw has no limit."
            )
        if kind is None:
            self._problems.append(
                f"Cannot map `{matrix.parameter}`: no hidden layer lies on either side of it, so "
                "its random draw has no limit."
            )
        labels = along(node.outputs[0].shape, [1])
        return Role(labels, None, matrix.parameter, kind in ("input", "hidden"))

    def _statistics(self, node: Node, x: Role) -> Role:
        if x.is_hidden and 0 in x.axes:
            self._refuse(x, "batch norm averages over its neurons. Put them on the channels' axis.")
        return dataclasses.replace(x, labels=along(node.outputs[0].shape, [0]), sources=None)

    def _primitive(self, node: Node, given: list[Role]) -> list[Role]:
        after = next((role.after for role in given if role.after and role.sources is None), None)
        after = after or next((role.after for role in given if role.after), None)
        hidden = {place: role for place, role in enumerate(given) if role.is_hidden}
        # A parameter may vary over positions too, so a product's labels are the surer ones.
        leading = {n: role for n, role in hidden.items() if role.sources is None} or hidden
        is_pure = all(role.sources is not None for role in given)
        sources = frozenset[object]().union(*(r.sources or () for r in given)) if is_pure else None
        labels = {n: role.labels for n, role in (leading or dict(enumerate(given))).items()}
        joined = given[0].joined if node.name in MOVES else ()
        joined = tuple(given) if node.name == "concatenate" else joined
        is_batched = any(role.is_batched for role in given)
        roles = [
            Role(followed(node, result, labels), sources, after, bool(hidden), is_batched, joined)
            for result in range(len(node.outputs))
        ]
        if node.name.startswith("random_"):
            self._refuse(roles[0], "it draws random numbers, other than dropout's in training.")
        if node.name in _OPAQUE and after:
            self._refuse(roles[0], "it branches or loops on a value. Use `where` or a `scan`.")
        for place, role in leading.items():
            self._meet(node, place, role, given)
        if not hidden and node.name == "dot_general" and self.grown_axes is None:
            for place, (own, other) in enumerate((given, given[::-1])):
                if (
                    own.after
                    and own.sources is None
                    and other.sources == set()
                    and own.axes & summed(node, place)
                ):
                    self._refuse(
                        own, f"a fixed matrix reads its results. If they are the head's, {_ASK}."
                    )
        return roles

    def _meet(self, node: Node, place: int, own: Role, given: list[Role]) -> None:
        """Settle what a hidden input makes of the node, and of its other inputs."""
        others = {n: role for n, role in enumerate(given) if not role.is_hidden or role.sources}
        others.pop(place, None)
        if own.axes and own.axes <= summed(node, place):
            if node.name == "reduce_sum":
                self.pooled.add(node)
            elif node.name not in ("dot_general", "conv_general_dilated"):
                cause = "a softmax, maximum or sort over neurons has no limit. If that layer keeps"
                self._refuse(own, f"{cause} its size, as a router does, {_ASK}.")
            elif others:
                names = sorted(
                    s for r in others.values() for s in r.sources or () if isinstance(s, str)
                )
                what = (
                    f"computed from `{names[0]}`, as by pruning or `weight_norm`"
                    if names
                    else "fixed"
                )
                self._refuse(own, f"the next matrix is {what}. Only a parameter itself can widen.")
            return
        neurons = landed(node, place, own.axes)
        for number, other in others.items():
            is_along = neurons & landed(node, number, other.axes)
            if other.sources is not None:
                # A lone head's scores have no axis of neurons, and each copy drops its own.
                if is_along or (not own.axes and other.after is None):
                    self._grow(other)
            elif is_along and self.grown_axes is None and node.name != "concatenate":
                cause = "its neurons are matched one to one with the inputs or with a last layer"
                self._refuse(own, f"{cause}. The module must end in a head. If it does, {_ASK}.")

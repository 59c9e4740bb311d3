"""A network's arrays and where it uses them, found by running `forward` on shapes alone."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import Arrays, as_int, concrete_or_none, unknown_name
from ._activations import Activation, as_activation
from ._convolutions import Convolution
from ._network import Network
from ._operations import LAWS, Operations, Product, Vector, Weights

# Under weight decay the limit has one more parameter: each layer's share of its initial weights.
RETAINED = "retained"
# After a matrix's name: the part of it that the limit holds beside a low-rank one.
BLOCKS = " blocks"


class Site(NamedTuple):
    """One product in a forward pass. Sizes of hidden vectors are those at the base width.

    Attributes:
        kind: "input", "hidden", "readout" or "vector", after the operation.
        taps: how many positions of its input one result reads.
        inputs, size: the last axes of its input and of its result.
        positions: the axes of its result between the examples and the neurons.
        layer: how many hidden layers have ended before it.
    """

    kind: str
    name: str
    bias: str | None
    taps: int
    inputs: int
    size: int
    positions: tuple[int, ...]
    convolution: Convolution | None
    layer: int

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,) if self.bias is None else (self.name, self.bias)


@dataclasses.dataclass(frozen=True)
class Layout:
    """What solvers need to know of a network on examples of one shape.

    Attributes:
        sites: in the order of the calls, so the readout is the last.
        layers: for each hidden layer, the site that has fed it.
        reads_examples: whether the first site is given the flattened examples as they are.
    """

    sites: tuple[Site, ...]
    layers: tuple[int, ...]
    base_width: int
    reads_examples: bool
    has_batch_means: bool
    has_noise: bool

    def of_kind(self, *kinds: str) -> list[Site]:
        """Return the first use of each array of these kinds."""
        found: dict[str, Site] = {}
        for site in self.sites:
            found.setdefault(site.name, site)
        return [site for site in found.values() if site.kind in kinds]

    @property
    def hidden(self) -> list[Site]:
        return self.of_kind("hidden")

    @property
    def is_flat(self) -> bool:
        """Whether each array meets an example once, so that its gradient is one outer product."""
        names = [name for site in self.sites for name in site.names]
        at_one_place = not any(site.positions or site.taps > 1 for site in self.sites)
        return at_one_place and len(set(names)) == len(names) and not self.has_batch_means

    @property
    def is_fully_connected(self) -> bool:
        """Whether one first layer reads the examples, and all layers are as wide as that."""
        sizes = {site.size for site in self.sites[:-1]} | {site.inputs for site in self.hidden}
        is_plain = self.is_flat and sizes == {self.base_width} and not self.has_noise
        return is_plain and self.reads_examples and len(self.of_kind("input")) == 1

    def neurons(self, size: int, width: int) -> int:
        """Return how many a vector of this size has, in a network of this width."""
        return size * width // self.base_width

    def by_layer(self, arrays: Arrays, factors: Float[Array, " layer"]) -> Arrays:
        """Multiply each array by its layer's factor. The readout's is the last."""
        layers = {name: site.layer for site in reversed(self.sites) for name in site.names}
        return {
            name: (factors * array.T).T
            if name == RETAINED
            else factors[layers[name.removesuffix(BLOCKS)]] * array
            for name, array in arrays.items()
        }


def shapes_of(layout: Layout, width: int) -> dict[str, tuple[int, ...]]:
    """Return each array's shape as it is drawn: with the neurons last."""
    found: dict[str, tuple[int, ...]] = {}
    for site in layout.sites:
        size, inputs = (layout.neurons(count, width) for count in (site.size, site.inputs))
        found[site.name] = dict(
            input=(site.taps * site.inputs, size),
            hidden=(site.taps * inputs, size),
            readout=(site.taps * site.size, inputs),
            vector=(size,),
        )[site.kind]
        if site.bias is not None:
            found[site.bias] = (site.size if site.kind == "readout" else size,)
    return found


@dataclasses.dataclass(frozen=True)
class _Shape:
    """A vector that only has a shape. JAX refuses it, as it would the limit's vectors."""

    shape: tuple[int, ...]


# The survey's examples, and its width over the base width. At 1, a mean would pass for a vector.
_EXAMPLES, _WIDENING = 2, 2


class Survey(Operations):
    """The interpreter that lists a network's sites, and refuses what the others could not run."""

    def __init__(self, network: Network, example_shape: tuple[int, ...], outputs: int):
        self.sites: list[Site] = []
        self.layers: list[int] = []
        self.weights: dict[str, Weights] = {}
        self.uses: set[str] = set()
        self.outputs, self.result = outputs, object()
        self.examples = jnp.zeros((_EXAMPLES, *example_shape))
        with self._explained():
            result = network.forward(self, self.examples)
        kinds = [site.kind for site in self.sites]
        if result is not self.result or kinds.index("readout") != len(kinds) - 1:
            raise ValueError("`forward` must end with one call of `ops.readout`, and return that")
        if not self.layers:
            raise ValueError("`forward` has no hidden layer: each ends with `ops.activate`")
        self.layout = Layout(
            tuple(self.sites),
            tuple(self.layers),
            network._base_width,
            *(use in self.uses for use in ("examples", "batch_mean", "noise")),
        )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, AttributeError) as error:
            if _Shape.__name__ not in str(error):
                raise
            raise TypeError(
                "`forward` computes with a hidden vector directly: pass the function to "
                "`ops.pointwise` or `ops.linear`, as in `ops.linear(jnp.add, a, b)`"
            ) from error

    def _named(self, weights: Weights | str) -> str:
        own = Weights(weights) if isinstance(weights, str) else weights
        if own.law not in LAWS:
            raise unknown_name("`law`", own.law, LAWS)
        if own.name == RETAINED or own.name.endswith(BLOCKS):
            raise ValueError(f"The name {own.name!r} is reserved: give that array another")
        first = self.weights.setdefault(own.name, own)
        pairs = zip(first, own, strict=True)
        if not all(a is b or (isinstance(a, str | float | int) and a == b) for a, b in pairs):
            raise ValueError(f"`{own.name}` is shared, so pass each use the same `Weights`")
        return own.name

    def _product(self, product: Product, x: Vector) -> Vector:
        kind, convolution, name = product.kind, product.convolution, self._named(product.weights)
        if isinstance(x, _Shape) == (kind == "input"):
            raise TypeError(f"`{name}`: `ops.input` takes data, and the others hidden vectors")
        examples, *positions, inputs = x.shape
        if kind != "input":
            inputs, odd = divmod(inputs, _WIDENING)
            if odd or examples != _EXAMPLES:
                raise ValueError(f"`{name}` needs a vector [example, ..., neuron], and not a mean")
        elif x is self.examples and not (positions or self.sites):
            self.uses.add("examples")
        taps, size = 1, as_int(product.size, "size")
        if convolution is not None:
            if len(positions) != 2:
                raise ValueError(f"`{name}` is a convolution, so it needs rows and columns")
            taps, positions = convolution.size**2, convolution.extents(*positions)[0]
        if kind == "readout":
            taps, positions, size = math.prod(positions), (), self.outputs
        elif kind == "vector":
            positions, size = [1] * len(positions), inputs
        bias = None if product.bias is None else self._named(product.bias)
        site = Site(
            kind, name, bias, taps, inputs, size, (*positions,), convolution, len(self.layers)
        )
        for other in self.sites:
            if other.name == name and other[:6] != site[:6]:
                raise ValueError(f"`{name}` is shared, so each use needs the same sizes and bias")
            if other.name != name and set(other.names) & set(site.names):
                raise ValueError(f"`{name}` and `{other.name}` can share no bias or name")
        self.sites.append(site)
        return (
            self.result if kind == "readout" else _Shape((examples, *positions, size * _WIDENING))
        )

    def _activate(
        self, activation: Activation, h: Vector, pool: Callable[[Array], Array] | None
    ) -> Vector:
        fed = [number for number, site in enumerate(self.sites) if site.kind != "vector"]
        if not isinstance(h, _Shape):
            raise TypeError("`ops.activate` takes a hidden vector: apply JAX to data directly")
        self.layers.append(fed[-1])
        return h if pool is None else self.pointwise(pool, h)

    def pointwise(self, function: Callable[..., Array], *vectors: Vector) -> Vector:
        if not all(isinstance(vector, _Shape) for vector in vectors):
            raise TypeError(
                "`ops.pointwise` takes hidden vectors: let its function close over data"
            )
        given = [jax.ShapeDtypeStruct(v.shape, jnp.result_type(float)) for v in vectors]
        return _Shape(jax.eval_shape(lambda *x: function(*x), *given).shape)

    def batch_mean(self, x: Vector) -> Vector:
        self.uses.add("batch_mean")
        return _Shape(x.shape[-1:])

    def noise(self, function: Callable[[Array, Array], Array], x: Vector) -> Vector:
        self.uses.add("noise")
        return self.pointwise(function, x, x)


class CheckedSurvey(Survey):
    """A survey that also tries a user's functions on numbers, for what would have no limit."""

    def pointwise(self, function: Callable[..., Array], *vectors: Vector) -> Vector:
        result = super().pointwise(function, *vectors)
        given = self._numbers(vectors, 0)
        # Two copies of every neuron make a wider network that must compute the same.
        doubled = [x if x.shape[-1] == 1 else np.tile(x, 2) for x in given]
        found, wide = function(*map(jnp.asarray, given)), function(*map(jnp.asarray, doubled))
        if not _agree(wide, found if found.shape[-1] == 1 else jnp.tile(found, 2)):
            raise ValueError(
                "A function in `forward` depends on the width, as a sum or a softmax over neurons "
                "does, so it has no limit: act on each neuron by itself, or take a mean"
            )
        others = zip(given, self._numbers(vectors, 1), strict=True)
        mixed = [np.stack([a[0], b[1]]) if a.ndim > 1 else a for a, b in others]
        if found.ndim > 1 and not _agree(function(*map(jnp.asarray, mixed))[0], found[0]):
            raise ValueError(
                "A function in `forward` mixes examples: use `ops.batch_mean` for that"
            )
        return result

    def linear(self, function: Callable[..., Array], *vectors: Vector) -> Vector:
        result = self.pointwise(function, *vectors)
        a, b = ([*map(jnp.asarray, self._numbers(vectors, seed))] for seed in (0, 1))
        both = function(*(x - 2 * y for x, y in zip(a, b, strict=True)))
        if not _agree(both, function(*a) - 2 * function(*b)):
            raise ValueError("A function in `ops.linear` is not linear: use `ops.pointwise`")
        return result

    def _activate(
        self, activation: Activation, h: Vector, pool: Callable[[Array], Array] | None
    ) -> Vector:
        features = super()._activate(activation, h, pool)
        if activation.name == "custom":
            as_activation(activation.function)  # which checks that it is elementwise
        return features

    def _numbers(self, vectors: Sequence[Vector], seed: int) -> list[np.ndarray]:
        rng = np.random.default_rng(seed)
        return [rng.uniform(0.1, 1, vector.shape) for vector in vectors]


def _agree(a: Array, b: Array) -> bool:
    """Values that a transformation hides count as equal."""
    if a.shape != b.shape:
        return False
    a_seen, b_seen = concrete_or_none(a), concrete_or_none(b)
    return a_seen is None or b_seen is None or np.allclose(a_seen, b_seen, 1e-3, 1e-4, True)

"""The CNN and the ResNet, with batch norm."""

import dataclasses
import math
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from ...equations._kernels import Kernels
from ...problem._arrays import contract, divide
from ...problem._batch import Batch
from ...problem._losses import Outputs
from ...problem._networks import Network, ResNet
from ...training._model import Observation, in_blocks
from ...training._probe import recorded_sizes
from ...training._record import Record
from ._architecture import Architecture, Function, Weights

Images = Float[Array, "example row column channel"]

_REMEMBERED = 256
_VARIANCE_FLOOR = 1e-5


class ImageBatch(eqx.Module):
    """Images, or their patches. Batch norm takes its statistics from those that are `counted`."""

    images: Images
    counted: Bool[Array, " example"]


class _Layer(NamedTuple):
    size: int
    stride: int
    pooled: bool


def _layers(network: Network) -> list[_Layer]:
    if not isinstance(network, ResNet):
        return [_Layer(3, 1, True)] * network.depth
    batch_step = [_Layer(3, 2, False)] + [_Layer(3, 1, False)] * (network.depth // 3 - 1)
    return [_Layer(7, 2, True), *batch_step * 3]


class Convolutional(Architecture):
    """Its state is the last images that it trained on, for batch norm at a record.

    Running averages would estimate the same statistics, but with a lag whose noise the factor 1/γ
    makes larger than a lazy network's outputs.
    """

    block: ClassVar[int] = 1024

    @property
    def _normed(self) -> bool:
        return getattr(self.problem.network, "batch_norm", False)

    @property
    def _shape(self) -> tuple[int, ...]:
        return (*self.problem.example_shape, 1)[:3]

    def _images(self, rows: Int[Array, " example"]) -> Images:
        return self.problem.x[rows].reshape(len(rows), *self._shape)

    def fans(self, width: int) -> list[int]:
        layers = enumerate(_layers(self.problem.network))
        return [layer.size**2 * (width if n else self._shape[2]) for n, layer in layers]

    def sizes(self, record: Record, width: int) -> tuple[int, int]:
        problem, positions, area = self.problem, [], math.prod(self._shape[:2])
        for layer in _layers(problem.network):
            positions.append(max(1, area // layer.stride**2))
            area = positions[-1] // (4 if layer.pooled else 1)
        recording = min(len(problem.x), self.block) + _REMEMBERED * self._normed
        fields = max(10 * problem.batch_size * sum(positions), 4 * recording * positions[0])
        patches = 2 * recording * positions[0] * self.fans(width)[0]
        fields += record.kernels * sum(recorded_sizes(problem, record)[0]) * sum(positions)
        return width * sum(self.fans(width)), width * fields + patches

    def initialize(self, width: int, key: PRNGKeyArray) -> Weights:
        norms = jnp.zeros((self.problem.network.layers, 2, width)).at[:, 0].set(1)
        weights = super().initialize(width, key)
        return dataclasses.replace(weights, norms=norms) if self._normed else weights

    def first_memory(self) -> ImageBatch | None:
        blank = ImageBatch(jnp.zeros((_REMEMBERED, *self._shape)), jnp.zeros(_REMEMBERED, bool))
        return self.remember(blank, self.problem.batch(jnp.int32(0))) if self._normed else None

    def remember(self, model_state: ImageBatch | None, batch: Batch) -> ImageBatch | None:
        if model_state is None:
            return None
        spread = slice(None, None, -(-len(batch.indices) // _REMEMBERED))
        new = ImageBatch(self._images(batch.indices[spread]), batch.weights[spread] > 0)
        old = ImageBatch(
            model_state.images, model_state.counted & (self.problem.minibatches is not None)
        )
        return jax.tree.map(lambda a, b: jnp.concatenate([a, b])[:_REMEMBERED], new, old)

    def in_training(self, batch: Batch) -> Function:
        inputs = self._fed(ImageBatch(self._images(batch.indices), batch.weights > 0))
        return eqx.Partial(_outputs, self.problem.network, inputs, len(batch.indices))

    def _beside(self, rows: Int[Array, " example"], model_state: ImageBatch | None) -> ImageBatch:
        own = ImageBatch(self._images(rows), jnp.zeros(len(rows), bool))
        return self._fed(
            jax.tree.map(
                lambda *x: jnp.concatenate(x), own, *[model_state] * (model_state is not None)
            )
        )

    def _fed(self, inputs: ImageBatch) -> ImageBatch:
        return ImageBatch(_patches(inputs.images, _layers(self.problem.network)[0]), inputs.counted)

    def at_record(self, rows: Int[Array, " example"], model_state: ImageBatch | None) -> Function:
        return eqx.Partial(
            _outputs, self.problem.network, self._beside(rows, model_state), len(rows)
        )

    def features(self, batch: Batch, weights: Weights) -> list[Float[Array, "example width"]]:
        """They are means over positions."""
        inputs = self._fed(ImageBatch(self._images(batch.indices), batch.weights > 0))
        return [x.mean(axis=(1, 2)) for x in _forward(self.problem.network, inputs, weights)[2]]

    def inspect(
        self, weights: Weights, model_state: PyTree, record: Record, rows: Array, outputs: Outputs
    ) -> Observation:
        """Φ is a mean over channels and positions, and samples of h are at the central position."""

        def look(rows: Array) -> PyTree:
            _, fields, features = _forward(
                self.problem.network, self._beside(rows, model_state), weights
            )
            central = [h[:, h.shape[1] // 2, h.shape[2] // 2, : record.samples] for h in fields]
            flat = [x.reshape(len(x), -1) for x in features] * record.kernels
            return jax.tree.map(lambda x: x[: len(rows)], (central, flat))

        central, flat = in_blocks(look, rows, self.block)
        feature = [contract("is,js->ij", x, x) / x.shape[1] for x in flat]
        kernels = Kernels(jnp.stack(feature), None, None) if feature else None  # type: ignore[arg-type]
        return Observation(outputs, kernels, jnp.stack(central) if record.samples else None)


def _forward(
    network: Network, inputs: ImageBatch, weights: Weights
) -> tuple[Outputs, list[Images], list[Images]]:
    """The outputs, and each layer's h and features, from the first layer's patches."""
    branch = network.depth**-0.5 if getattr(network, "scale_branches", False) else 1.0
    x, fields, features = inputs.images, [], []
    for number, (layer, matrix) in enumerate(zip(_layers(network), weights.matrices, strict=True)):
        h = contract("ircj,jn->ircn", _patches(x, layer) if number else x, matrix)
        h *= network.weight_scale * len(matrix) ** -0.5
        h += network.bias_scale * weights.biases[number]
        if weights.norms is not None:
            h = _normalize(h, inputs.counted, *weights.norms[number])
        if network.skip and number:
            h = x[:, :: layer.stride, :: layer.stride] + branch * h
        x = _max_pool(network.activation(h)) if layer.pooled else network.activation(h)
        fields.append(h)
        features.append(x)
    return weights.read_out(network, x.mean(axis=(1, 2))), fields, features


def _outputs(network: Network, inputs: ImageBatch, count: int, weights: Weights) -> Outputs:
    return _forward(network, inputs, weights)[0][:count]


def _patches(x: Images, layer: _Layer) -> Float[Array, "example row column fan_in"]:
    """What each output position sees, so that a convolution is a matrix product.

    Inside a loop on a CPU, that is ten times as fast as XLA's own convolution.
    """
    _, rows, columns, _ = x.shape
    x = jnp.pad(x, [(0, 0), *[(layer.size // 2,) * 2] * 2, (0, 0)])
    x = jnp.concatenate([x[:, :, j : j + columns : layer.stride] for j in range(layer.size)], -1)
    return jnp.concatenate([x[:, i : i + rows : layer.stride] for i in range(layer.size)], -1)


def _normalize(h: Images, counted: Bool[Array, " example"], gain: Array, shift: Array) -> Images:
    shares = jnp.repeat(counted.astype(h.dtype), h.shape[1] * h.shape[2])
    shares, flat = divide(shares, shares.sum()), h.reshape(len(shares), -1)
    centered = flat - contract("i,in->n", shares, flat)
    variance = contract("i,in->n", shares, centered**2)
    return (centered * (gain * jax.lax.rsqrt(variance + _VARIANCE_FLOOR)) + shift).reshape(h.shape)


def _max_pool(x: Images) -> Images:
    x = jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0)], "edge")
    examples, rows, columns, channels = x.shape
    return x.reshape(examples, rows // 2, 2, columns // 2, 2, channels).max(axis=(2, 4))

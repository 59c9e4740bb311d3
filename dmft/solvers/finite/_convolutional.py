"""The CNN and the ResNet as real networks."""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from ...equations._kernels import Kernels
from ...problem._arrays import contract
from ...problem._batch import Batch
from ...problem._convolutions import Images, image_shape
from ...problem._losses import Outputs
from ...problem._networks import ConvNet
from ...training._model import Observation, in_blocks
from ...training._probe import recorded_sizes
from ...training._record import Record
from ._architecture import Architecture, Function, Weights
from ._convolutional_forward import ImageBatch, forward

_REMEMBERED = 256


class Convolutional(Architecture):
    """Its state is the last images that it trained on, for batch norm at a record.

    Running averages would estimate the same statistics, but with a lag whose noise the factor 1/γ
    makes larger than a lazy network's outputs.
    """

    block: ClassVar[int] = 1024

    @property
    def network(self) -> ConvNet:
        return cast(ConvNet, self.problem.network)

    @property
    def _shape(self) -> tuple[int, ...]:
        return image_shape(self.problem.example_shape)

    @property
    def _positions(self) -> list[int]:
        """How many each layer's h has, and lastly how many the readout is given."""
        found, (rows, columns, _) = [], self._shape
        for layer in self.network._convolutions:
            extent, (rows, columns) = layer.extents(rows, columns)
            found.append(math.prod(extent))
        return [*found, rows * columns]

    @property
    def readout_positions(self) -> int:
        return self._positions[-1] if self.network.flatten else 1

    def _images(self, rows: Int[Array, " example"]) -> Images:
        return self.problem.x[rows].reshape(len(rows), *self._shape)

    def fans(self, width: int) -> list[int]:
        layers = enumerate(self.network._convolutions)
        return [layer.size**2 * (width if n else self._shape[2]) for n, layer in layers]

    def sizes(self, record: Record, width: int) -> tuple[int, int]:
        problem, positions, fans = self.problem, self._positions[:-1], self.fans(width)
        recording = min(len(problem.x), self.block) + _REMEMBERED * self.network.batch_norm
        fields = max(10 * problem.batch_size * sum(positions), 4 * recording * positions[0])
        fields += record.kernels * sum(recorded_sizes(problem, record)[0]) * sum(positions)
        seen = [count * fan for count, fan in zip(positions, fans, strict=True)]
        patches = recording * max(2 * seen[0], *seen)
        readout = problem.num_outputs * self.readout_positions
        return width * (sum(fans) + readout), width * fields + patches

    def step_cost(self, record: Record, width: int) -> float:
        layers = zip(self._positions, self.fans(width), strict=False)
        return 4 * self.problem.batch_size * width * sum(p * (fan + 16) for p, fan in layers)

    def initialize(self, width: int, key: PRNGKeyArray) -> Weights:
        network, weights = self.network, super().initialize(width, key)
        if not network._is_normalized:
            return weights
        norms = jnp.zeros((network.layers, 2, width)).at[:, 0].set(1)
        return dataclasses.replace(weights, norms=norms)

    def first_memory(self) -> ImageBatch | None:
        if not self.network.batch_norm:
            return None
        blank = ImageBatch(jnp.zeros((_REMEMBERED, *self._shape)), jnp.zeros(_REMEMBERED, bool))
        return self.remember(blank, self.problem.batch(jnp.int32(0)))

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
        return eqx.Partial(_outputs, self.network, self._trained_on(batch), len(batch.indices))

    def alone(self, batch: Batch, weights: Weights) -> Callable[[Weights, Array], Outputs]:
        """Return the outputs of the batch's nth example, with batch norm's statistics fixed."""
        inputs = self._trained_on(batch)
        fixed = forward(self.network, inputs, weights).statistics

        def outputs(weights: Weights, number: Int[Array, ""]) -> Outputs:
            one = jax.tree.map(lambda x: x[number, None], inputs)
            return forward(self.network, one, weights, fixed).outputs

        return outputs

    def _trained_on(self, batch: Batch) -> ImageBatch:
        return self._fed(ImageBatch(self._images(batch.indices), batch.weights > 0))

    def _beside(self, rows: Int[Array, " example"], model_state: ImageBatch | None) -> ImageBatch:
        own = ImageBatch(self._images(rows), jnp.zeros(len(rows), bool))
        return self._fed(
            jax.tree.map(
                lambda *x: jnp.concatenate(x), own, *[model_state] * (model_state is not None)
            )
        )

    def _fed(self, inputs: ImageBatch) -> ImageBatch:
        return ImageBatch(self.network._convolutions[0].patches(inputs.images), inputs.counted)

    def at_record(self, rows: Int[Array, " example"], model_state: ImageBatch | None) -> Function:
        return eqx.Partial(_outputs, self.network, self._beside(rows, model_state), len(rows))

    def statistics(self, model_state: ImageBatch | None, weights: Weights) -> PyTree:
        return model_state and tuple(
            forward(self.network, self._fed(model_state), weights).statistics
        )

    def with_statistics(self, rows: Int[Array, " example"], statistics: PyTree) -> Function:
        inputs = self._beside(rows, None)
        return lambda weights: forward(self.network, inputs, weights, statistics).outputs

    def features(self, batch: Batch, weights: Weights) -> list[Float[Array, "example feature"]]:
        """They are as the readout would see them: flattened, or means over positions."""
        found = forward(self.network, self._trained_on(batch), weights).features
        return [x.reshape(len(x), -1) if self.network.flatten else x.mean((1, 2)) for x in found]

    def inspect(
        self, weights: Weights, model_state: PyTree, record: Record, rows: Array, outputs: Outputs
    ) -> Observation:
        """Φ is a mean over channels and positions, and samples of h are at the central position."""

        def look(rows: Array) -> PyTree:
            _, fields, features, _ = forward(self.network, self._beside(rows, model_state), weights)
            central = [h[:, h.shape[1] // 2, h.shape[2] // 2, : record.samples] for h in fields]
            flat = [x.reshape(len(x), -1) for x in features] * record.kernels
            return jax.tree.map(lambda x: x[: len(rows)], (central, flat))

        central, flat = in_blocks(look, rows, self.block)
        feature = [contract("is,js->ij", x, x) / x.shape[1] for x in flat]
        kernels = Kernels(jnp.stack(feature), None, None) if feature else None  # type: ignore[arg-type]
        return Observation(outputs, kernels, jnp.stack(central) if record.samples else None)


def _outputs(network: ConvNet, inputs: ImageBatch, count: int, weights: Weights) -> Outputs:
    return forward(network, inputs, weights).outputs[:count]

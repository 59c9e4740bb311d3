"""The convolutional networks, whose width is the number of channels."""

import abc
import functools
from typing import Any, ClassVar

import equinox as eqx
from jaxtyping import Array, ArrayLike, Float

from .._arrays import as_int, flag, unknown_name
from ._activations import Elementwise
from ._blocks import normalized
from ._convolutions import POOLINGS, Convolution, Images, image_shape
from ._network import ScaledNetwork
from ._operations import Operations, Vector


class ConvNet(ScaledNetwork):
    """Images in, and the width as the number of channels."""

    batch_norm: bool = eqx.field(static=True)
    layer_norm: bool = eqx.field(static=True)
    pooling: str = eqx.field(static=True)
    flatten: bool = eqx.field(static=True)

    def __init__(
        self,
        depth: int,
        activation: str | Elementwise,
        scales: dict[str, Any],
        *,
        batch_norm: bool | None,
        layer_norm: bool,
        pooling: str,
        flatten: bool,
    ):
        ScaledNetwork.__init__(self, depth, activation, scales)
        self.layer_norm, self.flatten = flag(layer_norm, "layer_norm"), flag(flatten, "flatten")
        self.batch_norm = not layer_norm if batch_norm is None else flag(batch_norm, "batch_norm")
        if self.batch_norm and self.layer_norm:
            raise ValueError("Give a network either `batch_norm` or `layer_norm`, and not both")
        if pooling not in POOLINGS:
            raise unknown_name("`pooling`", pooling, POOLINGS)
        self.pooling = pooling

    def forward(self, ops: Operations, x: Images) -> Any:
        for number, layer in enumerate(self._convolutions, 1):
            h = self._layer(ops, number, x, convolution=layer)
            h = self._normalized(ops, number, h) if self.batch_norm or self.layer_norm else h
            if self.skip and number > 1:
                h = ops.linear(functools.partial(self._with_skip, layer.stride), x, h)
            x = ops.activate(self.activation, h, layer.pool)
        return self._readout(ops, x if self.flatten else ops.linear(_over_positions, x))

    def _example_shape(self, given: tuple[int, ...], channels_first: bool) -> tuple[int, ...]:
        return (*given[1:], given[0]) if channels_first else image_shape(given)

    def _normalized(self, ops: Operations, number: int, h: Vector) -> Vector:
        def mean(x: Vector) -> Vector:
            if self.batch_norm:
                return ops.batch_mean(x)
            return ops.linear(lambda x: x.mean(axis=(1, 2, 3), keepdims=True), x)

        return normalized(ops, str(number), h, mean)

    def _with_skip(self, stride: int, x: Images, branch: Images) -> Images:
        scale = self.depth**-0.5 if getattr(self, "scale_branches", False) else 1.0
        return x[:, ::stride, ::stride] + scale * branch

    @property
    def _is_max_pooled(self) -> bool:
        return self.pooling == "max"

    @property
    @abc.abstractmethod
    def _convolutions(self) -> list[Convolution]:
        """Each hidden layer's geometry."""


class CNN(ConvNet):
    """`depth` layers of convolution, normalisation, activation and pooling; then a linear readout.

    Its width is the number of channels. Its outputs and learning rates scale as an `MLP`'s do.

    Args:
        depth: the number of convolutions.
        activation: as for `MLP`.
        kernel_size: the filters' side, an odd number. Images are padded with zeros by half of it.
        stride: the distance between the positions at which a filter is applied.
        batch_norm: normalise each channel over examples and positions, with a learned gain and
            shift. It is on unless `layer_norm` is. It uses the batch in training. At a record it
            uses the last 256 examples that were trained on, under the present weights.
        layer_norm: normalise each example over channels and positions, with a learned gain and
            shift for each channel.
        pooling: "max" or "average", over 2 × 2 windows, or "none".
        flatten: give each of the P last positions its own readout weights, scaled by 1/√P. By
            default the readout sees the mean over positions.
        scales: `richness` and the other scales of `MLP`.
    """

    kernel_size: int = eqx.field(static=True)
    stride: int = eqx.field(static=True)
    skip: ClassVar[bool] = False  # type: ignore[misc]

    def __init__(
        self,
        *,
        depth: int = 3,
        activation: str | Elementwise = "relu",
        kernel_size: int = 3,
        stride: int = 1,
        batch_norm: bool | None = None,
        layer_norm: bool = False,
        pooling: str = "max",
        flatten: bool = False,
        **scales: ArrayLike,
    ):
        ConvNet.__init__(
            self,
            depth,
            activation,
            scales,
            batch_norm=batch_norm,
            layer_norm=layer_norm,
            pooling=pooling,
            flatten=flatten,
        )
        self.kernel_size, self.stride = as_int(kernel_size, "kernel_size"), as_int(stride, "stride")
        if self.kernel_size % 2 == 0:
            raise ValueError(
                f"`kernel_size` must be odd, so that it has a centre: not {kernel_size}"
            )

    @property
    def _convolutions(self) -> list[Convolution]:
        return [Convolution(self.kernel_size, self.stride, self.pooling)] * self.depth


class ResNet(ConvNet):
    """A 7 × 7 convolution of stride 2, normalisation, activation and pooling; then three stages of
    `depth` / 3 blocks, each stage beginning with stride 2:

        x ← φ(x + β norm(3 × 3 convolution of x))

    It has `depth` + 1 hidden layers.

    Args:
        scale_branches: whether β is 1/√depth, which gives a limit in depth, or 1.
        activation, batch_norm, layer_norm, pooling, flatten, scales: as for `CNN`.
    """

    scale_branches: bool = eqx.field(static=True)
    skip: ClassVar[bool] = True  # type: ignore[misc]

    def __init__(
        self,
        *,
        depth: int = 6,
        activation: str | Elementwise = "relu",
        batch_norm: bool | None = None,
        layer_norm: bool = False,
        pooling: str = "max",
        flatten: bool = False,
        scale_branches: bool = False,
        **scales: ArrayLike,
    ):
        ConvNet.__init__(
            self,
            depth,
            activation,
            scales,
            batch_norm=batch_norm,
            layer_norm=layer_norm,
            pooling=pooling,
            flatten=flatten,
        )
        if self.depth % 3:
            raise ValueError(f"A ResNet has 3 equal stages, so `depth` cannot be {depth}")
        self.scale_branches = flag(scale_branches, "scale_branches")

    @property
    def _convolutions(self) -> list[Convolution]:
        stage = [Convolution(3, 2)] + [Convolution(3, 1)] * (self.depth // 3 - 1)
        return [Convolution(7, 2, self.pooling), *stage * 3]


def _over_positions(x: Images) -> Float[Array, "example channel"]:
    return x.mean(axis=(1, 2))

"""Architectures and their scales. Width belongs to the solver."""

import abc
from typing import Any, ClassVar

import equinox as eqx
from jaxtyping import Array, ArrayLike

from ._activations import Activation, Elementwise, as_activation
from ._arrays import Scalar, as_int, flag, scalar, unknown_name
from ._convolutions import POOLINGS, Convolution
from ._layers import Dense, Layer, Residual, check_layer

_SCALES = dict(
    richness=1.0,
    weight_scale=1.0,
    bias_scale=0.0,
    output_bias_scale=0.0,
    weight_init=1.0,
    bias_init=1.0,
    readout_init=1.0,
)


class Network(eqx.Module):
    """What the solvers read of any architecture. `MLP` explains the scales."""

    depth: int = eqx.field(static=True)
    activation: Activation
    richness: eqx.AbstractVar[Scalar]
    weight_scale: eqx.AbstractVar[Scalar]
    bias_scale: eqx.AbstractVar[Scalar]
    output_bias_scale: eqx.AbstractVar[Scalar]
    weight_init: eqx.AbstractVar[Scalar]
    bias_init: eqx.AbstractVar[Scalar]
    readout_init: eqx.AbstractVar[Scalar]
    skip: eqx.AbstractVar[bool]

    @property
    def _base_width(self) -> int:
        """N₀, the width at which unit coordinates are the raw weights."""
        return 1

    def _input_factor(self, inputs: int) -> float:
        """Return what multiplies the inputs, and divides the first layer's initial values."""
        return 1.0

    def _from_normal(self, draws: Array) -> Array:
        """Turn standard normals into the initial weights' distribution, at unit variance."""
        return draws

    @property
    def layers(self) -> int:
        """The number of hidden layers."""
        return self.depth

    @property
    def _is_max_pooled(self) -> bool:
        return getattr(self, "pooling", None) == "max"

    @property
    def _is_normalized(self) -> bool:
        return getattr(self, "batch_norm", False) or getattr(self, "layer_norm", False)

    @property
    def _is_kinked(self) -> bool:
        """Whether a neuron's velocity can jump."""
        return self.activation.kinked or self._is_max_pooled

    @property
    def _own_layer(self) -> Layer | None:
        """The user's kind of hidden layer, if the network has any layer of it."""
        return getattr(self, "layer", None) if self.depth > 1 else None

    @property
    def _hidden_layer(self) -> Layer:
        return self._own_layer or (Residual() if self.skip else Dense())


class ScaledNetwork(Network):
    """A network in μP, whose scales are the user's to set."""

    richness: Scalar
    weight_scale: Scalar
    bias_scale: Scalar
    output_bias_scale: Scalar
    weight_init: Scalar
    bias_init: Scalar
    readout_init: Scalar

    def __init__(self, depth: int, activation: str | Elementwise, scales: dict[str, Any]):
        for name in scales.keys() - _SCALES.keys():
            raise TypeError(f"{type(self).__name__} has no setting `{name}`")
        self.depth = as_int(depth, "depth")
        self.activation = as_activation(activation)
        for name, value in (_SCALES | scales).items():
            setattr(self, name, scalar(value, name))


class MLP(ScaledNetwork):
    """A fully connected network with `depth` hidden layers, at any width N:

        h¹      = σw W⁰ x / √D + σb b⁰
        h^{l+1} = σw W^l φ(h^l) / √N + σb b^l         with `skip`: h^l + (the same) / √depth
        f       = wᵀ φ(h^L) / (γ N) − (its initial value) + σc c

    Args:
        depth: the number of hidden layers.
        activation: a name (relu, leaky_relu, linear, tanh, erf, gelu, gelu_tanh, softplus, sigmoid,
            silu, elu, mish, soft_sign, log_sigmoid, selu, relu6, hard_tanh, hard_sigmoid,
            hard_silu) or an elementwise JAX function, which may be a Module with its own
            parameters. A function that equals a named one, such as `jax.nn.gelu`, becomes it.
        richness: γ. At 0 the network is lazy; features move in proportion to it.
        weight_scale, bias_scale, output_bias_scale: σw, σb and σc. A scale multiplies its
            parameter, and so also sets how fast it learns.
        weight_init, bias_init, readout_init: initial standard deviations. c starts at 0.
        skip: whether layers after the first are residual blocks.
        layer: in place of `skip`, a `dmft.layers.Layer` for all layers after the first.
    """

    skip: bool = eqx.field(static=True)
    layer: Layer | None

    def __init__(
        self,
        *,
        depth: int = 1,
        activation: str | Elementwise = "relu",
        richness: ArrayLike = 1.0,
        weight_scale: ArrayLike = 1.0,
        bias_scale: ArrayLike = 0.0,
        output_bias_scale: ArrayLike = 0.0,
        weight_init: ArrayLike = 1.0,
        bias_init: ArrayLike = 1.0,
        readout_init: ArrayLike = 1.0,
        skip: bool = False,
        layer: Layer | None = None,
    ):
        scales = dict(
            richness=richness,
            weight_scale=weight_scale,
            bias_scale=bias_scale,
            output_bias_scale=output_bias_scale,
            weight_init=weight_init,
            bias_init=bias_init,
            readout_init=readout_init,
        )
        ScaledNetwork.__init__(self, depth, activation, scales)
        if flag(skip, "skip") and layer is not None:
            raise ValueError("Give an MLP either `skip` or `layer`, and not both")
        self.skip = bool(skip) or type(layer) is Residual
        self.layer = None if type(layer) in (Dense, Residual) else layer
        if self.layer is not None:
            check_layer(self.layer)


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
    def layers(self) -> int:
        return self.depth + 1

    @property
    def _convolutions(self) -> list[Convolution]:
        stage = [Convolution(3, 2)] + [Convolution(3, 1)] * (self.depth // 3 - 1)
        return [Convolution(7, 2, self.pooling), *stage * 3]


def fully_connected(network: Network, what: str) -> None:
    if isinstance(network, ConvNet):
        raise ValueError(
            f"{what} covers fully connected networks only, and not a {type(network).__name__}"
        )
    if not isinstance(network, MLP):
        raise ValueError(f"{what} covers dmft.MLP only, and not {type(network).__name__}")
    if network._own_layer is not None:
        raise ValueError(f"{what} covers dense and residual layers only, and not a new `layer`")


def hidden_scales(network: Network) -> tuple[Scalar, Scalar]:
    """What multiplies the weights and the biases between two hidden layers."""
    branch = network._hidden_layer.branch_scale(network.depth)
    return branch * network.weight_scale, branch * network.bias_scale

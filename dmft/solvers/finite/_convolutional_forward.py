"""The forward pass of the CNN and the ResNet."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ...problem._arrays import contract, divide
from ...problem._convolutions import VARIANCE_FLOOR, Images
from ...problem._losses import Outputs
from ...problem._networks import ConvNet
from .._sharding import on_cpu
from ._architecture import Weights

Statistics = tuple[Float[Array, "..."], Float[Array, "..."]]  # a mean and a variance


class ImageBatch(eqx.Module):
    """Images, or their patches. Batch norm takes its statistics from those that are `counted`."""

    images: Images
    counted: Bool[Array, " example"]


class Forward(NamedTuple):
    """The outputs, and each layer's h, pooled features and normalising statistics."""

    outputs: Outputs
    fields: list[Images]
    features: list[Images]
    statistics: list[Statistics]


def forward(
    network: ConvNet, inputs: ImageBatch, weights: Weights, fixed: list[Statistics] | None = None
) -> Forward:
    """Start from the first layer's patches. Batch norm uses the `fixed` statistics, if given."""
    branch = network.depth**-0.5 if getattr(network, "scale_branches", False) else 1.0
    x, fields, features, statistics = inputs.images, [], [], []
    layers = zip(network._convolutions, weights.matrices, strict=True)
    for number, (layer, matrix) in enumerate(layers):
        # Inside a loop on a CPU, patches are ten times as fast as XLA's own convolution.
        if number and not on_cpu():
            h = layer.convolve(x, matrix)
        else:
            h = contract("ircj,jn->ircn", layer.patches(x) if number else x, matrix)
        h *= network.weight_scale * len(matrix) ** -0.5
        h += network.bias_scale * weights.biases[number]
        if weights.norms is not None:
            if network.layer_norm:
                statistics.append(_layer_statistics(h))
            else:
                statistics.append(fixed[number] if fixed else _batch_statistics(h, inputs.counted))
            (mean, variance), (gain, shift) = statistics[-1], weights.norms[number]
            h = (h - mean) * (gain * jax.lax.rsqrt(variance + VARIANCE_FLOOR)) + shift
        if network.skip and number:
            h = x[:, :: layer.stride, :: layer.stride] + branch * h
        x = layer.pool(network.activation(h))
        fields.append(h)
        features.append(x)
    return Forward(_read_out(network, weights, x), fields, features, statistics)


def _read_out(network: ConvNet, weights: Weights, x: Images) -> Outputs:
    if not network.flatten:
        return weights.read_out(network, x.mean(axis=(1, 2)))
    positions = x.reshape(len(x), -1, x.shape[-1])
    return weights.read_out(network, positions * positions.shape[1] ** -0.5)


def _layer_statistics(h: Images) -> Statistics:
    return h.mean(axis=(1, 2, 3), keepdims=True), h.var(axis=(1, 2, 3), keepdims=True)


def _batch_statistics(h: Images, counted: Bool[Array, " example"]) -> Statistics:
    shares = jnp.repeat(counted.astype(h.dtype), h.shape[1] * h.shape[2])
    shares, flat = divide(shares, shares.sum()), h.reshape(len(shares), -1)
    mean = contract("i,in->n", shares, flat)
    return mean, contract("i,in->n", shares, (flat - mean) ** 2)

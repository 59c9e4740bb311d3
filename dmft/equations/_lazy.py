"""The kernels of an untrained network of infinite width, which at richness 0 never change."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from .._arrays import Numbers, contract, frozen, real
from ..networks._convolutional import CNN, ConvNet
from ..networks._convolutions import Images, image_shape
from ..networks._mlp import MLP
from ..networks._network import Stack
from ..problem._axes import channels_first
from ..problem._checks import as_tasks
from ..problem._tasks import Task
from ._convolutional import NOT_GAUSSIAN, image_kernels, is_gaussian
from ._gaussian import Moments, first_covariance, moments
from ._kernels import Kernels

_UNROLLED = 3  # so few layers fuse better without a loop


class LazyKernels(NamedTuple):
    nngp: Float[Array, "row column"]
    ntk: Float[Array, "row column"]


def lazy_kernels(
    network: MLP | CNN,
    x: Numbers | Task | Sequence[Task],
    other: Numbers | Task | Sequence[Task] | None = None,
) -> LazyKernels:
    """Compute the last layer's feature kernel and the neural tangent kernel, before training.

    They are closed forms for relu, leaky_relu, linear, erf and gelu, and quadratures otherwise.
    Neither depends on the richness.

    Args:
        network: an `MLP`, or a `CNN` without batch norm or max-pooling.
        x: inputs [example, ...], or a Task or a list of them for their training examples.
        other: the inputs of the columns, in the same forms. By default `x`.

    Returns:
        The pair (`nngp`, `ntk`), each [row, column].
    """
    if not isinstance(network, Stack) or network._is_users:
        raise ValueError(
            "`lazy_kernels` covers dmft's own layers only: record the kernels of Causal"
        )
    convolutional = isinstance(network, ConvNet)
    if isinstance(network, ConvNet) and not is_gaussian(network):
        raise ValueError(NOT_GAUSSIAN)
    left = _examples(x, "x", convolutional)
    right = left if other is None else _examples(other, "other", convolutional)
    if left.shape[1:] != right.shape[1:]:
        sizes = [" × ".join(map(str, side.shape[1:])) for side in (left, right)]
        raise ValueError(f"`x` has {sizes[0]} inputs but `other` has {sizes[1]}")
    if isinstance(network, ConvNet):
        return LazyKernels(*eqx.filter_jit(image_kernels)(network, left, right)[1:])
    kernels = eqx.filter_jit(initial_kernels)(network, left, right)
    return LazyKernels(kernels.feature[-1], kernels.ntk)


def _examples(
    x: Any, name: str, as_images: bool, channel_axis: int | None = None
) -> Float[Array, "example input"] | Images:
    if isinstance(x, Task) or (isinstance(x, Sequence) and any(isinstance(t, Task) for t in x)):
        tasks = as_tasks(x)
        return jnp.concatenate([_examples(t.x, name, as_images, t.channel_axis) for t in tasks])
    array = real(x, name)
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"`{name}` must be [example, ...] and not empty, not shape {array.shape}")
    if not as_images:
        return array.reshape(len(array), -1)
    if array.ndim not in (3, 4):
        raise ValueError(f"Convolutions need images, but `{name}` has shape {array.shape}")
    array = jnp.moveaxis(array, 1, -1) if channels_first(array.shape[1:], channel_axis) else array
    return array.reshape(len(array), *image_shape(array.shape[1:]))


def initial_kernels(
    network: Stack, left: Float[Array, "row input"], right: Float[Array, "column input"]
) -> Kernels:
    squares = jnp.mean(left**2, axis=1)[:, None], jnp.mean(right**2, axis=1)[None, :]
    return _propagate(network, *squares, contract("id,jd->ij", left, right) / left.shape[-1])


def initial_diagonal(network: Stack, x: Float[Array, "example input"]) -> Float[Array, " example"]:
    """Each example's NTK with itself."""
    square = jnp.mean(x**2, axis=1)
    return _propagate(network, square, square, square).ntk


def _over_layers(
    network: Stack, layer: Callable[[PyTree], tuple[PyTree, PyTree]], first: PyTree
) -> PyTree:
    """Scan upwards, so that a deep network compiles no slower than a shallow one."""
    depth = network.depth
    return jax.lax.scan(lambda x, _: layer(x), first, length=depth, unroll=depth <= _UNROLLED)[1]


def initial_variances(network: Stack, square: Array) -> Float[Array, "layer *example"]:
    """Return each layer's variance of h, for inputs of mean square `square`."""
    first = first_covariance(network, square)
    return _over_layers(network, lambda v: (_next_variance(network, v), v), first)


def typical_field(network: Stack, x: Array) -> Array:
    """The initial RMS of h, as a constant: the layers' geometric mean, or 1 if that is 0."""
    variances = initial_variances(frozen(network), jnp.mean(frozen(x) ** 2))
    size = jnp.exp(jnp.mean(jnp.log(variances)) / 2)
    return jnp.where(size > 0, size, 1)


def _next_covariance(network: Stack, covariance: Array, feature: Array) -> Array:
    weight, bias = network._hidden_scales
    branch = (weight * network.weight_init) ** 2 * feature + (bias * network.bias_init) ** 2
    return covariance + branch if network.skip else branch


def _next_variance(network: Stack, v: Array) -> Array:
    return _next_covariance(network, v, moments(network.activation, v, v, v)[0])


def _propagate(network: Stack, left: Array, right: Array, inputs: Array) -> Kernels:
    """Forward, Φ^l = E[φ φ] under the covariance that Φ^{l−1} gives; backward,
    G^l = E[φ′ φ′] σw² G^{l+1}, plus G^{l+1} itself through a skip."""

    def layer(below: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array, Array], Moments]:
        a, b, covariance = below
        values, slopes = moments(network.activation, a, b, covariance)
        a, b = (_next_variance(network, v) for v in (a, b))
        return (a, b, _next_covariance(network, covariance, values)), (values, slopes)

    first = tuple(first_covariance(network, square) for square in (left, right, inputs))
    feature, slopes = _over_layers(network, layer, first)
    gain = (network._hidden_scales[0] * network.weight_init) ** 2
    factors = (gain * slopes + network.skip).at[-1].set(network.readout_init**2 * slopes[-1])
    gradient = jax.lax.scan(
        lambda above, factor: (above * factor,) * 2,
        jnp.ones_like(inputs),
        factors,
        reverse=True,
        unroll=network.depth <= _UNROLLED,
    )[1]
    # NTK = Φ^L + σc² + Σ_l G^l ⊙ (σw² Φ^{l−1} + σb²), with the inputs' kernel for Φ⁰.
    (weight, bias), data = network._hidden_scales, network.weight_scale**2 * inputs
    below = jnp.concatenate(
        [data[None] + network.bias_scale**2, weight**2 * feature[:-1] + bias**2]
    )
    ntk = feature[-1] + network.output_bias_scale**2 + jnp.sum(gradient * below, axis=0)
    return Kernels(feature, gradient, ntk)

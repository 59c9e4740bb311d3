"""The lazy kernels of a CNN with infinitely many channels.

For two images, Σ is the covariance of h between any two positions, and Θ is the NTK of h. From the
covariance Φ of the features below, and their NTK Θφ, each layer makes

    Σ = σw² A[Φ] + σb²          Θ = σw² A[Φ] + σb² + σw² A[Θφ]
    Φ ← pool E[φ φ]             Θφ ← pool (E[φ′ φ′] Θ)

where A is the mean over the filter's entries, and the initial scales are written as 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._arrays import Scalar, contract
from ..networks._activations import Activation
from ..networks._convolutional import ConvNet
from ..networks._convolutions import VARIANCE_FLOOR, Convolution, Images
from ._gaussian import first_covariance, moments

Image = Float[Array, "row column channel"]
Covariance = Float[Array, "row column row column"]
Variances = list[Float[Array, "row column"]]  # of h, in each layer

NOT_GAUSSIAN = (
    "The lazy kernels of a ResNet, of batch norm and of max-pooling have no closed form: use "
    "Causal, which also solves richness 0; or a CNN with `batch_norm=False` and `pooling` of "
    '"average" or "none"'
)
_ENTRIES_AT_ONCE = 2**18


class ImageKernels(NamedTuple):
    """`feature` is each layer's Φ at equal positions, and `nngp` is that of the readout's input."""

    feature: Float[Array, "layer *pair"]
    nngp: Float[Array, "*pair"]
    ntk: Float[Array, "*pair"]


def is_gaussian(network: ConvNet) -> bool:
    """Whether the kernels follow from expectations over two Gaussians at a time."""
    return not (network.skip or network.batch_norm or network._is_max_pooled)


def image_kernels(network: ConvNet, left: Images, right: Images) -> ImageKernels:
    """Return the kernels between all pairs of images, [row, column]."""
    at_once = max(1, _ENTRIES_AT_ONCE // (left.shape[1] * left.shape[2]) ** 2)

    def variances(images: Images) -> Variances:
        own = jax.checkpoint(lambda image: _propagate(network, image, image)[1])
        return jax.lax.map(own, images, batch_size=min(at_once, len(images)))

    a, b, count = variances(left), variances(right), len(left) * len(right)

    @jax.checkpoint
    def pair(number: Int[Array, ""]) -> ImageKernels:
        i, j = jnp.divmod(number, len(right))
        known = [v[i] for v in a], [v[j] for v in b]
        return _propagate(network, left[i], right[j], known)[0]

    found = jax.lax.map(pair, jnp.arange(count), batch_size=min(at_once, count))
    return jax.tree.map(lambda k: k.T.reshape(*k.shape[1:], len(left), len(right)), found)


def _propagate(
    network: ConvNet, left: Image, right: Image, known: tuple[Variances, Variances] | None = None
) -> tuple[ImageKernels, Variances]:
    """Without `known` variances the two images are the same, and theirs are found."""
    feature = contract("abk,cdk->abcd", left, right) / left.shape[-1]
    tangent, features, variances = jnp.zeros_like(feature), [], []
    for number, layer in enumerate(network._convolutions):
        below = _over_filter(layer, feature)
        covariance = first_covariance(network, below)
        inherited = network.weight_init**2 * _over_filter(layer, tangent)
        tangent = network.weight_scale**2 * (below + inherited) + network.bias_scale**2
        variances.append(_diagonal(covariance))
        a, b = (side[number] for side in known or (variances, variances))
        fields = a[:, :, None, None], b, covariance
        if network.layer_norm:
            feature, tangent = _layer_normed(network.activation, *fields, tangent)
        else:
            feature, slopes = moments(network.activation, *fields)
            tangent *= slopes
        feature, tangent = _pooled(layer, feature), _pooled(layer, tangent)
        features.append(_diagonal(feature).mean())
    nngp, tangent = ((_diagonal(k) if network.flatten else k).mean() for k in (feature, tangent))
    ntk = nngp + network.output_bias_scale**2 + network.readout_init**2 * tangent
    return ImageKernels(jnp.stack(features), nngp, ntk), variances


def _layer_normed(
    activation: Activation, a: Array, b: Array, covariance: Covariance, tangent: Covariance
) -> tuple[Covariance, Covariance]:
    """Return Φ and Θφ. With infinitely many channels the norm is a constant factor.

    Its shift adds 1 to Θ. Its gain adds E[u φ′(u) v φ′(v)], which is ∂s ∂t E[φ(s u) φ(t v)] at 1.
    """
    left, right = (jax.lax.rsqrt(v.mean() + VARIANCE_FLOOR) for v in (a, b))

    def scaled(s: Scalar, t: Scalar) -> tuple[Covariance, Covariance]:
        return moments(activation, s**2 * a, t**2 * b, s * t * covariance)

    def along_left(t: Scalar) -> Covariance:
        return jax.jvp(lambda s: scaled(s, t)[0], (left,), (left,))[1]

    feature, slopes = scaled(left, right)
    gain = jax.jvp(along_left, (right,), (right,))[1]
    return feature, slopes * (left * right * tangent + 1) + gain


def _diagonal(kernel: Covariance) -> Float[Array, "row column"]:
    return jnp.einsum("abab->ab", kernel)


def _over_filter(layer: Convolution, kernel: Covariance) -> Covariance:
    """A filter's entries are independent, so only equal offsets in the two images correlate."""
    rows, columns = kernel.shape[:2]
    kernel = jnp.pad(kernel, layer.size // 2)
    kernel = jnp.stack([kernel[seen, :, seen] for seen in layer.offsets(rows)]).mean(axis=0)
    return jnp.stack([kernel[:, seen, :, seen] for seen in layer.offsets(columns)]).mean(axis=0)


def _pooled(layer: Convolution, kernel: Covariance) -> Covariance:
    for _ in range(2):  # each turn pools the second image, and then swaps the two
        pooled = layer.pool(kernel.reshape(-1, *kernel.shape[2:], 1))
        kernel = pooled.reshape(*kernel.shape[:2], *pooled.shape[1:3]).transpose(2, 3, 0, 1)
    return kernel

"""The equal-time kernels Φ and G, and the neural tangent kernel that they make."""

from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..problem._arrays import contract
from ..problem._networks import Network, hidden_scales


class Kernels(eqx.Module):
    """G and the NTK have output axes, or are averaged over their diagonal in them."""

    feature: Float[Array, "layer row column"]
    gradient: Float[Array, "layer row output column output"] | Float[Array, "layer row column"]
    ntk: Float[Array, "row output column output"] | Float[Array, "row column"]


def input_kernel(
    left: Float[Array, "row input"], right: Float[Array, "column input"]
) -> Float[Array, "row column"]:
    """Return the inputs' kernel Kˣ = x xᵀ / D."""
    return contract("id,jd->ij", left, right) / left.shape[-1]


def first_covariance(network: Network, inputs: Array) -> Array:
    """Return the covariance of the first layer's h, given the inputs' kernel."""
    weight, bias = (
        network.weight_scale * network.weight_init,
        network.bias_scale * network.bias_init,
    )
    return weight**2 * inputs + bias**2


def tangent_kernel(
    network: Network,
    inputs: Array,
    feature: Float[Array, "layer *pair"],
    gradient: Float[Array, "layer ..."],
    layer_rates: Array | None = None,
) -> Array:
    """NTK = Φ^L + σc² + Σ_l G^l ⊙ (σw² Φ^{l−1} + σb²), with Φ⁰ = Kˣ.

    `layer_rates` weight the terms, the readout's last.
    """
    weight, bias = hidden_scales(network)
    first = network.weight_scale**2 * inputs + network.bias_scale**2
    below = jnp.concatenate([first[None], weight**2 * feature[:-1] + bias**2])
    top = feature[-1] + network.output_bias_scale**2
    if layer_rates is not None:
        below, top = layer_rates[:-1, None, None] * below, layer_rates[-1] * top
    if gradient.ndim == 5:
        below, top = below[:, :, None, :, None], with_outputs(top, gradient.shape[2])
    return top + jnp.sum(gradient * below, axis=0)


def sample_kernels(
    network: Network,
    x: Float[Array, "example input"],
    features: Sequence[Float[Array, "example sample"]],
    gradients: Sequence[Float[Array, "output example sample"]],
    *,
    per_output: bool,
    layer_rates: Array | None = None,
    columns: int | None = None,
) -> Kernels:
    """Return Φ = E[φ φᵀ] and G = E[g gᵀ] over the neurons of each layer, and their NTK.

    With `columns`, they are between all examples and so many of the first.
    """
    outputs, _, samples = gradients[0].shape
    phi, g = jnp.stack(features), jnp.stack(gradients)
    feature = contract("lis,ljs->lij", phi, phi[:, :columns]) / samples
    rule, count = ("lcis,ldjs->licjd", 1) if per_output else ("lcis,lcjs->lij", outputs)
    gradient = contract(rule, g, g[:, :, :columns]) / (samples * count)
    inputs = input_kernel(x, x[:columns])
    return Kernels(
        feature, gradient, tangent_kernel(network, inputs, feature, gradient, layer_rates)
    )


def with_outputs(kernel: Float[Array, "*lead row column"], outputs: int) -> Array:
    """A kernel that treats all outputs alike, with its output axes written out."""
    return kernel[..., :, None, :, None] * jnp.eye(outputs)[:, None, :]

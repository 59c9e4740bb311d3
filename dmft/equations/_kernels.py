"""The equal-time kernels Φ and G of sampled neurons, and the NTK that they make."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import Scalar, contract
from ..estimators._estimator import Field
from ..interpreters._passes import BatchNetwork, ForwardPass
from ..networks._layout import Site


class Kernels(eqx.Module):
    """G and the NTK have output axes, or are averaged over their diagonal in them."""

    feature: Float[Array, "layer row column"]
    gradient: Float[Array, "layer row output column output"] | Float[Array, "layer row column"]
    ntk: Float[Array, "row output column output"] | Float[Array, "row column"]


def feature_kernels(
    features: Sequence[Field], columns: int | None = None
) -> Float[Array, "layer row column"]:
    """Return Φ = E[φ φᵀ] over neurons and positions, against the first `columns` examples."""
    flat = [x.reshape(len(x), -1) for x in features]
    return _each(lambda x: contract("lis,ljs->lij", x, x[:, :columns]) / x.shape[-1], flat)


def sample_kernels(
    batch: BatchNetwork,
    features: Sequence[Field],
    inputs: Sequence[Field],
    gradients: Sequence[Float[Array, "output example neuron"]],
    *,
    per_output: bool,
    layer_rates: Array | None = None,
    columns: int | None = None,
) -> Kernels:
    """Return the kernels of a network in which each array meets an example once.

    `features` are the layers', and `inputs` and `gradients` the sites'. A site adds

        G ⊙ (σw² Φ + σb²)

    to the NTK, times its layer's rate. Φ is that of its input, and the readout's G is 1.
    """
    sites, outputs = batch.layout.sites, len(gradients[0])
    rule, count = ("lcis,ldjs->licjd", 1) if per_output else ("lcis,lcjs->lij", outputs)
    sizes = np.reshape([site.size for site in sites[:-1]], (-1, *[1] * (2 + 2 * per_output)))
    gradient = sizes * _each(
        lambda g: contract(rule, g, g[:, :, :columns]) / (g.shape[-1] * count), gradients
    )
    # The data has a size of its own, and all the others are alike as a rule.
    below = jnp.concatenate([feature_kernels(x, columns) for x in (inputs[:1], inputs[1:])])
    squares = jnp.array([_squared_scales(batch, site) for site in sites])
    if layer_rates is not None:
        squares *= layer_rates[np.array([site.layer for site in sites]), None]
    below = squares[:, 0, None, None] * below + squares[:, 1, None, None]
    below, top = below[:-1], below[-1]
    if per_output:
        below, top = below[:, :, None, :, None], with_outputs(top, outputs)
    ntk = top + jnp.sum(gradient * below, axis=0)
    return Kernels(feature_kernels(features, columns), gradient[np.array(batch.layout.layers)], ntk)


def kernels_of(neurons: ForwardPass, **options: Any) -> Kernels:
    features = [layer.features for layer in neurons.layers]
    return sample_kernels(neurons.batch, features, neurons.inputs, neurons.gradients(), **options)


def _squared_scales(batch: BatchNetwork, site: Site) -> list[Scalar]:
    """Return σw² and σb²."""
    held = [estimator for name, estimator in batch.of(site) if name in site.names]
    scales = [part.scale**2 for part in getattr(held[0], "parts", held)] + [jnp.zeros(())]
    return [scales[1], scales[0]] if site.kind == "vector" else [site.inputs * scales[0], scales[1]]


def _each(function: Callable[[Array], Array], arrays: Sequence[Array]) -> Array:
    """Apply a function of a stack. Arrays of one shape share a kernel, which compiles sooner."""
    if len({array.shape for array in arrays}) == 1:
        return function(jnp.stack(arrays))
    return jnp.concatenate([function(array[None]) for array in arrays])


def with_outputs(kernel: Float[Array, "*lead row column"], outputs: int) -> Array:
    """A kernel that treats all outputs alike, with its output axes written out."""
    return kernel[..., :, None, :, None] * jnp.eye(outputs)[:, None, :]

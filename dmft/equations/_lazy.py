"""The kernels of an untrained network of infinite width, which at richness 0 never change."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..problem._arrays import Numbers, frozen, real
from ..problem._checks import as_tasks
from ..problem._networks import MLP, Network, fully_connected, hidden_scales
from ..problem._tasks import Task
from ._gaussian import moments
from ._kernels import Kernels, input_kernel, tangent_kernel


class LazyKernels(NamedTuple):
    nngp: Float[Array, "row column"]
    ntk: Float[Array, "row column"]


def lazy_kernels(
    network: MLP,
    x: Numbers | Task | Sequence[Task],
    other: Numbers | Task | Sequence[Task] | None = None,
) -> LazyKernels:
    """Compute the last layer's feature kernel and the neural tangent kernel, before training.

    They are closed forms for relu, leaky_relu, linear, erf and gelu, and quadratures otherwise.
    Neither depends on the richness.

    Args:
        network: the network.
        x: inputs [example, ...], or a Task or a list of them for their training examples.
        other: the inputs of the columns, in the same forms. By default `x`.

    Returns:
        The pair (`nngp`, `ntk`), each [row, column].
    """
    fully_connected(network, "`lazy_kernels`")
    left = _rows(x, "x")
    right = left if other is None else _rows(other, "other")
    if left.shape[1] != right.shape[1]:
        raise ValueError(f"`x` has {left.shape[1]} inputs but `other` has {right.shape[1]}")
    kernels = eqx.filter_jit(initial_kernels)(network, left, right)
    return LazyKernels(kernels.feature[-1], kernels.ntk)


def _rows(x: Any, name: str) -> Float[Array, "example input"]:
    if isinstance(x, Task) or (isinstance(x, Sequence) and any(isinstance(t, Task) for t in x)):
        return jnp.concatenate([_rows(task.x, name) for task in as_tasks(x)])
    array = real(x, name)
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"`{name}` must be [example, ...] and not empty, not shape {array.shape}")
    return array.reshape(len(array), -1)


def initial_kernels(
    network: Network, left: Float[Array, "row input"], right: Float[Array, "column input"]
) -> Kernels:
    squares = jnp.mean(left**2, axis=1)[:, None], jnp.mean(right**2, axis=1)[None, :]
    return _propagate(network, *squares, input_kernel(left, right))


def initial_diagonal(
    network: Network, x: Float[Array, "example input"]
) -> Float[Array, " example"]:
    """Each example's NTK with itself."""
    square = jnp.mean(x**2, axis=1)
    return _propagate(network, square, square, square).ntk


def initial_variances(network: Network, square: Array) -> list[Array]:
    """Each layer's variance of h, for inputs of mean square `square`."""
    variances = [_first_covariance(network, square)]
    for _ in range(network.depth - 1):
        v = variances[-1]
        variances.append(_next_covariance(network, v, moments(network.activation, v, v, v)[0]))
    return variances


def typical_field(network: Network, x: Array) -> Array:
    """The initial RMS of h, as a constant: the layers' geometric mean, or 1 if that is 0."""
    variances = jnp.stack(initial_variances(frozen(network), jnp.mean(frozen(x) ** 2)))
    size = jnp.exp(jnp.mean(jnp.log(variances)) / 2)
    return jnp.where(size > 0, size, 1)


def _first_covariance(network: Network, inputs: Array) -> Array:
    weight, bias = (
        network.weight_scale * network.weight_init,
        network.bias_scale * network.bias_init,
    )
    return weight**2 * inputs + bias**2


def _next_covariance(network: Network, covariance: Array, feature: Array) -> Array:
    weight, bias = hidden_scales(network)
    branch = (weight * network.weight_init) ** 2 * feature + (bias * network.bias_init) ** 2
    return covariance + branch if network.skip else branch


def _propagate(network: Network, left: Array, right: Array, inputs: Array) -> Kernels:
    """Forward, Φ^l = E[φ φ] under the covariance that Φ^{l−1} gives; backward,
    G^l = E[φ′ φ′] σw² G^{l+1}, plus G^{l+1} itself through a skip."""
    covariance = _first_covariance(network, inputs)
    feature, slopes = [], []
    for a, b in zip(
        initial_variances(network, left), initial_variances(network, right), strict=True
    ):
        values, slope = moments(network.activation, a, b, covariance)
        feature.append(values)
        slopes.append(slope)
        covariance = _next_covariance(network, covariance, values)
    gain = (hidden_scales(network)[0] * network.weight_init) ** 2
    gradient = [network.readout_init**2 * slopes[-1]]
    for slope in slopes[-2::-1]:
        gradient.insert(0, (gain * slope + network.skip) * gradient[0])
    ntk = tangent_kernel(network, inputs, feature, gradient)
    return Kernels(jnp.stack(feature), jnp.stack(gradient), ntk)

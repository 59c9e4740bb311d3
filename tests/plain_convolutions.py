"""The CNN and the ResNet, written out with XLA's own convolution and pooling."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import dmft
from dmft.problem._assembly import assemble
from dmft.solvers.population._weights import plain_normals

OUTPUTS = 4


def images(shape=(12, 12, 2), sizes=(6, 4)):
    """Two tasks, each with its own head."""
    rng = np.random.default_rng(0)
    return [
        dmft.Task(
            rng.normal(size=(size, *shape)),
            labels=2 * number + np.arange(size) % 2,
            classes=OUTPUTS,
            outputs=[2 * number, 2 * number + 1],
        )
        for number, size in enumerate(sizes)
    ]


class Stacked(NamedTuple):
    matrices: tuple
    biases: jax.Array
    readout: jax.Array
    output_bias: jax.Array
    norms: jax.Array | None


def first_weights(network, tasks, width, replica=0):
    """Those that `FiniteWidth` draws from its default key."""
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), replica), 2)
    problem = assemble(network, tasks, dmft.GradientDescent(learning_rate=1, steps=1))
    drawn, layers = plain_normals(problem, width, key), len(problem.layout.layers)
    norms = jnp.zeros((layers, 2, width)).at[:, 0].set(1)
    return Stacked(
        tuple(network.weight_init * drawn[f"weight_{n + 1}"] for n in range(layers)),
        network.bias_init * jnp.stack([drawn[f"bias_{n + 1}"] for n in range(layers)]),
        network.readout_init * drawn["readout"],
        jnp.zeros(OUTPUTS),
        norms if network.batch_norm or network.layer_norm else None,
    )


def _pooled(network, x):
    def reduced(x, start, operation):
        return jax.lax.reduce_window(x, start, operation, (1, 2, 2, 1), (1, 2, 2, 1), "SAME")

    if network.pooling == "average":
        return reduced(x, 0.0, jax.lax.add) / reduced(jnp.ones_like(x), 0.0, jax.lax.add)
    return reduced(x, -jnp.inf, jax.lax.max) if network.pooling == "max" else x


def last_features(network, weights, x, reference, fixed=None):
    """Batch norm takes its statistics from `reference`, under the `fixed` weights if given."""
    resnet, streams = isinstance(network, dmft.ResNet), [reference, x]
    owners = [weights if fixed is None else fixed, weights]
    for number in range(len(weights.matrices)):
        if resnet:  # with one block in a stage
            size, stride = 7 if number == 0 else 3, 2
        else:
            size, stride = network.kernel_size, network.stride
        for side, (x, own) in enumerate(zip(streams, owners, strict=True)):
            matrix = own.matrices[number]
            kernel = matrix.reshape(size, size, x.shape[-1], -1) / len(matrix) ** 0.5
            layout = "NHWC", "HWIO", "NHWC"
            h = jax.lax.conv_general_dilated(
                x, kernel, (stride,) * 2, [(size // 2,) * 2] * 2, dimension_numbers=layout
            )
            h = network.weight_scale * h + network.bias_scale * own.biases[number]
            if network.layer_norm:
                mean, variance = h.mean((1, 2, 3), keepdims=True), h.var((1, 2, 3), keepdims=True)
            elif side == 0:
                mean, variance = h.mean((0, 1, 2)), h.var((0, 1, 2))
            if own.norms is not None:
                gain, shift = own.norms[number]
                h = gain * (h - mean) / jnp.sqrt(variance + 1e-5) + shift
            if resnet and number:
                streams[side] = network.activation(x[:, ::2, ::2] + h / 3**0.5)
            else:
                streams[side] = _pooled(network, network.activation(h))
    x = streams[1]
    if network.flatten:
        return x.reshape(len(x), -1) / (x.shape[1] * x.shape[2]) ** 0.5
    return x.mean((1, 2))


def written_out(network, weights, x, reference, fixed=None):
    features = last_features(network, weights, x, reference, fixed)
    readout, width = weights.readout.reshape(OUTPUTS, -1), weights.biases.shape[1]
    return features @ readout.T / (network.richness * width)

"""A population's initial weights: quasi-random in every layer, where the examples are few."""

import dataclasses
import operator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ...equations._couplings import Conditioned, Field, Matrix, SampledCoupling
from ...equations._dynamics import next_field
from ...problem._arrays import divide, root
from ...problem._layers import Dense
from ...problem._networks import Network, hidden_scales
from ...problem._problem import Problem
from .._checkpoint import SamplingDesign
from .._sampling import (
    SAMPLES_PER_MATCHED,
    SOBOL_DIMENSIONS,
    circulants,
    normal,
    quasi_normal,
    whitened,
)
from .._sharding import over_samples
from ..limit._inputs import InputOutputLayers, draw_outer_layers

# A smaller population is a quick look, which the longer compiling would not repay.
_FEWEST_SAMPLES = 1024
# Of the features' size. It keeps their directions well defined, also where examples repeat.
_JITTER = 0.03


def conditioning_inputs(problem: Problem, samples: int) -> Float[Array, "example input"] | None:
    """Return the inputs whose fields are to be quasi-random at depth too."""
    if problem.start is not None:
        return problem.start.even_inputs
    room = min(samples // SAMPLES_PER_MATCHED, SOBOL_DIMENSIONS) - problem.num_outputs - 1
    # Across a skip the first layer's fields reach the readout, which is better drawn with them.
    is_chain = problem.network.depth > 1 and type(problem.network._hidden_layer) is Dense
    pays = is_chain and samples >= _FEWEST_SAMPLES and problem.trained <= room
    return problem.x[: problem.trained] if pays else None


def draw_layers(
    problem: Problem,
    design: SamplingDesign,
    samples: int,
    key: PRNGKeyArray,
    known: Float[Array, "layer example sample"] | None,
) -> tuple[InputOutputLayers, tuple[Matrix, ...]]:
    """Return the first layer with the biases and the readout, and the matrices between them.

    A checkpoint has the conditioned directions `known`, so that it need not keep the inputs.
    """
    assert design.directions is not None
    network, inputs, count = problem.network, design.conditioning_inputs, problem.network.depth - 1
    outer = first = draw_outer_layers(problem, design.directions, samples, key)
    matrices: Matrix = circulants(jax.random.fold_in(key, 1), count, samples)
    fields = None if known is None else jnp.zeros_like(known[0])
    if inputs is not None:
        if problem.start is not None:
            earlier = dataclasses.replace(problem, x=inputs)
            first = draw_outer_layers(earlier, design.directions, samples, key)
        fields = first.initial(jnp.arange(len(inputs)))
    if fields is not None:
        matrices, biases, readouts = jax.lax.scan(
            lambda below, drawn: _conditioned_layer(network, problem.num_outputs, below, *drawn),
            fields,
            (matrices, jax.random.split(jax.random.fold_in(key, 2), count), known),
        )[1]
        outer = dataclasses.replace(outer, biases=tuple(biases), readout=readouts[-1])
    return outer, tuple(jax.tree.map(operator.itemgetter(n), matrices) for n in range(count))


def _conditioned_layer(
    network: Network,
    outputs: int,
    below: Field,
    base: Matrix,
    key: PRNGKeyArray,
    directions: Field | None,
) -> tuple[Field, tuple[Conditioned, Array, Array]]:
    """Give a layer one set of Sobol points: for a readout, its bias, and the features below."""
    (examples, samples), (sobol_key, order_key, jitter_key) = below.shape, jax.random.split(key, 3)
    points = quasi_normal(sobol_key, outputs + 1 + examples, samples)
    # In their own order, every layer's points would share one pattern.
    points = over_samples(points[:, jax.random.permutation(order_key, samples)])
    readout, bias, images = jnp.split(points, [outputs, outputs + 1])
    if directions is None:
        features = network.activation(below)
        features = divide(features, root(jnp.mean(features**2)))
        directions = whitened(whitened(features + _JITTER * normal(jitter_key, examples, samples)))
    matrix = Conditioned(base, directions, images - base.apply(directions))
    coupling = SampledCoupling(matrix, None, hidden_scales(network)[0], network.weight_init)
    bias = network.bias_init * network._from_normal(bias[0])
    readout = network.readout_init * network._from_normal(readout)
    return next_field(network, coupling, bias, below)[0], (matrix, bias, readout)

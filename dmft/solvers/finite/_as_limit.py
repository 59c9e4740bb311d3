"""A real network in the limit's terms, so that users' rules, methods and equations serve both."""

import dataclasses

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from ...equations._couplings import (
    Activations,
    Backward,
    Field,
    InputCoupling,
    Matrix,
    SampledCoupling,
)
from ...equations._dynamics import (
    Parameters,
    forward,
    untrained_network,
)
from ...equations._saddle_point import SaddlePoint
from ...problem._arrays import contract, divide
from ...problem._losses import Outputs
from ...problem._networks import Network, hidden_scales
from ...problem._problem import Problem
from ...problem._units import Arrays, UnitCoordinates, layer_arrays, numbered
from ..limit._inputs import scaled_inputs
from ._architecture import Weights, dense_backward


def _as_parameters(u: Weights, network: Network) -> Parameters:
    width = u.readout.shape[1]
    return Parameters(
        input=jnp.concatenate([u.matrices[0], u.biases[:1]]),
        hidden=u.matrices[1:],
        biases=tuple(u.biases[1:]),
        readout=u.readout,
        output_bias=network.output_bias_scale * width**-0.5 * u.output_bias,
    )


def _as_weights(parameters: Parameters, network: Network) -> Weights:
    width = parameters.readout.shape[1]
    return Weights(
        matrices=(parameters.input[:-1], *parameters.hidden),
        biases=jnp.stack([parameters.input[-1], *parameters.biases]),
        readout=parameters.readout,
        output_bias=divide(width**0.5 * parameters.output_bias, network.output_bias_scale),
    )


class RealUnits(UnitCoordinates):
    """The normalisations' gains and shifts are one more array, called norms."""

    def _named(self, own: Weights) -> Arrays:
        found = layer_arrays(own.matrices, tuple(own.biases))
        found |= dict(readout=own.readout.T, output_bias=own.output_bias * self.width**-0.5)
        return found if own.norms is None else found | dict(norms=own.norms)

    def _unnamed(self, arrays: Arrays) -> Weights:
        return Weights(
            matrices=numbered(arrays, "weight"),
            biases=jnp.stack(numbered(arrays, "bias")),
            readout=arrays["readout"].T,
            output_bias=arrays["output_bias"] * self.width**0.5,
            norms=arrays.get("norms"),
        )


class _DenseMatrix(Matrix):
    entries: Float[Array, "width width"]

    def apply(self, x: Field) -> Field:
        return contract("is,sn->in", x, self.entries)

    def transpose(self, g: Backward) -> Backward:
        return contract("...n,sn->...s", g, self.entries)


def new_velocity(
    equations: SaddlePoint,
    problem: Problem,
    initial: Weights,
    u: Weights,
    rows: Int[Array, " example"],
    signal: Outputs,
) -> Weights:
    """Call an overridden `velocity` on the network's own activations and autodiff gradients."""
    network, width = problem.network, u.readout.shape[1]
    weights = optax.tree.add_scale(initial, network.richness, u)
    gradients, preactivations = dense_backward(network, problem.x[rows], weights, signal)
    x, start = scaled_inputs(problem, rows), _as_parameters(initial, network)
    hidden = tuple(
        SampledCoupling(
            _DenseMatrix(m * width**-0.5), None, hidden_scales(network)[0], jnp.ones(())
        )
        for m in start.hidden
    )
    first, coupling = contract("id,ds->is", x, start.input), InputCoupling(x, x)
    untrained = untrained_network(network, coupling, hidden, first, start.readout, start.biases)
    neurons, activation = forward(untrained, _as_parameters(u, network)), network.activation
    layers = tuple(
        Activations(h, activation(h), activation.slope(h), layer.change, layer.branch)
        for h, layer in zip(preactivations, neurons.layers, strict=True)
    )
    neurons = dataclasses.replace(neurons, layers=layers)
    return _as_weights(equations.velocity(neurons, signal, gradients), network)

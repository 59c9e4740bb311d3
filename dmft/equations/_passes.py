"""The limit's neurons, as rules and methods see them."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..methods._evaluator import Objective, Passes
from ..problem._arrays import divide
from ..problem._losses import Outputs
from ..problem._units import Arrays, UnitCoordinates, layer_arrays, numbered
from ._couplings import Field
from ._dynamics import InitialNetwork, Parameters, forward, velocity


class LimitUnits(UnitCoordinates):
    """With `coefficients`, weight_1 has one for each example, and holds the first bias too."""

    coefficients: bool = eqx.field(static=True)

    def _named(self, own: Parameters) -> Arrays:
        first, bias = (own.input, None) if self.coefficients else (own.input[:-1], own.input[-1])
        output_bias = divide(own.output_bias, self.network.output_bias_scale)
        layers = layer_arrays((first, *own.hidden), (bias, *own.biases))
        return layers | dict(readout=own.readout.T, output_bias=output_bias)

    def _unnamed(self, arrays: Arrays) -> Parameters:
        (first, *hidden), biases = numbered(arrays, "weight"), numbered(arrays, "bias")
        if not self.coefficients:
            first, biases = jnp.concatenate([first, biases[0][None]]), biases[1:]
        output_bias = self.network.output_bias_scale * arrays["output_bias"]
        return Parameters(first, tuple(hidden), biases, arrays["readout"].T, output_bias)


class LimitPasses(Passes):
    initial_network: InitialNetwork

    def outputs(self, parameters: Parameters) -> Outputs:
        return forward(self.initial_network, parameters).outputs()

    def features(self, parameters: Parameters) -> list[Field]:
        return [layer.features for layer in forward(self.initial_network, parameters).layers]

    def gradient(self, parameters: Parameters, objective: Objective) -> Parameters:
        neurons = forward(self.initial_network, parameters)
        features = neurons.layers[-1].features
        at_outputs, at_features = jax.grad(objective, (0, 1))(neurons.outputs(), features)
        at_features *= neurons.network.richness * features.shape[1]
        return velocity(neurons, at_outputs, neurons.gradients(at_outputs, at_features))

    def inputs(self) -> Float[Array, "example input+1"]:
        return self.initial_network.input.left

    def backward(self, parameters: Parameters, signal: Outputs) -> list[Field]:
        return list(forward(self.initial_network, parameters).gradients(signal))

"""A neuron's dynamics, written once for every depth and for both orders of solving them.

Each quantity is carried as its initial value plus γ times a change, and the equations are for the
changes. They are then regular at γ = 0, where h − h₀ would be lost to rounding.
"""

from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..problem._arrays import contract
from ..problem._networks import Network, hidden_scales
from ._couplings import Backward, Coupling, Field, InputCoupling, Layer
from ._loops import zeros

Outputs = Float[Array, "example output"]


class Parameters(eqx.Module):
    """What a population has learned, (θ − θ₀) / γ, or the rate at which it learns.

    Under weight decay it is (θ − α θ₀) / γ, where α is each layer's `retained`.
    """

    input: Float[Array, "carried sample"]
    hidden: tuple[Float[Array, "rank sample"], ...]
    biases: tuple[Float[Array, " sample"], ...]
    readout: Float[Array, "output sample"]
    output_bias: Float[Array, " output"]
    retained: Float[Array, " layer"] | None = None

    def by_layer(self, factors: Float[Array, " layer"]) -> "Parameters":
        return Parameters(
            factors[0] * self.input,
            tuple(factors[1 + layer] * part for layer, part in enumerate(self.hidden)),
            tuple(factors[1 + layer] * part for layer, part in enumerate(self.biases)),
            factors[-1] * self.readout,
            factors[-1] * self.output_bias,
            None if self.retained is None else factors * self.retained,
        )


class Wiring(eqx.Module):
    """An untrained population on one batch: its couplings, each layer's h₀, and the readout z₀."""

    network: Network
    input: InputCoupling
    hidden: tuple[Coupling, ...]
    initial: tuple[Field, ...]
    readout: Float[Array, "output sample"]
    biases: tuple[Float[Array, " sample"], ...] = ()

    def shrunk(self, retained: Float[Array, " layer"]) -> "Wiring":
        """The population whose weights are α θ₀. In the limit its outputs are still 0."""
        hidden = tuple(c.shrunk(retained[1 + layer]) for layer, c in enumerate(self.hidden))
        biases = tuple(retained[1 + layer] * bias for layer, bias in enumerate(self.biases))
        initial = initial_fields(self.network, retained[0] * self.initial[0], hidden, biases)
        return Wiring(
            self.network, self.input, hidden, initial, retained[-1] * self.readout, biases
        )


def initial_fields(
    network: Network, first: Field, hidden: Sequence[Coupling], biases: Sequence[Array]
) -> tuple[Field, ...]:
    """h₀^{l+1} = W₀ φ(h₀^l) + σb b₀, added to h₀^l through a skip."""
    fields = [first]
    for coupling, bias in zip(hidden, biases, strict=True):
        branch = coupling.initial(network.activation(fields[-1])) + hidden_scales(network)[1] * bias
        fields.append(fields[-1] + branch if network.skip else branch)
    return tuple(fields)


class Neurons(eqx.Module):
    """A population at one moment, on one batch, after the forward pass."""

    wiring: Wiring
    parameters: Parameters
    layers: tuple[Layer, ...]

    @property
    def network(self) -> Network:
        return self.wiring.network

    @property
    def readout(self) -> Float[Array, "output sample"]:
        """z = z₀ + γ e."""
        return self.wiring.readout + self.network.richness * self.parameters.readout

    def rewired(self, wiring: Wiring) -> "Neurons":
        retained = self.parameters.retained
        wiring = wiring if retained is None else wiring.shrunk(retained)
        return Neurons(wiring, self.parameters, self.layers)

    def outputs(self) -> Outputs:
        """f = (E[z φ] − E[z₀ φ₀]) / γ + c = E[e φ + z₀ q] + c."""
        top = self.layers[-1]
        total = contract("is,cs->ic", top.features, self.parameters.readout)
        total += contract("is,cs->ic", top.change, self.wiring.readout)
        return total / top.features.shape[-1] + self.parameters.output_bias

    def gradients(self, signal: Outputs | None = None) -> tuple[Backward, ...]:
        """g^L = φ′ z and g^l = φ′ Wᵀ g^{l+1}, plus g^{l+1} through a skip.

        There is one g for each output. Given Δ, it is their sum Σ_c g_c Δ_c, which costs less.
        """
        if signal is None:
            top = self.readout[:, None, :]
        elif (
            signal.shape[1] == 1
        ):  # a product fuses with its neighbours, and a contraction does not
            top = signal * self.readout
        else:
            top = contract("ic,cs->is", signal, self.readout)
        gradients = [self.layers[-1].slope * top]
        steps = zip(self.wiring.hidden, self.parameters.hidden, self.layers[:-1], strict=True)
        for coupling, learned, layer in reversed(list(steps)):
            above = gradients[0]
            branch = layer.slope * coupling.backward(learned, above, layer, self.network.richness)
            gradients.insert(0, above + branch if self.network.skip else branch)
        return tuple(gradients)


def forward(wiring: Wiring, parameters: Parameters) -> Neurons:
    """h^l = h₀^l + γ d^l, with d^{l+1} = W₀ q^l + M φ^l + σb b, added to d^l through a skip."""
    network = wiring.network
    if parameters.retained is not None:
        wiring = wiring.shrunk(parameters.retained)
    activation, richness = network.activation, network.richness

    def activate(initial: Field, shift: Field) -> Layer:
        h = initial + richness * shift
        change = activation.change(initial, shift, richness)
        return Layer(h, activation(h), activation.slope(h), change)

    shift = wiring.input.forward(parameters.input)
    layers = [activate(wiring.initial[0], shift)]
    steps = zip(
        wiring.hidden, parameters.hidden, parameters.biases, wiring.initial[1:], strict=True
    )
    for coupling, learned, bias, initial in steps:
        branch = coupling.forward(learned, layers[-1]) + hidden_scales(network)[1] * bias
        shift = shift + branch if network.skip else branch
        layers.append(activate(initial, shift))
    return Neurons(wiring, parameters, tuple(layers))


def velocity(neurons: Neurons, signal: Outputs, gradients: Sequence[Field]) -> Parameters:
    """Every weight moves along Σ_ν Δ_ν (g_ν above it) (φ_ν below it); `gradients` holds g Δ."""
    wiring, layers = neurons.wiring, neurons.layers
    above = list(zip(wiring.hidden, gradients[1:], layers[:-1], strict=True))
    bias_scale = jnp.full(len(signal), hidden_scales(wiring.network)[1])
    return Parameters(
        input=wiring.input.increment(gradients[0]),
        hidden=tuple(coupling.increment(g, below) for coupling, g, below in above),
        biases=tuple(contract("i,is->s", bias_scale, g) for g in gradients[1:]),
        readout=contract("ic,is->cs", signal, layers[-1].features),
        output_bias=wiring.network.output_bias_scale**2 * signal.sum(axis=0),
        retained=zeros(neurons.parameters.retained),
    )

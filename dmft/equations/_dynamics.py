"""A neuron's dynamics, written once for every depth and for both orders of solving them.

Each quantity is carried as its initial value plus γ times a change, and the equations are for the
changes. They are then regular at γ = 0, where h − h₀ would be lost to rounding.
"""

from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from ..problem._arrays import contract
from ..problem._losses import Outputs
from ..problem._networks import Network, hidden_scales
from ._couplings import Activations, Backward, Coupling, Field, InputCoupling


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


class InitialNetwork(eqx.Module):
    """An untrained population on one batch: its couplings, each layer's h₀, and the readout z₀."""

    network: Network
    input: InputCoupling
    hidden: tuple[Coupling, ...]
    initial: tuple[Field, ...]
    readout: Float[Array, "output sample"]
    biases: tuple[Float[Array, " sample"], ...] = ()
    branches: tuple[Field, ...] = ()  # of each layer after the first

    def shrunk(self, retained: Float[Array, " layer"]) -> "InitialNetwork":
        """Return the network whose weights have decayed to α θ₀. Its outputs are still 0."""
        hidden = tuple(c.shrunk(retained[1 + layer]) for layer, c in enumerate(self.hidden))
        biases = tuple(retained[1 + layer] * bias for layer, bias in enumerate(self.biases))
        first, readout = retained[0] * self.initial[0], retained[-1] * self.readout
        return untrained_network(self.network, self.input, hidden, first, readout, biases)


def next_field(
    network: Network, coupling: Coupling, bias: Float[Array, " sample"], below: Field
) -> tuple[Field, Field]:
    """Return an untrained layer's h₀, and its branch W₀ φ(h₀) + σb b₀."""
    branch = coupling.initial(network.activation(below)) + hidden_scales(network)[1] * bias
    return network._hidden_layer.forward(below, branch), branch


def untrained_network(
    network: Network,
    input: InputCoupling,
    hidden: tuple[Coupling, ...],
    first: Field,
    readout: Float[Array, "output sample"],
    biases: tuple[Float[Array, " sample"], ...],
) -> InitialNetwork:
    """Pass the `first` layer's h₀ up through the others."""
    fields, branches = [first], []
    for coupling, bias in zip(hidden, biases, strict=True):
        field, branch = next_field(network, coupling, bias, fields[-1])
        fields.append(field)
        branches.append(branch)
    return InitialNetwork(network, input, hidden, tuple(fields), readout, biases, tuple(branches))


class Neurons(eqx.Module):
    """A population at one moment, on one batch, after the forward pass."""

    initial_network: InitialNetwork
    parameters: Parameters
    layers: tuple[Activations, ...]

    @property
    def network(self) -> Network:
        return self.initial_network.network

    @property
    def readout(self) -> Float[Array, "output sample"]:
        """The readout's weights z = z₀ + γ e, where e is what they have learned."""
        return self.initial_network.readout + self.network.richness * self.parameters.readout

    def with_initial_network(self, initial_network: InitialNetwork) -> "Neurons":
        retained = self.parameters.retained
        initial_network = initial_network if retained is None else initial_network.shrunk(retained)
        return Neurons(initial_network, self.parameters, self.layers)

    def outputs(self) -> Outputs:
        """Return the outputs f = (E[z φ] − E[z₀ φ₀]) / γ + c = E[e φ + z₀ q] + c."""
        top = self.layers[-1]
        total = contract("is,cs->ic", top.features, self.parameters.readout)
        total += contract("is,cs->ic", top.change, self.initial_network.readout)
        return total / top.features.shape[-1] + self.parameters.output_bias

    def gradients(
        self, signal: Outputs | None = None, at_features: Field | None = None
    ) -> tuple[Backward, ...]:
        """g^L = φ′ z and g^l = φ′ Wᵀ g^{l+1}, plus g^{l+1} through a skip.

        There is one g for each output. Given Δ, it is their sum Σ_c g_c Δ_c, which costs less.
        `at_features` joins z·Δ, for a term that reads the last layer's features directly.
        """
        if signal is None:
            top = self.readout[:, None, :]
        elif signal.shape[1] == 1:  # a product fuses with its neighbours, unlike a contraction
            top = signal * self.readout
        else:
            top = contract("ic,cs->is", signal, self.readout)
        top = top if at_features is None else top + at_features
        network, couplings = self.network, self.initial_network.hidden
        at_field, gradients = self.layers[-1].slope * top, list[Backward]()
        steps = zip(couplings, self.parameters.hidden, self.layers, self.layers[1:], strict=False)
        for coupling, learned, below, above in reversed(list(steps)):
            direct, at_branch = network._hidden_layer._backward(
                below.preactivation, above.branch, at_field
            )
            back = coupling.backward(learned, at_branch, below, network.richness)
            at_field = direct + below.slope * back
            gradients.insert(0, at_branch)
        return at_field, *gradients


def forward(initial_network: InitialNetwork, parameters: Parameters) -> Neurons:
    """h^l = h₀^l + γ d^l, where a branch moves by W₀ q + M φ + σb b, in units of γ."""
    network = initial_network.network
    if parameters.retained is not None:
        initial_network = initial_network.shrunk(parameters.retained)
    activation, richness = network.activation, network.richness

    def activate(initial: Field, shift: Field, branch: Field) -> Activations:
        h = initial + richness * shift
        change = activation.change(initial, shift, richness)
        return Activations(h, activation(h), activation.slope(h), change, branch)

    shift = initial_network.input.forward(parameters.input)
    fields, branches = initial_network.initial, initial_network.branches
    layers = [activate(fields[0], shift, fields[0] + richness * shift)]
    for number, coupling in enumerate(initial_network.hidden):
        moved = coupling.forward(parameters.hidden[number], layers[-1])
        moved += hidden_scales(network)[1] * parameters.biases[number]
        initial = fields[number], branches[number]
        shift = network._hidden_layer._shift(initial, (shift, moved), richness)
        layers.append(activate(fields[number + 1], shift, branches[number] + richness * moved))
    return Neurons(initial_network, parameters, tuple(layers))


def velocity(neurons: Neurons, signal: Outputs, gradients: Sequence[Field]) -> Parameters:
    """Every weight moves along Σ_ν Δ_ν (g_ν above it) (φ_ν below it); `gradients` holds g Δ."""
    initial_network, layers = neurons.initial_network, neurons.layers
    above = list(zip(initial_network.hidden, gradients[1:], layers[:-1], strict=True))
    bias_scale = jnp.full(len(signal), hidden_scales(initial_network.network)[1])
    return Parameters(
        input=initial_network.input.increment(gradients[0]),
        hidden=tuple(coupling.increment(g, below) for coupling, g, below in above),
        biases=tuple(contract("i,is->s", bias_scale, g) for g in gradients[1:]),
        readout=contract("ic,is->cs", signal, layers[-1].features),
        output_bias=initial_network.network.output_bias_scale**2 * signal.sum(axis=0),
        retained=optax.tree.zeros_like(neurons.parameters.retained),
    )

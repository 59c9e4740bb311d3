"""The architecture and its scales. Width belongs to the solver."""

import equinox as eqx
from jaxtyping import ArrayLike

from ._activations import Activation, Elementwise, as_activation
from ._arrays import Scalar, scalar, whole


class MLP(eqx.Module):
    """A fully connected network with `depth` hidden layers, at any width N:

        h¹      = σw W⁰ x / √D + σb b⁰
        h^{l+1} = σw W^l φ(h^l) / √N + σb b^l         with `skip`: h^l + (the same) / √depth
        f       = wᵀ φ(h^L) / (γ N) − (its initial value) + σc c

    Args:
        depth: the number of hidden layers.
        activation: a name (relu, leaky_relu, linear, tanh, erf, gelu, softplus, sigmoid, silu,
            elu) or an elementwise JAX function, which may be a Module with its own parameters.
        richness: γ. At 0 the network is lazy; features move in proportion to it.
        weight_scale, bias_scale, output_bias_scale: σw, σb and σc. A scale multiplies its
            parameter, and so also sets how fast it learns.
        weight_init, bias_init, readout_init: initial standard deviations. c starts at 0.
        skip: whether layers after the first are residual blocks.
    """

    depth: int = eqx.field(static=True)
    activation: Activation
    richness: Scalar
    weight_scale: Scalar
    bias_scale: Scalar
    output_bias_scale: Scalar
    weight_init: Scalar
    bias_init: Scalar
    readout_init: Scalar
    skip: bool = eqx.field(static=True)

    def __init__(
        self,
        *,
        depth: int = 1,
        activation: str | Elementwise = "relu",
        richness: ArrayLike = 1.0,
        weight_scale: ArrayLike = 1.0,
        bias_scale: ArrayLike = 0.0,
        output_bias_scale: ArrayLike = 0.0,
        weight_init: ArrayLike = 1.0,
        bias_init: ArrayLike = 1.0,
        readout_init: ArrayLike = 1.0,
        skip: bool = False,
    ):
        self.depth = whole(depth, "depth")
        self.activation = as_activation(activation)
        self.richness = scalar(richness, "richness")
        self.weight_scale = scalar(weight_scale, "weight_scale")
        self.bias_scale = scalar(bias_scale, "bias_scale")
        self.output_bias_scale = scalar(output_bias_scale, "output_bias_scale")
        self.weight_init = scalar(weight_init, "weight_init")
        self.bias_init = scalar(bias_init, "bias_init")
        self.readout_init = scalar(readout_init, "readout_init")
        if skip not in (True, False):
            raise ValueError(f"`skip` must be True or False, not {skip!r}")
        self.skip = bool(skip)


def hidden_scales(network: MLP) -> tuple[Scalar, Scalar]:
    """What multiplies the weights and the biases between two hidden layers."""
    branch = network.depth**-0.5 if network.skip else 1.0
    return branch * network.weight_scale, branch * network.bias_scale

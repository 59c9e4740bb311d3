"""The numbers that a network written elsewhere needs in order to be the one that is solved here."""

from typing import NamedTuple

from ...problem._arrays import as_int, scalar
from ...problem._networks import MLP, fully_connected, hidden_scales
from ._solver import FiniteWidth


class RawParameter(NamedTuple):
    """A layer uses `multiplier` × an array that starts as N(0, `init`²) and trains by plain SGD."""

    shape: tuple[int, ...]
    init: float
    multiplier: float
    learning_rate: float


def raw_parameters(
    network: MLP,
    *,
    width: int,
    inputs: int,
    outputs: int,
    learning_rate: float,
    parameterization: str = "mup",
    base_width: int = 1,
) -> dict[str, RawParameter]:
    """Describe the network's arrays, so that your own PyTorch or Flax code can build it.

    Shapes are [fan in, fan out]. Subtract the untrained network's outputs from the trained one's,
    and train on the mean over examples of ½‖y − f‖² or of the cross-entropy.

    Args:
        network: the network.
        width: the number of hidden neurons.
        inputs: the number of inputs.
        outputs: the number of outputs.
        learning_rate: η, as `GradientDescent` takes it.
        parameterization, base_width: as for `FiniteWidth`.

    Returns:
        The shape, initial scale, multiplier and rate of weight_1, bias_1, …, readout and
        output_bias.
    """
    fully_connected(network, "`raw_parameters`")
    solver = FiniteWidth(width=width, parameterization=parameterization, base_width=base_width)
    richness = float(solver._richness(network))
    if richness == 0:
        raise ValueError("A real network divides its outputs by `richness`, so it must be above 0")
    rate = float(scalar(learning_rate, "learning_rate")) * richness**2 * width
    found, fan_in, outputs = {}, as_int(inputs, "inputs"), as_int(outputs, "outputs")
    for layer in range(1, network.depth + 1):
        scales = hidden_scales(network) if layer > 1 else (network.weight_scale, network.bias_scale)
        found[f"weight_{layer}"] = (fan_in, width), network.weight_init, scales[0] * fan_in**-0.5
        found[f"bias_{layer}"] = (width,), network.bias_init, scales[1]  # type: ignore[assignment]
        fan_in = width
    layers = {
        name: RawParameter(shape, float(init), float(multiplier), rate)
        for name, (shape, init, multiplier) in found.items()
    }
    bias = float(network.output_bias_scale) / (richness * width**0.5)
    return layers | dict(
        readout=RawParameter(
            (width, outputs), float(network.readout_init), 1 / (richness * width), rate
        ),
        output_bias=RawParameter((outputs,), 0.0, bias, rate),
    )

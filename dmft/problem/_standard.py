"""The fully connected network that people write in PyTorch or Flax.

The solvers see it as an `MLP` of richness 1 on the inputs √(D/N₀) x, whose outputs are multiplied
by √N₀. Its raw weights are then θ/√N₀, or θ/√N between hidden layers, and a step of descent at the
rate η is the raw step at that same rate.
"""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax.scipy.special import erf, erfinv
from jaxtyping import Array

from ._activations import Elementwise, as_activation
from ._arrays import as_int, unknown_name
from ._networks import Network

# The standard deviations of weights and of biases, times √fan-in.
INITS = dict(pytorch=(3**-0.5, 3**-0.5), flax=(1.0, 0.0), he=(2**0.5, 0.0))
TRUNCATED_STD = 0.8796256610342398  # of a standard normal that is cut off at ±2


class StandardMLP(Network):
    """`Linear` layers with biases, no multipliers, and nothing subtracted from the outputs.

    Learning rates, optax optimisers and methods' strengths are the raw ones of your own script.
    `FiniteWidth(width=width)` is that very network. Other widths follow μP from it, and `Causal`
    is their limit.

    Args:
        width: the width of the hidden layers in your script.
        depth: the number of hidden layers.
        activation: as for `MLP`.
        init: "pytorch" has weights and biases uniform in ±1/√fan-in, as Equinox does too. "flax"
            has truncated normal weights of variance 1/fan-in, and "he" normal ones of variance
            2/fan-in; both start their biases at 0.

    Example:
        ```python
        network = dmft.StandardMLP(width=400, depth=2)
        training = dmft.GradientDescent(optimizer=optax.adam(1e-3), steps=100)
        yours = dmft.solve(network, tasks, training, dmft.FiniteWidth(width=400))
        limit = dmft.solve(network, tasks, training, dmft.Causal(samples=1024))
        ```
    """

    width: int = eqx.field(static=True)
    init: str = eqx.field(static=True)
    skip: ClassVar[bool] = False  # type: ignore[misc]

    def __init__(
        self,
        *,
        width: int,
        depth: int = 1,
        activation: str | Elementwise = "relu",
        init: str = "pytorch",
    ):
        self.width, self.depth = as_int(width, "width"), as_int(depth, "depth")
        self.activation = as_activation(activation)
        if not isinstance(init, str) or init not in INITS:
            raise unknown_name("`init`", init, INITS)
        self.init = init

    richness = weight_scale = property(lambda self: jnp.ones(()))
    bias_scale = output_bias_scale = property(lambda self: jnp.full((), self.width**-0.5))
    weight_init = readout_init = property(lambda self: jnp.full((), INITS[self.init][0]))
    bias_init = property(lambda self: jnp.full((), INITS[self.init][1]))

    @property
    def _base_width(self) -> int:
        return self.width

    def _input_factor(self, inputs: int) -> float:
        return (inputs / self.width) ** 0.5

    def _from_normal(self, draws: Array) -> Array:
        """Through the quantiles, so that even draws stay even."""
        if self.init == "he":
            return draws
        uniform = erf(draws * 0.5**0.5)
        if self.init == "pytorch":
            return 3**0.5 * uniform
        return 2**0.5 * erfinv(erf(2**0.5) * uniform) / TRUNCATED_STD

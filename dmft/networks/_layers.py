"""How a hidden layer's preactivation comes from the layer below it."""

import abc

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ._activations import as_activation
from ._operations import Operations, Vector

Fields = Float[Array, "example sample"]


class Layer(eqx.Module):
    """The rule for every hidden layer after the first. Pass an instance as `MLP(layer=)`.

    The layer's weights make a branch, b = s (σw W φ(h) / √N + σb bias), from the preactivation h of
    the layer below. `forward` joins h and b, neuron by neuron. The backward pass follows by
    autodiff, and the weights learn from the gradient at b, which is also what a record keeps as g.
    A new layer must be smooth. It runs in `Causal` and `FiniteWidth`, and its array fields can be
    differentiated like any other setting.

    Example:
        ```python
        class Gated(dmft.layers.Layer):
            def forward(self, below, branch):
                return below * jax.nn.sigmoid(branch) + branch
        ```
    """

    @abc.abstractmethod
    def forward(self, below: Fields, branch: Fields) -> Fields:
        """Return this layer's preactivation. Each entry may depend only on the same entries."""

    def branch_scale(self, depth: int) -> float:
        """Return s. Like any scale, it also sets how fast the branch's weights learn."""
        return 1.0

    def _join(self, ops: Operations, below: Vector, branch: Vector) -> Vector:
        return ops.pointwise(self.forward, below, branch)


class Dense(Layer):
    """The branch alone. It is the default."""

    def forward(self, below: Fields, branch: Fields) -> Fields:
        return branch

    def _join(self, ops: Operations, below: Vector, branch: Vector) -> Vector:
        return branch if type(self) is Dense else super()._join(ops, below, branch)


class Residual(Layer):
    """The layer below plus the branch over √depth. It is what `skip=True` chooses."""

    def forward(self, below: Fields, branch: Fields) -> Fields:
        return below + branch

    def branch_scale(self, depth: int) -> float:
        return depth**-0.5

    def _join(self, ops: Operations, below: Vector, branch: Vector) -> Vector:
        return (ops.linear if type(self) is Residual else ops.pointwise)(
            self.forward, below, branch
        )


def check_layer(layer: Layer) -> None:
    """Raise unless `forward` is smooth and acts on each entry by itself, along two lines."""
    if not isinstance(layer, Layer):
        raise TypeError(f"`layer` must be an instance of dmft.layers.Layer, not {layer!r}")
    try:
        lines = [as_activation(_Along(layer, slope, 0.3)) for slope in (0.7, -1.3)]
    except ValueError as error:
        raise ValueError(str(error).replace("`activation`", "The layer's `forward`")) from None
    if any(line.kinked for line in lines):
        raise ValueError(
            "The layer's `forward` has a kink, through which derivatives of training would be "
            "wrong: make it smooth, or put the kink in `activation`"
        )


class _Along(eqx.Module):
    layer: Layer
    slope: float = eqx.field(static=True)
    offset: float = eqx.field(static=True)

    def __call__(self, h: Array) -> Array:
        row = jnp.atleast_2d(h)
        return self.layer.forward(row, self.slope * row + self.offset).reshape(h.shape)

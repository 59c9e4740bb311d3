"""What an update rule must do."""

import abc
from typing import ClassVar

import equinox as eqx
from jaxtyping import PyTree

from ..problem._protocol import StepInfo
from ..problem._spaces import Space


class UpdateRule(eqx.Module):
    """A way to turn gradients into steps. Pass an instance as `GradientDescent(optimizer=)`.

    It sees the unit coordinates that `dmft.methods.Method` describes, and runs in the same solvers.

    Attributes:
        space: the cheapest `dmft.methods.Space` in which it is right. By default the most general.

    Example:
        ```python
        class SignDescent(dmft.rules.UpdateRule):
            def update(self, state, gradient, parameters, info):
                return jax.tree.map(lambda g: -jnp.sign(g), gradient), state
        ```
    """

    space: ClassVar[Space] = Space.EXPLICIT

    def init(self, parameters: PyTree) -> PyTree:
        """Return the arrays that the rule remembers, which `update` gets as `state`."""
        return None

    @abc.abstractmethod
    def update(
        self, state: PyTree, gradient: PyTree, parameters: PyTree, info: StepInfo
    ) -> tuple[PyTree, PyTree]:
        """Return the step per unit of learning rate, and the new state."""

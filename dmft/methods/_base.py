"""The hooks through which a method changes training."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import PyTree

from ..problem._arrays import Scalar
from ..problem._batch import Batch
from ..problem._losses import Outputs
from ..problem._protocol import StepInfo
from ..problem._spaces import Space


class Method(eqx.Module):
    """A change to training. Override the hooks that it needs, and pass an instance as
    `GradientDescent(method=)`. It then runs in `Causal`, `FiniteWidth` and, at one hidden layer,
    `FixedPoint`. Its array fields can be differentiated like any other setting; but autodiff
    misses what a jump in a hook contributes, so check such a gradient with `dmft.gradient`.

    `parameters`, `gradient` and `update` are pytrees of one structure, in unit coordinates: a
    weight is θ₀ + γ s û, with s = 1/√width between hidden layers and 1 elsewhere. Entries of the
    parameters û and the gradient ĝ are then of order 1 at any width and richness, û starts at 0,
    and plain descent is û ← û − η ĝ.

    Attributes:
        space: the cheapest `Space` in which the hooks are right. By default the most general.

    Example:
        ```python
        class L1Pull(dmft.methods.Method):
            strength: jax.Array

            def gradient(self, state, gradient, parameters, info):
                return jax.tree.map(
                    lambda g, u: g + self.strength * jnp.sign(u), gradient, parameters
                )
        ```
    """

    space: ClassVar[Space] = Space.EXPLICIT

    def init(self, parameters: PyTree) -> PyTree:
        """Return the arrays that the method remembers. Every other hook gets them as `state`."""
        return None

    def batch(self, state: PyTree, batch: Batch, info: StepInfo) -> Batch:
        """Return the batch with other `weights` or `targets`. Its examples stay the same."""
        return batch

    def loss(self, state: PyTree, batch: Batch, outputs: Outputs, info: StepInfo) -> Scalar:
        """Return a term to add to the loss. Examples of weight 0 in `batch` take no part."""
        return jnp.zeros(())

    def gradient(
        self, state: PyTree, gradient: PyTree, parameters: PyTree, info: StepInfo
    ) -> PyTree:
        """Return the gradient that the update rule is to see."""
        return gradient

    def update(
        self, state: PyTree, update: PyTree, gradient: PyTree, parameters: PyTree, info: StepInfo
    ) -> tuple[PyTree, PyTree]:
        """Return what to add to the parameters, and the new state.

        `update` has the learning rate in it, and `gradient` is as it was before any method's hook.
        """
        return update, state

    def end_phase(self, state: PyTree, parameters: PyTree, info: StepInfo) -> PyTree:
        """Return the state for the next phase, given the parameters after this one's last step."""
        return state

    def _overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Method, hook)

    def _penalty(self, state: PyTree, parameters: PyTree, info: StepInfo) -> Scalar:
        """Return the function whose gradient the `gradient` hook adds, for a line search."""
        return jnp.zeros(())

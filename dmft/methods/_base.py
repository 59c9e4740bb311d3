"""The hooks through which a method changes training."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from .._arrays import Outputs, Scalar, real
from ..estimators._estimator import Space
from ..problem._batch import Batch
from ..problem._problem import Problem
from ..problem._protocol import StepInfo
from ..problem._schedules import per_phase


class Method(eqx.Module):
    """A change to training. Override the hooks that it needs, and pass an instance as
    `GradientDescent(method=)`. It then runs in `Causal`, `FiniteWidth` and, at one hidden layer,
    `FixedPoint`. Its array fields can be differentiated like any other setting. That is done by
    differences, since a hook may jump.

    `parameters`, `gradient` and `update` are dicts of arrays (weight_1, bias_1, …, readout and
    output_bias) in unit coordinates: a weight is θ₀ + γ s û, with s = 1/√width between hidden
    layers and 1 elsewhere. Entries of the parameters û and the gradient ĝ are then of order 1 at
    any width and richness, û starts at 0, and plain descent is û ← û − η ĝ.

    A method with a static field `buffer` finds that many examples of earlier tasks in every batch,
    or all of them if it is None. `Batch.kept` marks them.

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
        """Return a term to add to the loss. Examples with no weight in `batch` take no part."""
        return jnp.zeros(())

    def gradient(
        self, state: PyTree, gradient: PyTree, parameters: PyTree, info: StepInfo
    ) -> PyTree:
        """Return the gradient for the update rule. Weight decay and the pull join it afterwards."""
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

    def _start(self, parameters: PyTree, problem: Problem) -> PyTree:
        return self.init(parameters)

    def _stored(self, state: PyTree, problem: Problem) -> PyTree:
        """Return the part of the state that a checkpoint keeps."""
        return state

    def _resumed(self, fresh: PyTree, stored: PyTree, problem: Problem) -> PyTree:
        return stored

    def _stored_shapes(self, fresh: PyTree, problem: Problem, stored: dict[str, Array]) -> PyTree:
        """Return arrays of the shapes that `_resumed` expects, given the checkpoint's by path."""
        return self._stored(fresh, problem)

    def _strengths(self) -> dict[str, Array]:
        """Return the settings, each one value or one per phase, that turn the method off at 0."""
        return (
            {"strength": self.strength} if self._is_built_in and hasattr(self, "strength") else {}
        )

    @property
    def _is_built_in(self) -> bool:
        return type(self).__module__.startswith("dmft.")

    def _check(self, problem: Problem) -> None:
        """Refuse what the method cannot do. The problem's arrays are only shapes."""
        for name, value in self._strengths().items():
            if jnp.ndim(value):
                per_phase((None,) * len(value), problem.num_phases, name)

    def _remedy(self) -> str:
        """Say what to change if the method makes training diverge."""
        names = [f"its `{name}`" for name in self._strengths()] or ["its effect"]
        return f"lower {', '.join(names)} or the learning rate"

    def _overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Method, hook)


def as_strength(value: ArrayLike, name: str = "strength") -> Float[Array, "*phase"]:
    strength = real(value, name, minimum=0.0)
    if strength.ndim > 1:
        raise ValueError(f"`{name}` must be one value or one per phase, not shape {strength.shape}")
    return strength


def now(strength: Float[Array, "*phase"], info: StepInfo) -> Scalar:
    return strength[info.phase] if jnp.ndim(strength) else strength


def needs_known_loss(method: Method, problem: Problem) -> None:
    if problem.training.loss.name == "custom":
        raise ValueError(
            f"{type(method).__name__} is defined for the squared loss and cross-entropy only, and "
            "not for a `loss` of your own"
        )


def log_softmax(outputs: Outputs, among: Array) -> Outputs:
    """Return log-probabilities over the outputs `among`, and 0 for the others."""
    # With none to choose from, the sum would be empty and its derivative NaN.
    pool = among | ~among.any(axis=-1, keepdims=True)
    return jnp.where(among, outputs - jax.nn.logsumexp(outputs, -1, keepdims=True, where=pool), 0)

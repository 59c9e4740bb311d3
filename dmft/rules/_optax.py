"""An optax optimiser on the raw weights of a real network."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from ..problem._arrays import Scalar, divide
from ..problem._protocol import StepInfo
from ._base import UpdateRule

_GIVEN = "`value`, `grad` and `value_fn`"


class RawOptax(UpdateRule):
    """Show the optimiser θ = θ₀ + γ u, the gradient γ² N ∇loss, and the value γ² N loss."""

    optimizer: optax.GradientTransformation
    initial: PyTree
    richness: Scalar

    def _weights(self, parameters: PyTree) -> PyTree:
        return optax.tree.add_scale(self.initial, self.richness, parameters)

    def init(self, parameters: PyTree) -> optax.OptState:
        with naming_the_optimizer(_GIVEN):
            return jax.tree.map(jnp.asarray, self.optimizer.init(self._weights(parameters)))

    def update(
        self, state: optax.OptState, gradient: PyTree, parameters: PyTree, info: StepInfo
    ) -> tuple[PyTree, optax.OptState]:
        inverse, objective = divide(jnp.ones(()), self.richness), info._objective
        assert objective is not None

        def value(weights: PyTree) -> Scalar:
            moved = optax.tree.scale(inverse, optax.tree.sub(weights, self.initial))
            return self.richness**2 * objective(moved)

        raw, weights = optax.tree.scale(self.richness, gradient), self._weights(parameters)
        with naming_the_optimizer(_GIVEN):
            updates, state = optax.with_extra_args_support(self.optimizer).update(
                raw, state, weights, value=value(weights), grad=raw, value_fn=value
            )
        return optax.tree.scale(inverse, updates), state


@contextlib.contextmanager
def naming_the_optimizer(given: str) -> Iterator[None]:
    try:
        yield
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            "A schedule inside `optimizer` gets a traced step, so it cannot use `if` or `math`: "
            "write it with `jnp.where`, or pass it as `learning_rate`"
        ) from error
    except (TypeError, AttributeError) as error:
        raise ValueError(
            f"The `optimizer` needs more than a gradient, the weights, and {given} ({error})"
        ) from error

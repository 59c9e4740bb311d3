"""How an optax optimiser is called, and its use on the raw weights of a real network."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from ..problem._arrays import Scalar, divide
from ..problem._closures import transformations, with_closed_closures, with_open_closures
from ..problem._protocol import StepInfo
from ._base import UpdateRule

_GIVEN = "`value`, `grad` and `value_fn`"


def _looks_ahead(optimizer: optax.GradientTransformation) -> bool:
    parts = transformations(with_open_closures(optimizer.update))
    return any(part["kind"] == "lookahead" for part in parts)


def optax_init(optimizer: optax.GradientTransformation, weights: PyTree) -> optax.OptState:
    """Lookahead has two sets of weights. The network's are the fast ones, and the state gains how
    far the slow ones lie from those."""
    init = with_closed_closures(optimizer.init)
    if _looks_ahead(optimizer):
        state = init(optax.LookaheadParams.init_synced(weights)), optax.tree.zeros_like(weights)
    else:
        state = init(weights)
    return jax.tree.map(jnp.asarray, state)


def optax_update(
    optimizer: optax.GradientTransformation,
    gradient: PyTree,
    state: optax.OptState,
    weights: PyTree,
    **offered: Any,
) -> tuple[PyTree, optax.OptState]:
    """Return the update and the new state. The optimiser gets what it takes of `offered`."""
    update = with_closed_closures(optimizer.update)
    # Its type misleads: MultiSteps takes extras without declaring it, and SAM does the reverse.
    takes = inspect.signature(update).parameters
    if not any(each.kind == each.VAR_KEYWORD for each in takes.values()):
        offered = {name: value for name, value in offered.items() if name in takes}
    if not _looks_ahead(optimizer):
        return update(gradient, state, weights, **offered)
    state, lag = state
    both = optax.LookaheadParams(fast=weights, slow=optax.tree.add(weights, lag))
    steps, state = update(gradient, state, both, **offered)
    return steps.fast, (state, optax.tree.add(lag, optax.tree.sub(steps.slow, steps.fast)))


class RawOptax(UpdateRule):
    """Show the optimiser θ = θ₀ + γ u, the gradient γ² N ∇loss, and the value γ² N loss."""

    optimizer: optax.GradientTransformation
    initial: PyTree
    richness: Scalar

    def _weights(self, parameters: PyTree) -> PyTree:
        return optax.tree.add_scale(self.initial, self.richness, parameters)

    def init(self, parameters: PyTree) -> optax.OptState:
        with naming_the_optimizer(_GIVEN):
            return optax_init(self.optimizer, self._weights(parameters))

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
            updates, state = optax_update(
                self.optimizer, raw, state, weights, value=value(weights), grad=raw, value_fn=value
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
            f"The `optimizer` failed ({error}). It is given a gradient, the weights, and {given}"
        ) from error

"""How an optax optimiser is called, and its use on the raw weights of a real network."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from .._arrays import Arrays, Scalar, divide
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
    """Show the optimiser θ, the gradient γ² N ∇loss, and the value γ² N loss.

    `initial` is θ₀ / γ in unit coordinates. A unit of û is γ √(N × measure) of θ.
    """

    optimizer: optax.GradientTransformation
    initial: Arrays
    richness: Scalar
    measures: tuple[tuple[str, float], ...] = eqx.field(static=True)
    width: float = eqx.field(static=True)

    def _raw(self, unit: Arrays) -> Arrays:
        return {n: self.richness * (self.width * m) ** 0.5 * unit[n] for n, m in self.measures}

    def _unit(self, raw: Arrays) -> Arrays:
        return {
            n: divide(raw[n], self.richness * (self.width * m) ** 0.5) for n, m in self.measures
        }

    def init(self, parameters: Arrays) -> optax.OptState:
        with naming_the_optimizer(_GIVEN):
            return optax_init(self.optimizer, self._raw(optax.tree.add(self.initial, parameters)))

    def update(
        self, state: optax.OptState, gradient: Arrays, parameters: Arrays, info: StepInfo
    ) -> tuple[Arrays, optax.OptState]:
        def value(weights: Arrays) -> Scalar:
            moved, network = optax.tree.sub(self._unit(weights), self.initial), info.network
            loss = network.batch.weights @ network.batch.losses(network.outputs(moved))
            if info._anchor is not None:
                pulled = optax.tree.sub(moved, info._anchor)
                loss += info.hyperparameters.pull * network.inner(pulled, pulled) / 2
            return self.richness**2 * self.width * loss

        raw, weights = self._raw(gradient), self._raw(optax.tree.add(self.initial, parameters))
        with naming_the_optimizer(_GIVEN):
            updates, state = optax_update(
                self.optimizer, raw, state, weights, value=value(weights), grad=raw, value_fn=value
            )
        return self._unit(updates), state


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

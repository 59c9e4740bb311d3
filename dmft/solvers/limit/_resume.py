"""A state carried into another parameter space: that of later training, or of a larger rank."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ...equations._basis import Basis
from ...equations._dynamics import Parameters
from ...problem._arrays import contract
from ...problem._problem import Problem
from ...rules._optimizer import OptState
from ...training._state import TrainState
from ._inputs import carried_examples


def earlier_rank(problem: Problem) -> int:
    hidden = problem.start.states.parameters.hidden if problem.start else ()
    return hidden[0].shape[-2] if hidden else 0


def was_dense(problem: Problem) -> bool:
    return problem.start is not None and any(b is None for b in problem.start.states.model_state)


def resumed(problem: Problem, earlier: TrainState, fresh: TrainState) -> TrainState:
    """Return `earlier`, in the shapes of this problem's `fresh` state."""
    new, carried = fresh.parameters, problem.start.carried

    def converted(old: Parameters, untouched: float) -> Parameters:
        first = old.input
        if fresh_carries_examples:
            first = new.input.at[problem.trained :].set(first)
        elif carried is not None:
            first = contract("jd,js->ds", carried, first)
        hidden = []
        layers = zip(old.hidden, earlier.model_state, new.hidden, fresh.model_state, strict=True)
        for learned, basis, room, empty in layers:
            if empty is not None:
                learned = _padded(learned, room)
            elif basis is not None:
                learned = _as_dense(learned, basis)
            hidden.append(learned)
        retained = old.retained
        if retained is None and new.retained is not None:
            retained = jnp.full_like(new.retained, untouched)
        return dataclasses.replace(old, input=first, hidden=tuple(hidden), retained=retained)

    fresh_carries_examples = carried_examples(problem) is not None
    bases = zip(earlier.model_state, fresh.model_state, strict=True)
    model_state = tuple(None if empty is None else _padded(basis, empty) for basis, empty in bases)
    velocity = earlier.optimizer_state.rule
    rule = converted(velocity, 0) if isinstance(velocity, Parameters) else velocity
    optimizer_state = OptState(rule, earlier.optimizer_state.methods)
    return TrainState(converted(earlier.parameters, 1), model_state, optimizer_state)


def with_larger_rank(state: TrainState, fresh: TrainState) -> TrainState | None:
    """Return `state` in the shapes of `fresh`; or None, if a method's state cannot turn dense."""
    if jax.tree.leaves(fresh.model_state):
        return _padded(state, fresh)

    def dense(part: PyTree) -> PyTree:
        if not isinstance(part, Parameters):
            return part
        return dataclasses.replace(part, hidden=tuple(map(_as_dense, part.hidden, bases)))

    bases, state = state.model_state, dataclasses.replace(state, model_state=fresh.model_state)
    state = jax.tree.map(dense, state, is_leaf=lambda part: isinstance(part, Parameters))
    return state if jax.tree.map(jnp.shape, state) == jax.tree.map(jnp.shape, fresh) else None


def _padded(tree: PyTree, room: PyTree) -> PyTree:
    def placed(old: Array, new: Array) -> Array:
        return new.at[tuple(map(slice, old.shape))].set(old)

    return jax.tree.map(placed, tree, room)


def _as_dense(
    learned: Float[Array, "*replica rank sample"], basis: Basis
) -> Float[Array, "*replica sample sample"]:
    return contract("...rk,...rs->...ks", basis.vectors, learned) * learned.shape[-1] ** -0.5

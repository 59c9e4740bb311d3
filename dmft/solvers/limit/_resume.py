"""A checkpoint's state, carried into the parameter space of the training that goes on from it."""

import dataclasses

import jax.numpy as jnp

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
                learned = room.at[: len(learned)].set(learned)
            elif basis is not None:
                learned = contract("rk,rs->ks", basis.vectors, learned) * len(room) ** -0.5
            hidden.append(learned)
        retained = old.retained
        if retained is None and new.retained is not None:
            retained = jnp.full_like(new.retained, untouched)
        return dataclasses.replace(old, input=first, hidden=tuple(hidden), retained=retained)

    def enlarged(basis: Basis, empty: Basis) -> Basis:
        vectors = empty.vectors.at[: len(basis.vectors)].set(basis.vectors)
        return Basis(vectors, basis.rank, basis.truncated)

    fresh_carries_examples = carried_examples(problem) is not None
    bases = zip(earlier.model_state, fresh.model_state, strict=True)
    model_state = tuple(None if empty is None else enlarged(basis, empty) for basis, empty in bases)
    velocity = earlier.optimizer_state.rule
    rule = converted(velocity, 0) if isinstance(velocity, Parameters) else velocity
    optimizer_state = OptState(rule, earlier.optimizer_state.methods)
    return TrainState(converted(earlier.parameters, 1), model_state, optimizer_state)

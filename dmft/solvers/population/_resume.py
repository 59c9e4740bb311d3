"""A state carried into another parameter space: that of later training, or of a larger rank."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._arrays import Arrays, contract
from ...networks._layout import RETAINED
from ...problem._problem import Problem
from ...training._state import TrainState, over_parameters
from ._neurons import carried_examples


def earlier_rank(problem: Problem) -> int:
    hidden, states = problem.layout.hidden, problem.start and problem.start.states
    return states.parameters[hidden[0].name].shape[-2] if hidden and states else 0


def was_dense(problem: Problem) -> bool:
    return problem.start is not None and not problem.start.states.model_state["bases"]


def resumed(problem: Problem, earlier: TrainState, fresh: TrainState) -> TrainState:
    """Return `earlier`, in the shapes of this problem's `fresh` state."""
    new, carried, first = fresh.parameters, problem.start.carried, problem.layout.sites[0]

    def converted(old: Arrays) -> Arrays:
        found = dict(old)
        if carried is not None and carried_examples(problem) is not None:
            found[first.name] = new[first.name].at[problem.trained :].set(old[first.name])
        elif carried is not None:
            weights = contract("jd,js->ds", carried, old[first.name])
            found |= zip(first.names, (weights[:-1], weights[-1]), strict=False)
        if RETAINED in new and RETAINED not in old:
            found[RETAINED] = jnp.zeros_like(new[RETAINED])
        return found

    state = over_parameters(converted, dataclasses.replace(earlier, summary=None))
    if RETAINED in new and RETAINED not in earlier.parameters:
        state = eqx.tree_at(lambda s: s.parameters[RETAINED], state, new[RETAINED])
    state = with_larger_rank(state, fresh)
    if any(jnp.shape(state.parameters.get(name, 0)) != x.shape for name, x in new.items()):
        raise ValueError(
            "`start` has other arrays than this network's `forward`: pass the same one"
        )
    return state


def with_larger_rank(state: TrainState, fresh: TrainState) -> TrainState:
    """Return `state` with the bases of `fresh`, or with dense matrices where that has none."""
    bases, room = state.model_state["bases"], fresh.model_state["bases"]

    def placed(old: Array, new: Array) -> Array:
        return new.at[tuple(map(slice, old.shape))].set(old)

    def converted(old: Arrays) -> Arrays:
        return old | {
            name: placed(old[name], jnp.zeros_like(fresh.parameters[name]))
            if name in room
            else contract("...rk,...rs->...ks", basis.vectors, old[name])
            for name, basis in bases.items()
        }

    larger = {name: jax.tree.map(placed, bases[name], empty) for name, empty in room.items()}
    state = over_parameters(converted, state)
    return dataclasses.replace(state, model_state=state.model_state | dict(bases=larger))

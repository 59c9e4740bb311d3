"""A state carried into another parameter space: that of later training."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..._arrays import Arrays, contract
from ...estimators._basis import Basis
from ...estimators._sampled import LowRank, Sampled, as_dense
from ...networks._layout import BLOCKS, RETAINED
from ...problem._problem import Problem
from ...training._state import TrainState, over_parameters
from ._neurons import carried_examples


def resumed(
    problem: Problem, earlier: TrainState, fresh: TrainState, sampled: dict[str, Sampled]
) -> TrainState:
    """Return `earlier`, in the shapes of this problem's `fresh` state."""
    new, carried, first = fresh.parameters, problem.start.carried, problem.layout.sites[0]

    bases = earlier.model_state["bases"]
    if any(site.name not in earlier.parameters for site in problem.layout.sites):
        raise ValueError(
            "`start` has other arrays than this network's `forward`: pass the same one"
        )

    def converted(old: Arrays) -> Arrays:
        found = {name: array for name, array in old.items() if not name.endswith(BLOCKS)}
        for name, estimator in sampled.items():
            found[name] = _adopted(estimator, old, bases.get(estimator.site.name))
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
    room = {
        name: jax.tree.map(_placed, bases[name], empty)
        if name in bases and len(empty.vectors)
        else empty
        for name, empty in fresh.model_state["bases"].items()
    }
    return dataclasses.replace(state, model_state=state.model_state | dict(bases=room))


def _adopted(new: Sampled, old: Arrays, basis: Basis | None) -> Array:
    """Return `new`'s part of what a hidden matrix has learned, on this `basis` or on none."""
    name, zeros = new.site.name, new.zeros()
    has_rank = basis is not None and len(basis.vectors) > 0
    exact, blocks = (old[name], old.get(name + BLOCKS)) if has_rank else (None, old[name])
    if isinstance(new, LowRank):
        return zeros if exact is None else _placed(exact, zeros)
    if zeros.shape[1] < new.neurons:  # blocks stay as they were
        return zeros if blocks is None else blocks
    dense = zeros if blocks is None else as_dense(blocks, new.site.taps, new.neurons)
    return dense + contract("rk,rs->ks", basis.vectors, exact) if basis and has_rank else dense  # type: ignore[arg-type]


def _placed(old: Array, new: Array) -> Array:
    return new.at[tuple(map(slice, old.shape))].set(old)

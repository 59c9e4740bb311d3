"""The checks on going on from a checkpoint."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..problem._arrays import concrete_or_none, flag
from ..problem._layout import check_same_layout
from ..problem._networks import ConvNet, Network
from ..problem._problem import columns_needed
from ..problem._tasks import Task
from ..problem._training import GradientDescent, Training
from ..results._encoding import Encoded
from ..results._solution import Solution
from ..rules._optimizer import OptState
from ._checkpoint import Checkpoint, optimizer_kind
from ._decoding import decoded
from ._solver import Solver


def checkpoint_of(solution: Solution, name: str) -> Checkpoint:
    if getattr(solution, "_checkpoint", None) is None:
        raise ValueError(
            f"{name} must be a Solution that was solved with `record=dmft.Record(checkpoint=True)`"
        )
    if solution.steps.ndim > 1:
        raise ValueError(f"{name} is a batch of solutions: go on from it inside `jax.vmap`")
    if concrete_or_none(~solution.status.ok):
        raise ValueError(f"{name} is a solve that failed. {solution.status.message}")
    found = solution._checkpoint
    return decoded(found) if isinstance(found, Encoded) else found


def continuing(
    checkpoint: Checkpoint, network: Network, tasks: tuple[Task, ...], solver: Solver | None
) -> Solver:
    """Raise unless these are the network and the solver of `checkpoint`, and return the solver."""
    if type(network) is not type(checkpoint.network):
        raise ValueError(
            f"`start` trained a {type(checkpoint.network).__name__}: pass that network"
        )
    for field in dataclasses.fields(network):
        if not _same(getattr(network, field.name), getattr(checkpoint.network, field.name)):
            raise ValueError(
                f"`start` was trained with another `{field.name}`: going on needs the same "
                "network. A new head may have its own richness, through `Task(richness=)`."
            )
    shape = tasks[0].x.size // len(tasks[0].x), max(map(columns_needed, tasks))
    if shape != (checkpoint.inputs, checkpoint.outputs):
        raise ValueError(
            f"`start` has {checkpoint.inputs} inputs and {checkpoint.outputs} outputs, and these "
            f"tasks have {shape[0]} and {shape[1]}: give all tasks targets for every head"
        )
    _check_layout(checkpoint, tasks[0])
    old = checkpoint.solver
    if solver is None:
        return old
    if checkpoint.schedule is not None and type(solver) is not type(old):
        raise ValueError("`start` was solved on two-time kernels, so only FixedPoint can go on")
    if checkpoint.schedule is not None and not _same(solver._equations, old._equations):
        raise ValueError(
            "On two-time kernels the earlier steps are solved again, so going on needs the same "
            "`equations`: use Causal to change them"
        )
    for name in ("samples", "width", "replicas", "tolerance", "parameterization", "base_width"):
        if getattr(solver, name, None) != getattr(old, name, None):
            raise ValueError(
                f"`start` was solved with {name}={getattr(old, name, None)}: leave `solver` out, "
                "or give one of the same kind and size"
            )
    return solver


def _check_layout(checkpoint: Checkpoint, task: Task) -> None:
    if not isinstance(checkpoint.network, ConvNet):  # which finds the channels by itself
        check_same_layout(checkpoint.example_shape, task.x.shape[1:], "`x`")
    for name, old, new in zip("xy", checkpoint.columns, task._columns, strict=True):
        if old and new and old != new and sorted(old) == sorted(new):
            raise ValueError(f"`{name}` must have its columns in the order of `start`'s: {old}")


def _same(a: PyTree, b: PyTree) -> bool:
    """Return whether two trees are equal. Traced values cannot be seen, and count as equal."""
    if len({jax.tree.structure(a), jax.tree.structure(b)}) > 1:
        return False
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    seen = [
        (concrete_or_none(x), concrete_or_none(y)) if isinstance(x, jnp.ndarray) else (x, y)
        for x, y in pairs
    ]
    return all(x is None or y is None or np.array_equal(x, y) for x, y in seen)


def with_optimizer_state(
    checkpoint: Checkpoint, training: Training, keep: bool | None
) -> Checkpoint:
    """Return the checkpoint as `training` is to find it: with its optimiser's state, or at rest."""
    old, new = checkpoint.optimizer, optimizer_kind(training)
    if keep is not None and flag(keep, "keep_optimizer_state"):
        if old != new:
            raise ValueError(
                f"`keep_optimizer_state` needs one kind of optimiser, but `start` was trained with "
                f"{old or 'plain descent'}, and this training has {new or 'plain descent'}"
            )
        return dataclasses.replace(checkpoint, uninterrupted=True)
    kept = checkpoint.states.optimizer_state.rule if checkpoint.states else old
    if keep is None and old == new and jax.tree.leaves(kept):
        warnings.warn(
            f"The state of the {old} starts afresh, and is not that with which `start` ended. "
            "Pass `keep_optimizer_state=True` to carry it on, or False to confirm this.",
            stacklevel=4,
        )
    return dataclasses.replace(_with_state(checkpoint, rule=None), optimizer=None, phases=0)


def with_method_states(checkpoint: Checkpoint, training: Training) -> Checkpoint:
    """Return the checkpoint with a state for each of `training`'s methods, matched by name."""
    if checkpoint.states is None:
        return checkpoint
    earlier = list(zip(checkpoint.methods, checkpoint.states.optimizer_state.methods, strict=False))
    states = []
    for method in training.method if isinstance(training, GradientDescent) else ():
        name, names = type(method).__name__, [name for name, _ in earlier]
        states.append(earlier.pop(names.index(name))[1] if name in names else None)
        lacks = method._overrides("end_phase") and name not in names
        if (hasattr(method, "buffer") and checkpoint.kept is None) or lacks:
            warnings.warn(
                f"`start` was trained without {name}, which so holds nothing of the earlier tasks. "
                "To protect them, give that training the method too; its strength may be 0.",
                stacklevel=4,
            )
    return dataclasses.replace(_with_state(checkpoint, methods=tuple(states)), methods=())


def _with_state(checkpoint: Checkpoint, **parts: PyTree) -> Checkpoint:
    if checkpoint.states is None:
        return checkpoint
    own: OptState = dataclasses.replace(checkpoint.states.optimizer_state, **parts)
    states = dataclasses.replace(checkpoint.states, optimizer_state=own)
    return dataclasses.replace(checkpoint, states=states)

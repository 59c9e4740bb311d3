"""Where training ended, kept so that other training can go on from there."""

import dataclasses
import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ..equations._basis import Basis
from ..equations._descent import Inertia
from ..equations._dynamics import Parameters
from ..problem._arrays import contract, flag, known
from ..problem._layout import Names, check_same_layout
from ..problem._networks import ConvNet, Network
from ..problem._problem import Problem, columns_needed, earlier_phases
from ..problem._tasks import Task
from ..problem._training import Training
from ._compiled import Sealed
from ._course import Course
from ._inputs import carried_examples, carried_inputs
from ._model import Run, Solver, State
from ._record import Record
from ._sampling import principal_directions


class Checkpoint(eqx.Module):
    """What each replica has learned. Its initial weights are drawn again, from `key`."""

    key: PRNGKeyArray
    states: State | None
    sealed_course: Sealed  # in place of states, from two-time kernels
    directions: Float[Array, "direction input"] | None
    carried: Float[Array, "carried input+1"] | None  # the examples whose fields the states hold
    scales: Float[Array, " output"] | None
    inputs: int = eqx.field(static=True)
    outputs: int = eqx.field(static=True)
    optimizer: str | None = eqx.field(static=True)  # what the states' velocities belong to
    phases: int = eqx.field(static=True)  # that the stream of minibatches has passed
    uninterrupted: bool = eqx.field(static=True, default=False)  # whether those two carry on
    example_shape: tuple[int, ...] = eqx.field(static=True, default=())
    channel_axis: int | None = eqx.field(static=True, default=None)
    columns: tuple[Names | None, Names | None] = eqx.field(static=True, default=(None, None))
    settings: Sealed = Sealed.of((None, None))

    network = property(lambda self: self.settings.opened()[0])
    solver = property(lambda self: self.settings.opened()[1])
    course = property(lambda self: self.sealed_course.opened())

    def signed(self, network: Network, solver: Solver, task: Task) -> "Checkpoint":
        return dataclasses.replace(
            self,
            settings=Sealed.of((network, solver)),
            example_shape=task.x.shape[1:],
            channel_axis=task.channel_axis,
            columns=task._columns,
        )


def _optimizer_kind(training: Training) -> str | None:
    names = ("momentum", "optimizer")
    return next((name for name in names if getattr(training, name, None) is not None), None)


def with_optimizer_state(
    checkpoint: Checkpoint, training: Training, keep: bool | None
) -> Checkpoint:
    """The checkpoint as `training` is to find it: with its optimiser's state, or at rest."""
    old, new = checkpoint.optimizer, _optimizer_kind(training)
    if keep is not None and flag(keep, "keep_optimizer_state"):
        if old != new:
            raise ValueError(
                f"`keep_optimizer_state` needs one kind of optimiser, but `start` was trained with "
                f"{old or 'plain descent'}, and this training has {new or 'plain descent'}"
            )
        return dataclasses.replace(checkpoint, uninterrupted=True)
    if keep is None and old is not None and old == new:
        warnings.warn(
            f"The state of the `{old}` starts afresh, and is not that with which `start` ended. "
            "Pass `keep_optimizer_state=True` to carry it on, or False to confirm this.",
            stacklevel=3,
        )
    states = checkpoint.states and State(checkpoint.states.parameters, checkpoint.states.memory)
    return dataclasses.replace(checkpoint, states=states, optimizer=None, phases=0)


def same_kind(kept: Any, fresh: Any) -> Any:
    """`kept`, if it can stand in for this `fresh` state of an optimiser."""
    if (
        len({(jax.tree.structure(x), *map(jnp.shape, jax.tree.leaves(x))) for x in (kept, fresh)})
        > 1
    ):
        raise ValueError(
            "`keep_optimizer_state` needs an optimiser with the same kind of state as the one "
            "that trained `start`"
        )
    return kept


def origin(problem: Problem, key: PRNGKeyArray) -> tuple[PRNGKeyArray, Array, State | None]:
    """The key and the directions from which to draw neurons, and what they have learned."""
    if problem.start is None:
        return key, principal_directions(problem.x[: problem.trained]), None
    return problem.start.key, jax.lax.stop_gradient(problem.start.directions), problem.start.states


def keeping(run: Run, state: State, record: Record) -> Run:
    """One replica's run, with its last state if that was asked for."""
    kept = State(state.parameters, state.memory, Inertia(state.inertia.velocity))
    return dataclasses.replace(run, checkpoint=kept if record.checkpoint else None)


def with_checkpoint(
    run: Run,
    problem: Problem,
    key: PRNGKeyArray,
    directions: Array | None,
    course: Course | None = None,
) -> Run:
    """All replicas' runs, with their states made into a Checkpoint."""
    if run.checkpoint is None and course is None:
        return run
    batched = getattr(problem.training, "batch_size", None) is not None
    checkpoint = Checkpoint(
        key,
        run.checkpoint,
        Sealed.of(course),
        directions,
        None if directions is None or course is not None else carried_inputs(problem),
        problem.scales,
        problem.x.shape[1],
        problem.num_outputs,
        _optimizer_kind(problem.training),
        earlier_phases(problem.start) + problem.num_phases if batched else 0,
    )
    return dataclasses.replace(run, checkpoint=checkpoint)


def earlier_rank(problem: Problem) -> int:
    hidden = problem.start.states.parameters.hidden if problem.start else ()
    return hidden[0].shape[-2] if hidden else 0


def was_dense(problem: Problem) -> bool:
    return problem.start is not None and any(b is None for b in problem.start.states.memory)


def resumed(problem: Problem, earlier: State, fresh: State) -> State:
    """`earlier`, in the shapes of this problem's `fresh` state."""
    new, carried = fresh.parameters, problem.start.carried

    def converted(old: Parameters, untouched: float) -> Parameters:
        first = old.input
        if fresh_carries_examples:
            first = new.input.at[problem.trained :].set(first)
        elif carried is not None:
            first = contract("jd,js->ds", carried, first)
        hidden = []
        layers = zip(old.hidden, earlier.memory, new.hidden, fresh.memory, strict=True)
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
    bases = zip(earlier.memory, fresh.memory, strict=True)
    memory = tuple(None if empty is None else enlarged(basis, empty) for basis, empty in bases)
    velocity = earlier.inertia.velocity
    inertia = Inertia(None if velocity is None else converted(velocity, 0))
    return State(converted(earlier.parameters, 1), memory, inertia)


def checkpoint_of(solution: Any, name: str) -> Checkpoint:
    if getattr(solution, "_checkpoint", None) is None:
        raise ValueError(
            f"{name} must be a Solution that was solved with `record=dmft.Record(checkpoint=True)`"
        )
    if solution.steps.ndim > 1:
        raise ValueError(f"{name} is a batch of solutions: go on from it inside `jax.vmap`")
    if known(~solution.status.ok):
        raise ValueError(f"{name} is a solve that failed. {solution.status.message}")
    return solution._checkpoint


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
    if checkpoint.course is not None and type(solver) is not type(old):
        raise ValueError("`start` was solved on two-time kernels, so only FixedPoint can go on")
    if checkpoint.course is not None and not _same(solver.equations, old.equations):  # type: ignore[attr-defined]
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


def _same(a: Any, b: Any) -> bool:
    """As far as can be seen: traced values pass."""
    if len({jax.tree.structure(a), jax.tree.structure(b)}) > 1:
        return False
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    seen = [(known(x), known(y)) if isinstance(x, jnp.ndarray) else (x, y) for x, y in pairs]
    return all(x is None or y is None or np.array_equal(x, y) for x, y in seen)

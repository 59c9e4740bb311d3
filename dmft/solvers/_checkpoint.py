"""Where training ended, kept so that other training can go on from there."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ..equations._basis import Basis
from ..problem._arrays import contract, known
from ..problem._networks import Network
from ..problem._problem import Problem, columns_needed
from ..problem._tasks import Task
from ._course import Course
from ._inputs import carried_examples, carried_inputs
from ._model import Run, Solver, State
from ._record import Record
from ._sampling import principal_directions


class _Sealed(eqx.Module):
    """A tree whose functions are static, so that a transformation can return it."""

    arrays: Any
    rest: Any = eqx.field(static=True)

    @staticmethod
    def of(tree: Any) -> "_Sealed":
        arrays, rest = eqx.partition(tree, eqx.is_array)
        leaves, structure = jax.tree.flatten(rest)
        return _Sealed(arrays, (tuple(leaves), structure))

    def opened(self) -> Any:
        return eqx.combine(self.arrays, jax.tree.unflatten(self.rest[1], self.rest[0]))


class Checkpoint(eqx.Module):
    """What each replica has learned. Its initial weights are drawn again, from `key`."""

    key: PRNGKeyArray
    states: State | None
    sealed_course: _Sealed  # in place of states, from two-time kernels
    directions: Float[Array, "direction input"] | None
    carried: Float[Array, "carried input+1"] | None  # the examples whose fields the states hold
    scales: Float[Array, " output"] | None
    inputs: int = eqx.field(static=True)
    outputs: int = eqx.field(static=True)
    settings: _Sealed = _Sealed.of((None, None))

    network = property(lambda self: self.settings.opened()[0])
    solver = property(lambda self: self.settings.opened()[1])
    course = property(lambda self: self.sealed_course.opened())

    def signed(self, network: Network, solver: Solver) -> "Checkpoint":
        return dataclasses.replace(self, settings=_Sealed.of((network, solver)))


def origin(problem: Problem, key: PRNGKeyArray) -> tuple[PRNGKeyArray, Array, State | None]:
    """The key and the directions from which to draw neurons, and what they have learned."""
    if problem.start is None:
        return key, principal_directions(problem.x[: problem.trained]), None
    return problem.start.key, jax.lax.stop_gradient(problem.start.directions), problem.start.states


def keeping(run: Run, state: State, record: Record) -> Run:
    """One replica's run, with its last state if that was asked for."""
    kept = State(state.parameters, state.memory) if record.checkpoint else None
    return dataclasses.replace(run, checkpoint=kept)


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
    checkpoint = Checkpoint(
        key,
        run.checkpoint,
        _Sealed.of(course),
        directions,
        None if directions is None or course is not None else carried_inputs(problem),
        problem.scales,
        problem.x.shape[1],
        problem.num_outputs,
    )
    return dataclasses.replace(run, checkpoint=checkpoint)


def earlier_rank(problem: Problem) -> int:
    hidden = problem.start.states.parameters.hidden if problem.start else ()
    return hidden[0].shape[-2] if hidden else 0


def resumed(problem: Problem, earlier: State, fresh: State) -> State:
    """`earlier`, in the shapes of this problem's `fresh` state."""
    old, new, carried = earlier.parameters, fresh.parameters, problem.start.carried
    first = old.input
    if carried_examples(problem) is not None:
        first = new.input.at[problem.trained :].set(first)
    elif carried is not None:
        first = contract("jd,js->ds", carried, first)
    hidden, memory = [], []
    layers = zip(old.hidden, earlier.memory, new.hidden, fresh.memory, strict=True)
    for learned, basis, room, empty in layers:
        if empty is not None:
            learned = room.at[: len(learned)].set(learned)
            vectors = empty.vectors.at[: len(basis.vectors)].set(basis.vectors)
            empty = Basis(vectors, basis.rank, basis.truncated)
        elif basis is not None:
            learned = contract("rk,rs->ks", basis.vectors, learned) * len(room) ** -0.5
        hidden.append(learned)
        memory.append(empty)
    retained = new.retained if old.retained is None else old.retained
    parameters = dataclasses.replace(old, input=first, hidden=tuple(hidden), retained=retained)
    return State(parameters, tuple(memory))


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
    old = checkpoint.solver
    if solver is None:
        return old
    if checkpoint.course is not None and type(solver) is not type(old):
        raise ValueError("`start` was solved on two-time kernels, so only FixedPoint can go on")
    for name in ("samples", "width", "replicas", "tolerance", "parameterization", "base_width"):
        if getattr(solver, name, None) != getattr(old, name, None):
            raise ValueError(
                f"`start` was solved with {name}={getattr(old, name, None)}: leave `solver` out, "
                "or give one of the same kind and size"
            )
    return solver


def _same(a: Any, b: Any) -> bool:
    """As far as can be seen: traced values pass."""
    if len({jax.tree.structure(a), jax.tree.structure(b)}) > 1:
        return False
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    seen = [(known(x), known(y)) if isinstance(x, jnp.ndarray) else (x, y) for x, y in pairs]
    return all(x is None or y is None or np.array_equal(x, y) for x, y in seen)

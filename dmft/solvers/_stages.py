"""The stages of a solve, as pure functions: prepare, train the replicas, and conclude.

`_solve` compiles them as one program. `_segments` runs them one by one, from the host.
"""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from ..problem._arrays import Scalar, frozen
from ..problem._assembly import assemble
from ..problem._networks import Network
from ..problem._problem import Problem
from ..problem._status import Code, code_if, note
from ..problem._tasks import Task
from ..problem._training import Training
from ..results._measure import measure
from ..results._settings import describe
from ..results._solution import Solution
from ..training._driver import drive
from ..training._model import Run
from ..training._probe import recorded_sizes
from ..training._record import Record, Timeline
from ..training._state import TrainState
from ._capabilities import in_cheapest_space
from ._checkpoint import Checkpoint, Origin, make_checkpoint
from ._limitless import is_limitless, relative_scatter
from ._sharding import Tree, over_replicas, replica_keys
from ._solver import Solver
from ._width import TwoWidths, with_advice_on_narrow_runs

Settings = tuple[Network, tuple[Task, ...], Training, Solver, Checkpoint | None]
Train = Callable[[Solver, Problem, Origin, Record, Timeline], Run]


def prepare(settings: Settings, record: Record, key: PRNGKeyArray) -> tuple[Problem, Origin]:
    network, tasks, training, solver, start = settings
    problem = _opaque(assemble(solver._network(network), tasks, training, start))
    problem = in_cheapest_space(problem, solver._equations)
    return problem, solver._origin(problem, record, key)


def earlier_states(problem: Problem) -> TrainState | None:
    return None if problem.start is None else problem.start.states


def train_replicas(
    solver: Solver, problem: Problem, origin: Origin, record: Record, timeline: Timeline
) -> Run:
    def replica(key: PRNGKeyArray, earlier: TrainState | None) -> Run:
        model = solver._model(problem.for_replica(key), record, origin, key, earlier)
        return drive(model, record, timeline)

    if solver._exact:  # it has nothing to spread over a mesh
        return jax.tree.map(lambda x: x[None], replica(origin.key, None))
    return over_replicas(replica, origin.key, solver._replicas, earlier_states(problem))


def train_narrower(
    train: Train,
    solver: Solver,
    problem: Problem,
    origin: Origin,
    record: Record,
    timeline: Timeline,
) -> Run | None:
    """Return the runs of narrower replicas, where the solver reads its bias from them."""
    if (narrower := solver._narrower(problem)) is None:
        return None
    bare = Record(probe=record.probe, current_task=record.current_task)
    return train(*_for_narrow_run(solver, (narrower, problem, origin)), bare, timeline)


def _for_narrow_run(solver: Solver, tree: Tree) -> Tree:
    """A narrow run is differentiated only where it is part of the answer."""
    return tree if solver._extrapolates else frozen(tree)


def conclude(
    settings: Settings,
    problem: Problem,
    origin: Origin,
    runs: tuple[Run, Run | None],
    record: Record,
    timeline: Timeline,
) -> Solution:
    (_, tasks, _, solver, _), (run, narrow) = settings, runs
    keys = replica_keys(origin.key, solver._replicas)
    joined, bias = solver._joined(run, problem, timeline, keys), None
    pooled, limitless = solver._pooled and not problem.is_random, None
    narrower = None if narrow is None else solver._narrower(problem)
    if narrow is not None:
        narrow = solver._joined(narrow, _for_narrow_run(solver, problem), timeline, keys)
    if pooled and solver._samples and solver._replicas > 1:
        scatter = _scatter(joined, problem, record)
        quarter = _scatter(narrow, problem, record) if narrow and solver._extrapolates else None
        limitless = is_limitless(scatter, solver._samples, quarter)
        stats = joined.stats | dict(scatter=jnp.full(solver._replicas, scatter))
        joined = dataclasses.replace(joined, stats=stats)
    if narrow is not None and narrower is not None:
        both = TwoWidths((solver._samples, narrower._samples), joined, narrow)
        if solver._extrapolates:
            joined = both.unbiased(unless=False if limitless is None else limitless)
        else:
            bias = both.bias()
    solution = measure(
        joined,
        problem,
        record,
        timeline,
        tuple(task.name or f"task {number}" for number, task in enumerate(tasks)),
        keys,
        pooled=pooled,
        exact=solver._exact,
        width_bias=bias,
    )
    if limitless is not None:
        status = note(solution.status, code_if(limitless, Code.NO_LIMIT))
        solution = dataclasses.replace(solution, status=status)
    if solver._extrapolates:
        solution = dataclasses.replace(solution, status=with_advice_on_narrow_runs(solution.status))
    checkpoint = (
        make_checkpoint(problem, tasks[0], origin, run.state) if record.checkpoint else None
    )
    return dataclasses.replace(solution, _checkpoint=checkpoint)


def _scatter(run: Run, problem: Problem, record: Record) -> Scalar:
    outputs = run.observations.outputs[:, :, : sum(recorded_sizes(problem, record)[0])]
    return relative_scatter(problem.at_heads(outputs), problem.y[: problem.trained])


def with_settings(
    solution: Solution, settings: Settings, record: Record, key: PRNGKeyArray
) -> Solution:
    """They join last, since a derivative through a kink solves with another network."""
    network, tasks, training, solver, start = settings
    names = ("name", "classes", "outputs", "richness")
    description = describe(
        network=network,
        tasks=[{n: getattr(task, n) for n in names} | dict(shape=task.x.shape) for task in tasks],
        training=training,
        solver=solver,
        record=record,
        key=jax.random.key_data(start.key if start else key),
        continued=start is not None,
    )
    checkpoint = solution._checkpoint and solution._checkpoint.with_network(network, solver)
    return dataclasses.replace(solution, _checkpoint=checkpoint, _description=description)


def _opaque(problem: Problem) -> Problem:
    """XLA would otherwise compute at compile time, slowly and aloud, on whatever is constant."""
    return jax.tree.map(
        lambda x: jax.lax.optimization_barrier(x) if eqx.is_array(x) and x.size > 4096 else x,
        problem,
    )

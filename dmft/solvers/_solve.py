"""The one entry point. Its compiled core has no callbacks: a thin wrapper checks and raises."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..problem._arrays import known, precision, unreachable
from ..problem._checks import check
from ..problem._networks import Network
from ..problem._problem import Problem, assemble
from ..problem._status import Code, SolveError, Status, guarded
from ..problem._tasks import Task
from ..problem._training import GradientFlow, Training
from ._baseline import warn_if_nothing_learned
from ._budget import record_advice, record_bytes, refuse_if_too_large
from ._causal import Causal
from ._checkpoint import checkpoint_of, continuing, with_optimizer_state
from ._compiled import bounded_jit, make_room_to_compile
from ._kinks import Settings, through_kinks
from ._measure import measure
from ._model import Solver, as_key
from ._record import Record, Timeline, timeline
from ._refine import refined
from ._second_order import first_order_only
from ._settings import describe
from ._sharding import check_mesh
from ._solution import Solution


def solve(
    network: Network,
    tasks: Task | Sequence[Task],
    training: Training,
    solver: Solver | None = None,
    *,
    record: Record = Record(),  # noqa: B008 (it is immutable)
    key: PRNGKeyArray | int | None = None,
    start: Solution | None = None,
    keep_optimizer_state: bool | None = None,
    throw: bool = True,
) -> Solution:
    """Train `network` on `tasks`, one phase after another.

    It works under `jit`, `vmap`, `grad` and `jvp`.

    Args:
        solver: `Causal()` by default, or `FixedPoint`, `Exact` or `FiniteWidth`.
        record: what to keep, and when.
        key: a JAX key or an integer seed. By default a fixed one.
        start: a Solution with `Record(checkpoint=True)`, whose trained network to go on from. Its
            solver and draws are kept; tasks and training are new.
        keep_optimizer_state: with `start`, whether the momentum or the optimiser's state carries
            on, and with it the stream of minibatches, so that two solves equal one. By default it
            starts afresh, with a warning that False silences.
        throw: whether a failure raises `SolveError`. If not, it is in `Solution.status`, and the
            records from the failure on are NaN.
    """
    tasks, training = check(network, tasks, training)
    checkpoint = None if start is None else checkpoint_of(start, "`start`")
    if checkpoint is not None:
        solver = continuing(checkpoint, network, tasks, solver)
        checkpoint = with_optimizer_state(checkpoint, training, keep_optimizer_state)
    elif keep_optimizer_state:
        raise ValueError("`keep_optimizer_state` needs a `start` to take the state from")
    solver, key = Causal() if solver is None else solver, as_key(key)

    def attempt(solver: Solver) -> Solution:
        while True:
            settings = network, tasks, training, solver, checkpoint
            shapes, marks, notes, _ = _plan(settings, record)
            solution = _solve(settings, record, marks, notes, key)
            larger = solver._enlarged(shapes)
            if larger is None or not _is(solution.status, Code.RANK_EXHAUSTED):
                return solution
            solver = larger

    solution = refined(attempt, solver) if getattr(solver, "tolerance", None) else attempt(solver)
    for text in solution.notes:
        warnings.warn(text, stacklevel=2)
    warn_if_nothing_learned(solution)
    solution = first_order_only(solution, solver._first_order_only(network))
    return guarded(solution, solution.status.ok, _raise, solution.status) if throw else solution


def plan(
    network: Network, tasks: Sequence[Task], training: Training, solver: Solver, record: Record
) -> tuple[Problem, Timeline, float]:
    """Refuse what `solve` would, and give the problem's shapes, its records and its bytes."""
    tasks, training = check(network, tasks, training)
    shapes, marks, _, size = _plan((network, tasks, training, solver, None), record)
    return shapes, marks, size


def _plan(settings: Settings, record: Record) -> tuple[Problem, Timeline, tuple[str, ...], float]:
    network, tasks, training, solver, checkpoint = settings
    if not isinstance(solver, Solver):
        raise TypeError(f"`solver` must be a solver such as dmft.Causal(), not {solver!r}")
    if not isinstance(record, Record):
        raise TypeError(f"`record` must be a dmft.Record, not {type(record).__name__}")
    if isinstance(training, GradientFlow) and (training.rtol or 1) < 4 * precision():
        raise unreachable("rtol", training.rtol, 4 * precision())
    check_mesh(solver)
    shapes = eqx.filter_eval_shape(_assemble, network, tasks, training, checkpoint)
    shapes = solver._prepared(shapes)
    marks, notes = timeline(record, training, shapes.num_phases), solver._check(shapes, record)
    working = solver._bytes(shapes, record)
    records = record_bytes(shapes, record, marks, getattr(solver, "replicas", 1))
    advice = record_advice(record, marks) or "Use fewer `replicas`, examples or phases."
    advice = advice if records > working else solver._advice(shapes, record)
    refuse_if_too_large(working + records, advice)
    return shapes, marks, notes, working + records


_assemble = bounded_jit(assemble)  # for its cache of traces


@bounded_jit
def _solve(
    settings: Settings, record: Record, marks: Timeline, notes: tuple[str, ...], key: PRNGKeyArray
) -> Solution:
    def core(settings: Settings, key: PRNGKeyArray) -> Solution:
        network, tasks, training, solver, checkpoint = settings
        problem = solver._prepared(_opaque(assemble(network, tasks, training, checkpoint)))
        names = tuple(task.name or f"task {number}" for number, task in enumerate(tasks))
        run = solver._run(problem, record, marks, key)
        return measure(run, problem, solver, marks, notes, names)

    make_room_to_compile()  # here, so that a warm solve does not pay for it
    network, tasks, training, solver, start = settings
    kinked = network.activation.kinked and not solver._exact
    solution = through_kinks(settings, key, core=core) if kinked else core(settings, key)
    # Settings join last, since a derivative through a kink solves with another network.
    description = describe(
        network=network,
        tasks=[_outline(task) for task in tasks],
        training=training,
        solver=solver,
        record=record,
        key=jax.random.key_data(start.key if start else key),
        continued=start is not None,
    )
    checkpoint = solution._checkpoint and solution._checkpoint.signed(network, solver, tasks[0])
    return dataclasses.replace(solution, _checkpoint=checkpoint, _description=description)


def _opaque(problem: Problem) -> Problem:
    """XLA would otherwise compute at compile time, slowly and aloud, on whatever is constant."""
    arrays, rest = eqx.partition(problem, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)
    hidden = [jax.lax.optimization_barrier(x) if x.size > 4096 else x for x in leaves]
    return eqx.combine(jax.tree.unflatten(structure, hidden), rest)


def _outline(task: Task) -> dict[str, Any]:
    kept = {name: getattr(task, name) for name in ("name", "classes", "outputs", "richness")}
    return dict(kept, shape=task.x.shape)


def _is(status: Status, code: Code) -> bool:
    seen = known(status.code)
    return seen is not None and bool(seen == code)


def _raise(status: Status) -> None:
    if not np.all(np.asarray(status.code) == Code.SUCCESS):
        raise SolveError(status.message)

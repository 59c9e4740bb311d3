"""A long solve, run from the host a fraction of a second at a time.

Between two segments the host can draw a progress bar, notice Ctrl-C, save where it is, and give a
rank more room. The compiled pieces are the driver's own, and hold no callback.
"""

import dataclasses
import pathlib
import time
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from ..problem._problem import Problem
from ..problem._status import Code
from ..results._settings import describe
from ..results._solution import Solution
from ..training._driver import Chunk, LoopState, advance, begin, chunks_of, finish
from ..training._model import Model, Run
from ..training._record import Record, Timeline
from ._bar import progress_bar
from ._budget import refuse_if_too_large
from ._checkpoint import Origin
from ._compiled import bounded_jit, make_room_to_compile
from ._sharding import is_spread, on_cpu, replica_key
from ._snapshot import Snapshot
from ._solver import Solver
from ._stages import Settings, conclude, earlier_states, prepare, train_narrower, with_settings
from .limit._resume import with_larger_rank

if TYPE_CHECKING:
    from rich.progress import Progress

_LONG = 1e11  # multiply-adds: some seconds on a CPU. A shorter solve is not worth the calls.
_STEP_OVERHEAD = 1e5
_FLOW_STEPS = 200  # a guess, for each phase
_SEGMENT_SECONDS = 0.4


@dataclasses.dataclass(frozen=True)
class Monitor:
    """What the host does between segments. `snapshots` is the start of its files' names."""

    progress: "bool | Progress" = True
    snapshots: pathlib.Path | None = None


class _TracedError(Exception):
    """A user's function has closed over a traced value, so the host cannot wait for results."""


def work_of(solver: Solver, shapes: Problem, record: Record, timeline: Timeline) -> float:
    """Estimate a solve's multiply-adds."""
    steps = _FLOW_STEPS * len(timeline.marks) if timeline.flow else int(timeline.steps[-1])
    return solver._replicas * steps * (solver._step_cost(shapes, record) + _STEP_OVERHEAD)


def solve_in_segments(
    settings: Settings,
    shapes: Problem,
    record: Record,
    timeline: Timeline,
    key: PRNGKeyArray,
    monitor: Monitor,
) -> tuple[Solver, Solution] | None:
    """Return the solver, whose rank may have grown, and its solution.

    Return None, having done no long work, if the solve is short or is being transformed.
    """
    network, tasks, training, solver, start = settings
    work = work_of(solver, shapes, record, timeline)
    # The new array shows a surrounding `jit` even where all the settings are constants.
    if work < _LONG or is_spread() or not _is_eager((settings, key, jnp.negative(1))):
        return None
    problem, origin = _prepare(settings, record, key)
    try:
        given = problem, origin, record, timeline
        solver, run = _train(monitor, solver, *given)
        narrow = train_narrower(lambda *parts: _train(monitor, *parts)[1], solver, *given)
    except _TracedError:
        return None
    settings = network, tasks, training, solver, start
    return solver, _conclude(settings, problem, origin, (run, narrow), record, timeline, key)


class _SegmentedRun:
    """One solver's way through its groups of replicas, and through the chunks of each.

    A group is one replica on a CPU, and all of them on an accelerator.
    """

    def __init__(
        self,
        monitor: Monitor,
        solver: Solver,
        problem: Problem,
        origin: Origin,
        record: Record,
        timeline: Timeline,
    ):
        self.solver, self.problem, self.origin = solver, problem, origin
        self.record, self.timeline, self.chunks = record, timeline, chunks_of(timeline)[0]
        self.size = 1 if on_cpu() else solver._replicas
        identity = repr((describe(solver=solver).text, record, timeline))
        self.snapshot = Snapshot(monitor.snapshots, identity)
        self.begin(0)
        self.carry = self.advanced(0)  # this compiles, which must not count towards the estimate
        self.blank = self.run()
        self.runs, carry, place = self.snapshot.read(self.blank, self.carry)
        if self.runs:
            self.begin(len(self.runs))
        self.carry, self.place = carry, place

    def begin(self, group: int) -> None:
        numbers = np.arange(group * self.size, (group + 1) * self.size)
        given = self.solver, self.problem, self.origin, self.record, self.timeline
        self.model, self.carry = _wait(_begin(*given, numbers))
        self.place = 0

    def advanced(self, stop: int) -> LoopState:
        given = self.model, self.record, self.timeline, self.chunks, self.carry
        return _wait(_advance(*given, np.array([self.place, stop])))

    def run(self) -> Run:
        return _finish(self.model, self.record, self.timeline, self.carry)

    @property
    def is_last(self) -> bool:
        groups = self.solver._replicas // self.size
        return self.place == len(self.chunks.length) and len(self.runs) + 1 == groups

    def take_over(self, other: "_SegmentedRun") -> None:
        """Go on from where a run of smaller rank stands, unless a snapshot is further on."""
        state = with_larger_rank(other.carry.state, self.carry.state)
        is_ahead = (len(self.runs), self.place) > (len(other.runs), other.place)
        room = self.blank.state
        kept = [run.state and room and with_larger_rank(run.state, room) for run in other.runs]
        if is_ahead or state is None or (self.record.checkpoint and not all(kept)):
            return
        self.runs = [dataclasses.replace(r, state=s) for r, s in zip(other.runs, kept, strict=True)]
        self.begin(len(self.runs))
        self.carry, self.place = other.carry._replace(state=state), other.place


def _train(
    monitor: Monitor,
    solver: Solver,
    problem: Problem,
    origin: Origin,
    record: Record,
    timeline: Timeline,
) -> tuple[Solver, Run]:
    lengths, count = np.asarray(chunks_of(timeline)[0].length, float), 1
    shares = np.cumsum([0, *lengths]) / max(lengths.sum(), 1)
    with progress_bar(type(solver).__name__, monitor.progress) as show:
        current = _SegmentedRun(monitor, solver, problem, origin, record, timeline)

        def done() -> float:
            return min(
                (len(current.runs) + shares[current.place]) * current.size / solver._replicas, 1
            )

        show(done())
        while not current.is_last:
            if current.place == len(lengths):
                current.runs.append(current.run())
                current.begin(len(current.runs))
            stop, clock = min(current.place + count, len(lengths)), time.monotonic()
            carry = current.advanced(stop)
            is_full = np.any(np.asarray(carry.status.code) == Code.RANK_EXHAUSTED)
            if is_full and (larger := solver._enlarged(problem)) is not None:
                refuse_if_too_large(larger._bytes(problem, record), larger._advice(problem, record))
                solver, smaller = larger, current
                current = _SegmentedRun(monitor, solver, problem, origin, record, timeline)
                current.take_over(smaller)
                continue
            speed = (stop - current.place) / max(time.monotonic() - clock, 1e-4)
            count = int(np.clip(speed * _SEGMENT_SECONDS, 1, 4 * count))
            current.carry, current.place = carry, stop
            show(done())
            current.snapshot.write(current.runs, carry, stop, is_last=current.is_last)
    runs = [*current.runs, current.run()]
    return solver, runs[0] if current.size > 1 else jax.tree.map(_stack, *runs)


def _stack(*parts: Array) -> Array | np.ndarray:
    """Stack on the host, since a program with an argument for every replica compiles slowly."""
    is_key = jnp.issubdtype(parts[0].dtype, jax.dtypes.prng_key)
    return jnp.stack(parts) if is_key else np.stack(parts)


def _is_eager(tree: PyTree) -> bool:
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return all(hasattr(array, "block_until_ready") for array in arrays)


def _wait(tree: PyTree) -> PyTree:
    """Wait in Python, where Ctrl-C is felt at once, and not inside XLA."""
    if not _is_eager(tree):
        raise _TracedError
    pause = 1e-4
    for array in jax.tree.leaves(tree):
        while hasattr(array, "is_ready") and not array.is_ready():
            time.sleep(pause := min(2 * pause, 0.004))
    return tree


_prepare = bounded_jit(prepare)


@bounded_jit
def _begin(
    solver: Solver,
    problem: Problem,
    origin: Origin,
    record: Record,
    timeline: Timeline,
    numbers: Int[np.ndarray, " replica"],
) -> tuple[Model, LoopState]:
    def replica(number: Int[Array, ""]) -> tuple[Model, LoopState]:
        earlier = jax.tree.map(lambda x: x[number], earlier_states(problem))
        key = replica_key(origin.key, number)
        model = solver._model(problem.for_replica(key), record, origin, key, earlier)
        return model, begin(model, record, timeline)

    make_room_to_compile()
    return replica(numbers[0]) if len(numbers) == 1 else eqx.filter_vmap(replica)(numbers)


@bounded_jit
def _advance(
    model: Model,
    record: Record,
    timeline: Timeline,
    chunks: Chunk,
    carry: LoopState,
    bounds: Int[np.ndarray, " 2"],
) -> LoopState:
    def replica(model: Model, carry: LoopState) -> LoopState:
        def body(place: Array, carry: LoopState) -> LoopState:
            return advance(model, record, timeline, carry, jax.tree.map(lambda x: x[place], chunks))

        return jax.lax.fori_loop(bounds[0], bounds[1], body, carry)

    return (eqx.filter_vmap(replica) if carry.status.code.ndim else replica)(model, carry)


@bounded_jit
def _finish(model: Model, record: Record, timeline: Timeline, carry: LoopState) -> Run:
    def replica(model: Model, carry: LoopState) -> Run:
        return finish(model, record, timeline, carry)

    return (eqx.filter_vmap(replica) if carry.status.code.ndim else replica)(model, carry)


@bounded_jit
def _conclude(
    settings: Settings,
    problem: Problem,
    origin: Origin,
    runs: tuple[Run, Run | None],
    record: Record,
    timeline: Timeline,
    key: PRNGKeyArray,
) -> Solution:
    solution = conclude(settings, problem, origin, runs, record, timeline)
    return with_settings(solution, settings, record, key)

"""A long solve, run from the host a fraction of a second at a time.

Between two segments the host can draw a progress bar, notice Ctrl-C, save where it is, and give a
rank more room. The compiled pieces are the driver's own, and hold no callback.
"""

import dataclasses
import pathlib
import time
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ..problem._problem import Problem
from ..problem._status import Code
from ..results._encoding import encoded
from ..training._course import Course
from ..training._driver import LoopState, advance_through, begin, finish
from ..training._model import Run
from ..training._record import Record, Timeline
from ._bar import progress_bar
from ._budget import refuse_if_too_large
from ._compiled import Sealed, bounded_jit
from ._eager import Eager, Group, stacked, waited
from ._snapshot import Snapshot
from ._solver import Solver
from .checkpoints._checkpoint import SamplingDesign
from .population._resume import with_larger_rank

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


def work_of(solver: Solver, shapes: Problem, record: Record, timeline: Timeline) -> float:
    """Estimate a solve's multiply-adds."""
    steps = _FLOW_STEPS * len(timeline.marks) if timeline.flow else int(timeline.steps[-1])
    return solver._replicas * steps * (solver._step_cost(shapes, record) + _STEP_OVERHEAD)


def is_long(work: float) -> bool:
    return work >= _LONG


@dataclasses.dataclass(frozen=True)
class Segmented(Eager):
    monitor: Monitor = Monitor()

    def train(
        self,
        solver: Solver,
        problem: Problem,
        design: SamplingDesign,
        record: Record,
        course: Course,
    ) -> tuple[Solver, Run]:
        lengths, count = np.asarray(course.chunks.length[: course.count], float), 1
        shares = np.cumsum([0, *lengths]) / max(lengths.sum(), 1)
        with progress_bar(type(solver).__name__, self.monitor.progress) as show:
            current = _SegmentedRun(self, solver, problem, design, record, course)

            def done() -> float:
                return min((len(current.runs) + shares[current.place]) / current.groups, 1)

            show(done())
            while not current.is_last:
                if current.place == len(lengths):
                    current.runs.append(current.run())
                    current.begin(len(current.runs))
                stop, clock = min(current.place + count, len(lengths)), time.monotonic()
                carry = current.advanced(stop)
                is_full = np.any(np.asarray(carry.status.code) == Code.RANK_EXHAUSTED)
                if is_full and (larger := solver._enlarged(problem)) is not None:
                    advice = larger._advice(problem, record)
                    refuse_if_too_large(larger._working_bytes(problem, record), advice)
                    solver, smaller = larger, current
                    current = _SegmentedRun(self, solver, problem, design, record, course)
                    current.take_over(smaller)
                    continue
                speed = (stop - current.place) / max(time.monotonic() - clock, 1e-4)
                count = int(np.clip(speed * _SEGMENT_SECONDS, 1, 4 * count))
                current.carry, current.place = carry, stop
                show(done())
                current.snapshot.write(current.runs, carry, stop, is_last=current.is_last)
        return solver, stacked([*map(Sealed.of, (*current.runs, current.run()))]).opened()


class _SegmentedRun:
    """One solver's way through its groups of replicas, and through the chunks of each."""

    def __init__(
        self,
        driver: Segmented,
        solver: Solver,
        problem: Problem,
        design: SamplingDesign,
        record: Record,
        course: Course,
    ):
        self.record, self.course = record, course
        self.drawn = driver.draws(solver, problem, design, record)
        self.groups = solver._replicas // solver._group(problem, record)
        identity = repr((encoded(solver).text, record, [x.tolist() for x in course.chunks]))
        self.snapshot = Snapshot(driver.monitor.snapshots, identity)
        self.begin(0)
        self.carry = self.advanced(0)  # this compiles, which must not count towards the estimate
        self.blank = self.run()
        self.runs, carry, place = self.snapshot.read(self.blank, self.carry)
        if self.runs:
            self.begin(len(self.runs))
        self.carry, self.place = carry, place

    def begin(self, group: int) -> None:
        self.given = *self.drawn(group).opened(), self.record, self.course
        self.carry, self.place = waited(_begin(*self.given)), 0

    def advanced(self, stop: int) -> LoopState:
        return waited(_advance(*self.given, self.carry, np.array([self.place, stop])))

    def run(self) -> Run:
        return _finish(*self.given, self.carry)

    @property
    def is_last(self) -> bool:
        return self.place == self.course.count and len(self.runs) + 1 == self.groups

    def take_over(self, other: "_SegmentedRun") -> None:
        """Go on from where a run of smaller rank stands, unless a snapshot is further on."""
        if self.groups != other.groups:  # fewer now fit side by side, so all begin again
            return
        state = with_larger_rank(other.carry.state, self.carry.state)
        is_ahead = (len(self.runs), self.place) > (len(other.runs), other.place)
        room = self.blank.state
        kept = [run.state and room and with_larger_rank(run.state, room) for run in other.runs]
        # A method's state cannot follow, unless it is a tree of parameters.
        shapes = [jax.tree.map(jnp.shape, x) for x in (state, self.carry.state, room, *kept)]
        if is_ahead or shapes[0] != shapes[1] or any(one != shapes[2] for one in shapes[3:]):
            return
        self.runs = [dataclasses.replace(r, state=s) for r, s in zip(other.runs, kept, strict=True)]
        self.begin(len(self.runs))
        self.carry, self.place = other.carry._replace(state=state), other.place


@bounded_jit
def _begin(group: Group, record: Record, course: Course) -> LoopState:
    return group.map(lambda model: begin(model, record, course))


@bounded_jit
def _advance(
    group: Group, record: Record, course: Course, carry: LoopState, bounds: Int[Array, " 2"]
) -> LoopState:
    return group.map(lambda model, own: advance_through(model, record, course, own, *bounds), carry)


@bounded_jit
def _finish(group: Group, record: Record, course: Course, carry: LoopState) -> Run:
    return group.with_axis(group.map(lambda model, own: finish(model, record, course, own), carry))

"""A long solve, run from the host a fraction of a second at a time.

Between two segments the host can draw a progress bar, notice Ctrl-C, and save where it is. The
compiled pieces are the driver's own, and hold no callback.
"""

import contextlib
import dataclasses
import pathlib
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import Array, Int

from ..problem._problem import Problem
from ..results._encoding import encoded
from ..training._course import Course
from ..training._driver import LoopState, advance_through, begin, finish
from ..training._model import Run
from ..training._record import Record, Timeline
from ._compiled import Sealed, bounded_jit, is_double_precision
from ._groups import Group, stacked, waited
from ._snapshot import Snapshot
from ._solver import Solver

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


def in_segments(
    monitor: Monitor,
    solver: Solver,
    drawn: Callable[[int], Sealed],
    groups: int,
    threads: int,
    record: Record,
    course: Course,
) -> Run:
    """Train the groups of replicas, `threads` at once, through a few chunks at a time."""
    lengths = np.asarray(course.chunks.length[: course.count], float)
    shares, count = np.cumsum([0, *lengths]) / max(lengths.sum(), 1), 1
    threads = max(n for n in range(1, max(threads, 1) + 1) if groups % n == 0)
    identity = repr((encoded(solver).text, record, [x.tolist() for x in course.chunks]))
    snapshot, is_double = Snapshot(monitor.snapshots, identity), is_double_precision()

    def drawn_from(first: int) -> list[tuple[Group, Record, Course]]:
        return [
            (drawn(group).opened()[0], record, course) for group in range(first, first + threads)
        ]

    def advanced(start: int, stop: int) -> list[LoopState]:
        def one(given: tuple[Group, Record, Course], carry: LoopState) -> LoopState:
            with jax.enable_x64(is_double):  # which is set for each thread
                return waited(_advance(*given, carry, np.array([start, stop])))

        # The first segment compiles, under this thread's settings of JAX.
        return [*(pool.map if threads > 1 and stop else map)(one, wave, carries)]

    bar = progress_bar(type(solver).__name__, monitor.progress)
    with bar as show, ThreadPoolExecutor(threads) as pool:
        wave = drawn_from(0)
        carries = [_begin(*given) for given in wave]
        carries = advanced(0, 0)
        runs, carries, place = snapshot.read(_finish(*wave[0], carries[0]), carries)
        for first in range(resumed := len(runs), groups, threads):
            wave = drawn_from(first) if first else wave
            if first > resumed:
                carries, place = [_begin(*given) for given in wave], 0
            while place < len(lengths):
                show((first + threads * shares[place]) / groups)
                stop, clock = min(place + count, len(lengths)), time.monotonic()
                carries = advanced(place, stop)
                speed = (stop - place) / max(time.monotonic() - clock, 1e-4)
                count, place = int(np.clip(speed * _SEGMENT_SECONDS, 1, 4 * count)), stop
                is_last = (first + threads, stop) == (groups, len(lengths))
                snapshot.write(runs, carries, place, is_last=is_last)
            runs += [_finish(*given, carry) for given, carry in zip(wave, carries, strict=True)]
    return stacked([*map(Sealed.of, runs)]).opened()


@contextlib.contextmanager
def progress_bar(name: str, display: "bool | Progress") -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the share done. A caller's own `display` gets one more row."""
    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    if display is False or (display is True and not is_watched):
        yield lambda share: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with contextlib.ExitStack() as stack:
        if not isinstance(display, Progress):
            # A notebook redraws a line as a terminal does, and so needs no widgets.
            console = Console(stderr=True, force_terminal=True, force_jupyter=False)
            display = stack.enter_context(
                Progress(console=console, transient=True, redirect_stdout=False)
            )
        rows, row = display, display.add_task(f"{name}:", total=100)
        stack.callback(rows.remove_task, row)
        yield lambda share: rows.update(row, completed=100 * share)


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

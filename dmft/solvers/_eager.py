"""A solve outside any transformation, whose stages are compiled and called one by one.

Compiling is most of a first solve's time. So the stages compile at once, on threads, and those
that do little arithmetic get little of XLA's effort.
"""

import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import is_eager, on_cpu
from ..problem._assembly import assemble
from ..problem._problem import Problem
from ..problem._status import Status
from ..training._course import Course, course_of
from ..training._model import Run
from ..training._record import Record, Timeline
from ._budget import usable_cores
from ._compiled import Effort, Sealed, program_of
from ._groups import TracedError, draw_group, stacked, train_group
from ._segments import Monitor, in_segments
from ._solver import Solver
from ._stages import Result
from .checkpoints._checkpoint import SamplingDesign
from .population._control import corrected

# Without optimisation a stage spends about this many multiply-adds' time on each number that it is
# given. That is worth a quick compile while it is little in itself, or beside the training.
_UNOPTIMIZED_COST = 2e2
_NEGLIGIBLE, _SHARE, _MOST = 3e7, 0.1, 1e10
_BRIEF = 2e8  # multiply-adds: too little work to hand to other threads
_SPARE_BYTES = 5e8  # for replicas that train at once, beyond the solve's estimate


@dataclasses.dataclass(frozen=True)
class Eager:
    """`work` is the solve's multiply-adds. With `ahead`, it only starts compiling, on shapes."""

    work: float
    ahead: bool = False
    monitor: Monitor | None = None  # of a long solve, which then trains in segments

    def course(self, timeline: Timeline) -> Course:
        return course_of(timeline, is_differentiable=False)

    def _effort(self, numbers: float) -> Effort:
        allowed = min(max(_NEGLIGIBLE, _SHARE * self.work), _MOST)
        return Effort.LEAST if numbers * _UNOPTIMIZED_COST <= allowed else Effort.SOME

    def _run(self, stage: Callable[..., Any], effort: Effort, *arguments: Sealed) -> Sealed:
        program = program_of(stage, effort, *arguments)
        found = program.compile_ahead(*arguments) if self.ahead else program(*arguments)
        if not (self.ahead or is_eager(found.arrays)):
            raise TracedError
        return found

    def call(self, stage: Callable[..., Result], *arguments: object) -> Result:
        sealed = Sealed.of(arguments)
        return self._run(stage, self._effort_for(stage, sealed), sealed).opened()

    def may_have_failed(self, status: Status) -> bool:
        return not (self.ahead or status)

    def _effort_for(self, stage: Callable[..., Any], sealed: Sealed) -> Effort:
        numbers = sum(array.size for array in sealed.arrays)
        if stage is not corrected:
            # The problem's shapes are asked of this program before the work is known.
            return (Eager(0) if stage is assemble else self)._effort(numbers)
        return Effort.SOME  # it trains too

    def shapes(self, stage: Callable[..., Result], *arguments: object) -> Result:
        """Return the result's shapes, from the trace that a later call will use."""
        sealed = Sealed.of(arguments)
        return program_of(stage, self._effort_for(stage, sealed), sealed).shapes(sealed).opened()

    def draws(
        self, solver: Solver, problem: Problem, design: SamplingDesign, record: Record
    ) -> Callable[[int], Sealed]:
        """Return what draws each group of replicas, ready to be a stage's first argument."""
        given = Sealed.of((*solver._untimed(problem), design, Record(two_time=record.two_time)))
        numbers = np.arange(solver._replicas).reshape(-1, solver._group(problem, record))
        effort = self._effort(solver._replicas * solver._draw_cost(problem, record))
        # Draws are in float32, which each effort rounds in its own way. In float64 that would show.
        if solver._trains_as_it_draws(problem, record) or jnp.result_type(float) == np.float64:
            effort = Effort.FULL
        return lambda group: self._run(draw_group, effort, given, Sealed.of((numbers[group],)))

    def train(
        self,
        solver: Solver,
        problem: Problem,
        design: SamplingDesign,
        record: Record,
        course: Course,
    ) -> Run:
        drawn, given = self.draws(solver, problem, design, record), Sealed.of((record, course))
        groups = solver._replicas // solver._group(problem, record)
        threads = 1 if groups == 1 or self.ahead else self._threads(solver._bytes(problem, record))
        if self.monitor is not None:
            return in_segments(self.monitor, solver, drawn, groups, threads, record, course)
        first = drawn(0)
        runs = [self._run(train_group, Effort.FULL, first, given)]
        if self.ahead:
            runs *= groups
        elif threads > 1:
            train = program_of(train_group, Effort.FULL, first, given).for_threads(first, given)
            with ThreadPoolExecutor(threads) as pool:
                started = []
                for group in range(1, groups):
                    started.append(pool.submit(train, drawn(group), given))
                    if group > threads:  # so that few are held in memory
                        started[-threads - 1].result()
            runs += [one.result() for one in started]
        else:
            for group in range(1, groups):
                runs.append(self._run(train_group, Effort.FULL, drawn(group), given))
                jax.block_until_ready(runs[-2].arrays)  # one is at work while the next is sent
        return stacked(runs).opened()

    def _threads(self, size: float) -> int:
        """XLA keeps a small replica on one core, so several train at once."""
        if not on_cpu() or self.work <= _BRIEF:
            return 1
        return min(usable_cores(), int(_SPARE_BYTES / size))

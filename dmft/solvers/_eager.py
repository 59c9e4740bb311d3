"""A solve outside any transformation, whose stages are compiled and called one by one.

Compiling is most of a first solve's time. So the stages compile at once, on threads, and those
that do little arithmetic get little of XLA's effort.
"""

import dataclasses
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from .._arrays import is_eager, on_cpu
from .._loops import is_batched
from ..problem._assembly import assemble
from ..problem._problem import Problem
from ..problem._status import Status
from ..training._course import Course, course_of
from ..training._driver import drive
from ..training._model import Model, Run
from ..training._record import Record, Timeline
from ._budget import usable_cores
from ._compiled import Effort, Sealed, program_of
from ._solver import Solver
from ._stages import Result, draw
from .checkpoints._checkpoint import SamplingDesign
from .population._control import corrected

# Without optimisation a stage spends about this many multiply-adds' time on each number that it is
# given. That is worth a quick compile while it is little in itself, or beside the training.
_UNOPTIMIZED_COST = 2e2
_NEGLIGIBLE, _SHARE, _MOST = 3e7, 0.1, 1e10
_BRIEF = 2e8  # multiply-adds: too little work to hand to other threads
_SPARE_BYTES = 3e8  # for replicas that train at once, beyond the solve's estimate


class TracedError(Exception):
    """A user's function has closed over a traced value, so the host cannot wait for results."""


@dataclasses.dataclass(frozen=True)
class Eager:
    """`work` is the solve's multiply-adds. With `ahead`, it only starts compiling, on shapes."""

    work: float
    ahead: bool = False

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
        return lambda group: self._run(_draw, effort, given, Sealed.of((numbers[group],)))

    def train(
        self,
        solver: Solver,
        problem: Problem,
        design: SamplingDesign,
        record: Record,
        course: Course,
    ) -> tuple[Solver, Run]:
        drawn, given = self.draws(solver, problem, design, record), Sealed.of((record, course))
        groups, first = solver._replicas // solver._group(problem, record), drawn(0)
        runs = [self._run(_train, Effort.FULL, first, given)]
        if self.ahead:
            runs *= groups
        elif groups > 1 and (threads := self._threads(solver._bytes(problem, record))) > 1:
            train = program_of(_train, Effort.FULL, first, given).for_threads(first, given)
            with ThreadPoolExecutor(threads) as pool:
                started = []
                for group in range(1, groups):
                    started.append(pool.submit(train, drawn(group), given))
                    if group > threads:  # so that few are held in memory
                        started[-threads - 1].result()
            runs += [one.result() for one in started]
        else:
            for group in range(1, groups):
                runs.append(self._run(_train, Effort.FULL, drawn(group), given))
                jax.block_until_ready(runs[-2].arrays)  # one is at work while the next is sent
        return solver, stacked(runs).opened()

    def _threads(self, size: float) -> int:
        """XLA keeps a small replica on one core, so several train at once."""
        if not on_cpu() or self.work <= _BRIEF:
            return 1
        return min(usable_cores(), int(_SPARE_BYTES / size))


class Group(eqx.Module):
    """Replicas that train side by side. What they have in common, such as the data, is held once.

    A shared richness also keeps `lax.cond` a branch: on a batch of them it would run both sides.
    """

    shared: Model
    own: Model | None
    size: int = eqx.field(static=True)

    def map(self, function: Callable[..., Result], *each: PyTree) -> Result:
        """Call `function(model, *each)` for every replica. A lone one has no leading axis."""
        if self.own is None:
            return function(self.shared, *each)

        def one(own: Model, *each: PyTree) -> Result:
            return function(eqx.combine(own, self.shared), *each)

        return eqx.filter_vmap(one, axis_size=self.size)(self.own, *each)

    def with_axis(self, run: Run) -> Run:
        return jax.tree.map(lambda x: x[None], run) if self.own is None else run


def _draw(
    solver: Solver,
    problem: Problem,
    design: SamplingDesign,
    record: Record,
    numbers: Int[Array, " group"],
) -> tuple[Group]:
    if len(numbers) == 1:
        return (Group(draw(solver, problem, design, record, numbers[0]), None, 1),)

    def one(number: Int[Array, ""]) -> tuple[Model, Model]:
        model = draw(solver, problem, design, record, number)
        return eqx.partition(model, is_batched(model))

    own, shared = eqx.filter_vmap(one, out_axes=(0, None))(numbers)
    return (Group(shared, own, len(numbers)),)


def _train(group: Group, record: Record, course: Course) -> Run:
    return group.with_axis(group.map(lambda model: drive(model, record, course)))


def stacked(groups: list[Sealed]) -> Sealed:
    """Join them on the host, since a program with an argument for every replica compiles slowly."""

    def join(*parts: Array) -> Array | np.ndarray | jax.ShapeDtypeStruct:
        first = parts[0]
        if isinstance(first, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct((len(parts) * len(first), *first.shape[1:]), first.dtype)
        if jnp.issubdtype(first.dtype, jax.dtypes.prng_key):
            return jnp.concatenate(parts)
        return np.concatenate(parts)

    return groups[0] if len(groups) == 1 else jax.tree.map(join, *groups)


def waited(tree: Result) -> Result:
    """Wait in Python, where Ctrl-C is felt at once, and not inside XLA."""
    if not is_eager(tree):
        raise TracedError
    pause = 1e-4
    for array in jax.tree.leaves(tree):
        while hasattr(array, "is_ready") and not array.is_ready():
            time.sleep(pause := min(2 * pause, 0.004))
    return tree

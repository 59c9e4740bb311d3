"""The stages of a solve, as pure functions, and the order in which they run.

Each is given only what it reads, so that outside a transformation, where each is compiled by
itself, a change of the steps, the solver or the record leaves the other programs as they are.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._arrays import Scalar, frozen, is_eager
from ..networks._network import Network
from ..problem._assembly import assemble
from ..problem._draws import salt_of
from ..problem._problem import Problem
from ..problem._status import Code, Status, code_if, note
from ..problem._tasks import Task
from ..problem._training import Training
from ..results._encoding import encoded
from ..results._measure import MEASURED, measure
from ..results._scores import Scores, scores_of
from ..results._solution import Solution
from ..training._course import Course, course_of
from ..training._driver import drive
from ..training._model import Model, Run
from ..training._probe import recorded_sizes
from ..training._record import Record, Timeline
from ..training._state import TrainState
from ._divergence import advice_on, stable_rate
from ._limitless import is_limitless, relative_scatter
from ._sharding import over_replicas, replica_key, replica_keys
from ._solver import Solver, in_cheapest_space
from ._width import TwoWidths, with_advice_on_narrow_runs
from .checkpoints._checkpoint import Checkpoint, SamplingDesign, make_checkpoint
from .population._control import corrected

Settings = tuple[Network, tuple[Task, ...], Training, Solver, Checkpoint | None]
Result = TypeVar("Result")


class Driver(Protocol):
    """How the stages are run: traced into one program, or compiled and called one by one."""

    def course(self, timeline: Timeline) -> Course: ...

    def call(self, stage: Callable[..., Result], *arguments: object) -> Result: ...

    def may_have_failed(self, status: Status) -> bool: ...

    def train(
        self,
        solver: Solver,
        problem: Problem,
        design: SamplingDesign,
        record: Record,
        course: Course,
    ) -> tuple[Solver, Run]:
        """Return the solver, whose rank may have grown, and all its replicas' runs."""
        ...


class Traced:
    """One program, which JAX can transform."""

    def course(self, timeline: Timeline) -> Course:
        return course_of(timeline, is_differentiable=True)

    def call(self, stage: Callable[..., Result], *arguments: object) -> Result:
        found = stage(*arguments)
        return _opaque(found) if isinstance(found, Problem) else found

    def may_have_failed(self, status: Status) -> bool:
        return True

    def train(
        self,
        solver: Solver,
        problem: Problem,
        design: SamplingDesign,
        record: Record,
        course: Course,
    ) -> tuple[Solver, Run]:
        def replica(key: PRNGKeyArray, earlier: TrainState | None) -> Run:
            model = solver._model(problem.for_replica(key), record, design, key, earlier)
            return drive(model, record, course)

        if solver._exact:  # it has nothing to spread over a mesh
            return solver, jax.tree.map(lambda x: x[None], replica(design.key, None))
        sizes = solver._replicas, solver._group(problem, record)
        return solver, over_replicas(replica, design.key, *sizes, earlier_states(problem))


def run_stages(
    driver: Driver, settings: Settings, record: Record, timeline: Timeline, key: PRNGKeyArray
) -> tuple[Solver, Solution]:
    """Return the solver that has done the work, and the solution without its settings."""
    (network, tasks, training, solver, start), call = settings, driver.call
    problem = call(assemble, solver._network(network), tasks, training, start)
    problem = in_cheapest_space(problem, solver._equations)
    course, record = driver.course(timeline), record._untimed()
    design = call(design_of, *solver._untimed(problem), Record(two_time=record.two_time), key)
    untimed = dataclasses.replace(problem, timed=None)

    def corrected_run(run: Run, problem: Problem, design: SamplingDesign) -> Run:
        if run.initial_ntk is None:
            unused: dict[str, Any] = dict(lazy_correction=np.zeros(solver._replicas, np.int32))
            return dataclasses.replace(run, stats=run.stats | unused) if solver._samples else run
        given = run.observations.outputs, run.initial_ntk, problem, course, design.key
        outputs, is_used = call(corrected, *given)
        observations = dataclasses.replace(run.observations, outputs=outputs)
        stats = run.stats | dict(lazy_correction=is_used)
        return dataclasses.replace(run, observations=observations, stats=stats, initial_ntk=None)

    solver, run = driver.train(solver, problem, design, record, course)
    run, bias, limitless = corrected_run(run, untimed, design), None, None
    pooled = solver._pooled and not problem.is_random
    is_tested = pooled and solver._samples > 0 and solver._replicas > 1
    if (narrower := solver._narrower(problem)) is not None:
        # A narrow run is differentiated only where it is part of the answer.
        given = narrower, problem, untimed, design
        narrower, own, own_untimed, at = given if solver._extrapolates else _held(given)
        bare = Record(probe=record.probe, current_task=record.current_task)
        narrow = corrected_run(driver.train(narrower, own, at, bare, course)[1], own_untimed, at)
        both = TwoWidths((solver._samples, narrower._samples), run, narrow)
        run, bias, limitless = call(joined, both, untimed, record, solver._extrapolates, is_tested)

    outputs, scored = run.observations.outputs, problem.for_scores()
    scores = call(score, scored, record, course.phases, outputs, design.key, pooled)
    samples = np.array(solver._samples) if is_tested and limitless is None else None
    state, run = run.state, dataclasses.replace(run, state=None)
    measured = problem.for_scores(*MEASURED), record, course
    solution = call(conclude, run, scores, bias, limitless, samples, *measured, design.key)
    status = dataclasses.replace(solution.status, _advice=advice_on(problem))
    if driver.may_have_failed(status):
        status = dataclasses.replace(status, stable_rate=call(stable_rate, untimed))
    names = tuple(task.name or f"task {number}" for number, task in enumerate(tasks))
    kept = call(make_checkpoint, untimed, tasks[0], design, state) if record.checkpoint else None
    return solver, dataclasses.replace(
        solution,
        status=with_advice_on_narrow_runs(status) if solver._extrapolates else status,
        phase_ends=timeline.phase_ends,
        task_names=solution.task_names or names,
        _exact=solver._exact,
        _checkpoint=kept,
    )


def _held(tree: Result) -> Result:
    return tree if is_eager(tree) else frozen(tree)


def design_of(
    solver: Solver, problem: Problem, record: Record, key: PRNGKeyArray
) -> SamplingDesign:
    return solver._design(problem, record, key)


def earlier_states(problem: Problem) -> TrainState | None:
    return None if problem.start is None else problem.start.states


def draw(
    solver: Solver, problem: Problem, design: SamplingDesign, record: Record, number: Int[Array, ""]
) -> Model:
    """Return the replica of this number, before its training."""
    key = replica_key(design.key, number)
    earlier = jax.tree.map(lambda x: x[number], earlier_states(problem))
    return solver._model(problem.for_replica(key), record, design, key, earlier)


def _scatter(run: Run, problem: Problem, record: Record) -> Scalar:
    outputs = run.observations.outputs[:, :, : sum(recorded_sizes(problem, record)[0])]
    return relative_scatter(problem.at_heads(outputs), problem.y[: problem.trained])


def _tested(
    run: Run, samples: Int[Array, ""] | int, problem: Problem, record: Record, quarter: Run | None
) -> tuple[Run, Bool[Array, ""]]:
    """Return the run with its scatter, and whether that leaves it without a limit."""
    scatter = _scatter(run, problem, record)
    at_quarter = None if quarter is None else _scatter(quarter, problem, record)
    stats = run.stats | dict(scatter=jnp.full(len(run.status.code), scatter))
    return dataclasses.replace(run, stats=stats), is_limitless(scatter, samples, at_quarter)


def joined(
    both: TwoWidths, problem: Problem, record: Record, extrapolates: bool, is_tested: bool
) -> tuple[Run, Float[Array, "replica time example output"] | None, Bool[Array, ""] | None]:
    """Return the run without its width's bias, or with that bias; and if it has no limit."""
    if not extrapolates:
        return both.wide, both.bias(), None
    if not is_tested:
        return both.unbiased(unless=False), None, None
    wide, limitless = _tested(both.wide, both.samples[0], problem, record, both.narrow)
    return both._replace(wide=wide).unbiased(unless=limitless), None, limitless


def score(
    problem: Problem,
    record: Record,
    phases: Int[Array, " time"],
    outputs: Float[Array, "replica time example output"],
    key: PRNGKeyArray,
    pooled: bool,
) -> Scores:
    salts = jax.vmap(salt_of)(replica_keys(key, len(outputs)))
    return scores_of(problem, record, phases, outputs, salts, pooled)


def conclude(
    run: Run,
    scores: Scores,
    bias: Float[Array, "replica time example output"] | None,
    limitless: Bool[Array, ""] | None,
    samples: Int[Array, ""] | None,
    problem: Problem,
    record: Record,
    course: Course,
    key: PRNGKeyArray,
) -> Solution:
    """With `samples`, it is still to be tested whether the run has a limit."""
    if samples is not None:
        run, limitless = _tested(run, samples, problem, record, None)
    keys = replica_keys(key, len(run.status.code))
    solution = measure(run, scores, problem, record, course, keys, bias)
    if limitless is None:
        return solution
    status = note(solution.status, code_if(limitless, Code.NO_LIMIT))
    return dataclasses.replace(solution, status=status)


def with_settings(
    solution: Solution, settings: Settings, record: Record, key: PRNGKeyArray
) -> Solution:
    """They join last, since a derivative through a kink solves with another network."""
    network, tasks, training, solver, start = settings
    names = ("name", "classes", "outputs", "richness")
    described = dict(
        network=network,
        tasks=[{n: getattr(task, n) for n in names} | dict(shape=task.x.shape) for task in tasks],
        training=training,
        solver=solver,
        record=record,
        key=jax.random.key_data(start.key if start else key),
        continued=start is not None,
    )
    checkpoint = solution._checkpoint and solution._checkpoint.with_settings(
        network=network, solver=solver
    )
    return dataclasses.replace(solution, _checkpoint=checkpoint, _description=encoded(described))


def _opaque(problem: Result) -> Result:
    """XLA would otherwise compute at compile time, slowly and aloud, on whatever is constant."""
    return jax.tree.map(
        lambda x: jax.lax.optimization_barrier(x) if eqx.is_array(x) and x.size > 4096 else x,
        problem,
    )

"""The stages of a solve, as pure functions, and the order in which they run.

Each is given only what it reads, so that outside a transformation, where each is compiled by
itself, a change of the steps, the solver or the record leaves the other programs as they are.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._arrays import Scalar, frozen, is_eager
from ..interpreters._real import is_tiny
from ..networks._network import Network
from ..problem._assembly import assemble
from ..problem._draws import salt_of
from ..problem._problem import Problem
from ..problem._status import Code, Status, code_if, note
from ..problem._tasks import Task
from ..problem._training import Training
from ..results._encoding import encoded
from ..results._estimate import WIDTH_RATIO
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
_MANY = 128  # training examples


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
    ) -> Run:
        """Return all the replicas' runs."""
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
    ) -> Run:
        def replica(key: PRNGKeyArray, earlier: TrainState | None) -> Run:
            model = solver._model(problem.for_replica(key), record, design, key, earlier)
            return drive(model, record, course)

        if solver._exact:  # it has nothing to spread over a mesh
            return jax.tree.map(lambda x: x[None], replica(design.key, None))
        sizes = solver._replicas, solver._group(problem, record)
        return over_replicas(replica, design.key, *sizes, earlier_states(problem))


class _Trained(NamedTuple):
    """What scoring needs. The copy of the inputs is not among it, so its memory is free by then."""

    problem: Problem
    key: PRNGKeyArray
    run: Run
    narrow: Run | None
    checkpoint: Checkpoint | None
    is_random: bool
    narrowest: Callable[[int], int]  # the fewest neurons in a layer, at a width
    on_failure: dict[str, Any]  # for the status


def run_stages(
    driver: Driver, settings: Settings, record: Record, timeline: Timeline, key: PRNGKeyArray
) -> Solution:
    """Return the solution without its settings."""
    (_, tasks, _, solver, _), call = settings, driver.call
    course, record = driver.course(timeline), record._untimed()
    problem, key, run, narrow, kept, is_random, neurons, on_failure = _train(
        driver, settings, record, course, key
    )
    pooled = solver._pooled and not is_random
    is_tested = pooled and solver._samples > 0 and solver._replicas > 1

    def scored(run: Run) -> Scores:
        outputs = run.observations.outputs
        return call(score, problem.for_scores(), record, course.phases, outputs, key, pooled)

    bias = limitless = narrower = None
    if narrow is not None:
        both = TwoWidths((neurons(solver._samples), neurons(solver._narrow_samples)), run, narrow)
        asked = record, solver._extrapolates, is_tested
        run, bias, limitless = call(joined, both, problem.for_scores(), *asked)
        if not solver._extrapolates:
            narrower = narrow, scored(narrow), solver._samples / solver._narrow_samples
    samples = np.array(neurons(solver._samples)) if is_tested and limitless is None else None
    found = run, scored(run), narrower, bias, limitless, samples
    solution = call(conclude, *found, problem, record, course, key)
    status = dataclasses.replace(solution.status, **on_failure)
    names = tuple(task.name or f"task {number}" for number, task in enumerate(tasks))
    return dataclasses.replace(
        solution,
        status=with_advice_on_narrow_runs(status) if solver._extrapolates else status,
        phase_ends=timeline.phase_ends,
        task_names=solution.task_names or names,
        _exact=solver._exact,
        _checkpoint=kept,
    )


def _train(
    driver: Driver, settings: Settings, record: Record, course: Course, key: PRNGKeyArray
) -> _Trained:
    (network, tasks, training, solver, start), call = settings, driver.call
    problem = call(assemble, solver._network(network), tasks, training, start)
    problem = in_cheapest_space(problem, solver._equations)
    # Where a network is costly, it pays to compile it apart for a richness that is not tiny.
    is_costly = not problem.layout.is_flat or (problem.layout.hidden and problem.trained > _MANY)
    if is_costly and is_eager(network):
        is_rich = not (network._is_centred and is_tiny(solver._richness(network)))
        problem = dataclasses.replace(problem, is_rich=is_rich)
    design = call(design_of, *solver._untimed(problem), Record(two_time=record.two_time), key)

    def trained(solver: Solver, problem: Problem, design: SamplingDesign, record: Record) -> Run:
        run = driver.train(solver, problem, design, record, course)
        if run.initial_ntk is None:
            unused: dict[str, Any] = dict(lazy_correction=np.zeros(solver._replicas, np.int32))
            return dataclasses.replace(run, stats=run.stats | unused) if solver._samples else run
        problem = dataclasses.replace(problem, timed=None)
        given = run.observations.outputs, run.initial_ntk, problem, course, design.key
        outputs, is_used = call(corrected, *given)
        observations = dataclasses.replace(run.observations, outputs=outputs)
        stats = run.stats | dict(lazy_correction=is_used)
        return dataclasses.replace(run, observations=observations, stats=stats, initial_ntk=None)

    run, narrow = trained(solver, problem, design, record), None
    if solver._narrow_samples and solver._needs_narrower(problem, record):
        # The same replicas again, with a larger bias. The difference measures it.
        earlier = start and dataclasses.replace(problem.start, states=problem.start.narrow)
        given = solver._narrower(problem), dataclasses.replace(problem, start=earlier), design
        # A narrow run is differentiated only where it is part of the answer.
        given = given if solver._extrapolates else _held(given)
        narrow = trained(*given, dataclasses.replace(record, samples=0))
    untimed, states = dataclasses.replace(problem, timed=None), (run.state, narrow and narrow.state)
    kept = call(make_checkpoint, untimed, tasks[0], design, *states) if record.checkpoint else None
    on_failure: dict[str, Any] = dict(_advice=advice_on(problem))
    if any(driver.may_have_failed(one.status) for one in (run, narrow) if one):
        on_failure["stable_rate"] = call(stable_rate, untimed)
    run = dataclasses.replace(run, state=None)
    narrow = narrow and dataclasses.replace(narrow, state=None)
    measured = problem.for_scores(*MEASURED)
    about = problem.is_random, problem.layout.narrowest, on_failure
    return _Trained(measured, design.key, run, narrow, kept, *about)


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
    limitless = None
    if is_tested:
        wide, limitless = _tested(both.wide, both.samples[0], problem, record, both.narrow)
        both = both._replace(wide=wide)
    if not extrapolates:
        return both.wide, both.bias(), limitless
    return both.unbiased(unless=limitless is not None and limitless), None, limitless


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
    narrow: tuple[Run, Scores, float] | None,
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
    if narrow is not None:
        other = measure(*narrow[:2], problem, record, course, keys, None)
        # A Solution keeps them as they would be with a quarter of the samples.
        gain, left_out = (WIDTH_RATIO - 1) / (narrow[2] - 1), {}
        for name in sorted(other._values.keys() - {"two_time"}):
            wide = solution._without_each(name)
            left_out[name] = wide + gain * (other._without_each(name) - wide)
        solution = dataclasses.replace(solution, _narrow=frozen(left_out))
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

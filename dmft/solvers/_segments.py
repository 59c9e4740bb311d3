"""A long solve, run from the host a fraction of a second at a time.

Between two segments the host can draw a progress bar, notice Ctrl-C, and save where it is. The
compiled pieces are the driver's own, and hold no callback.
"""

import dataclasses
import functools
import pathlib
import sys
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from ..problem._problem import Problem
from ..results._settings import describe
from ..results._solution import Solution
from ..training._driver import Chunk, LoopState, advance, begin, chunks_of, finish
from ..training._model import Model, Run
from ..training._record import Record, Timeline
from ._checkpoint import Origin
from ._compiled import bounded_jit, make_room_to_compile
from ._sharding import is_spread, on_cpu, replica_key
from ._snapshot import Snapshot
from ._solver import Solver
from ._stages import Settings, conclude, earlier_states, prepare, train_all, with_settings

_LONG = 1e11  # multiply-adds: some seconds on a CPU. A shorter solve is not worth the calls.
_STEP_OVERHEAD = 1e5
_FLOW_STEPS = 200  # a guess, for each phase
_SEGMENT_SECONDS = 0.4


@dataclasses.dataclass(frozen=True)
class Monitor:
    """What the host does between segments. `snapshots` is the start of its files' names."""

    progress: bool = True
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
) -> Solution | None:
    """Return None, having done no long work, if the solve is short or is being transformed."""
    solver = settings[3]
    work = work_of(solver, shapes, record, timeline)
    # The new array shows a surrounding `jit` even where all the settings are constants.
    if work < _LONG or is_spread() or not _is_eager((settings, key, jnp.negative(1))):
        return None
    problem, origin = _prepare(settings, record, key)
    try:
        runs = train_all(
            functools.partial(_train, monitor), solver, problem, origin, record, timeline
        )
    except _TracedError:
        return None
    return _conclude(settings, problem, origin, runs, record, timeline, key)


def _train(
    monitor: Monitor,
    solver: Solver,
    problem: Problem,
    origin: Origin,
    record: Record,
    timeline: Timeline,
) -> Run:
    """Train the replicas in groups: one at a time on a CPU, and all at once on an accelerator."""
    from tqdm import tqdm

    size, chunks = 1 if on_cpu() else solver._replicas, chunks_of(timeline)[0]
    groups, lengths = solver._replicas // size, np.asarray(chunks.length, float)
    shares = np.cumsum([0, *lengths]) / max(lengths.sum(), 1)
    snapshot = Snapshot(monitor.snapshots, repr((describe(solver=solver).text, record, timeline)))

    def draw(group: int) -> tuple[Model, LoopState]:
        numbers = np.arange(group * size, (group + 1) * size)
        return _wait(_begin(solver, problem, origin, record, timeline, numbers))

    def run_chunks(start: int, stop: int) -> LoopState:
        return _wait(_advance(model, record, timeline, chunks, carry, np.array([start, stop])))

    with tqdm(
        total=groups,
        desc=type(solver).__name__,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left",
        disable=not (monitor.progress and (sys.stderr.isatty() or "ipykernel" in sys.modules)),
        leave=False,
    ) as bar:
        model, carry = draw(0)
        carry = run_chunks(0, 0)  # this compiles, which must not count towards the estimate
        runs, carry, place = snapshot.read(_finish(model, record, timeline, carry), carry)
        model, count = draw(len(runs))[0] if runs else model, 1
        bar.initial = bar.n = bar.last_print_n = len(runs) + shares[place]
        bar.unpause()
        while place < len(lengths) or len(runs) + 1 < groups:
            if place == len(lengths):
                runs.append(_finish(model, record, timeline, carry))
                (model, carry), place = draw(len(runs)), 0
            stop, clock = min(place + count, len(lengths)), time.monotonic()
            carry = run_chunks(place, stop)
            speed = (stop - place) / max(time.monotonic() - clock, 1e-4)
            place, count = stop, int(np.clip(speed * _SEGMENT_SECONDS, 1, 4 * count))
            bar.update(min(len(runs) + shares[place], groups) - bar.n)
            snapshot.write(
                runs, carry, place, is_last=place == len(lengths) and len(runs) + 1 == groups
            )
    runs.append(_finish(model, record, timeline, carry))
    return runs[0] if size > 1 else jax.tree.map(_stack, *runs)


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
        model = solver._model(problem, record, origin, replica_key(origin.key, number), earlier)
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

"""The one loop that trains, records, checkpoints and watches for divergence."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from .._loops import any_in_batch, lean_scan, repeat, zeros
from ..interpreters._passes import BatchNetwork
from ..methods._evaluator import Evaluator
from ..problem._batch import Batch
from ..problem._problem import Problem
from ..problem._status import Code, Status, code_if, note, success
from ..rules._optimizer import OptState
from ._course import Chunk, Course
from ._model import Model, Observation, Run
from ._probe import recorded_rows
from ._record import Record
from ._state import TrainState, restored, storable

# Outputs this many times the largest target have diverged, whether or not they have overflowed.
_RUNAWAY = 1e4


def runaway(problem: Problem) -> Array:
    """The size past which an output has diverged."""
    limit = _RUNAWAY * jnp.maximum(1, jnp.max(jnp.abs(problem.y)))
    return jax.lax.stop_gradient(limit if problem.scales is None else limit / problem.scales)


def diverged(outputs: Array, limit: Array | float) -> Array:
    return code_if(~jnp.all(jnp.abs(outputs) < limit), Code.DIVERGED)


class LoopState(NamedTuple):
    """All that passes from one chunk to the next."""

    state: TrainState
    status: Status
    records: Observation
    integrator_steps: Int[Array, ""]


def drive(model: Model, record: Record, course: Course) -> Run:
    """Train `model` from its start to the end of the course."""

    def body(carry: LoopState, chunk: Chunk) -> tuple[LoopState, None]:
        return advance(model, record, course, carry, chunk), None

    carry = begin(model, record, course)
    if course.group is None:
        carry = advance_through(model, record, course, carry, 0, course.count)
    else:
        carry = lean_scan(body, carry, course.chunks, course.group)[0]
    return finish(model, record, course, carry)


def advance_through(
    model: Model,
    record: Record,
    course: Course,
    carry: LoopState,
    first: ArrayLike,
    stop: ArrayLike,
) -> LoopState:
    """Train through these chunks, in a loop that reverse mode cannot follow."""

    def body(place: Array, carry: LoopState) -> LoopState:
        return advance(
            model, record, course, carry, jax.tree.map(lambda x: x[place], course.chunks)
        )

    return jax.lax.fori_loop(first, stop, body, carry)


def begin(model: Model, record: Record, course: Course) -> LoopState:
    state = model.start()
    own = restored(state.optimizer_state, model.optimizer(), state.parameters, model.problem)
    state = TrainState(state.parameters, state.model_state, own)
    rows = recorded_rows(model.problem, record)
    blank = jax.eval_shape(lambda state: model.observe(state, record, rows), state)
    records = zeros(dataclasses.replace(blank, code=None), (course.size,))
    return LoopState(state, success(), records, jnp.zeros((), jnp.int32))


def advance(
    model: Model, record: Record, course: Course, carry: LoopState, chunk: Chunk
) -> LoopState:
    """Train through one chunk, and take the record that ends it, if it has one."""
    (state, status, records, integrator_steps), problem = carry, model.problem
    if course.flow:
        from ._flow import flow  # diffrax is slow to import

        state, status, steps = flow(
            model, state, status, chunk.phase, chunk.length, course.group is not None
        )
        integrator_steps, end = integrator_steps + steps, jnp.zeros((), jnp.int32)
    else:
        state, status = _descend(model, state, status, chunk, course)
        end = chunk.start + chunk.length
        if problem.methods:
            state = _end_phase(model, state, chunk)

    # Untrained outputs are 0, and on a large data set it pays not to compute them.
    known_start = model.starts_at_zero and len(problem.x) > 256
    first = int(known_start and not record._inspects)
    rows = recorded_rows(problem, record, chunk.phase)

    def observe(state: TrainState) -> Observation:
        seen = model.observe(state, record, rows)
        return dataclasses.replace(seen, code=success().code if seen.code is None else seen.code)

    blank = jax.tree.map(lambda log: jnp.zeros(log.shape[1:], log.dtype), records)
    seen = jax.lax.cond(
        (chunk.slot >= first) & (chunk.slot < course.size),
        observe,
        lambda _: dataclasses.replace(blank, code=success().code),
        state,
    )
    code = diverged(seen.outputs[: len(rows.inspected)], runaway(problem))
    status = note(status, jnp.where(seen.code == Code.SUCCESS, code, seen.code), chunk.phase, end)
    # What follows a failure must not pass for a result. Adding, unlike setting, leaves the
    # records out of reverse mode's checkpoints.
    spoiled, seen = jnp.where(status.ok, 0, jnp.nan), dataclasses.replace(seen, code=None)
    records = jax.tree.map(
        lambda log, new: log.at[chunk.slot].add(new + spoiled, mode="drop"), records, seen
    )
    return LoopState(state, status, records, integrator_steps)


def finish(model: Model, record: Record, course: Course, carry: LoopState) -> Run:
    state, optimizer = carry.state, model.optimizer()
    stats = optimizer.stats(state.optimizer_state)
    stats |= {"integrator_steps": carry.integrator_steps} if course.flow else {}
    if model.problem.methods:
        largest = [jnp.abs(x).max(initial=0) for x in jax.tree.leaves(state.parameters)]
        stats["largest_weight"] = jnp.stack(largest).max()
    kept = storable(state, optimizer, model.problem) if record.checkpoint else None
    status = carry.status
    if optimizer.needs_richness:
        lazy = model.problem.network.richness == 0
        status = dataclasses.replace(
            status, code=jnp.where(lazy, int(Code.NO_RICHNESS), status.code)
        )
    return model.finish(Run(carry.records, status, stats, kept), state, record)


def _end_phase(model: Model, state: TrainState, chunk: Chunk) -> TrainState:
    """Run the methods' `end_phase` hooks, if this chunk has ended one."""
    problem, optimizer = model.problem, model.optimizer()
    info = problem.step_info(chunk.phase, chunk.start + chunk.length - 1)

    def ended() -> OptState:
        def on(batch: Batch) -> BatchNetwork:
            return model.enter(state, batch)[0].evaluated(state.model_state)

        network = Evaluator(problem.batch(chunk.phase), on, state.parameters, True)
        with_network = dataclasses.replace(info, network=network)
        return optimizer.end_phase(state.parameters, state.optimizer_state, with_network)

    own = jax.lax.cond(info.is_last & (chunk.length > 0), ended, lambda: state.optimizer_state)
    return dataclasses.replace(state, optimizer_state=own)


def _descend(
    model: Model, state: TrainState, status: Status, chunk: Chunk, course: Course
) -> tuple[TrainState, Status]:
    problem, optimizer, limit = model.problem, model.optimizer(), runaway(model.problem)
    stepwise = problem.minibatches is not None and model.takes_minibatches
    if not stepwise:
        batch_step, state = model.enter(state, problem.batch(chunk.phase))

    # A step is short, so whatever can be is done once for the chunk.
    longest = course.longest
    steps = chunk.start + jnp.arange(longest)
    infos = problem.step_info(jnp.full_like(steps, chunk.phase), steps)

    def step(carry: tuple[TrainState, Array], index: Array) -> tuple[TrainState, Array]:
        info = jax.tree.map(lambda values: values[index], infos)
        if stepwise:
            own, state = model.enter(carry[0], problem.minibatch(info.phase, info.step))
            state, outputs = own.train(optimizer, state, info)
            state = own.leave(state)
        else:
            state, outputs = batch_step.train(optimizer, carry[0], info)
        code = diverged(outputs, limit)
        code = jnp.where(code == Code.SUCCESS, model.failure(state), code)
        return state, jnp.where(jnp.arange(longest) == index, code, carry[1])

    # Nothing after a failure is kept. Under `vmap`, the loop's length must stay one number.
    length = jnp.where(any_in_batch(status.ok), chunk.length, 0)
    state, codes = repeat(
        step, (state, jnp.zeros(longest, jnp.int32)), length, course.group and longest
    )
    worst = jnp.argmax(codes != Code.SUCCESS)
    status = note(status, codes[worst], chunk.phase, steps[worst])
    return state if stepwise else batch_step.leave(state), status

"""The one loop that trains, records, checkpoints and watches for divergence."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..equations._loops import lean_scan, repeat, zeros
from ..problem._problem import Problem
from ..problem._status import Code, Status, code_if, note, success
from ._checkpoint import same_kind
from ._model import Model, Observation, Run, State
from ._record import Record, Timeline

# Outputs this many times the largest target have diverged, whether or not they have overflowed.
_RUNAWAY = 1e4


class _Chunk(NamedTuple):
    """A stretch of one phase, in steps or as fractions of a flow, and the record that ends it."""

    phase: Array
    start: Array
    length: Array
    slot: Array


def _chunks(timeline: Timeline) -> tuple[_Chunk, int, int]:
    """The chunks, the longest one's steps, and how many share a checkpoint.

    About √steps steps lie between checkpoints, which bounds the memory of reverse mode.
    """
    span = math.isqrt(int(timeline.steps[-1])) + 1
    rows: list[tuple[int, float, float, int]] = [(0, 0, 0, 0)]
    slot, nowhere = 0, timeline.size
    for phase, marks in enumerate(timeline.marks):
        for start, end in zip((0, *marks), marks, strict=False):
            slot += 1
            pieces = 1 if timeline.flow else math.ceil((end - start) / max(span, 32))
            edges = [start + (end - start) * k // pieces for k in range(pieces)] + [end]
            for a, b in itertools.pairwise(edges):
                rows.append((phase, a, b - a, slot if b == end else nowhere))
    rows.append((len(timeline.marks) - 1, 0, 0, nowhere))  # harmless to repeat
    longest = max(1, math.ceil(max(row[2] for row in rows)))
    columns = [jnp.asarray(np.array(column)) for column in zip(*rows, strict=True)]
    return _Chunk(*columns), longest, max(1, span // longest)


@jax.custom_batching.custom_vmap
def _any_in_batch(flag: Array) -> Array:
    """`flag`; or under `vmap`, one flag for the whole batch."""
    return flag


@_any_in_batch.def_vmap
def _(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _any_in_batch(flags.any()), False


def runaway(problem: Problem) -> Array:
    """The size past which an output has diverged."""
    limit = _RUNAWAY * jnp.maximum(1, jnp.max(jnp.abs(problem.y)))
    return jax.lax.stop_gradient(limit if problem.scales is None else limit / problem.scales)


def diverged(outputs: Array, limit: Array) -> Array:
    return code_if(~jnp.all(jnp.abs(outputs) < limit), Code.DIVERGED)


def drive(
    model: Model, problem: Problem, record: Record, timeline: Timeline, accuracy: float = 1e-4
) -> tuple[Run, State]:
    """Train `model`. `accuracy` is the default tolerance of a flow."""
    chunks, longest, group = _chunks(timeline)
    start = model.start()
    inertia, kept = model.inertia(start.parameters, problem), start.inertia.velocity
    if kept is not None:
        inertia = dataclasses.replace(inertia, velocity=same_kind(kept, inertia.velocity))
    start = dataclasses.replace(start, inertia=inertia)
    # Untrained outputs are 0, and on a large data set it pays not to compute them.
    known_start = problem.start is None and (len(problem.x) > 4096 or problem.x.size > 2**21)
    first = int(known_start and not (record.kernels or record.samples))
    blank = jax.eval_shape(lambda state: model.observe(state, record), start)
    rates, limit = None if timeline.flow else problem.rates(), runaway(problem)
    stepwise = problem.minibatches is not None and model.takes_minibatches

    def descend(state: State, status: Status, chunk: _Chunk) -> tuple[State, Status]:
        if not stepwise:
            stage, state = model.enter(state, problem.batch(chunk.phase))

        # A step is short, so whatever can be is done once for the chunk.
        assert rates is not None
        steps = chunk.start + jnp.arange(longest)
        paces = problem.pace(rates, jnp.full_like(steps, chunk.phase), steps)

        def step(carry: tuple[State, Array], index: Array) -> tuple[State, Array]:
            pace = jax.tree.map(lambda values: values[index], paces)
            if stepwise:
                own, state = model.enter(carry[0], problem.minibatch(pace.phase, pace.step))
                state, outputs = own.step(state, pace)
                state = own.leave(state)
            else:
                state, outputs = stage.step(carry[0], pace)
            code = diverged(outputs, limit)
            code = jnp.where(code == Code.SUCCESS, model.failure(state), code)
            return state, jnp.where(jnp.arange(longest) == index, code, carry[1])

        # Nothing after a failure is kept. Under `vmap`, the loop's length must stay one number.
        length = jnp.where(_any_in_batch(status.ok), chunk.length, 0)
        state, codes = repeat(step, (state, jnp.zeros(longest, jnp.int32)), length, longest)
        worst = jnp.argmax(codes != Code.SUCCESS)
        status = note(status, codes[worst], chunk.phase, steps[worst])
        return state if stepwise else stage.leave(state), status

    def advance(
        carry: tuple[State, Status, Observation], chunk: _Chunk
    ) -> tuple[tuple[State, Status, Observation], Array]:
        state, status, records = carry
        steps = jnp.zeros((), jnp.int32)
        if timeline.flow:
            from ._flow import flow  # diffrax is slow to import

            state, status, steps = flow(
                model, problem, state, status, chunk.phase, chunk.length, accuracy
            )
            end = jnp.zeros((), jnp.int32)
        else:
            state, status = descend(state, status, chunk)
            end = chunk.start + chunk.length
        seen = jax.lax.cond(
            (chunk.slot >= first) & (chunk.slot < timeline.size),
            lambda state: model.observe(state, record),
            lambda _: zeros(blank),
            state,
        )
        if seen.code is not None:
            status = note(status, seen.code, chunk.phase, end)
            seen = dataclasses.replace(seen, code=None)
        status = note(status, diverged(seen.outputs[: problem.trained], limit), chunk.phase, end)
        # What follows a failure must not pass for a result. Adding, unlike setting, leaves the
        # records out of reverse mode's checkpoints.
        spoiled = jnp.where(status.ok, 0, jnp.nan)
        records = jax.tree.map(
            lambda log, new: log.at[chunk.slot].add(new + spoiled, mode="drop"), records, seen
        )
        return (state, status, records), steps

    carry = start, success(), zeros(dataclasses.replace(blank, code=None), (timeline.size,))
    (state, status, records), steps = lean_scan(advance, carry, chunks, group)
    stats = {"integrator_steps": steps.sum()} if timeline.flow else {}
    if state.inertia.watch is not None:
        stats["steps_taken"] = state.inertia.watch.taken
    return Run(records, status, stats), state

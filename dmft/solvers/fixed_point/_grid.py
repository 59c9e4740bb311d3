"""Gradient flow on a grid of times, which is what FixedPoint can iterate on."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from ..._arrays import concrete_or_none, frozen
from ...equations._saddle_point import SaddlePoint
from ...networks._network import Network
from ...problem._problem import phases_of
from ...problem._tasks import Task
from ...problem._training import GradientFlow, SteppedFlow, Training
from ...results._solution import Solution
from ...training._record import Record, timeline
from .._causal import Causal
from .._solver import Solver
from ._solver import FixedPoint

_FEWEST_STEPS = 16
_TOLERANCE = 1e-3  # of the targets' size
_MARGIN = 1.1
_PILOT_SAMPLES = 512


def as_stepped(
    tasks: Sequence[Task], training: Training, solver: Solver, record: Record
) -> tuple[Training, Record]:
    """Return the training and the record that `solver` works with."""
    if not (isinstance(solver, FixedPoint) and isinstance(training, GradientFlow)):
        return training, record
    phases = len(phases_of(training, len(tasks)))
    return _on_grid(training, record, phases, solver.flow_steps or _FEWEST_STEPS)


def with_flow_steps(
    solve: Callable[..., Solution],
    network: Network,
    tasks: Sequence[Task],
    flow: GradientFlow,
    solver: FixedPoint,
    record: Record,
    key: PRNGKeyArray,
) -> FixedPoint:
    """Try grids on one small population in time order, which is cheap at any number of steps."""
    if solver.flow_steps is not None:
        return solver
    equations = SaddlePoint() if solver.equations._overrides("__call__") else solver.equations
    network, tasks, flow, equations = frozen((network, tasks, flow, equations))
    pilot = Causal(samples=_PILOT_SAMPLES, replicas=1, equations=equations)

    def run(training: Training, record: Record) -> Solution:
        return solve(network, tasks, training, pilot, record=record, key=key, throw=False)

    steps = _needed_steps(run, flow, record, len(phases_of(flow, len(tasks))))
    return dataclasses.replace(solver, flow_steps=steps)


def _on_grid(
    flow: GradientFlow, record: Record, phases: int, steps: int
) -> tuple[SteppedFlow, Record]:
    """Return the flow in at least `steps` for each phase, with every record at the end of one."""
    marks, durations = timeline(record, flow, phases).marks, jnp.broadcast_to(flow.duration, phases)
    spans = [np.diff((0, *own)) for own in marks]
    counts = [np.maximum(1, np.ceil(steps * own - 1e-6)).astype(int) for own in spans]
    training = SteppedFlow(  # type: ignore[call-arg]
        learning_rate=[
            duration * np.repeat(own / count, count)
            for duration, own, count in zip(durations, spans, counts, strict=True)
        ],
        steps=[count.sum() for count in counts],
        loss=flow.loss,
        phases=flow.phases,
        reset_optimizer=True,  # the velocity jumps at a switch of task
    )
    recorded = tuple(np.cumsum(np.concatenate(counts)).tolist())
    return training, dataclasses.replace(record, per_phase=None, times=None, steps=recorded)


def _needed_steps(
    solve: Callable[[Training, Record], Solution], flow: GradientFlow, record: Record, phases: int
) -> int:
    """Refine the grid until `solve` finds the same outputs on it as an adaptive integrator does."""
    record = Record(per_phase=record.per_phase, times=record.times)
    accurate = dataclasses.replace(flow, rtol=flow.rtol and min(flow.rtol, 1e-4), atol=None)
    with warnings.catch_warnings(action="ignore"):  # they would speak of a solver nobody chose
        truth, steps = solve(accurate, record), _FEWEST_STEPS
        if concrete_or_none(truth.status.ok) is None:
            raise ValueError(
                "Under `jit` or `vmap`, FixedPoint cannot choose a grid for GradientFlow: solve "
                "once outside them, and pass the `flow_steps` of `solution.settings['solver']`"
            )
        if not truth.status:
            raise ValueError(f"FixedPoint cannot choose `flow_steps`. {truth.status.message}")
        allowed = (flow.rtol or _TOLERANCE) * (float(jnp.mean(truth.targets**2)) ** 0.5 or 1)
        while steps <= flow.max_steps:
            found = solve(*_on_grid(flow, record, phases, steps))
            squares = jnp.mean((found.outputs - truth.outputs) ** 2, axis=(1, 2))
            error = float(squares.max()) ** 0.5 if found.status else math.inf
            if error <= allowed:
                return steps
            steps = 8 * math.ceil(steps * min(_MARGIN * (error / allowed) ** 0.5, 4) / 8)
    raise ValueError(
        f"FixedPoint needs more than `max_steps`={flow.max_steps} steps in a phase of this "
        "GradientFlow: raise that or `rtol`, or use Causal"
    )

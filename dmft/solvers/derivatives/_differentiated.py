"""The memory that a solve needs only when it is differentiated.

The check is the derivative rule of a function that does nothing else. It stands outside the
compiled core, which is traced only once for each shape.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import JaxprTracer
from jaxtyping import Array, PyTree

from ..._arrays import is_eager
from ...problem._assembly import assemble
from ...problem._problem import Problem
from ...problem._training import GradientFlow
from ...training._course import course_of
from ...training._driver import begin
from ...training._record import Record, Timeline
from .._budget import integrator_copies, memories, refuse_if_too_large
from .._compiled import bounded_jit
from .._solver import in_cheapest_space
from .._stages import Settings, draw
from ._policy import Differences, Policy


def is_reversed(tangents: PyTree) -> bool:
    """Reverse mode only records what is done to the tangents, to run it backwards later."""
    return any(isinstance(leaf, JaxprTracer) for leaf in jax.tree.leaves(tangents))


def when_differentiated(
    settings: Settings, record: Record, timeline: Timeline, policy: Policy | None, size: float
) -> None:
    """Refuse a gradient that cannot fit. `size` is the solve's."""

    def check(direction: PyTree) -> None:
        if policy and all(isinstance(way, Differences) for way in policy.routes(direction)):
            return
        if is_reversed(direction):
            shorter = (
                "`reverse_only=True` with a low `max_steps`" if timeline.flow else "fewer steps"
            )
            refuse_if_too_large(
                gradient_bytes(shapes, record, timeline, size),
                "That is with its gradient, which keeps many states of the network. Use fewer "
                f"`samples`, {shorter}, or `jax.jvp`.",
            )

    if not is_eager(settings):
        shapes = eqx.filter_eval_shape(lambda: settings)
        _checked(eqx.filter(settings, eqx.is_inexact_array), check=check)


def gradient_bytes(settings: Settings, record: Record, timeline: Timeline, size: float) -> float:
    problem, state = eqx.filter_eval_shape(_first_state, settings, record, timeline)
    kept = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    course = course_of(timeline, is_differentiable=True)
    chunks, longest, group = course.chunks, course.longest, course.group or 1
    solver = settings[3]
    # Every replica keeps its checkpoints. Only those at work hold the steps between two of them.
    checkpoints = len(chunks.phase) / group * solver._replicas / memories()
    between: float = 2 * longest * group
    if isinstance(training := settings[2], GradientFlow):
        between += integrator_copies(training, group)
    return 2 * size + kept * (checkpoints + between * solver._at_once(problem, record))


@bounded_jit  # for its cache of traces
def _first_state(settings: Settings, record: Record, timeline: Timeline) -> tuple[Problem, PyTree]:
    network, tasks, training, solver, start = settings
    problem = assemble(solver._network(network), tasks, training, start)
    problem = in_cheapest_space(problem, solver._equations)
    design = solver._design(problem, record, jax.random.key(0))
    model = draw(solver, problem, design, record, jnp.zeros((), int))
    return problem, begin(model, record, course_of(timeline, is_differentiable=True)).state


@eqx.filter_custom_jvp
def _checked(settings: PyTree, *, check: Callable[[PyTree], None]) -> Array:
    return jnp.zeros(())


@_checked.def_jvp
def _checked_jvp(
    primals: PyTree, tangents: PyTree, *, check: Callable[[PyTree], None]
) -> tuple[Array, None]:
    check(tangents[0])
    return jnp.zeros(()), None

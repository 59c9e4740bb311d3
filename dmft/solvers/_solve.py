"""The one entry point. Its compiled core has no callbacks: a thin wrapper checks and raises."""

import warnings
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from ..problem._arrays import known, precision, unreachable
from ..problem._networks import MLP
from ..problem._problem import assemble, check
from ..problem._status import Code, SolveError, Status
from ..problem._tasks import Task
from ..problem._training import GradientFlow, Training
from ._budget import record_bytes, refuse_if_too_large
from ._causal import Causal
from ._kinks import Settings, through_kinks
from ._measure import measure
from ._model import Solver, as_key
from ._record import Record, Timeline, timeline
from ._solution import Solution


def solve(
    network: MLP,
    tasks: Task | Sequence[Task],
    training: Training,
    solver: Solver | None = None,
    *,
    record: Record = Record(),  # noqa: B008 (it is immutable)
    key: PRNGKeyArray | int | None = None,
    throw: bool = True,
) -> Solution:
    """Train `network` on `tasks`, one phase after another.

    It works under `jit`, `vmap`, `grad` and `jvp`.

    Args:
        solver: `Causal()` by default, or `FixedPoint`, `Exact` or `FiniteWidth`.
        record: what to keep, and when.
        key: a JAX key or an integer seed. By default a fixed one.
        throw: whether a failure raises `SolveError`. If not, it is in `Solution.status`, and the
            records from the failure on are NaN.
    """
    tasks = check(network, tasks, training)
    solver = Causal() if solver is None else solver
    if not isinstance(solver, Solver):
        raise TypeError(f"`solver` must be a solver such as dmft.Causal(), not {solver!r}")
    if not isinstance(record, Record):
        raise TypeError(f"`record` must be a dmft.Record, not {type(record).__name__}")
    if isinstance(training, GradientFlow) and (training.rtol or 1) < 4 * precision():
        raise unreachable("rtol", training.rtol, 4 * precision())
    key = as_key(key)
    shapes = eqx.filter_eval_shape(_assemble, network, tasks, training)
    marks = timeline(record, training, shapes.num_phases)

    while True:
        notes = solver._check(shapes, record)
        records = record_bytes(shapes, record, marks, getattr(solver, "replicas", 1))
        refuse_if_too_large(solver._bytes(shapes, record), records, solver._advice(shapes, record))
        solution = _solve((network, tasks, training, solver), record, marks, notes, key)
        larger = solver._enlarged(shapes)
        if larger is None or not _is(solution.status, Code.RANK_EXHAUSTED):
            break
        solver = larger
    for text in notes:
        warnings.warn(text, stacklevel=2)
    return _raise_on_failure(solution) if throw else solution


_assemble = eqx.filter_jit(assemble)  # for its cache of traces


@eqx.filter_jit
def _solve(
    settings: Settings, record: Record, marks: Timeline, notes: tuple[str, ...], key: PRNGKeyArray
) -> Solution:
    def core(settings: Settings, key: PRNGKeyArray) -> Solution:
        network, tasks, training, solver = settings
        problem = assemble(network, tasks, training)
        return measure(solver._run(problem, record, marks, key), problem, solver, marks, notes)

    if settings[0].activation.kinked and not settings[3]._exact:
        return through_kinks(settings, key, core=core)
    return core(settings, key)


def _is(status: Status, code: Code) -> bool:
    seen = known(status.code)
    return seen is not None and bool(seen == code)


def _raise_on_failure(solution: Solution) -> Solution:
    status = jax.lax.stop_gradient(solution.status)
    if known(status.code) is not None:
        _raise(status)
        return solution
    # The check yields a factor of 1, so that neither a value nor a derivative can skip it.
    one = jnp.ones(())
    factor = jax.lax.cond(
        status.ok,
        lambda: one,
        lambda: jax.pure_callback(_raise, one, status, vmap_method="broadcast_all"),
    )
    return jax.tree.map(lambda x: x * factor if eqx.is_inexact_array(x) else x, solution)


def _raise(status: Status) -> np.ndarray:
    if not np.all(np.asarray(status.code) == Code.SUCCESS):
        raise SolveError(status.message)
    return np.ones_like(status.stable_rate)

"""Derivatives of training through a kinked activation such as ReLU.

A neuron's update holds φ′, a step. Autodiff takes the step's derivative as 0, although its average
over neurons moves, and so it is wrong by a factor or in sign however many samples there are.
Here the value stays that of the true activation, and the derivative is replaced, in one of the ways
of `_policy`.

Max-pooling has such a step where the largest position changes, and Adam's first steps follow the
gradient's sign. So both are differenced too.
"""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree

from ..._arrays import on_cpu
from ..._loops import batched_with
from ...equations._lazy import typical_field
from ...networks._network import Stack
from ...problem._status import Code, code_if, note
from ...results._solution import Solution
from ...training._record import Record, Timeline
from .._budget import available_bytes
from .._sharding import is_spread
from .._stages import Settings
from ._both_modes import tangent_by_differences
from ._crossings import CrossingCausal
from ._differences import Neighbours
from ._differentiated import is_reversed
from ._policy import Crossings, Derivative, Differences, Policy, Smoothing, can_smooth

_STEP = 0.08  # relative: wide enough that many neurons cross their kink
_SMOOTH_STEP = 0.02
_MOST_AT_ONCE = 64


class KinkedSolve(eqx.Module):
    """A solve with a derivative rule of its own.

    The rule stands outside the compiled core, so that it can raise like any Python function.

    Attributes:
        core: the compiled solve. Given a way, it solves that way's `stand_in`.
        work, size: one solve's multiply-adds and bytes.
    """

    core: Callable[[Settings, Record, Timeline, Derivative | None, PRNGKeyArray], Solution]
    record: Record
    timeline: Timeline
    policy: Policy
    work: float
    size: float
    throw: bool

    def __call__(self, settings: Settings, key: PRNGKeyArray) -> Solution:
        return _solve(settings, key, self)

    def refuse_if_costly(self, differences: int) -> None:
        self.policy.refuse_if_costly(differences, self.work)

    def at_once(self) -> int | None:
        """A CPU is fastest with one population in cache; an accelerator takes what fits."""
        if on_cpu() or is_spread():
            return None
        return max(1, min(_MOST_AT_ONCE, int(available_bytes() / (4 * self.size))))


@eqx.filter_custom_jvp
def _solve(settings: Settings, key: PRNGKeyArray, solve: KinkedSolve) -> Solution:
    solution = solve.core(settings, solve.record, solve.timeline, None, key)
    return batched_with((settings, key), solution)


@_solve.def_jvp
def _jvp(primals: PyTree, tangents: PyTree) -> tuple[Solution, Solution | None]:
    settings, key, solve = primals
    routes = solve.policy.routes(tangents[0])
    differenced = {way: along for way, along in routes.items() if isinstance(way, Differences)}
    if is_reversed(
        [*differenced.values()]
    ):  # the backward pass would refuse too, but after a solve
        solve.refuse_if_costly(sum(x.size for x in jax.tree.leaves([*differenced.values()])))

    solution, parts, ok = None, [], jnp.array(True)
    for way, along in routes.items():
        if way not in differenced:
            part, found = _by_autodiff(way, solve, settings, along, key)
            parts.append(part)
            ok &= found.status.ok
            if isinstance(way, Crossings):  # its values are the true ones, which saves a solve
                solution = batched_with((settings, key), found)
    solution = solve(settings, key) if solution is None else solution
    for way, along in differenced.items():
        share = way.step or (_STEP if settings[0]._is_kinked else _SMOOTH_STEP)
        around = Neighbours(
            solve,
            *_split(settings, along),
            key,
            solution,
            share=share,
            is_boosted=way.step is None,
            phases=len(solve.timeline.marks),
            at_once=solve.at_once(),
            throw=solve.throw,
            refuse=solve.refuse_if_costly,
        )
        parts.append(tangent_by_differences(around, along))
    tangent = jax.tree.map(lambda *terms: sum(terms[1:], terms[0]), *parts) if parts else None
    status = note(solution.status, code_if(~ok, Code.NO_DERIVATIVE))
    return dataclasses.replace(solution, status=status), tangent


def _split(settings: Settings, along: PyTree) -> tuple[PyTree, PyTree]:
    """Return the settings that have a tangent, and the others."""

    def side(keep: bool) -> PyTree:
        return jax.tree.map(
            lambda x, t: x if (t is not None) == keep else None,
            settings,
            along,
            is_leaf=lambda x: x is None,
        )

    return jax.tree.map(jnp.asarray, side(True)), side(False)  # one may be a Python number


def _by_autodiff(
    way: Derivative, solve: KinkedSolve, settings: Settings, along: PyTree, key: PRNGKeyArray
) -> tuple[Solution, Solution]:
    """Return the tangent, and the solution of the dynamics that were differentiated."""
    varied, rest = _split(settings, along)

    def floats(varied: PyTree) -> tuple[Solution, Solution]:
        found = solve.core(eqx.combine(varied, rest), solve.record, solve.timeline, way, key)
        return eqx.filter(found, eqx.is_inexact_array), found

    return jax.jvp(floats, (varied,), (along,), has_aux=True)[1:]


def stand_in(settings: Settings, way: Derivative | None) -> Settings:
    """Return the settings whose plain autodiff is this way's derivative."""
    network, tasks, training, solver, start = settings
    if isinstance(way, Crossings):
        solver = CrossingCausal(**vars(solver))
    elif isinstance(way, Smoothing) and not can_smooth(network, solver):
        raise ValueError(
            "Through max-pooling, the limit can be differentiated only by differences: leave out "
            '`derivative=`, or use `pooling="average"`'
        )
    elif isinstance(way, Smoothing) and isinstance(network, Stack) and network.activation.kinked:
        x = jnp.concatenate([task.x.ravel() for task in tasks])
        activation = network.activation.smoothed(way.width * typical_field(network, x))
        network = eqx.tree_at(lambda n: n.activation, network, activation)
    return network, tasks, training, solver, start

"""Derivatives of training through a kinked activation such as ReLU.

A neuron's update holds φ′, a step. Autodiff takes the step's derivative as 0, although its average
over neurons moves, and so it is wrong by a factor or in sign however many samples there are.
Here the value stays that of the true activation, and the derivative is replaced, in one of the ways
of `_derivatives`.

Max-pooling has such a step where the largest position changes, and Adam's first steps follow the
gradient's sign. So both are differenced too.
"""

import dataclasses
import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..equations._lazy import typical_field
from ..problem._arrays import contract, divide
from ..problem._status import Code, code_if, note
from ..results._solution import Solution
from ._derivatives import Crossings, Derivative, Differences, Policy, Smoothing, is_input
from ._stages import Settings
from .causal._crossings import CrossingCausal

Core = Callable[[Settings, PRNGKeyArray], Solution]

_STEP = 0.08  # relative: wide enough that many neurons cross their kink
_SMOOTH_STEP = 0.02
_STEP_FROM_ZERO = 0.01
# Settings of a running mean, whose time scale is 1 / (1 − value).
_DECAYS = (".momentum", "['momentum']", "['decay']", "['b1']", "['b2']")


@eqx.filter_custom_jvp
def through_kinks(settings: Settings, key: PRNGKeyArray, *, core: Core, policy: Policy) -> Solution:
    return core(settings, key)


@through_kinks.def_jvp
def _jvp(
    primals: PyTree, tangents: PyTree, *, core: Core, policy: Policy
) -> tuple[Solution, Solution | None]:
    (settings, key), again = primals, functools.partial(through_kinks, core=core, policy=policy)
    solution, parts, ok = None, [], jnp.array(True)
    for way, along in policy.routes(tangents[0]).items():
        chosen = jax.tree.map(lambda x: x is not None, along, is_leaf=lambda x: x is None)
        given = *_split(settings, chosen), along, key
        if isinstance(way, Differences):
            part, fine = _by_differences(way, again, *given)
        else:
            part, found = _by_autodiff(way, core, *given)
            fine = found.status.ok
            if isinstance(way, Crossings):  # its values are the true ones, which saves a solve
                solution = found
        parts.append(part)
        ok &= fine
    solution = again(settings, key) if solution is None else solution
    tangent = jax.tree.map(lambda *terms: sum(terms[1:], terms[0]), *parts) if parts else None
    status = note(solution.status, code_if(~ok, Code.NO_DERIVATIVE))
    return dataclasses.replace(solution, status=status), tangent


def _split(settings: Settings, chosen: PyTree) -> tuple[PyTree, PyTree]:
    def side(keep: bool) -> PyTree:
        return jax.tree.map(
            lambda x, c: x if c == keep else None, settings, chosen, is_leaf=lambda x: x is None
        )

    return side(True), side(False)


def _floats(solution: Solution) -> tuple[Solution, Array]:
    return eqx.filter(solution, eqx.is_inexact_array), solution.status.ok


def _by_differences(
    way: Differences, core: Core, varied: PyTree, rest: PyTree, along: PyTree, key: PRNGKeyArray
) -> tuple[Solution, Array]:
    point, unravel = ravel_pytree(varied)
    # A scale enters by its square, so at 0 its derivative is 0. The richness enters by its size,
    # since neurons stick at a kink whichever way they move, so its derivative at 0 is one-sided.
    even = jax.tree.map_with_path(
        lambda path, leaf: jnp.full(
            leaf.shape, float(path[0].idx == 0 and len(path) == 2 and path[1].name != "richness")
        ),
        varied,
    )
    share = way.step or (_STEP if rest[0]._is_kinked else _SMOOTH_STEP)
    step = jax.lax.stop_gradient(share * ravel_pytree(jax.tree.map_with_path(_size, varied))[0])
    up = jnp.where(point == 0, _STEP_FROM_ZERO * (1 - ravel_pytree(even)[0]), step)
    count = len(point)

    def moved(number: Array) -> tuple[Solution, Array]:
        entry = number % count
        move = jnp.where(number < count, up[entry], -step[entry])
        return _floats(core(eqx.combine(unravel(point.at[entry].add(move)), rest), key))

    solutions, ok = jax.lax.map(moved, jnp.arange(2 * count))
    rates = divide(ravel_pytree(along)[0], up + step)

    def slope(values: Array) -> Array:
        return contract("k,k...->...", rates, values[:count] - values[count:])

    return jax.tree.map(slope, solutions), ok.all()


def _size(path: tuple, value: Array) -> Array:
    """Return what a difference's step is relative to."""
    if is_input(path):  # a step in proportion to a faint pixel would carry no neuron across
        return jnp.full_like(value, jnp.sqrt(jnp.mean(value**2)))
    is_decay = jax.tree_util.keystr(path).endswith(_DECAYS)
    return jnp.where(is_decay & (value > 0.5) & (value < 1), 1 - value, jnp.abs(value))


def _by_autodiff(
    way: Derivative, core: Core, varied: PyTree, rest: PyTree, along: PyTree, key: PRNGKeyArray
) -> tuple[Solution, Solution]:
    """Return the tangent, and the solution of the dynamics that were differentiated."""
    if rest[0]._is_max_pooled and rest[3]._pooled:
        raise ValueError(
            "Through max-pooling, the limit can be differentiated only by differences: pass "
            '`derivative=dmft.Differences()`, or use `pooling="average"`'
        )

    def stand_in(varied: PyTree) -> tuple[Solution, Solution]:
        network, tasks, training, solver, start = eqx.combine(varied, rest)
        if not isinstance(way, Smoothing):
            solver = CrossingCausal(**vars(solver))
        elif network.activation.kinked:
            x = jnp.concatenate([task.x.ravel() for task in tasks])
            activation = network.activation.smoothed(way.width * typical_field(network, x))
            network = eqx.tree_at(lambda n: n.activation, network, activation)
        found = core((network, tasks, training, solver, start), key)
        return _floats(found)[0], found

    return jax.jvp(stand_in, (varied,), (along,), has_aux=True)[1:]

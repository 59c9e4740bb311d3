"""Derivatives of training through a kinked activation such as ReLU.

A neuron's update holds φ′, a step. Autodiff takes the step's derivative as 0, although its average
over neurons moves, and so it is wrong by a factor or in sign however many samples there are.
Here the value stays that of the true activation, and the derivative is replaced:

- in a scalar setting, by a central difference of the true dynamics on the same draws;
- in an array, by the derivative of the dynamics of a smoothed activation.

Max-pooling has such a step where the largest position changes, and Adam's first steps follow the
gradient's sign. So both are differenced too.
"""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..equations._lazy import typical_field
from ..problem._arrays import contract, divide
from ..problem._networks import Network
from ..problem._status import Code, code_if, note
from ..problem._training import Training
from ..results._solution import Solution
from ..rules._mup import MuP
from ._stages import Settings

Core = Callable[[Settings, PRNGKeyArray], Solution]

STEP = 0.08  # relative: wide enough that many neurons cross their kink
_SMOOTH_STEP = 0.02
_STEP_FROM_ZERO = 0.01
# Settings of a running mean, whose time scale is 1 / (1 − value).
_DECAYS = (".momentum", "['momentum']", "['decay']", "['b1']", "['b2']")
_FEW = 4  # an array of so few entries, such as one rate per phase, counts as scalars
_SMOOTHING = 0.2  # of the initial RMS field


def is_differenced(network: Network, training: Training) -> bool:
    return network._is_kinked or isinstance(getattr(training, "optimizer", None), MuP)


@eqx.filter_custom_jvp
def through_kinks(settings: Settings, key: PRNGKeyArray, *, core: Core) -> Solution:
    return core(settings, key)


@through_kinks.def_jvp
def _jvp(primals: PyTree, tangents: PyTree, *, core: Core) -> tuple[Solution, Solution | None]:
    (settings, key), direction = primals, tangents[0]
    solution = through_kinks(settings, key, core=core)
    scalars, arrays = eqx.partition(direction, lambda leaf: leaf.size <= _FEW)
    parts, ok = [], jnp.array(True)
    for along, differentiate in ((scalars, _by_differences), (arrays, _by_smoothing)):
        if jax.tree.leaves(along):
            chosen = jax.tree.map(lambda x: x is not None, along, is_leaf=lambda x: x is None)
            varied, rest = _split(settings, chosen)
            part, fine = differentiate(core, varied, rest, along, key)
            parts.append(part)
            ok &= fine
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
    core: Core, varied: PyTree, rest: PyTree, along: PyTree, key: PRNGKeyArray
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
    share = STEP if rest[0]._is_kinked else _SMOOTH_STEP
    step = jax.lax.stop_gradient(share * ravel_pytree(jax.tree.map_with_path(_size, varied))[0])
    up = jnp.where(point == 0, _STEP_FROM_ZERO * (1 - ravel_pytree(even)[0]), step)
    points = point + jnp.concatenate([jnp.diag(up), -jnp.diag(step)])
    solutions, ok = jax.lax.map(
        lambda p: _floats(through_kinks(eqx.combine(unravel(p), rest), key, core=core)), points
    )
    rates = divide(ravel_pytree(along)[0], up + step)

    def slope(values: Array) -> Array:
        return contract("k,k...->...", rates, values[: len(point)] - values[len(point) :])

    return jax.tree.map(slope, solutions), ok.all()


def _size(path: tuple[object, ...], value: Array) -> Array:
    """Return what a difference's step is relative to."""
    is_decay = jax.tree_util.keystr(path).endswith(_DECAYS)
    return jnp.where(is_decay & (value > 0.5) & (value < 1), 1 - value, jnp.abs(value))


def _by_smoothing(
    core: Core, varied: PyTree, rest: PyTree, along: PyTree, key: PRNGKeyArray
) -> tuple[Solution, Array]:
    if rest[0]._is_max_pooled and rest[3]._pooled:
        raise ValueError(
            "Through max-pooling, the limit can be differentiated only in settings of at most "
            f'{_FEW} numbers each, and not through `start`: use `pooling="average"`'
        )

    def smoothed(varied: PyTree) -> tuple[Solution, Array]:
        network, tasks, *others = eqx.combine(varied, rest)
        if network.activation.kinked:
            x = jnp.concatenate([task.x.ravel() for task in tasks])
            activation = network.activation.smoothed(_SMOOTHING * typical_field(network, x))
            network = eqx.tree_at(lambda n: n.activation, network, activation)
        return _floats(core((network, tasks, *others), key))

    return jax.jvp(smoothed, (varied,), (along,), has_aux=True)[1:]

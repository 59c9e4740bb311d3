"""Online SGD on real weights, by autodiff."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from ..._arrays import Numbers, as_int, contract, root
from ...solvers.population._sampling import normal
from .._time import Times, as_times, replicated, stepped
from ._averages import activate
from ._curves import UNSTABLE, Curve, checked, observed
from ._equations import Folding, errors
from ._setting import Machine, joint

_TEST_EXAMPLES = 4096


def simulate(
    Q: Numbers,
    R: Numbers,
    T: Numbers,
    learning_rate: ArrayLike,
    times: Numbers,
    *,
    dimension: int = 2000,
    replicas: int = 8,
    key: PRNGKeyArray | int | None = None,
    **setting: Any,
) -> Curve:
    """Train real students that start at Q and R, to check `learning_curve`.

    On a hidden manifold, the error and the overlaps are measured on fresh examples.

    Args:
        Q: the student's overlaps with itself, [K, K].
        R: its overlaps with the teacher, [K, M].
        T: the teacher's overlaps with itself, [M, M].
        learning_rate: η.
        times: when to record.
        dimension: N, the number of inputs.
        replicas: independent runs, whose scatter gives the error bars.
        key: a JAX key or an integer seed.
        setting: the arguments of `Setting`.

    Returns:
        The same curve, as Estimates.
    """
    machine, times = checked(Q, R, T, learning_rate, setting), as_times(times)
    fields, ratio = len(machine.Q) + len(machine.T), machine.setting.latent_ratio
    size = as_int(dimension, "dimension", minimum=fields)
    latent = (
        size
        if ratio is None
        else as_int(round(float(ratio) * size), "latent_ratio × dimension", minimum=fields)
    )
    run = eqx.Partial(_run, machine, times, size, latent)
    return Curve(times, *replicated(run, replicas, key, UNSTABLE))


def _with_overlaps(c: Array, size: int, key: PRNGKeyArray) -> Array:
    """Random rows whose products over `size` are exactly c."""
    values, vectors = jnp.linalg.eigh(c)
    basis = jnp.linalg.qr(normal(key, size, len(c)))[0]
    return contract("ia,na->in", vectors * root(values), basis) * size**0.5


@eqx.filter_jit
def _run(machine: Machine, times: Times, size: int, latent: int, key: PRNGKeyArray) -> Any:
    setting, units, keys = machine.setting, len(machine.Q), jax.random.split(key, 5)
    if setting.latent_ratio is None:
        drawn = _with_overlaps(joint(machine.Q, machine.R, machine.T), size, keys[0])
        (w, teacher), features = jnp.split(drawn, [units]), None
    else:
        free, a = Folding.of(machine).split(machine)
        teacher = _with_overlaps(machine.T, latent, keys[0])
        features = normal(keys[1], latent, size) * latent**-0.5
        w = _with_overlaps(free, size, keys[2]) + contract("im,md,dn->in", a, teacher, features)

    def fields(w: Array, z: Array) -> tuple[Array, Array]:
        x = z if features is None else setting.fold(contract("ed,dn->en", z, features))
        return contract("en,in->ei", x, w) * size**-0.5, contract(
            "ed,md->em", z, teacher
        ) * latent**-0.5

    def mistakes(own: Array, theirs: Array, v: Array, u: Array) -> Array:
        """[example, worker]."""
        student = contract("ei,wi->ew", activate(setting.activation, own), machine.members * v)
        return contract("em,m->e", activate(setting.activation, theirs), u)[:, None] - student

    def step(state: tuple[Array, Array], number: Array) -> tuple[Array, Array]:
        task = 0 if setting.switches is None else jnp.sum(number >= setting.switches * size)
        drawn = normal(jax.random.fold_in(keys[3], number), setting._workers, latent + 1)

        def loss(w: Array, heads: Array) -> Array:
            each = mistakes(*fields(w, drawn[:, 1:]), heads[task], machine.teacher_heads[task])
            return jnp.sum((jnp.diag(each) + setting.noise * drawn[:, 0]) ** 2) / 2

        (w, heads), slopes = state, jax.grad(loss, (0, 1))(*state)
        shrunk = contract("ik,kn->in", machine.leak, w) + setting.weight_decay * w
        moved = setting.head_rate * slopes[1] + contract("ik,tk->ti", machine.leak, heads)
        return w - machine.rate * slopes[0] - shrunk / size, heads - moved / size

    def observe(state: tuple[Array, Array]) -> Any:
        w, heads = state
        if features is None:
            Q, R = (contract("in,kn->ik", w, other) / size for other in (w, teacher))
            return observed(machine, Q, R, heads, errors(machine, joint(Q, R, machine.T), heads))
        own, theirs = fields(w, normal(keys[4], _TEST_EXAMPLES, latent))
        Q, R = (contract("ei,ek->ik", own, other) / _TEST_EXAMPLES for other in (own, theirs))
        each = jax.vmap(mistakes, (None, None, 0, 0))(own, theirs, heads, machine.teacher_heads)
        return observed(machine, Q, R, heads, jnp.mean(each**2, axis=1) / 2)

    return stepped(step, observe, (w, machine.heads), times * size)

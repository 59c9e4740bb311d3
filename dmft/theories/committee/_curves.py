"""Learning curves from the equations."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from ..._arrays import Numbers, concrete_or_none, contract, covariance, divide, real, root
from .._time import Times, as_times, integrate, required
from ._equations import Folding, Gaussian, Manifold, errors
from ._setting import Machine, joint, machine
from ._stability import stable_rate

UNSTABLE = "The `learning_rate` is unstable: the student's weights grow without bound. Lower it."


class Curve(eqx.Module):
    """From `simulate`, every field but `times` is an Estimate.

    Attributes:
        error: ½ E[(student − teacher)²], [time]; then [task] with `switches`, and [worker] with a
            `laplacian`.
        Q, R: the raw overlaps, [time, K, K] and [time, K, M].
        cosines: R over the lengths of its two weight vectors.
        heads: [time, K], or [time, task, K] with `switches`.
    """

    times: Times
    error: Any
    Q: Any
    R: Any
    cosines: Any
    heads: Any


def observed(machine: Machine, Q: Array, R: Array, heads: Array, error: Array) -> tuple[Array, ...]:
    """A Curve's fields at one time, from `error` [task, worker]."""
    error = error[:, 0] if machine.setting.laplacian is None else error
    error, heads = (error[0], heads[0]) if machine.setting.switches is None else (error, heads)
    return error, Q, R, divide(R, root(jnp.outer(jnp.diag(Q), jnp.diag(machine.T)))), heads


def checked(Q: Numbers, R: Numbers, T: Numbers, rate: Numbers, options: dict[str, Any]) -> Machine:
    found = machine(Q, R, T, rate, options)
    if found.setting.latent_ratio is not None:
        covariance(
            Folding.of(found).split(found)[0], "Q, less what R takes of it on this manifold,"
        )
    return found


def learning_curve(
    Q: Numbers,
    R: Numbers,
    T: Numbers,
    learning_rate: ArrayLike,
    times: Numbers,
    *,
    throw: bool = True,
    **setting: Any,
) -> Curve:
    """Solve the equations from the overlaps Q [K, K], R [K, M] and T [M, M] at time 0.

    Args:
        Q: the student's overlaps with itself, [K, K].
        R: its overlaps with the teacher, [K, M].
        T: the teacher's overlaps with itself, [M, M].
        learning_rate: η.
        times: when to record.
        throw: whether an unstable rate raises `SolveError`. If not, the curve is NaN from where
            it overflowed, if it did.
        setting: the arguments of `Setting`.

    Returns:
        The error and the overlaps at each time.
    """
    found = checked(Q, R, T, learning_rate, setting)
    curve, ok = _solve(found, as_times(times))
    if not throw:
        return curve
    if set(setting) <= {"activation", "noise"} and _matched(found):
        limit = stable_rate(found.T)
        seen = concrete_or_none(limit)
        bound = "`largest_stable_rate`" if seen is None else f"{seen:.4g}"
        message = (
            f"The `learning_rate` is unstable: above {bound} the student cannot settle on the "
            "teacher. Lower it, or pass `throw=False` to see what it does instead."
        )
        curve = required(curve, ~(found.rate > limit), message)
    return required(curve, ok, UNSTABLE)


def _matched(machine: Machine) -> bool:
    return machine.setting.activation == "erf" and machine.Q.shape == machine.T.shape


@eqx.filter_jit
def _solve(machine: Machine, times: Times) -> tuple[Curve, Bool[Array, ""]]:
    setting = machine.setting
    start = (Gaussian if setting.latent_ratio is None else Manifold).start(machine)
    switches = (
        jnp.zeros(0) if setting.switches is None else jnp.minimum(setting.switches, times[-1])
    )
    edges = jnp.concatenate([jnp.zeros(1), switches, times[-1:]])

    def train(state: PyTree, task: Array) -> tuple[Any, Any]:
        own = jnp.append(times, edges[task + 1]) - edges[task]
        own = jnp.where(own > own[-1], own[-1], jnp.where(own < 0, 0, own))
        path, ok = integrate(lambda state: state.velocity(machine, task), state, own)
        return jax.tree.map(lambda y: y[-1], path), (path, ok)

    paths, ok = jax.lax.scan(train, start, jnp.arange(setting._tasks))[1]
    which = jnp.sum(times[:, None] > switches, axis=1), jnp.arange(len(times))

    def observe(state: PyTree) -> tuple[Array, ...]:
        Q, R = state.overlaps(machine)
        error = errors(machine, joint(Q, R, machine.T), state.heads)
        return observed(machine, Q, R, state.heads, error)

    curve = Curve(times, *jax.vmap(observe)(jax.tree.map(lambda y: y[which], paths)))
    # A saturating unit never overflows: it shows by huge weights that have learned nothing.
    huge = curve.Q[-1].max() > 30 * jnp.maximum(1, joint(machine.Q, machine.R, machine.T).max())
    return curve, ok.all() & ~(huge & jnp.all(curve.error[-1] > observe(start)[0]))


def mix(Q: Numbers, R: Numbers, mixing: Numbers) -> tuple[Float[Array, "K K"], Float[Array, "K M"]]:
    """Apply one round of gossip, in which worker a takes Σ_b mixing[a, b] w_b.

    Args:
        Q: the student's overlaps with itself, [K, K].
        R: its overlaps with the teacher, [K, M].
        mixing: [worker, worker].

    Returns:
        The new Q and R.
    """
    Q, R, mixing = covariance(Q, "Q"), real(R, "R"), real(mixing, "mixing")
    if mixing.ndim != 2 or len(mixing) != mixing.shape[1] or len(Q) % len(mixing):
        raise ValueError(f"`mixing` must be square, and divide {len(Q)} units: not {mixing.shape}")
    each = jnp.kron(mixing, jnp.eye(len(Q) // len(mixing)))
    return contract("ia,ab,kb->ik", each, Q, each), contract("ia,an->in", each, R)

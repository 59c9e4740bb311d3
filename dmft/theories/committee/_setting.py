"""Everything about a committee machine but its overlaps, its rate and its times."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ..._arrays import Numbers, Scalar, concrete_or_none, covariance, real, scalar, unknown_name
from ...networks._activations import Activation, as_activation
from ._averages import SCALES


def _optional(value: Any, name: str, minimum: float | None = None) -> Array | None:
    return None if value is None else real(value, name, minimum=minimum)


class Setting(eqx.Module):
    """The keyword arguments of `learning_curve` and `simulate`.

    Args:
        activation: "erf", which here is erf(x/√2) as in the literature; "relu"; or "linear".
        heads, teacher_heads: v [K] and u [M], by default 1. With `switches`, a row for each task.
        head_rate: v trains at this rate over N, while w trains at `learning_rate` over √N.
        noise: the standard deviation of the labels' noise. `error` leaves it out.
        weight_decay: each step shrinks w by this fraction over N.
        switches: the times at which the next task begins. Each trains w and its own head. Stack
            all the teachers in T, and give a task's row of `teacher_heads` 0 on the others' units.
        laplacian: [worker, worker], times the rate of gossip. Stack all the workers' units in Q.
            Each worker has its own examples, and its weights and heads move by −laplacian · them.
        latent_ratio: D/N, for inputs on a hidden manifold, x = fold(F z / √D) with Gaussian F and
            z. The teacher then sees z, and Q, R and T are the covariances of the fields.
        fold: an odd function. By default the sign.
    """

    activation: str = eqx.field(static=True)
    heads: Array | None
    teacher_heads: Array | None
    head_rate: Scalar
    noise: Scalar
    weight_decay: Scalar
    switches: Float[Array, " switch"] | None
    laplacian: Float[Array, "worker worker"] | None
    latent_ratio: Scalar | None
    fold: Callable[[Array], Array] | Activation

    def __init__(
        self,
        *,
        activation: str = "erf",
        heads: Any = None,
        teacher_heads: Any = None,
        head_rate: ArrayLike = 0.0,
        noise: ArrayLike = 0.0,
        weight_decay: ArrayLike = 0.0,
        switches: Any = None,
        laplacian: Any = None,
        latent_ratio: ArrayLike | None = None,
        fold: str | Callable[[Array], Array] = jnp.sign,
    ):
        if activation not in SCALES:
            raise unknown_name("activation", activation, SCALES)
        self.activation = activation
        self.heads = _optional(heads, "heads")
        self.teacher_heads = _optional(teacher_heads, "teacher_heads")
        self.head_rate, self.noise = scalar(head_rate, "head_rate"), scalar(noise, "noise")
        self.weight_decay = scalar(weight_decay, "weight_decay")
        self.switches = (
            None if switches is None else real(switches, "switches", minimum=0.0).ravel()
        )
        if self.switches is not None and concrete_or_none(jnp.any(jnp.diff(self.switches) < 0)):
            raise ValueError(f"`switches` must be in order, not {switches}")
        self.laplacian = _optional(laplacian, "laplacian")
        if self.laplacian is not None:
            _check_laplacian(self.laplacian)
        self.latent_ratio = (
            None if latent_ratio is None else scalar(latent_ratio, "latent_ratio", minimum=1e-6)
        )
        self.fold = as_activation(fold) if isinstance(fold, str) else fold
        probe = np.linspace(0.1, 3, 7)
        if concrete_or_none(
            jnp.any(abs(self.fold(jnp.asarray(probe)) + self.fold(jnp.asarray(-probe))) > 1e-4)
        ):
            raise ValueError("`fold` must be odd, so that the inputs have mean 0")

    @property
    def _workers(self) -> int:
        return 1 if self.laplacian is None else len(self.laplacian)

    @property
    def _tasks(self) -> int:
        return 1 if self.switches is None else 1 + len(self.switches)


def _check_laplacian(matrix: Array) -> None:
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"`laplacian` must be [worker, worker], not shape {matrix.shape}")
    seen = concrete_or_none(matrix)
    if seen is not None and (abs(seen.sum(axis=1)) > 1e-4 * abs(seen).max()).any():
        raise ValueError("Each row of `laplacian` must sum to 0: it is the degrees less the links")


class Machine(eqx.Module):
    """A setting with its overlaps, and with all its heads written out."""

    Q: Float[Array, "student student"]
    R: Float[Array, "student teacher"]
    T: Float[Array, "teacher teacher"]
    heads: Float[Array, "task student"]
    teacher_heads: Float[Array, "task teacher"]
    rate: Scalar
    setting: Setting

    @property
    def members(self) -> Float[Array, "worker student"]:
        """1 where a unit is a worker's."""
        workers = self.setting._workers
        return jnp.repeat(jnp.eye(workers), len(self.Q) // workers, axis=1)

    @property
    def leak(self) -> Float[Array, "student student"]:
        """The gossip between units."""
        if self.setting.laplacian is None:
            return jnp.zeros_like(self.Q)
        return jnp.kron(self.setting.laplacian, jnp.eye(len(self.Q) // self.setting._workers))


def joint(Q: Array, R: Array, T: Array) -> Float[Array, "field field"]:
    return jnp.block([[Q, R], [R.T, T]])


def machine(Q: Numbers, R: Numbers, T: Numbers, rate: Numbers, options: dict[str, Any]) -> Machine:
    setting = Setting(**options)
    Q, R, T = (jnp.atleast_2d(real(x, name)) for x, name in zip((Q, R, T), "QRT", strict=True))
    Q, T = covariance(Q, "Q"), covariance(T, "T")
    if R.shape != (len(Q), len(T)):
        raise ValueError(f"`R` must be [student, teacher], {len(Q), len(T)}, not {R.shape}")
    covariance(joint(Q, R, T), "[[Q, R], [Rᵀ, T]]")
    if len(Q) % setting._workers:
        raise ValueError(f"`Q` has {len(Q)} units, which {setting._workers} workers cannot share")
    heads = []
    for name, units in (("heads", len(Q)), ("teacher_heads", len(T))):
        given, shape = getattr(setting, name), (setting._tasks, units)
        if given is not None and given.shape not in ((), (units,), shape):
            raise ValueError(f"`{name}` must have shape {shape[1:]} or {shape}, not {given.shape}")
        heads.append(jnp.broadcast_to(1.0 if given is None else given, shape).astype(float))
    return Machine(Q, R, T, heads[0], heads[1], scalar(rate, "learning_rate"), setting)

"""The loss of one example, and whether its prediction is right."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ._arrays import Scalar, unknown_name

LossFunction = Callable[[Float[Array, " output"], Float[Array, " output"]], Scalar]
Outputs = Float[Array, "*batch output"]
Head = Bool[Array, "*batch output"]

_NAMES = ("squared", "cross_entropy")


class Loss(eqx.Module):
    """ℓ(f, y) over the outputs in an example's head."""

    name: str = eqx.field(static=True)
    function: LossFunction | None = None

    def __call__(self, f: Outputs, y: Outputs, head: Head) -> Float[Array, "*batch"]:
        if self.name == "cross_entropy":
            log_total = jax.nn.logsumexp(f, axis=-1, keepdims=True, where=head)
            return jnp.sum(jnp.where(head, y * (log_total - f), 0), axis=-1)
        f = jnp.where(head, f, y)
        if self.function is None:
            return 0.5 * jnp.sum((y - f) ** 2, axis=-1)
        return jnp.vectorize(self._custom, signature="(c),(c)->()")(f, y)

    def _custom(self, f: Float[Array, " output"], y: Float[Array, " output"]) -> Scalar:
        assert self.function is not None
        value = jnp.asarray(self.function(f, y))
        if value.shape not in ((), f.shape):
            raise ValueError(
                "`loss` gets one example's outputs and targets, and must return one number "
                f"or one for each output, not shape {value.shape}"
            )
        return jnp.sum(value)


def as_loss(loss: str | LossFunction | Loss) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if callable(loss):
        return Loss("custom", loss)
    if loss not in _NAMES:
        raise unknown_name("loss", loss, _NAMES, ", or pass a function of (outputs, targets)")
    return Loss(loss)


def correct(
    f: Outputs, y: Outputs, head: Head, levels: Float[Array, " level"]
) -> Float[Array, "*batch"]:
    """1 where the largest output is the target's.

    A head of one output is right where no value in the sorted `levels` is nearer than its target:
    that is the sign for targets ±1, and rounding for a digit.
    """
    f, y = jax.lax.stop_gradient((f, y))
    best = [jnp.argmax(jnp.where(head, values, -jnp.inf), axis=-1) for values in (f, y)]
    value, target = (jnp.sum(jnp.where(head, values, 0), axis=-1) for values in (f, y))
    nearest = levels[jnp.searchsorted((levels[1:] + levels[:-1]) / 2, value)]
    right = jnp.where(head.sum(axis=-1) == 1, nearest == target, best[0] == best[1])
    return jnp.where(jnp.isfinite(value), right, jnp.nan).astype(f.dtype)

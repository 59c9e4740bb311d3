"""The loss of one example, and whether its prediction is right."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._arrays import Outputs, Scalar, unknown_name
from ._closures import with_closed_closures, with_traced_leaves

LossFunction = Callable[[Float[Array, " output"], Float[Array, " output"]], Scalar]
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
        try:
            value = jnp.asarray(with_closed_closures(self.function)(f, y))
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
            raise ValueError(
                "`loss` is traced by JAX, so write it with jax.numpy, and `jnp.where` for `if`"
            ) from error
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
        return Loss("custom", with_traced_leaves(loss))
    if loss not in _NAMES:
        raise unknown_name("loss", loss, _NAMES, ", or pass a function of (outputs, targets)")
    return Loss(loss)

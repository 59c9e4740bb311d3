"""The loss of one example, and whether its prediction is right."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from .._arrays import Outputs, Scalar, divide, unknown_name
from ._closures import with_closed_closures, with_traced_leaves
from ._labels import IGNORED

LossFunction = Callable[[Float[Array, " output"], Float[Array, " output"]], Scalar]
Head = Bool[Array, "*batch output"]

_NAMES = ("squared", "cross_entropy")


# PyTorch's losses that are a mean over outputs, of an output, its target and the loss's setting.
_MEANS: dict[str, Callable[[Array, Array, float], Array]] = dict(
    MSELoss=lambda f, y, _: (f - y) ** 2,
    L1Loss=lambda f, y, _: jnp.abs(f - y),
    HuberLoss=lambda f, y, delta: optax.huber_loss(f, y, delta=delta),
    SmoothL1Loss=lambda f, y, beta: optax.huber_loss(f, y, delta=beta) / beta,
    BCEWithLogitsLoss=lambda f, y, _: jax.nn.softplus(f) - y * f,
    BCELoss=lambda f, y, _: -y * _floored_log(f) - (1 - y) * _floored_log(1 - f),
)
_FUNCTIONS = dict(
    cross_entropy="CrossEntropyLoss",
    nll_loss="NLLLoss",
    mse_loss="MSELoss",
    l1_loss="L1Loss",
    huber_loss="HuberLoss",
    smooth_l1_loss="SmoothL1Loss",
    binary_cross_entropy_with_logits="BCEWithLogitsLoss",
    binary_cross_entropy="BCELoss",
)


def _floored_log(chance: Array) -> Array:
    return jnp.log(jnp.maximum(chance, 1e-12))


class Loss(eqx.Module):
    """ℓ(f, y) over the outputs in an example's head.

    Attributes:
        name: "squared", "cross_entropy" or "custom". Methods take it for the outputs' likelihood.
        form, setting: PyTorch's name for it where that differs, and its one number.
        positions: how many labels an example has. Its loss is their mean.
    """

    name: str = eqx.field(static=True)
    function: LossFunction | None = None
    form: str | None = eqx.field(static=True, default=None)
    setting: float = eqx.field(static=True, default=0.0)
    positions: int = eqx.field(static=True, default=1)

    def __call__(self, f: Outputs, y: Outputs, head: Head) -> Float[Array, "*batch"]:
        if self.positions == 1:
            return self._at_one(f, y, head)
        return jnp.sum(self.shares(y) * self._at_one(*map(self.split, (f, y, head))), axis=-1)

    def split(self, outputs: Array) -> Float[Array, "*batch position class"]:
        return outputs.reshape(*outputs.shape[:-1], self.positions, -1)

    def shares(self, y: Outputs) -> Float[Array, "*batch position"]:
        """Return each position's weight in its example's loss. One with no label has none."""
        counts = self.split(y).any(axis=-1) | (self.positions == 1)
        return divide(counts, counts.sum(axis=-1, keepdims=True))

    def _at_one(self, f: Outputs, y: Outputs, head: Head) -> Float[Array, "*batch"]:
        if self.name == "cross_entropy":
            if self.setting:
                y = (1 - self.setting) * y + self.setting / head.sum(axis=-1, keepdims=True)
            log_total = jax.nn.logsumexp(f, axis=-1, keepdims=True, where=head)
            return jnp.sum(jnp.where(head, y * (log_total - f), 0), axis=-1)
        f = jnp.where(head, f, y)
        if self.form:
            return jnp.mean(_MEANS[self.form](f, y, self.setting), axis=-1, where=head)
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
    if getattr(loss, "__module__", "").startswith("torch.nn"):
        return _from_torch(loss)
    if callable(loss):
        return Loss("custom", with_traced_leaves(loss))
    if loss not in _NAMES:
        raise unknown_name("loss", loss, _NAMES, ", or pass a function of (outputs, targets)")
    return Loss(loss)


def _from_torch(loss: Any) -> Loss:
    called = getattr(loss, "__name__", type(loss).__name__)
    form = _FUNCTIONS.get(called, called)
    if form not in _FUNCTIONS.values():
        raise unknown_name("PyTorch loss", called, _FUNCTIONS.values(), ", or write it in JAX")
    if getattr(loss, "reduction", "mean") != "mean":
        raise ValueError(
            'A loss here is a mean over the batch: use `reduction="mean"`, and under SGD multiply '
            "the learning rate by the batch size"
        )
    if any(getattr(loss, name, None) is not None for name in ("weight", "pos_weight")):
        raise ValueError("Give weights to the examples, with `Task(weights=)`, and not to the loss")
    if getattr(loss, "ignore_index", IGNORED) != IGNORED:
        raise ValueError(f"Leave out `ignore_index`, and give such positions the label {IGNORED}")
    if form in _MEANS:
        setting = float(getattr(loss, "delta", getattr(loss, "beta", 1.0)))
        name = "squared" if form == "MSELoss" else "custom"
        return Loss(name, None, form if setting else "L1Loss", setting)
    smoothing = float(getattr(loss, "label_smoothing", 0.0))
    return Loss("cross_entropy", None, form if smoothing or form == "NLLLoss" else None, smoothing)

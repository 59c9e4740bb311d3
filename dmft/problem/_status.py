"""How a solve ended."""

import enum
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree

from .._arrays import Scalar, concrete_or_none, library_for

Tree = TypeVar("Tree")


class SolveError(RuntimeError):
    """A solve failed. The message says why, and what to change."""


class Code(enum.IntEnum):
    SUCCESS = 0
    INVALID = 1
    DIVERGED = 2
    NOT_CONVERGED = 3
    RANK_EXHAUSTED = 4
    INTEGRATION_FAILED = 5
    NOT_LAZY = 6
    NO_DERIVATIVE = 7
    NO_RICHNESS = 8
    NO_LIMIT = 9  # the only other one that is no failure


_MESSAGES = {
    Code.SUCCESS: "The solve succeeded.",
    Code.INVALID: (
        "A traced input is invalid: look for NaN or infinity in `x`, `y` and the settings, "
        "a negative setting or weight, and labels outside `classes`."
    ),
    Code.DIVERGED: "Training diverged at step {step} of task {task} (phase {phase}). {advice}",
    Code.NOT_CONVERGED: (
        "The fixed-point iteration did not converge at step {step} of task {task} (phase {phase}). "
        "Raise `max_iterations` or `residual_tolerance`, lower `learning_rate` (about {rate:.2g} "
        "should be stable), or use `Causal`, which needs no iteration."
    ),
    Code.RANK_EXHAUSTED: (
        "The learned weights outgrew their rank at step {step} of task {task} (phase {phase}), and "
        "under `jit` or `vmap` it cannot grow. Pass the solver a larger `rank`: solving once "
        "outside them shows what is needed in `stats['rank']`."
    ),
    Code.INTEGRATION_FAILED: (
        "Gradient flow ran out of steps in task {task} (phase {phase}). Raise `max_steps`, `rtol` "
        "or `atol`. Large inputs make the flow stiff: see `dmft.data.normalize`."
    ),
    Code.NO_DERIVATIVE: (
        "The derivative through a kinked activation needs runs close to this one, and one of them "
        "failed. Lower `learning_rate`, or use a smooth activation."
    ),
    Code.NO_RICHNESS: (
        "The richness must be above 0 for an optimiser that reads the weights, as weight decay "
        "does. In a real or convolutional network that holds for `weight_decay` and any bare optax "
        "`optimizer` too."
    ),
    Code.NO_LIMIT: (
        "The replicas stay far apart for their number of `samples`, as they do when the loss "
        "oscillates, so there is no limit to report. The scores are the means of those of single "
        "networks, as wide as the `samples`. For a limit, lower the learning rate."
    ),
    Code.NOT_LAZY: (
        "`Exact` needs richness 0 or the linear activation in an MLP. Use `Causal` for any other "
        "network that learns features."
    ),
}
_LOWER_THE_RATE = (
    "Lower `learning_rate`: about {rate:.2g} should be stable. Large inputs act as a large rate: "
    "see `dmft.data.normalize`."
)


class Status(eqx.Module):
    """`ok`, or what went wrong first and where; `step` counts from the start of `phase`."""

    code: Int[Array, ""]
    phase: Int[Array, ""]
    task: Int[Array, ""]
    step: Int[Array, ""]
    stable_rate: Scalar  # estimated only after a failure
    _advice: str = eqx.field(static=True, default="")  # on divergence, in place of the usual

    @property
    def ok(self) -> Bool[Array, ""]:
        # On the host where it can be, since each small operation of JAX's is compiled.
        code = library_for(self.code)[1]
        return (code == int(Code.SUCCESS)) | (code == int(Code.NO_LIMIT))

    @property
    def name(self) -> str:
        """One of success, no_limit, invalid, diverged, not_converged, rank_exhausted,
        integration_failed, not_lazy, no_derivative and no_richness.

        For a batch, that of the first failure.
        """
        return Code(self._first(self.code)).name.lower()

    @property
    def message(self) -> str:
        rate = self._first(self.stable_rate)
        return _MESSAGES[Code(self._first(self.code))].format(
            step=self._first(self.step),
            task=self._first(self.task),
            phase=self._first(self.phase),
            rate=rate,
            advice=self._advice or _LOWER_THE_RATE.format(rate=rate),
        )

    def _first(self, values: Array) -> int:
        codes = np.ravel(self.code)
        severity = 2 * (codes != Code.SUCCESS) - (codes == Code.NO_LIMIT)
        return np.ravel(values)[np.argmax(severity)].item()

    def __bool__(self) -> bool:
        return bool(np.all(self.ok))

    def __str__(self) -> str:
        return self.message


def success() -> Status:
    zero = jnp.zeros((), jnp.int32)
    return Status(zero, zero, zero, zero, jnp.zeros(()))


def note(status: Status, code: ArrayLike, phase: ArrayLike = 0, step: ArrayLike = 0) -> Status:
    """Return `status` with `code` as its failure, unless it has failed already."""

    def keep(old: Array, new: ArrayLike) -> Array:
        return jnp.where(status.ok & (code != Code.SUCCESS), new, old).astype(jnp.int32)

    return Status(
        keep(status.code, code),
        keep(status.phase, phase),
        status.task,
        keep(status.step, step),
        status.stable_rate,
        status._advice,
    )


def guarded(tree: Tree, ok: Array, check: Callable[[Any], None], evidence: PyTree) -> Tree:
    """`tree`, after `check(evidence)` has had its chance to raise, also under a transformation.

    Only a failure calls the host.
    """
    evidence = jax.lax.stop_gradient(evidence)
    if concrete_or_none(ok) is not None:
        check(evidence)
        return tree

    def ones(evidence: PyTree) -> np.ndarray:
        check(evidence)
        return np.ones(jax.tree.leaves(evidence)[0].shape, one.dtype)

    # The check yields a factor of 1, so that neither a value nor a derivative can skip it.
    one = jnp.ones(())
    factor = jax.lax.cond(
        ok, lambda: one, lambda: jax.pure_callback(ones, one, evidence, vmap_method="broadcast_all")
    )
    return jax.tree.map(lambda x: x * factor if eqx.is_inexact_array(x) else x, tree)


def code_if(failed: ArrayLike, code: Code) -> Int[Array, ""]:
    return jnp.where(failed, int(code), int(Code.SUCCESS)).astype(jnp.int32)

"""How a network is trained: phases, each a weighting of the tasks."""

from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ._arrays import Scalar, known, real, scalar, whole
from ._losses import Loss, LossFunction, as_loss


class Phase(eqx.Module):
    """The tasks that train together, and the weight on each one's loss."""

    tasks: tuple[int, ...] = eqx.field(static=True)
    weights: tuple[Scalar, ...]
    listed: int | None = eqx.field(static=True, default=None)  # tasks that a full row named


def _as_phase(phase: Any, number: int) -> Phase:
    name, listed = f"phases[{number}]", None
    if isinstance(phase, Phase):
        return phase
    if not isinstance(phase, Mapping):
        if not isinstance(phase, Sequence) and np.ndim(phase) == 0:
            phase = {whole(phase, name, minimum=0): 1.0}
        else:
            listed = len(phase)
            # A literal 0 leaves the task out, so that its examples are not stepped.
            phase = {
                task: weight
                for task, weight in enumerate(phase)
                if isinstance(weight, jax.Array) or weight != 0
            }
    if not phase:
        raise ValueError(f"`{name}` trains no task: give one a weight above 0")
    tasks = tuple(whole(task, name, minimum=0) for task in phase)
    return Phase(tasks, tuple(scalar(weight, name) for weight in phase.values()), listed)


def _as_phases(phases: Any) -> tuple[Phase, ...] | None:
    if phases is None:
        return None
    if isinstance(phases, Mapping | str) or not hasattr(phases, "__len__") or len(phases) == 0:
        raise ValueError("`phases` must be a list with one entry for each phase, such as [0, 1, 0]")
    return tuple(_as_phase(phase, number) for number, phase in enumerate(phases))


def per_phase(values: Any, phases: int, name: str) -> tuple[Any, ...]:
    """One value for each phase, from a tuple of them or from one for all."""
    if not isinstance(values, tuple):
        return (values,) * phases
    if len(values) != phases:
        raise ValueError(f"`{name}` has {len(values)} values, but there are {phases} phases")
    return values


def _as_rate(rate: Any, steps: int) -> Array:
    if callable(rate):
        rate = jnp.broadcast_to(jax.vmap(rate)(jnp.arange(steps)), (steps,))
    return real(rate, "learning_rate", minimum=0.0)


class GradientDescent(eqx.Module):
    """Full-batch gradient descent, θ ← θ − η γ² N ∇loss, at which time is η × steps.

    Args:
        learning_rate: η. One value or one per phase; an array with a value for each step, of all
            training or of a phase; or an optax schedule, which restarts at each phase.
        steps: one number, or one per phase.
        loss: "squared" (½‖y − f‖²), "cross_entropy", or a function of one example's outputs
            and targets.
        phases: by default one per task, in order. An entry is a task's index, a dict from tasks
            to the weights on their losses, or a row with a weight for every task:
            `[0, {0: 0.2, 1: 1.0}]` replays task 0 while task 1 trains.
    """

    learning_rate: Array | tuple[Array, ...]
    steps: int | tuple[int, ...] = eqx.field(static=True)
    loss: Loss
    phases: tuple[Phase, ...] | None

    def __init__(
        self,
        *,
        learning_rate: Any,
        steps: int | Sequence[int],
        loss: str | LossFunction = "squared",
        phases: Any = None,
    ):
        if np.ndim(steps):
            self.steps = tuple(whole(count, "steps", minimum=0) for count in steps)  # type: ignore[union-attr]
        else:
            self.steps = whole(steps, "steps", minimum=0)
        self.loss = as_loss(loss)
        self.phases = _as_phases(phases)
        if callable(learning_rate) and isinstance(self.steps, tuple):
            learning_rate = [learning_rate] * len(self.steps)
        if callable(learning_rate):
            self.learning_rate = _as_rate(learning_rate, self.steps)[None]  # type: ignore[arg-type]
        elif isinstance(learning_rate, list | tuple) and any(
            callable(rate) or np.ndim(rate) for rate in learning_rate
        ):
            counts = per_phase(self.steps, len(learning_rate), "steps")
            self.learning_rate = tuple(map(_as_rate, learning_rate, counts))
        else:
            self.learning_rate = real(learning_rate, "learning_rate", minimum=0.0)


def phase_rates(training: GradientDescent, steps: Sequence[int]) -> list[Array]:
    """Each phase's rate: a scalar, or an array over its steps."""
    rate = training.learning_rate
    if isinstance(rate, tuple):
        rates = list(per_phase(rate, len(steps), "learning_rate"))
    elif rate.ndim and len(rate) == len(steps):
        rates = list(rate)
    elif rate.shape == (sum(steps),):
        rates = list(jnp.split(rate, np.cumsum(steps)[:-1]))
    else:
        rates = [rate[0] if rate.ndim == 2 and len(rate) == 1 else rate] * len(steps)
    for number, (values, count) in enumerate(zip(rates, steps, strict=True)):
        if values.shape not in ((), (count,)):
            raise ValueError(
                f"`learning_rate` has shape {values.shape}, but phase {number} of {len(steps)} has "
                f"{count} steps: give one value, one per phase, or one per step"
            )
    return rates


class GradientFlow(eqx.Module):
    """Continuous time, dθ/dt = −γ² N ∇loss: the limit of gradient descent as η → 0.

    Args:
        duration: one value, or one per phase.
        loss, phases: as for `GradientDescent`.
        rtol, atol: the integrator's tolerances. By default both are 1e-4 for solvers that
            sample, which is far below their error bars, and 1e-6 for `Exact`.
        max_steps: the most steps that the integrator may take between two records.
        reverse_only: give up `jvp`, for a `grad` that is several times faster.
    """

    duration: Float[Array, "*phase"]
    loss: Loss
    phases: tuple[Phase, ...] | None
    rtol: float | None = eqx.field(static=True)
    atol: float | None = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)
    reverse_only: bool = eqx.field(static=True)

    def __init__(
        self,
        *,
        duration: ArrayLike | Sequence[ArrayLike],
        loss: str | LossFunction = "squared",
        phases: Any = None,
        rtol: float | None = None,
        atol: float | None = None,
        max_steps: int = 4096,
        reverse_only: bool = False,
    ):
        self.duration = real(duration, "duration", minimum=0.0)
        if self.duration.ndim > 1:
            raise ValueError(f"`duration` must be one value or one per phase, not {duration}")
        self.loss = as_loss(loss)
        self.phases = _as_phases(phases)
        self.rtol = None if rtol is None else tolerance(rtol, "rtol")
        self.atol = None if atol is None else tolerance(atol, "atol")
        self.max_steps = whole(max_steps, "max_steps")
        self.reverse_only = bool(reverse_only)


def tolerance(value: float, name: str) -> float:
    seen = known(scalar(value, name))
    if seen is not None and seen <= 0:
        raise ValueError(f"`{name}` must be above 0, not {value}")
    return float(value)


Training = GradientDescent | GradientFlow

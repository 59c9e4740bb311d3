"""Learning rates as users give them: constants, arrays or functions of the step."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._arrays import Numbers, real

Schedule = Callable[[Any], ArrayLike]  # of the step: a Python integer, or a traced float


def per_phase(values: Any, phases: int, name: str) -> tuple[Any, ...]:
    """One value for each phase, from a tuple of them or from one for all."""
    if not isinstance(values, tuple):
        return (values,) * phases
    if len(values) != phases:
        raise ValueError(f"`{name}` has {len(values)} values, but there are {phases} phases")
    return values


def _as_rate(rate: Numbers | Schedule | Sequence[Numbers | Schedule], steps: int) -> Array:
    rates = real(_evaluate(rate, steps) if callable(rate) else rate, "learning_rate", minimum=0.0)
    if callable(rate) and rates.shape != (steps,):
        raise ValueError(f"A schedule must give one number for a step, not shape {rates.shape[1:]}")
    return rates


def _evaluate(schedule: Callable[[Any], ArrayLike], steps: int) -> ArrayLike | list[ArrayLike]:
    """A schedule's values, as Python's own arithmetic would give them.

    An integer array would not do: its negative powers are 0, and its products wrap around. Floats
    are quick and exact. A schedule that branches or indexes gets Python's integers instead.
    """
    with contextlib.suppress(TypeError, IndexError):
        return jax.vmap(schedule)(jnp.arange(steps, dtype=float))
    try:
        return [schedule(step) for step in range(steps)]
    except AttributeError:  # it uses an array's methods
        return jax.vmap(schedule)(jnp.arange(steps))
    except (TypeError, IndexError, ArithmeticError) as error:
        raise ValueError(
            f"The schedule in `learning_rate` must give a rate for steps 0 to {steps - 1}, "
            f"but it failed: {error}"
        ) from error


def as_rates(rate: Any, steps: Any) -> Any:
    """Schedules become arrays, once the steps are known."""
    listed = isinstance(rate, list | tuple) and any(callable(r) or np.ndim(r) for r in rate)
    if not listed and not callable(rate):
        return real(rate, "learning_rate", minimum=0.0)
    if steps is None:
        return tuple(r if callable(r) else _as_rate(r, 0) for r in rate) if listed else rate
    if callable(rate):
        if not isinstance(steps, tuple):
            return _as_rate(rate, steps)[None]
        rate = [rate] * len(steps)
    return tuple(map(_as_rate, rate, per_phase(steps, len(rate), "steps")))

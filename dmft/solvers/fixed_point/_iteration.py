"""The iteration of the saddle-point equations, order ← F(order), at any depth.

`update` is one pass through F, `converge` repeats it, and `Progress` sizes the next window.
The loop is not optimistix's, since it keeps every residual and gives up on a growing one.
"""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..._arrays import Outputs, Scalar
from ..._loops import repeat, without_dead_code
from ...equations._order_parameters import OrderParameters, Window
from ...equations._saddle_point import SaddlePoint, distance
from ..population._kernel_machine import apply_kernel

# From a time and an error signal to the outputs' velocity.
TangentKernel = Callable[[Array, Outputs], Outputs]


def update(
    equations: SaddlePoint, window: Window, order: OrderParameters, ntk: TangentKernel | None = None
) -> tuple[OrderParameters, Scalar]:
    """Return a better guess, and the residual of this one. `ntk` serves a guess that has none."""
    new = equations(order, window)
    # The residual is the plain map's: a damped or corrected step could pass for convergence.
    residual = distance(order, new, window)
    # A subclass may leave the NTK out. The last one then serves, as any would.
    kernels: PyTree = jax.lax.stop_gradient(order.ntk if new.ntk is None else new.ntk)
    ntk = ntk or (lambda time, signal: apply_kernel(kernels[time], signal))
    signals = equations._signals(order.outputs, window)
    outputs = precondition(equations, window, new.outputs, signals, ntk)
    return OrderParameters(outputs, new.kernels, kernels), residual


def precondition(
    equations: SaddlePoint,
    window: Window,
    outputs: Float[Array, "time example output"],
    signals: Float[Array, "time example output"],
    ntk: TangentKernel,
) -> Float[Array, "time example output"]:
    """Newton's step, with the NTK for a Jacobian. `signals` Δ_old gave the `outputs` f̂:

        f(t) = f̂(t) + Σ_{s<t} η NTK(s) (Δ(f(s)) − Δ_old(s))

    At a fixed point the sum vanishes, so the answer does not depend on `ntk`. The plain map
    settles only one more step of training in each pass.
    """
    still = jnp.zeros_like(outputs[0])
    optimizer, optimizer_state = window.optimizer.for_outputs(window.optimizer_state, still)
    window = dataclasses.replace(window, optimizer=optimizer)

    def step(carry: tuple[Array, PyTree], time: Array) -> tuple[Array, PyTree]:
        outputs, correction = carry
        corrected = outputs[time] + correction[0]
        surprise = equations._signal(window.batch_at(time), corrected) - signals[time]
        correction = window.step(correction, ntk(time, surprise), corrected, time)
        return outputs.at[time].set(corrected), correction

    return repeat(step, (outputs, (still, optimizer_state)), window.length, len(window.rates))[0]


class Iteration(eqx.Module):
    tolerance: float = eqx.field(static=True)
    max_iterations: int = eqx.field(static=True)
    window: int = eqx.field(static=True)
    max_window: int = eqx.field(static=True)
    adapt: bool = eqx.field(static=True)


class Attempt(eqx.Module):
    """An iteration's result. `residuals` repeats the last one after it has stopped."""

    value: PyTree
    residuals: Float[Array, " iteration"]
    iterations: Int[Array, ""]
    converged: Bool[Array, ""]


def converge(
    step: Callable[[PyTree], tuple[PyTree, Scalar]],
    guess: PyTree,
    rule: Iteration,
    abort_early: Array,
) -> Attempt:
    """Iterate until a value's own residual is within tolerance.

    `step` gives the next value and the residual of this one. With `abort_early`, give up as
    soon as the residual has clearly grown: a shorter window is then cheaper than waiting.
    """

    def unfinished(attempt: Attempt) -> Array:
        last = attempt.residuals[-1]
        growing = abort_early & (attempt.iterations > 2) & (last > 2 * attempt.residuals.min())
        hopeless = (attempt.iterations > 0) & (growing | ~jnp.isfinite(last))
        return ~attempt.converged & ~hopeless & (attempt.iterations < rule.max_iterations)

    def iterate(attempt: Attempt) -> Attempt:
        new, residual = without_dead_code(step, attempt.value)
        converged = residual <= rule.tolerance
        pending = jnp.arange(rule.max_iterations) >= attempt.iterations
        residuals = jnp.where(pending, residual, attempt.residuals)
        value = optax.tree.where(converged, attempt.value, new)
        return Attempt(value, residuals, attempt.iterations + 1, converged)

    start = Attempt(guess, jnp.zeros(rule.max_iterations), jnp.int32(0), jnp.array(False))
    return jax.lax.while_loop(unfinished, iterate, start)


class Progress(eqx.Module):
    """The next window's size, and the account of those so far."""

    size: Int[Array, ""]
    failed: Bool[Array, ""]
    stats: dict[str, Array]

    @staticmethod
    def start(rule: Iteration) -> "Progress":
        zero = jnp.int32(0)
        stats = dict(
            residuals=jnp.zeros(rule.max_iterations),
            iterations=zero,
            windows=zero,
            rejected_windows=zero,
            longest_window=zero,
        )
        return Progress(jnp.int32(min(rule.window, rule.max_window)), jnp.array(False), stats)

    def after(self, attempt: Attempt, length: Array, rule: Iteration) -> "Progress":
        """Halve a window that failed, and lengthen one that was easy."""
        done, old = attempt.converged, self.stats
        failed = ~done & ~(rule.adapt & (length > 1))
        size = self.size
        if rule.adapt:
            longer = jnp.minimum(size + (size + 1) // 2, rule.max_window)
            size = jnp.where(attempt.iterations <= 3, longer, size)
            size = jnp.where(attempt.iterations > 6, size - size // 4, size)
            size = jnp.where(done, size, jnp.maximum(length // 2, 1))
        stats = dict(
            residuals=jnp.maximum(old["residuals"], jnp.where(done | failed, attempt.residuals, 0)),
            iterations=old["iterations"] + attempt.iterations,
            windows=old["windows"] + done,
            rejected_windows=old["rejected_windows"] + ~done,
            longest_window=jnp.maximum(old["longest_window"], jnp.where(done, length, 0)),
        )
        return Progress(size.astype(jnp.int32), self.failed | failed, stats)

"""The coupling between two hidden layers, in terms of two-time kernels and responses.

With i = (time, example), sums over earlier j, σ = σw × weight_init, and output indices implied:

    h^{l+1}_i = u_i + Σ_j [σ² A_ij + σw² η γ Δ_j Φ_ij] g^{l+1}_j                u ~ N(0, σ² Φ^l)
    z^l_i     = r_i + Σ_j [σ² B_ij + σw² η γ Δ_j G_ij] φ^l_j + σ² B_ii φ^l_i    r ~ N(0, σ² G^{l+1})
    Φ = E[φ φᵀ]      G = E[g gᵀ]      A = E[∂φ^l/∂r]      B = E[∂g^{l+1}/∂u]
"""

import math
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._arrays import Arrays, contract, divide, root
from ..estimators._two_time import KernelMemory
from ..networks._layout import RETAINED
from ..networks._network import Stack
from ..rules._optimizer import OptState
from ._order_parameters import Noise, TwoTimeKernels, Window


class History(eqx.Module):
    """The features below a coupling and the gradients above it. The future is 0.

    It holds each time's sources only: the examples that train then.
    """

    features: Float[Array, "time source sample"]
    gradients: Float[Array, "time output source sample"]


class EffectiveFields(eqx.Module):
    """All that the order parameters say to the neurons on either side of a coupling."""

    u: Float[Array, "time example sample"]  # from the untrained features
    r: Float[Array, "time output example sample"]
    u_change: Float[Array, "time example sample"]
    forward: Float[Array, "time example time output source"]
    backward: Float[Array, "time output example time source"]
    equal_time: Float[Array, "time output example"]

    def no_history(self) -> History:
        (times, outputs, sources), samples = self.forward.shape[2:], self.u.shape[-1]
        return History(
            jnp.zeros((times, sources, samples)), jnp.zeros((times, outputs, sources, samples))
        )

    def during(self, times: Int[Array, " *block"], past: History) -> "EffectiveFields":
        """Return the fields at these `times`, with the sums over the `past` added to them."""
        own = jax.tree.map(lambda x: x[times], self)
        return EffectiveFields(
            u=own.u,
            r=own.r + contract("...citj,tjs->...cis", own.backward, past.features),
            u_change=own.u_change + contract("...itcj,tcjs->...is", own.forward, past.gradients),
            forward=own.forward[..., times, :, :],
            backward=own.backward[..., times, :],
            equal_time=own.equal_time,
        )

    def at(self, time: Array, past: History) -> KernelMemory:
        now = self.during(time, past)
        return KernelMemory(jnp.ones(()), jnp.ones(()), now.u, now.u_change, now.r, now.equal_time)


def effective_fields(
    order_kernels: Sequence[TwoTimeKernels], outputs: Array, signals: Array, window: Window
) -> list[EffectiveFields]:
    """In plain descent a past signal keeps the weight η, and α is 1. In general both come from
    running the rule of descent on a unit force at each time."""
    network, times = window.network, len(window.rates)
    units = jnp.broadcast_to(jnp.eye(times + 1)[:, None], (times + 1, network.depth + 1, times + 1))

    # For each layer, the weight of every time's signal in what it has learned, and then α.
    def step(carry: tuple[Arrays, OptState], time: Array) -> tuple[tuple[Arrays, OptState], Array]:
        return window.step(carry, {RETAINED: units[time]}, outputs[time], time), carry[0][RETAINED]

    start = {RETAINED: units[-1]}
    weights = jax.lax.scan(step, (start, window.optimizer.init(start)), jnp.arange(times))[1]
    return [
        _effective_fields(
            window, kernels, noise, weights[:, layer, :-1], weights[:, layer, -1], signals
        )
        for layer, (kernels, noise) in enumerate(zip(order_kernels, window.noise, strict=True), 1)
    ]


def _effective_fields(
    window: Window,
    kernels: TwoTimeKernels,
    noise: Noise,
    weights: Float[Array, "time then"],
    retained: Float[Array, " time"],
    signals: Float[Array, "then example output"],
) -> EffectiveFields:
    network, sources = window.network, window.sources
    weight, richness = network._hidden_scales[0], network.richness
    spread, first = weight * network.weight_init * retained, kernels.initial_times
    u = _correlate(kernels.moments, noise.forward)
    r = _correlate(kernels.gradient_kernel, noise.backward)
    gain = (spread[:, None] * spread)[:, None, :, None, None]
    impulse = weight**2 * weights[:, :, None, None] * signals
    learned_forward = contract("sitj,stjc->sitcj", kernels.feature_kernel(richness), impulse)
    learned_backward = contract("scitdj,stjd->scitj", kernels.gradient_kernel, impulse)
    forward = gain * kernels.change_response + learned_forward
    backward = gain.swapaxes(2, 3) * kernels.backward_response + richness * learned_backward
    return EffectiveFields(
        u=spread[:, None, None] * u[:first],
        r=spread[:, None, None, None] * r,
        u_change=spread[:, None, None] * u[first:],
        forward=jnp.take_along_axis(forward, sources[None, None, :, None], axis=-1),
        backward=jnp.take_along_axis(backward, sources[None, None, None], axis=-1),
        equal_time=spread[:, None, None] ** 2 * kernels.equal_time_response,
    )


def _correlate(kernel: Array, noise: Array) -> Array:
    """A Gaussian field of covariance `kernel`. Cholesky keeps the past free of the future.

    Two-time kernels are singular, so each variance is raised by a fraction that float32 can see.
    """
    size = math.prod(noise.shape[:-1])
    kernel = kernel.reshape(size, size)
    spread = root(jnp.diag(kernel))[:, None]
    jitter = max(1e-4, 2e-7 * size)
    factor = jnp.linalg.cholesky(divide(kernel, spread * spread.T) + jitter * jnp.eye(size))
    return contract("ij,js->is", spread * factor, noise.reshape(size, -1)).reshape(noise.shape)


def second_moment(left: Array, right: Array) -> Array:
    """E[left right] over the last axis, with the other axes of both side by side."""
    samples = left.shape[-1]
    flat = contract("is,js->ij", left.reshape(-1, samples), right.reshape(-1, samples))
    return flat.reshape(left.shape[:-1] + right.shape[:-1]) / samples


def response(
    reaction: Array, probe: Array, active: Float[Array, "time example"]
) -> Float[Array, "..."]:
    """E[∂x/∂source] ≈ E[(∂x/∂source · v) vᵀ] for random signs v, kept where it can be nonzero:
    for earlier sources on examples that were training."""
    estimate = second_moment(reaction, probe)
    times = jnp.arange(len(probe))
    now = times.reshape(-1, *[1] * (estimate.ndim - 1))
    then = times.reshape(-1, *[1] * (probe.ndim - 2))
    trained = active.reshape(len(active), *[1] * (probe.ndim - 3), -1)
    return jnp.where((then < now) & trained, estimate, 0)


def changes(network: Stack, old: TwoTimeKernels, new: TwoTimeKernels) -> list[Array]:
    """How much Φ, G, A and B have each changed, as `distance` defines it."""

    def square(array: Array) -> Array:
        return jnp.sum(array**2)

    def trace(kernel: Array) -> tuple[Array, int]:
        size = math.isqrt(kernel.size)
        return jnp.trace(kernel.reshape(size, size)), size

    step, first = jax.tree.map(jnp.subtract, new, old), new.initial_times
    gain = (network._hidden_scales[0] * network.weight_init) ** 2
    (q, _), (g, backward) = trace(new.moments[first:, :, first:]), trace(new.gradient_kernel)
    phi, forward = trace(new.feature_kernel(network.richness))
    b = square(step.backward_response) + square(step.equal_time_response)
    ratios = [
        divide(square(step.moments), square(new.moments)),
        divide(square(step.gradient_kernel), square(new.gradient_kernel)),
        divide(gain * square(step.change_response) * g / backward, q),
        divide(gain * b * phi / forward, g),
    ]
    return [root(ratio) for ratio in ratios]


def remember(past: History, times: Int[Array, " *block"], new: History) -> History:
    return jax.tree.map(lambda log, x: log.at[times].set(x), past, new)

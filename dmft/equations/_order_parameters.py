"""The unknowns of the saddle point, and the stretch of training on which they are defined."""

import dataclasses
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._arrays import Arrays, Outputs, Scalar
from ..interpreters._limit import Limit
from ..networks._network import Stack
from ..problem._batch import Batch
from ..problem._protocol import StepInfo
from ..rules._optimizer import Optimizer, OptState

TwoTimeKernel = Float[Array, "time example time example"]


class TwoTimeKernels(eqx.Module):
    """The order parameters of the weights between layers l and l + 1.

    Features enter as φ = φ₀ + γ q, so that nothing cancels at small γ: `moments` is the second
    moment of (φ₀, q(0), q(1), …) in layer l, with a φ₀ for each time under weight decay, and
    `change_response` is A^l / γ = E[∂q/∂r].
    `gradient_kernel` is G^{l+1}. `backward_response` is the strictly causal part of
    B^l = E[∂g^{l+1}/∂u], and `equal_time_response` its diagonal.
    """

    moments: Float[Array, "initial+time example initial+time example"]
    gradient_kernel: Float[Array, "time output example time output example"]
    change_response: Float[Array, "time example time output example"]
    backward_response: Float[Array, "time output example time example"]
    equal_time_response: Float[Array, "time output example"]

    @property
    def initial_times(self) -> int:
        return len(self.moments) - len(self.gradient_kernel)

    def feature_kernel(self, richness: Scalar) -> TwoTimeKernel:
        """Return the two-time feature kernel Φ^l = E[φ φᵀ]."""
        first = self.initial_times
        rows = self.moments[:first] + richness * self.moments[first:]
        return rows[:, :, :first] + richness * rows[:, :, first:]


class OrderParameters(eqx.Module):
    """What one neuron needs to know of all the others.

    The outputs f give the error signal Δ. With one hidden layer that is everything; at depth there
    are also kernels and responses for each pair of adjacent layers.

    A guess that has an `ntk` at each time gets a new one. No neuron reads it, but it says how the
    outputs react to Δ, by which `FixedPoint` shortens its iteration.
    """

    outputs: Float[Array, "time example output"]
    kernels: tuple[TwoTimeKernels, ...] = ()
    ntk: Float[Array, "time example output example output"] | None = None


class Noise(eqx.Module):
    """One coupling's base noise: standard normals for u and r, and signs that probe responses."""

    forward: Float[Array, "initial+time example sample"]
    backward: Float[Array, "time output example sample"]
    forward_probe: Float[Array, "time example sample"]
    backward_probe: Float[Array, "time output example sample"]


class Window(eqx.Module):
    """Some steps of training, and one draw of the neurons that go through them.

    `neurons` and `start` are the first layer and the readout as the window opens. Hidden
    matrices come from the order parameters and `noise`. Steps past `length` are left out.
    """

    neurons: Limit
    start: Arrays
    optimizer: Optimizer
    optimizer_state: OptState
    batch: Batch
    weights: Float[Array, "time example"]
    infos: StepInfo
    length: Int[Array, ""]
    scale: Scalar  # of the targets, to which residuals are relative
    trained: Bool[Array, "time example"]  # membership of each step's phase
    noise: tuple[Noise, ...] = ()
    kept: Float[Array, "time example"] | None = None
    most_trained: int | None = eqx.field(static=True, default=None)  # examples, at any one time

    @property
    def sources(self) -> Int[Array, "time source"]:
        """The examples that can act on later times, padded with some that cannot."""
        return jnp.argsort(~self.trained, axis=1)[:, : self.most_trained]

    @property
    def network(self) -> Stack:
        return cast(Stack, self.neurons.network)

    @property
    def rates(self) -> Float[Array, " time"]:
        return self.infos.rate

    def info_at(self, time: Array) -> StepInfo:
        return jax.tree.map(lambda values: values[time], self.infos)

    def step(
        self, carry: tuple[PyTree, OptState], velocity: PyTree, outputs: Outputs, time: Array
    ) -> tuple[PyTree, OptState]:
        """Move some parameters and their optimiser's state, while the network gives `outputs`."""
        gradient, loss = (
            jax.tree.map(jnp.negative, velocity),
            self.batch_at(time).objective(outputs),
        )
        return self.optimizer.step(*carry, gradient, loss, self.info_at(time))

    @property
    def inside(self) -> Array:
        return jnp.arange(len(self.rates)) < self.length

    def batch_at(self, time: Array) -> Batch:
        kept = None if self.kept is None else self.kept[time]
        return dataclasses.replace(self.batch, weights=self.weights[time], kept=kept)

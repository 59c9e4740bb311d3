"""FixedPoint at one hidden layer, where the outputs are the only unknown: a window at a time."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..equations._dynamics import Neurons, Outputs, Parameters, forward
from ..equations._kernels import sample_kernels
from ..equations._loops import select
from ..equations._order_parameters import OrderParameters, Window
from ..equations._saddle_point import distance, precondition
from ..problem._arrays import Scalar, frozen
from ..problem._problem import Batch
from ..problem._protocol import Pace
from ..problem._status import Code, code_if
from ._iteration import Iteration, Progress, converge
from ._kernel_machine import apply_kernel
from ._model import Model, Observation, Stage, State
from ._population import Population, PopulationStage
from ._record import Record

# Past so many examples × outputs, the NTK is applied through the neurons and never formed.
_LARGEST_KERNEL = 512


class _Ahead(eqx.Module):
    """The converged outputs of the current window, of which `used` steps have been taken."""

    outputs: Float[Array, "time example output"]
    length: Int[Array, ""]
    used: Int[Array, ""]
    progress: Progress


class Windowed(Model):
    """A population that reacts to the outputs which the iteration found ahead of it."""

    population: Population
    rule: Iteration
    takes_minibatches: ClassVar[bool] = False

    def start(self) -> State:
        problem = self.population.problem
        outputs = jnp.zeros((self.rule.max_window, problem.members.shape[1], problem.num_outputs))
        ahead = _Ahead(outputs, jnp.int32(0), jnp.int32(0), Progress.start(self.rule))
        return dataclasses.replace(self.population.start(), memory=ahead)

    def enter(self, state: State, batch: Batch) -> tuple[Stage, State]:
        stage, entered = self.population.enter(State(state.parameters, ()), batch)
        return _WindowedStage(batch, stage, self.rule), dataclasses.replace(
            state, parameters=entered.parameters
        )

    def observe(self, state: State, record: Record) -> Observation:
        return self.population.observe(State(state.parameters, ()), record)

    def failure(self, state: State) -> Int[Array, ""]:
        return code_if(state.memory.progress.failed, Code.NOT_CONVERGED)


class _WindowedStage(Stage):
    stage: PopulationStage
    rule: Iteration

    def velocity(self, state: State) -> tuple[Parameters, Outputs]:
        return self.stage.velocity(State(state.parameters, ()))

    def leave(self, state: State) -> State:
        return self.stage.leave(state)

    def step(self, state: State, pace: Pace) -> tuple[State, Outputs]:
        own = dataclasses.replace(state, memory=())
        stage, start = frozen((self.stage, own))
        ahead = jax.lax.while_loop(
            lambda ahead: (ahead.used >= ahead.length) & ~ahead.progress.failed,
            lambda ahead: _solve_window(stage, start, pace, ahead.progress, self.rule),
            frozen(state.memory),
        )

        def converged(outputs: Outputs) -> Outputs:
            # The value is the fixed point's and the tangent is the population's. That is implicit
            # differentiation: its linear system is triangular in time, and this pass solves it.
            tangent = outputs - jax.lax.stop_gradient(outputs)
            return jnp.where(ahead.progress.failed, outputs, ahead.outputs[ahead.used] + tangent)

        weights = self.stage.population.problem.weights_at(pace.phase, pace.step)
        stage = eqx.tree_at(lambda stage: stage.batch.weights, self.stage, weights)
        stepped, outputs = stage.step(own, pace, converged)
        ahead = eqx.tree_at(lambda ahead: ahead.used, ahead, ahead.used + 1)
        return dataclasses.replace(stepped, memory=ahead), outputs


def _solve_window(
    stage: PopulationStage,
    start: State,
    now: Pace,
    progress: Progress,
    rule: Iteration,
) -> _Ahead:
    problem, equations = stage.population.problem, stage.population.equations
    remaining = jnp.array(problem.steps)[now.phase] - now.step
    length = jnp.clip(remaining, 1, progress.size).astype(jnp.int32)
    times = now.step + jnp.arange(rule.max_window)
    weights = jax.vmap(lambda step: problem.weights_at(now.phase, step))(times)
    paces = problem.pace(problem.rates(), jnp.full_like(times, now.phase), times)
    window = Window(
        wiring=stage.wiring,
        start=start.parameters,
        inertia=start.inertia,
        batch=stage.batch,
        weights=weights,
        paces=paces,
        length=length,
        scale=problem.target_scale,
        x=problem.x[stage.batch.indices],
        trained=jnp.ones(weights.shape, bool),
    )
    neurons = forward(stage.wiring, start.parameters)
    ntk = _tangent_kernel(stage, neurons, window.pace_at(jnp.int32(0)).terms.layer_rates)

    def update(outputs: Array) -> tuple[Array, Scalar]:
        order = OrderParameters(outputs)
        new = equations(order, window)
        signals = equations._signals(outputs, window)
        return precondition(equations, window, new.outputs, signals, ntk), distance(
            order, new, window
        )

    # With no signal the outputs would stay as they are, so this guess is the lazy extrapolation.
    still = jnp.broadcast_to(neurons.outputs(), (len(times), *stage.batch.targets.shape))
    guess = precondition(equations, window, still, jnp.zeros_like(still), ntk)
    attempt = converge(update, guess, rule, hasty=rule.adapt & (length > 1))
    solved = select(attempt.converged, length, jnp.int32(0))
    return _Ahead(attempt.value, solved, jnp.int32(0), progress.after(attempt, length, rule))


def _tangent_kernel(stage: PopulationStage, neurons: Neurons, layer_rates: Array | None) -> Any:
    """The NTK as the window opens, as a function of (time, signal)."""
    problem, equations = stage.population.problem, stage.population.equations
    if stage.batch.targets.size <= _LARGEST_KERNEL:
        x, features = problem.x[stage.batch.indices], [neurons.layers[0].features]
        ntk = sample_kernels(
            problem.network,
            x,
            features,
            neurons.gradients(),
            per_output=True,
            layer_rates=layer_rates,
        ).ntk
        return lambda _, signal: apply_kernel(ntk, signal)

    _, push = jax.linearize(lambda p: forward(stage.wiring, p).outputs(), neurons.parameters)
    _, pull = jax.linearize(
        lambda signal: equations.velocity(neurons, signal, neurons.gradients(signal)),
        jnp.zeros_like(stage.batch.targets),
    )
    factors = jnp.ones(2) if layer_rates is None else layer_rates
    return lambda _, signal: push(pull(signal).by_layer(factors))

"""A fixed point on two-time kernels, whose paths the driver follows like any other model's.

The driver then does the recording, the status and the count of steps as it does for every solver.
"""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...equations._order_parameters import OrderParameters, Window
from ...equations._saddle_point import Paths
from ...equations._two_time import second_moment
from ...interpreters._limit import Limit
from ...methods._terms import EarlyStopping
from ...networks._network import Network
from ...problem._batch import Batch
from ...problem._problem import Problem
from ...problem._protocol import StepInfo
from ...problem._status import Code, code_if
from ...results._recorded import TwoTime
from ...rules._optimizer import Optimizer
from ...training._model import Model, Observation, Run, inspect
from ...training._probe import Rows
from ...training._record import Record
from ...training._state import TrainState
from ...training._step import Backpropagated, BatchStep, SignalOf
from ..population._population import Population
from ._iteration import Iteration, Progress
from ._unrolled import past_size
from ._whole_run import fixed_point


def solve_whole_run(population: Population, window: Window, rule: Iteration) -> "SolvedPaths":
    order, reached, progress = fixed_point(population.equations, window, rule)
    # Recomputed from the fixed point, so that every observable has its full derivative.
    new, paths = population.equations._average(order, window)
    given = window.neurons, order.outputs, new, paths, reached, progress
    return SolvedPaths(population.problem, population, *given)


class SolvedPaths(Model):
    """It has no parameters. Its state is the time along the paths, counted from the very start."""

    population: Population
    neurons: Limit
    driving_outputs: Float[Array, "time example output"]
    order: OrderParameters
    paths: Paths
    reached: Int[Array, ""]
    progress: Progress
    takes_minibatches: ClassVar[bool] = False

    def optimizer(self) -> Optimizer:
        """Return only the part that counts the steps."""
        methods = super().optimizer().methods
        return Optimizer(methods=tuple(m for m in methods if isinstance(m, EarlyStopping)))

    def start(self) -> TrainState:
        return TrainState((), jnp.int32(past_size(self.problem)[0]))

    def enter(self, state: TrainState, batch: Batch) -> tuple[BatchStep, TrainState]:
        outputs = self.driving_outputs[:, batch.indices]
        return _PathStep(batch, self.population.equations, self.problem, outputs), state

    def observe(self, state: TrainState, record: Record, rows: Rows) -> Observation:
        problem, paths, time = self.problem, self.paths, state.model_state
        layers = jax.tree.map(lambda x: x[time, : problem.trained], paths.layers)
        g = [gradient[time, :, : problem.trained] for gradient in paths.gradients]
        inputs = [problem.x[: problem.trained], *(layer.features for layer in layers)]
        outputs = paths.outputs[time, : len(problem.x)]
        seen = inspect(self.neurons, record, outputs, layers, inputs, g)
        # Where not even the first window converged, there is nothing to observe at its start.
        unsolved = self.progress.failed & (jnp.maximum(time, 1) > self.reached)
        return dataclasses.replace(seen, code=code_if(unsolved, Code.NOT_CONVERGED))

    def failure(self, state: TrainState) -> Int[Array, ""]:
        unsolved = self.progress.failed & (state.model_state > self.reached)
        return code_if(unsolved, Code.NOT_CONVERGED)

    def finish(self, run: Run, state: TrainState, record: Record) -> Run:
        problem = self.problem
        two_time: TwoTime | None = None
        if record.two_time:
            rows, past = problem.rows("train"), past_size(problem)[0]
            two_time = _two_time(problem.network, self.order, self.paths, rows, past)
            two_time = jax.tree.map(lambda x: x + jnp.where(run.status.ok, 0, jnp.nan), two_time)
        ntk = self.population.initial_ntk(record) if len(problem.layout.layers) == 1 else None
        return Run(
            run.observations, run.status, run.stats | self.progress.stats, None, two_time, ntk
        )


class _PathStep(BatchStep):
    problem: Problem
    outputs: Float[Array, "time example output"]

    def batch_at(self, info: StepInfo) -> Batch:
        return self.problem.batch_at(info.phase, info.step)

    def backpropagate(
        self, state: TrainState, signal_of: SignalOf, info: StepInfo | None
    ) -> Backpropagated:
        outputs = self.outputs[state.model_state]
        return Backpropagated((), outputs, signal_of(outputs)[1], state.model_state + 1)


def _two_time(
    network: Network, order: OrderParameters, paths: Paths, rows: slice, past: int
) -> TwoTime:
    features = [layer.features[:, rows] for layer in paths.layers]
    gradients = [gradient[:, :, rows].swapaxes(1, 2) for gradient in paths.gradients]
    times, examples, outputs = gradients[0].shape[:3]
    forward = jnp.zeros((len(order.kernels), times, examples, times, examples, outputs))
    backward = jnp.zeros((len(order.kernels), times, examples, outputs, times, examples))
    t, i = np.ogrid[:times, :examples]
    for layer, k in enumerate(order.kernels):
        a = network.richness * k.change_response[:, rows][..., rows].swapaxes(-1, -2)
        b = k.backward_response[:, :, rows][..., rows].swapaxes(1, 2)
        b = b.at[t, i, :, t, i].set(k.equal_time_response[..., rows].swapaxes(1, 2))
        forward, backward = forward.at[layer].set(a), backward.at[layer].set(b)
    return TwoTime(
        jnp.stack([second_moment(phi[past:], phi[past:]) for phi in features]),
        jnp.stack([second_moment(g[past:], g[past:]) for g in gradients]),
        forward[:, past:, :, past:],
        backward[:, past:, :, :, past:],
    )

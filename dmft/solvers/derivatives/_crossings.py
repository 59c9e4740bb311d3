"""The boundary term of a rectifier's derivative, added where a field is about to cross 0.

A perturbation δh moves such a crossing by δh / |Δh| of a step, where Δh is the step's move. For
that long the neuron learns with the other slope. The values stay those of the true dynamics.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..._arrays import Outputs, contract, divide, frozen, precision
from ...estimators._estimator import Field
from ...interpreters._passes import Activations, ForwardPass
from ...networks._activations import Rectifier
from ...networks._mlp import MLP, StandardMLP
from ...problem._batch import Batch
from ...problem._problem import Problem
from ...problem._protocol import StepInfo
from ...problem._training import GradientDescent
from ...rules._optimizer import Optimizer
from ...training._record import Record
from ...training._state import TrainState
from ...training._step import train_step
from .._causal import Causal
from .._solver import Solver
from ..checkpoints._checkpoint import SamplingDesign
from ..population._population import Population, PopulationStep

_OVERLAPS_AT_ONCE = 256  # rows of examples × examples, so that memory stays linear in them


def obstacle(solver: Solver, problem: Problem, record: Record) -> str | None:
    """Return what the crossings need and this solve lacks, if anything."""
    network, in_steps = problem.network, isinstance(problem.training, GradientDescent)
    needs = {
        "the solver `Causal`": isinstance(solver, Causal),
        "a network without convolutions, and of dmft's own": isinstance(network, MLP | StandardMLP),
        'the activation "relu" or "leaky_relu"': isinstance(
            getattr(network, "activation", None), Rectifier
        ),
        "plain gradient descent on full batches, with no optimiser, method or other option": (
            in_steps and problem.plain and problem.minibatches is None
        ),
        "a `Record` without kernels, samples or plasticity": not record._inspects,
    }
    return next((need for need, is_met in needs.items() if not is_met), None)


def _steps_per_shift(now: Field, following: Field, last: Field, trains: Array) -> Field:
    """Return 1 / |Δh| where the field crosses 0 in this step, and 0 elsewhere.

    A field that the other slope sends back slides along 0. Both moves count then, which makes a
    perturbation die in one step as it should, where one move alone would amplify it.
    """
    move, next_move = following - now, last - following
    span = jnp.abs(move) + jnp.where(move * next_move < 0, jnp.abs(next_move), 0)
    crosses = ((now > 0) != (following > 0)) & trains[:, None]
    gain = jnp.where(crosses, 1 / (span + 8 * precision()), 0)
    # Similar examples that cross together each correct the same perturbation. Their sum is held to
    # one whole correction, or it would overshoot and grow from step to step.
    direction = divide(now, jnp.linalg.norm(now, axis=1, keepdims=True))

    def shared(example: Array) -> Array:
        return contract("j,js->s", jnp.abs(contract("js,s->j", direction, example)), gain)

    load = jax.lax.map(shared, direction, batch_size=_OVERLAPS_AT_ONCE)
    load *= jnp.abs(next_move - move).max(axis=0)
    return gain / jnp.maximum(1, load)


@jax.custom_jvp
def _flipping(slope: Array, field: Field, gain: Field) -> Array:
    return slope


_flipping.defjvps(None, lambda dot, _, slope, field, gain: gain * dot, None)


class _CrossingStep(PopulationStep):
    gains: tuple[Field, ...] = ()  # ∂φ′ / ∂h, for each layer

    def train(
        self, optimizer: Optimizer, state: TrainState, info: StepInfo
    ) -> tuple[TrainState, Outputs]:
        own, optimizer_ahead, ahead, info_ahead = frozen((self, optimizer, state, info))
        states = [ahead]
        for _ in range(2):
            states.append(train_step(own, optimizer_ahead, states[-1], info_ahead)[0])
        layers = [own._forward(s.parameters, s.model_state).layers for s in states]
        jump = 1 - self.entered.network.activation.leak  # type: ignore[attr-defined]
        trains = own.batch.weights != 0
        gains = tuple(
            jump * _steps_per_shift(a.preactivation, b.preactivation, c.preactivation, trains)
            for a, b, c in zip(*layers, strict=True)
        )
        return train_step(dataclasses.replace(self, gains=gains), optimizer, state, info)

    def _forward(self, parameters: PyTree, model_state: PyTree) -> ForwardPass:
        def flipping(layer: Activations, gain: Field) -> Activations:
            slope = _flipping(layer.slope, layer.preactivation, gain)
            return dataclasses.replace(layer, slope=slope)

        neurons = super()._forward(parameters, model_state)
        layers = tuple(map(flipping, neurons.layers, self.gains)) or neurons.layers
        return dataclasses.replace(neurons, layers=layers)


class _CrossingPopulation(Population):
    def enter(self, state: TrainState, batch: Batch) -> tuple[PopulationStep, TrainState]:
        batch_step, state = super().enter(state, batch)
        return _CrossingStep(**vars(batch_step)), state


class CrossingCausal(Causal):
    """`Causal`, with derivatives that hold the boundary term."""

    def _model(
        self,
        problem: Problem,
        record: Record,
        design: SamplingDesign,
        key: PRNGKeyArray,
        earlier: TrainState | None,
    ) -> Population:
        return _CrossingPopulation(**vars(super()._model(problem, record, design, key, earlier)))

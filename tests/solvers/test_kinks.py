"""Derivatives through ReLU, where autodiff of the dynamics is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ENDS, WIDEST, approx, reference, rms
from jax.scipy.stats import norm

import dmft
from dmft.networks._activations import Activation

CASE, (_, TASKS, _) = reference("relu_gradient")
slow = pytest.mark.slow


def loss(richness=1.0, rates=0.5, solver=None, tasks=TASKS, derivative=None, **network):
    training = dmft.GradientDescent(learning_rate=rates, steps=60)
    network = dmft.MLP(richness=richness, **network)
    options = dict(record=ENDS, derivative=derivative)
    return dmft.solve(network, tasks, training, solver, **options).loss_matrix[-1, 0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param(dict(solver=dmft.FixedPoint()), marks=slow),
        pytest.param(dict(activation=Activation(jax.nn.relu, "custom", True)), marks=slow),
        pytest.param(dict(solver=WIDEST), marks=slow),
    ],
)
def test_the_reference_derivative(options):
    value, derivative = jax.value_and_grad(loss)(1.0, **options)
    assert value == approx(loss(**options), abs=1e-6)
    assert value == approx(CASE["value"], rel=0.01)
    assert derivative == approx(CASE["derivative_in_richness"], rel=CASE["tolerance_relative"])


@slow
def test_the_same_under_jit_vmap_and_jvp():
    points = jnp.array([0.0, 1.0])
    backward = jax.jit(jax.vmap(jax.grad(loss)))(points)
    forward = jax.jvp(loss, (1.0,), (1.0,))[1]
    # Neurons stick at the kink, so the loss grows as |γ|, and not as γ².
    real = WIDEST
    assert backward[0] == approx(
        (loss(0.02, solver=real) - loss(0.0, solver=real)) / 0.02, rel=0.15
    )
    for derivative in (backward[1], forward):
        assert derivative == approx(CASE["derivative_in_richness"], rel=0.1)


@slow
@pytest.mark.optimized
def test_smoothing_gives_the_derivative_of_the_smoothed_relu():
    def of_targets(y, **options):
        tasks = [dmft.Task(task.x, part) for task, part in zip(TASKS, y, strict=True)]
        return loss(tasks=tasks, **options)

    width = 0.2 * rms([task.x for task in TASKS])

    def smoothed(h):
        return h * norm.cdf(h / width) + (3 - 8**0.5) * width * norm.pdf(h / width)

    y = jnp.stack([task.y for task in TASKS])
    value, gradient = jax.value_and_grad(of_targets)(y, derivative=dmft.Smoothing())
    assert value == approx(loss(), abs=1e-6)
    expected = jax.grad(of_targets)(y, activation=smoothed)  # plain autodiff, on the same draws
    assert rms(gradient, expected) < 0.002 * rms(expected)
    # Targets × s is richness × s with the loss × s², so y·∇ = 2 loss + γ ∂/∂γ. Naive is 7% off.
    truth = 2 * CASE["value"] + CASE["derivative_in_richness"]
    assert jnp.vdot(gradient, y) == approx(truth, rel=0.03)


@slow
@pytest.mark.parametrize("depth", [1, 2])
def test_a_zero_example_and_a_repeated_one_have_finite_gradients(depth):
    x = TASKS[0].x.at[0].set(0).at[1].set(TASKS[0].x[2])
    solver = dmft.Causal(samples=512, replicas=2)

    def of_inputs(x):
        tasks = [dmft.Task(x, TASKS[0].y), TASKS[1]]
        return loss(tasks=tasks, solver=solver, depth=depth, derivative=dmft.Smoothing())

    gradient = jax.grad(of_inputs)(x)
    assert 0 < np.abs(gradient).max() < 1

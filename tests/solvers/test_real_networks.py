"""The limit against networks that are trained by autodiff, with every setting off its default."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import DESCENT, ENDS, WIDE, approx, assert_agree, random_tasks, rms

import dmft

slow = pytest.mark.slow
SCALES = dict(
    richness=0.8,
    weight_scale=1.2,
    bias_scale=0.5,
    output_bias_scale=0.6,
    weight_init=0.9,
    bias_init=1.3,
    readout_init=0.7,
)
FULL = dmft.Record(per_phase=2, per_output=True)


def assert_all_agree(limit, finite):
    for name in ("outputs", "test_outputs", "feature_kernel", "gradient_kernel", "ntk"):
        assert_agree(limit, finite, name)


@slow
@pytest.mark.parametrize("solver", [dmft.Causal, dmft.FixedPoint])
@pytest.mark.parametrize("inputs", [10, 3], ids=["fields", "weights"])
def test_one_layer(solver, inputs):
    tasks = random_tasks((5, 3), inputs, outputs=2, test=3)
    tasks[0] = dmft.Task(tasks[0].x, tasks[0].y, weights=[1, 2, 0, 1, 3], test=tasks[0].test)
    rates = [0.3, optax.cosine_decay_schedule(0.5, 20), 0.2]
    phases = [0, {0: 0.3, 1: 1.0}, 0]
    training = dmft.GradientDescent(learning_rate=rates, steps=[15, 20, 5], phases=phases)
    problem = dmft.MLP(**SCALES), tasks, training
    finite = dmft.solve(*problem, dmft.FiniteWidth(width=8192, replicas=16), record=FULL)
    assert_all_agree(dmft.solve(*problem, solver(), record=FULL), finite)


@slow
def test_heads_with_a_custom_loss_and_activation():
    first, second = random_tasks(outputs=2)
    tasks = [
        dmft.Task(first.x, first.y, outputs=[0, 1]),
        dmft.Task(second.x, second.y[:, 0], outputs=[2]),
    ]
    training = dmft.GradientDescent(
        learning_rate=0.4, steps=20, loss=lambda f, y: jnp.log(jnp.cosh(f - y))
    )
    problem = dmft.MLP(activation=lambda h: jnp.clip(h, -1, 1)), tasks, training
    limit = dmft.solve(*problem, record=ENDS)
    assert_agree(limit, dmft.solve(*problem, dmft.FiniteWidth(width=8192), record=ENDS))
    assert rms(limit.outputs[1, :, 2]) < 0.01 < rms(limit.outputs[2, :, 2])


@pytest.mark.parametrize(
    ("activation", "skip", "solver"),
    [
        pytest.param("relu", True, dmft.Causal(), marks=slow),
        pytest.param("tanh", False, dmft.Causal(), marks=slow),
        pytest.param("tanh", True, dmft.FixedPoint(replicas=8), marks=slow),
        pytest.param("linear", True, dmft.Exact(), marks=slow),
        pytest.param("linear", False, dmft.Exact(), marks=slow),
    ],
)
def test_depth(activation, skip, solver):
    network = dmft.MLP(depth=3, activation=activation, skip=skip, **SCALES)
    training = dmft.GradientDescent(learning_rate=0.15, steps=10)
    problem = network, random_tasks((3, 3), outputs=2, test=2), training
    finite = dmft.solve(*problem, WIDE, record=FULL)
    assert_all_agree(dmft.solve(*problem, solver, record=FULL), finite)


@slow
def test_deep_cross_entropy():
    tasks = [dmft.Task(t.x, labels=[0, 1, 2, 1], classes=3) for t in random_tasks()]
    training = dmft.GradientDescent(learning_rate=0.5, steps=20, loss="cross_entropy")
    problem = dmft.MLP(depth=2, bias_scale=0.3), tasks, training
    finite = dmft.solve(*problem, dmft.FiniteWidth(replicas=24), record=ENDS)
    assert_agree(dmft.solve(*problem, record=ENDS), finite)


@slow
@pytest.mark.parametrize("depth", [1, 2])
def test_a_kink_does_not_stall_gradient_flow(depth):
    problem = dmft.MLP(depth=depth), random_tasks(), dmft.GradientFlow(duration=8)
    limit = dmft.solve(*problem, record=ENDS)
    finite = dmft.solve(*problem, dmft.FiniteWidth(width=512, replicas=24), record=ENDS)
    assert_agree(limit, finite)
    assert max(s.stats["integrator_steps"].max() for s in (limit, finite)) < 300


@slow
def test_a_real_network_is_smooth_down_to_richness_zero():
    def outputs(richness):
        network = dmft.MLP(activation="tanh", richness=richness)
        return dmft.solve(network, random_tasks(), DESCENT, dmft.FiniteWidth(), record=ENDS).outputs

    for richness in (1e-6, 1e-4, 1e-3):
        np.testing.assert_allclose(outputs(richness), outputs(0), atol=2e-4)


@slow
@pytest.mark.parametrize(
    ("depth", "activation", "middle"),
    # Three ReLU layers of width 32 are still far from the asymptote: the slope from there is −0.6.
    [(1, "relu", 128), (3, "tanh", 128), (3, "relu", 256)],
)
def test_the_gap_falls_as_the_root_of_the_width(depth, activation, middle):
    network = dmft.MLP(depth=depth, activation=activation)
    widths = middle // 4, middle, 4 * middle
    comparison = dmft.compare(network, random_tasks(), DESCENT, widths=widths, replicas=32)
    assert comparison.rate.stderr < 0.04
    assert abs(comparison.rate.value + 0.5) < 3 * comparison.rate.stderr
    assert comparison.width_for(float(comparison.gap.value[1])) == approx(middle, rel=0.3)
    assert f"{widths[-1]:,}" in str(comparison)


@functools.cache
def deep_gradient(solver, flow):
    """Of a linear function of the outputs: a mean of losses would add the networks' variance."""
    tasks, training = random_tasks((3, 3)), dmft.GradientDescent(learning_rate=0.5, steps=10)
    training = dmft.GradientFlow(duration=5, reverse_only=True) if flow else training

    def problem(settings):
        network = dmft.MLP(depth=2 if flow else 3, activation="tanh", richness=settings["richness"])
        return network, [tasks[0], dmft.Task(settings["x"], tasks[1].y)], training

    def kept(solution):
        return (solution.outputs[-1, :3] * tasks[0].y).mean()

    return dmft.gradient(kept, problem, dict(richness=1.0, x=tasks[1].x), solver=solver)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solver", "flow"),
    [
        (dmft.Causal(replicas=1), False),
        pytest.param(
            dmft.FixedPoint(samples=1024, replicas=1), False, marks=pytest.mark.exhaustive
        ),
        pytest.param(dmft.Causal(replicas=1), True, marks=pytest.mark.exhaustive),
    ],
)
def test_deep_gradients_equal_those_of_real_networks(solver, flow):
    limit = deep_gradient(solver, flow)
    finite = deep_gradient(dmft.FiniteWidth(width=512, replicas=2), flow)
    for name in ("richness", "x"):
        error = np.hypot(rms(limit.stderr[name]), rms(finite.stderr[name]))
        assert (
            rms(limit.value[name], finite.value[name]) < 3 * error < 0.5 * rms(finite.value[name])
        )

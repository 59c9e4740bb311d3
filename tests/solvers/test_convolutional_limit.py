"""Infinitely many channels, against outside references, closed forms and real networks."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import ENDS, approx, reference, reference_error, rms
from plain_convolutions import first_weights, images, last_features, written_out

import dmft

pytestmark = pytest.mark.filterwarnings("ignore:Filters between layers")

SCALES = dict(weight_scale=1.3, bias_scale=0.4, weight_init=0.9, bias_init=1.2, readout_init=0.8)
PLAIN = dict(batch_norm=False, pooling="none")
STEPS = dmft.GradientDescent(learning_rate=0.5, steps=10)


def as_pixels(task):
    """An image of one pixel, whose channels are the inputs."""
    return dmft.Task(task.x[:, None, None], task.y, channel_axis=-1)


def pixelwise(network):
    """On one pixel, a 1 × 1 convolution is a dense layer."""
    settings = {name: x for name, x in vars(network).items() if name not in ("skip", "layer")}
    return dmft.CNN(kernel_size=1, **PLAIN, **settings)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_on_one_pixel_the_kernels_are_an_mlps(activation):
    network = dmft.MLP(depth=3, activation=activation, output_bias_scale=0.3, **SCALES)
    left, right = images((5,))
    expected = dmft.lazy_kernels(network, left, right)
    found = dmft.lazy_kernels(pixelwise(network), as_pixels(left), as_pixels(right))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        dict(activation="relu", batch_norm=False, pooling="average"),
        dict(activation="erf", layer_norm=True, pooling="none", stride=2, flatten=True),
        pytest.param(
            dict(activation="relu", layer_norm=True, pooling="average", kernel_size=5),
            marks=pytest.mark.optimized,
        ),
    ],
)
def test_the_kernels_are_those_of_wide_networks(options):
    network, width, count = dmft.CNN(depth=2, **options, **SCALES), 128, 48
    tasks = images((5, 6, 2), sizes=(2, 1))
    x = jnp.concatenate([task.x for task in tasks])

    @jax.jit
    def kernels(replica):
        weights = first_weights(network, tasks, width, replica)
        slopes = jax.jacrev(lambda w: written_out(network, w, x, x)[:, 0])(weights)
        flat = jnp.concatenate([one.reshape(len(x), -1) for one in jax.tree.leaves(slopes)], 1)
        features = last_features(network, weights, x, x)
        return jnp.stack([features @ features.T / width, width * flat @ flat.T])

    found = np.stack([kernels(replica) for replica in range(count)])
    expected = np.stack(dmft.lazy_kernels(network, tasks))
    error = found.std(axis=0, ddof=1) / count**0.5
    assert np.all(error < 0.03 * expected.max(axis=(1, 2), keepdims=True))
    assert np.all(abs(found.mean(axis=0) - expected) < 4 * error)


def test_kernels_find_the_channels_first_or_last():
    network, x = dmft.CNN(depth=1, **PLAIN), images((6, 6, 3))[0].x
    last, first = (dmft.lazy_kernels(network, one) for one in (x, jnp.moveaxis(x, -1, 1)))
    np.testing.assert_array_equal(first, last)
    with pytest.raises(ValueError, match="need images"):
        dmft.lazy_kernels(network, x[:, 0, 0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["one_layer_relu", "adam_one_layer", "ewc_one_layer", "mas_one_layer"]
)
def test_on_one_pixel_the_limit_meets_the_references(name):
    case, (network, tasks, training) = reference(name)
    problem = pixelwise(network), [as_pixels(task) for task in tasks], training
    solution = dmft.solve(*problem, dmft.Causal(), record=ENDS)
    assert reference_error(case, solution) < case["tolerance_rms"]


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 2])
def test_at_richness_0_sampled_channels_agree_with_exact(depth, tmp_path):
    network = dmft.CNN(depth=depth, richness=0, layer_norm=True, pooling="average", flatten=True)
    tasks, record = images((4, 5, 2)), dmft.Record(per_phase=1, kernels=True, per_output=True)
    exact = dmft.solve(network, tasks, STEPS, dmft.Exact(), record=record)
    found = dmft.solve(network, tasks, STEPS, record=record)
    assert not any("replicas differ" in note for note in found.notes)
    error = rms(found.outputs_stderr, 0)
    assert rms(found.outputs, exact.outputs) < 2 * error < 0.1 * rms(exact.outputs, 0)
    kernel = found.estimate(lambda one: one.feature_kernel)
    assert rms(kernel.value, exact.feature_kernel) < 3 * rms(kernel.stderr, 0)
    assert found.width_bias is not None
    exact.save(tmp_path / "exact.nc")
    np.testing.assert_array_equal(dmft.Solution.load(tmp_path / "exact.nc").ntk, exact.ntk)
    assert len(dmft.plots.kernels(exact).axes) == 8


def test_exact_refuses_a_linear_cnn_that_learns_features():
    network = dmft.CNN(depth=1, activation="linear", **PLAIN)
    with pytest.raises(dmft.SolveError, match="linear activation in an MLP"):
        dmft.solve(network, images((2, 2)), STEPS, dmft.Exact())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "training", "solver"),
    [
        (dmft.CNN(depth=1, flatten=True), STEPS, dmft.Causal(samples=1024)),
        (
            dmft.ResNet(depth=3, scale_branches=True),
            dmft.GradientDescent(optimizer=dmft.MuP(optax.adam(0.002, eps=1e-3)), steps=4),
            dmft.Causal(samples=128, extrapolate=True),
        ),
    ],
    ids=["CNN", "ResNet"],
)
def test_real_networks_approach_the_limit_as_the_root_of_their_width(network, training, solver):
    tasks = images((8, 8, 2), sizes=(8, 8))
    found = dmft.compare(network, tasks, training, widths=(16, 128), solver=solver, record=ENDS)
    assert abs(found.rate.value + 0.5) < 3 * found.rate.stderr < 0.25


@pytest.mark.slow
def test_going_on_from_a_file_equals_one_solve_with_decay_and_a_method(tmp_path):
    network, tasks = dmft.CNN(depth=2), images((4, 4))
    adamw = dmft.MuP(optax.adamw(0.02, weight_decay=0.1))
    training = dmft.GradientDescent(optimizer=adamw, steps=3, method=dmft.methods.EWC(1.0))
    solver, keep = dmft.Causal(samples=8, replicas=2), dmft.Record(per_phase=1, checkpoint=True)
    whole = dmft.solve(network, tasks, training, solver, record=ENDS)
    dmft.solve(network, tasks[0], training, solver, record=keep).save(tmp_path / "a.nc")
    start = dmft.Solution.load(tmp_path / "a.nc")
    second = dataclasses.replace(training, phases=[1])  # batch norm needs task 0's images again
    later = dmft.solve(network, tasks, second, start=start, record=ENDS)
    np.testing.assert_allclose(later.outputs, whole.outputs[1:], atol=1e-5)


@pytest.mark.slow
def test_gradients_through_max_pooling_count_the_changes_of_position():
    tasks = images((6, 6, 2))

    def loss(richness, tasks=tasks, **options):
        network = dmft.CNN(depth=1, activation="tanh", batch_norm=False, richness=richness)
        solver = dmft.Causal(samples=512, replicas=2)
        return dmft.solve(network, tasks, STEPS, solver, record=ENDS, **options).loss[-1].mean()

    expected = (loss(3.6) - loss(2.4)) / 1.2
    assert jax.grad(loss)(3.0) == approx(expected, rel=0.05)
    with pytest.raises(ValueError, match="Through max-pooling"):
        jax.grad(lambda x: loss(3.0, dmft.Task(x, tasks[0].y), derivative=dmft.Smoothing()))(
            tasks[0].x
        )


def test_an_optimiser_without_a_limit_is_refused():
    training = dmft.GradientDescent(optimizer=dmft.MuP(optax.lamb(0.1)), steps=1)
    with pytest.raises(ValueError, match="no infinite-width limit"):
        dmft.solve(dmft.CNN(depth=1), images((2, 2)), training)


@pytest.mark.slow
def test_a_study_takes_the_options_and_few_channels(tmp_path):
    study = dict(
        data=dict(name="digits", sequence="permuted", per_class=1, test_per_class=1),
        network=dict(architecture="cnn", depth=1, kernel_size=1, pooling="none", layer_norm=True),
        training=dict(learning_rate=0.1, steps=1),
        solver=dict(replicas=2),
    )
    dmft.studies.run(study, tmp_path, progress=False)
    settings = dmft.studies.solution(tmp_path).settings
    assert settings["solver"]["samples"] == 128
    assert (settings["network"]["kernel_size"], settings["network"]["batch_norm"]) == (1, False)

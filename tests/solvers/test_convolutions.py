"""The CNN and the ResNet, against networks written out with XLA's convolution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ENDS

import dmft
from dmft.problem._problem import assemble
from dmft.solvers.finite._convolutional import Convolutional

WIDTH, OUTPUTS = 6, 4


def images(shape=(12, 12, 2), sizes=(6, 4)):
    """Two tasks, each with its own head."""
    rng = np.random.default_rng(0)
    return [
        dmft.Task(
            rng.normal(size=(size, *shape)),
            labels=2 * number + np.arange(size) % 2,
            classes=OUTPUTS,
            outputs=[2 * number, 2 * number + 1],
        )
        for number, size in enumerate(sizes)
    ]


def written_out(network, weights, x, reference):
    """Batch norm takes its statistics from `reference`."""
    resnet, count = isinstance(network, dmft.ResNet), len(x)
    x = jnp.concatenate([x, reference])
    for number, matrix in enumerate(weights.matrices):
        size, stride = (7 if number == 0 else 3, 2) if resnet else (3, 1)  # one block in a stage
        kernel = matrix.reshape(size, size, -1, WIDTH) / len(matrix) ** 0.5
        layout = "NHWC", "HWIO", "NHWC"
        h = jax.lax.conv_general_dilated(
            x, kernel, (stride,) * 2, [(size // 2,) * 2] * 2, dimension_numbers=layout
        )
        if network.batch_norm:
            mean, variance = h[count:].mean((0, 1, 2)), h[count:].var((0, 1, 2))
            gain, shift = weights.norms[number]
            h = gain * (h - mean) / jnp.sqrt(variance + 1e-5) + shift
        if resnet and number:
            x = jnp.tanh(x[:, ::2, ::2] + h / 3**0.5)
        else:
            window = 1, 2, 2, 1
            x = jax.lax.reduce_window(jnp.tanh(h), -jnp.inf, jax.lax.max, window, window, "SAME")
    return x[:count].mean((1, 2)) @ weights.readout.T / (network.richness * WIDTH)


@pytest.mark.parametrize(
    "network",
    [
        dmft.ResNet(depth=3, activation="tanh", richness=0.5, scale_branches=True),
        pytest.param(
            dmft.CNN(depth=2, activation="tanh", batch_norm=False), marks=pytest.mark.slow
        ),
    ],
    ids=["ResNet", "CNN"],
)
def test_training_follows_the_definition(network):
    tasks, training = (
        images(),
        dmft.GradientDescent(learning_rate=0.2, steps=3, loss="cross_entropy"),
    )
    solution = dmft.solve(
        network, tasks, training, dmft.FiniteWidth(width=WIDTH, replicas=1), record=ENDS
    )
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), 0), 2)
    weights = first = Convolutional(assemble(network, tasks, training)).initialize(WIDTH, key)

    @jax.jit
    def outputs(weights, x, reference):
        return written_out(network, weights, x, reference) - written_out(
            network, first, x, reference
        )

    @jax.jit
    def step(weights, x, y, head):
        def loss(weights):
            logits = outputs(weights, x, x)[:, head]
            return -jnp.mean(jnp.sum(y[:, head] * jax.nn.log_softmax(logits), axis=1))

        rate = 0.2 * network.richness**2 * WIDTH
        return jax.tree.map(lambda w, g: w - rate * g, weights, jax.grad(loss)(weights))

    everything = jnp.concatenate([task.x for task in tasks])
    for number, task in enumerate(tasks):
        for _ in range(3):
            weights = step(weights, task.x, task.y, jnp.array(task.outputs))
        expected = outputs(weights, everything, task.x)
        assert np.abs(expected).max() > 1e-3
        np.testing.assert_allclose(solution.outputs[1 + number], expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("solver", [dmft.Causal(), dmft.FixedPoint(), dmft.Exact()])
def test_the_limit_refuses_convolutions(solver):
    training = dmft.GradientDescent(learning_rate=1, steps=1)
    with pytest.raises(ValueError, match=r"train this ResNet with dmft\.FiniteWidth"):
        dmft.solve(dmft.ResNet(), images(), training, solver)


def test_mistakes_are_named():
    training = dmft.GradientDescent(learning_rate=1, steps=1)
    with pytest.raises(ValueError, match="need images"):
        dmft.solve(dmft.CNN(), images((9,)), training, dmft.FiniteWidth())
    with pytest.raises(ValueError, match="3 equal stages"):
        dmft.ResNet(depth=4)
    with pytest.raises(TypeError, match="no setting `richnes`"):
        dmft.CNN(richnes=1)
    with pytest.raises(ValueError, match="fully connected networks only"):
        dmft.lazy_kernels(dmft.CNN(), images())


@pytest.mark.slow
def test_a_checkpoint_keeps_batch_norms_statistics_and_kernels_are_recorded():
    tasks = images((7, 5))
    training = dmft.GradientDescent(learning_rate=0.3, epochs=3, batch_size=4)
    record = dmft.Record(per_phase=1, checkpoint=True, kernels=True, samples=2)
    solution = dmft.solve(
        dmft.CNN(depth=2), tasks, training, dmft.FiniteWidth(width=8, replicas=2), record=record
    )
    found = dmft.predict(solution, tasks[0].x).value
    np.testing.assert_allclose(found, solution.outputs[-1, :6], atol=1e-5)
    assert solution.ntk is None
    assert 0 < float(dmft.analysis.feature_evolution(solution)) < 1
    assert solution.to_xarray()["replica_preactivations"].shape == (2, 3, 2, 10, 2)
    assert len(dmft.plots.kernels(solution).axes) == 4


@pytest.mark.slow
def test_only_mup_keeps_an_mlps_updates_across_widths():
    tasks, training = images((8,)), dmft.GradientDescent(learning_rate=0.5, steps=2)
    for parameterization, expected in (("mup", 0), ("neural_tangent", -0.5)):
        check = dmft.analysis.coordinate_check(
            dmft.MLP(depth=2), tasks, training, widths=(64, 512), parameterization=parameterization
        )
        np.testing.assert_allclose(check.exponent().value, expected, atol=0.1)
        np.testing.assert_allclose(check.exponent("activations").value, 0, atol=0.05)


@pytest.mark.slow
def test_a_resnet_keeps_its_sizes_across_widths_and_with_scaled_branches_across_depths():
    task, training = images((32, 32), (24,)), dmft.GradientDescent(learning_rate=0.05, steps=1)

    def check(scaled, **grid):
        network = dmft.ResNet(depth=3, scale_branches=scaled)
        return dmft.analysis.coordinate_check(network, task, training, **grid)

    wide = check(True, widths=(16, 128))
    np.testing.assert_allclose(wide.exponent("activations").value, 0, atol=0.1)
    np.testing.assert_allclose(wide.exponent("updates").value, 0, atol=0.15)
    scaled, plain = (check(s, widths=(32,), depths=(3, 12)) for s in (True, False))
    np.testing.assert_allclose(scaled.exponent("activations", along="depth").value, 0, atol=0.15)
    np.testing.assert_allclose(scaled.exponent("updates", along="depth").value, 0, atol=0.25)
    assert plain.exponent("activations", along="depth").value[-1] > 0.3
    assert plain.exponent("updates", along="depth").value[-1] > 0.5

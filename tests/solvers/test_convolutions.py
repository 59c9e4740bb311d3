"""The CNN and the ResNet, against networks written out with XLA's convolution."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import ENDS, ONE_NETWORK
from plain_convolutions import first_weights, images, written_out

import dmft
from dmft.networks._convolutions import Convolution

WIDTH = 6


@pytest.mark.slow
@pytest.mark.parametrize(
    "network",
    [
        dmft.ResNet(depth=3, activation="tanh", richness=0.5, scale_branches=True),
        dmft.CNN(depth=2, activation="tanh", batch_norm=False),
        dmft.CNN(
            depth=2,
            activation="tanh",
            kernel_size=5,
            stride=2,
            layer_norm=True,
            pooling="average",
            flatten=True,
            bias_scale=0.5,
        ),
    ],
    ids=["ResNet", "CNN", "options"],
)
def test_training_follows_the_definition(network):
    tasks, training = (
        images((12, 18, 2)),
        dmft.GradientDescent(learning_rate=0.2, steps=3, loss="cross_entropy"),
    )
    solution = dmft.solve(
        network, tasks, training, dmft.FiniteWidth(width=WIDTH, replicas=1), record=ENDS
    )
    weights = first = first_weights(network, tasks, WIDTH)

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


@pytest.mark.slow
def test_an_accelerator_trains_a_resnet_as_a_cpu_does(monkeypatch):
    def outputs(record):
        network, training = (
            dmft.ResNet(depth=3, activation="tanh"),
            dmft.GradientDescent(learning_rate=0.2, steps=4),
        )
        return dmft.solve(network, images((6, 6)), training, ONE_NETWORK, record=record).outputs[-1]

    expected, calls, convolve = outputs(ENDS), [], Convolution.convolve
    monkeypatch.setattr("dmft.networks._convolutions.on_cpu", lambda: False)
    monkeypatch.setattr(Convolution, "convolve", lambda *all: calls.append(1) or convolve(*all))
    found = outputs(dmft.Record(per_phase=2))  # another record, so that it is compiled anew
    assert calls
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(("size", "stride"), [(1, 2), (2, 1), (3, 1), (3, 2), (4, 3), (5, 2)])
def test_an_accelerators_convolution_is_the_product_with_the_patches(size, stride):
    rng, layer = np.random.default_rng(0), Convolution(size, stride)
    x, matrix = (rng.normal(size=s).astype("f") for s in ((2, 7, 6, 3), (3 * size**2, 4)))
    expected = np.asarray(jax.jit(layer.patches)(x)) @ matrix
    np.testing.assert_allclose(layer.convolve(x, matrix), expected, atol=1e-5)


def test_max_poolings_gradient_survives_compilation():
    rng = np.random.default_rng(0)
    h, gain, shift = (rng.normal(size=shape) for shape in ((8, 8, 8, 1024), 1024, 1024))

    def slopes(h, gain, shift):
        pooled, backward = jax.vjp(lambda h: Convolution(3, 1, "max").pool(h * gain + shift), h)
        return pooled, *backward(jnp.ones_like(pooled))

    found = np.asarray(jax.jit(slopes)(h, gain, shift)[1]).reshape(8, 4, 2, 4, 2, -1)
    np.testing.assert_allclose(found.sum(axis=(2, 4)) / gain, 1, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["EWC", "MAS"])
def test_importances_are_those_of_single_examples_under_fixed_statistics(name):
    network = dmft.CNN(depth=2, activation="tanh", richness=0.5, flatten=True)
    tasks, rate, strength = images((5, 6, 2)), 0.1, 0.3
    method = getattr(dmft.methods, name)(strength)
    training = dmft.GradientDescent(learning_rate=rate, steps=3, method=method)
    solver = dmft.FiniteWidth(width=WIDTH, replicas=1)
    found = dmft.solve(network, tasks, training, solver, record=ENDS).outputs[-1]

    first = first_weights(network, tasks, WIDTH)
    # ĝ = (γ N / s) ∇θ and θ − θ* = γ s (û − û*), with s = 1/√N between hidden layers.
    s = jax.tree.map(lambda _: 1.0, first)
    s = s._replace(matrices=(1.0, WIDTH**-0.5))
    gain = network.richness * WIDTH

    def outputs(weights, x, reference, fixed=None):
        now = written_out(network, weights, x, reference, fixed)
        return now - written_out(network, first, x, reference)

    def train(weights, task, importance):
        anchor, head = weights, jnp.array(task.outputs)

        def loss(weights):
            errors = (outputs(weights, task.x, task.x) - task.y)[:, head]
            return jnp.mean(jnp.sum(errors**2, axis=1)) / 2

        def step(w, g, f, old):
            return w - rate * (network.richness * gain * g + strength * f * (w - old))

        gradient = jax.jit(jax.grad(loss))
        for _ in range(3):
            weights = jax.tree.map(step, weights, gradient(weights), importance, anchor)
        return weights

    weights = train(first, tasks[0], jax.tree.map(jnp.zeros_like, first))

    def each(varied):
        f = outputs(varied, tasks[0].x, tasks[0].x, fixed=weights)[:, :2]
        return f if name == "EWC" else jnp.sum(f**2, axis=1, keepdims=True)

    def importance(slopes, s):
        slopes = gain / s * slopes
        return (slopes**2 if name == "EWC" else 2 * abs(slopes)).sum(axis=1).mean(axis=0)

    importances = jax.tree.map(importance, jax.jit(jax.jacrev(each))(weights), s)
    everything = jnp.concatenate([task.x for task in tasks])
    held, free = (
        outputs(train(weights, tasks[1], optax.tree.scale(on, importances)), everything, tasks[1].x)
        for on in (1.0, 0.0)
    )
    assert np.abs(held - free).max() > 3e-4
    np.testing.assert_allclose(found, held, atol=1e-5)


@pytest.mark.parametrize(
    ("network", "solver", "message"),
    [
        (dmft.ResNet(), dmft.FixedPoint(), r"train this ResNet with dmft\.FiniteWidth"),
        (dmft.ResNet(batch_norm=False, pooling="none"), dmft.Exact(), "no closed form"),
        (dmft.CNN(pooling="average"), dmft.Exact(), "no closed form"),
        (dmft.CNN(batch_norm=False), dmft.Exact(), "no closed form"),
    ],
)
def test_what_a_solver_lacks_is_refused(network, solver, message):
    with pytest.raises(ValueError, match=message):
        dmft.solve(network, images(), dmft.GradientDescent(learning_rate=1, steps=1), solver)


def test_mistakes_are_named():
    training = dmft.GradientDescent(learning_rate=1, steps=1)
    with pytest.raises(ValueError, match="need images"):
        dmft.solve(dmft.CNN(), images((9,)), training, dmft.FiniteWidth())
    with pytest.raises(ValueError, match="3 equal stages"):
        dmft.ResNet(depth=4)
    with pytest.raises(TypeError, match="no setting `richnes`"):
        dmft.CNN(richnes=1)
    with pytest.raises(ValueError, match="must be odd"):
        dmft.CNN(kernel_size=4)
    with pytest.raises(ValueError, match="Did you mean 'average'"):
        dmft.CNN(pooling="averag")
    with pytest.raises(ValueError, match="not both"):
        dmft.ResNet(batch_norm=True, layer_norm=True)
    with pytest.raises(ValueError, match="no closed form"):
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

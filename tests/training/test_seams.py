"""A user's method, rule or layer is one small class, and means the same to every solver."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import (
    ENDS,
    NARROW,
    ONE_NETWORK,
    SMALL,
    SMALL_ITERATED,
    WIDE,
    approx,
    assert_agree,
    random_tasks,
    rms,
)

import dmft
from dmft.methods import Method, Space

slow = pytest.mark.slow
PLAIN = dmft.GradientDescent(learning_rate=0.3, steps=10)


def using(**changes):
    return dataclasses.replace(PLAIN, **changes)


def tanh(depth=1):
    return dmft.MLP(depth=depth, activation="tanh", bias_scale=0.3, output_bias_scale=0.5)


class L1Pull(Method):
    """An L1 pull towards the weights with which the last phase ended."""

    strength: jax.Array

    def init(self, parameters):
        return parameters

    def gradient(self, state, gradient, parameters, info):
        def pulled(g, now, then):
            return g + self.strength * jnp.sign(now - then)

        return jax.tree.map(pulled, gradient, parameters, state)

    def end_phase(self, state, parameters, info):
        return parameters


L1 = using(method=L1Pull(jnp.array(0.08)))


@slow
@pytest.mark.parametrize("inputs", [12, 3], ids=["fewer examples", "fewer inputs"])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_new_method_agrees_between_the_limit_and_real_networks(depth, inputs):
    problem = tanh(depth), random_tasks(inputs=inputs)
    limit = dmft.solve(*problem, L1, dmft.Causal(samples=512), record=ENDS)
    real = WIDE
    assert_agree(limit, dmft.solve(*problem, L1, real, record=ENDS))
    without = dmft.solve(*problem, using(method=L1Pull(jnp.array(0.0))), real, record=ENDS)
    assert rms(limit.outputs, without.outputs) > 10 * rms(limit.outputs_stderr)


@slow
def test_fixed_point_takes_a_method_on_the_same_draws_as_causal():
    problem = tanh(), random_tasks(), L1
    iterated = dmft.solve(*problem, SMALL_ITERATED, record=ENDS)
    assert rms(iterated.outputs, dmft.solve(*problem, SMALL, record=ENDS).outputs) < 1e-3


class SignDescent(dmft.rules.UpdateRule):
    def update(self, state, gradient, parameters, info):
        return jax.tree.map(lambda g: -jnp.sign(g), gradient), state


@slow
def test_a_rule_sees_unit_coordinates():
    """Against a network written here, whose hidden matrix moves by 1/√width for a unit step."""
    (task,), width, rate = random_tasks((4,)), 1000, 0.05
    rng = np.random.default_rng(0)
    x, y, found = np.asarray(task.x) / 10**0.5, np.asarray(task.y[:, 0]), []
    for _ in range(12):
        w, m, z = (rng.normal(size=shape) for shape in ((10, width), (width, width), width))
        start = np.tanh(np.tanh(x @ w) @ m / width**0.5) @ z
        for _ in range(5):
            first = np.tanh(x @ w)
            second = np.tanh(first @ m / width**0.5)
            outputs = (second @ z - start) / width
            above = (y - outputs)[:, None] * (1 - second**2) * z
            w = w + rate * np.sign(x.T @ (above @ m.T * (1 - first**2)))
            m = m + rate * np.sign(first.T @ above) / width**0.5
            z = z + rate * np.sign((y - outputs) @ second)
        found.append(outputs)
    training = dmft.GradientDescent(optimizer=SignDescent(), learning_rate=rate, steps=4)
    limit = dmft.solve(
        dmft.MLP(depth=2, activation="tanh"), task, training, dmft.Causal(samples=512)
    )
    assert rms(limit.outputs[-1, :, 0], np.mean(found, axis=0)) < 0.03 * rms(found)


class Shrunk(Method):
    """Twice the weights m, a term ¼ Σ m f², and a third of each update: descent on ⅔ y."""

    space = Space.COEFFICIENTS

    def batch(self, state, batch, info):
        return dataclasses.replace(batch, weights=2 * batch.weights)

    def loss(self, state, batch, outputs, info):
        return batch.weights @ jnp.sum(outputs**2, axis=1) / 4

    def update(self, state, update, gradient, parameters, info):
        return jax.tree.map(lambda u: u / 3, update), state


@slow
@pytest.mark.parametrize(
    ("depth", "solver"),
    [
        (2, SMALL),
        (1, SMALL_ITERATED),
        (2, NARROW),
    ],
)
def test_the_hooks_on_the_batch_the_loss_and_the_update(depth, solver):
    tasks = random_tasks((3, 2))
    found = dmft.solve(tanh(depth), tasks, using(method=Shrunk()), solver, record=ENDS)
    nearer = [dmft.Task(task.x, task.y * 2 / 3) for task in tasks]
    uncorrected = using(layer_rates=[1] * (depth + 1))
    expected = dmft.solve(tanh(depth), nearer, uncorrected, solver, record=ENDS)
    np.testing.assert_allclose(found.outputs, expected.outputs, atol=5e-4)
    assert not found.notes  # a linear method keeps the low rank


@pytest.mark.parametrize(
    ("space", "shapes"),
    [
        (Space.COEFFICIENTS, ((8, 512), (64, 512))),
        (Space.LOW_RANK, ((10, 512), (64, 512))),
        (Space.EXPLICIT, ((10, 512), (512, 512))),
    ],
)
def test_a_method_gets_the_cheapest_space_that_serves(space, shapes):
    seen = []

    class Looking(Method):
        def init(self, parameters):
            seen.append((parameters["weight_1"].shape, parameters["weight_2"].shape))

    Looking.space = space
    solver = dmft.Causal(samples=512, replicas=1)
    jax.eval_shape(lambda: dmft.solve(tanh(2), random_tasks(), using(method=Looking()), solver))
    assert seen[0] == shapes


@slow
def test_a_methods_strength_has_a_gradient():
    class Quadratic(L1Pull):
        def gradient(self, state, gradient, parameters, info):
            return jax.tree.map(
                lambda g, u, a: g + self.strength * (u - a), gradient, parameters, state
            )

    def loss(training):
        return dmft.solve(tanh(), random_tasks(), training, SMALL, record=ENDS).loss[-1, 0]

    found = jax.grad(lambda strength: loss(using(method=Quadratic(strength))))(0.5)
    above, below = (loss(using(pull=[k, k], layer_rates=[1, 1])) for k in (0.52, 0.48))
    assert found == approx((above - below) / 0.04, rel=0.01)


@slow
def test_a_methods_state_carries_on_through_a_file(tmp_path):
    class Remembering(L1Pull):
        def end_phase(self, state, parameters, info):
            return jax.tree.map(lambda u: u / 2, parameters)

    tasks, method = random_tasks(), Remembering(jnp.array(0.08))
    first, second, both = (using(method=method, phases=p) for p in ([0], [1], [0, 1]))
    solver, keep = NARROW, dmft.Record(checkpoint=True)
    dmft.solve(tanh(), tasks, first, solver, record=keep).save(tmp_path / "a.nc")
    start = dmft.Solution.load(tmp_path / "a.nc")
    found = dmft.solve(tanh(), tasks, second, start=start, keep_optimizer_state=True)
    expected = dmft.solve(tanh(), tasks, both, solver)
    np.testing.assert_allclose(found.outputs[-1], expected.outputs[-1], atol=1e-5)


@slow
def test_a_method_on_a_convolutional_network_equals_the_built_in_pull():
    class Quadratic(Method):
        def gradient(self, state, gradient, parameters, info):
            return jax.tree.map(lambda g, u: g + u, gradient, parameters)

    rng = np.random.default_rng(0)
    problem = (
        dmft.CNN(depth=2, batch_norm=False),
        dmft.Task(rng.normal(size=(4, 4, 4)), [1, -1] * 2),
    )
    found, expected = (
        dmft.solve(*problem, training, ONE_NETWORK, record=ENDS).outputs
        for training in (using(method=Quadratic()), using(pull=[1.0]))
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("solver", "depth", "changes", "message"),
    [
        (dmft.Exact(), 1, {}, "Exact holds no weights"),
        (dmft.FixedPoint(), 2, {}, "Two-time kernels hold no weights"),
        (SMALL, 1, dict(weight_decay=0.1), "under `weight_decay`"),
        (SMALL, 1, dict(method=L1Pull), "an instance of dmft.methods.Method"),
    ],
)
def test_a_method_that_cannot_be_honoured_is_refused(solver, depth, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dmft.solve(tanh(depth), random_tasks(), dataclasses.replace(L1, **changes), solver)


class Gated(dmft.layers.Layer):
    gain: jax.Array

    def forward(self, below, branch):
        return self.gain * below * jax.nn.sigmoid(branch) + branch


@slow
def test_a_new_layer_agrees_with_real_networks_down_to_richness_zero():
    record = dmft.Record(per_phase=1, kernels=True)

    @functools.cache
    def run(solver, richness, gain=1.0):
        network = dmft.MLP(
            depth=3, activation="tanh", richness=richness, layer=Gated(jnp.array(gain))
        )
        return dmft.solve(network, random_tasks(), PLAIN, solver, record=record)

    limit, real = dmft.Causal(), WIDE
    for richness in (0, 1):
        for name in ("outputs", "ntk"):
            assert_agree(run(limit, richness), run(real, richness), name)
    assert rms(run(limit, 1e-5).outputs, run(limit, 0).outputs) < 1e-3
    # The comparison could tell this layer from a dense one.
    gated, dense = run(real, 1), run(limit, 1, gain=0.0)
    error = np.hypot(rms(gated.outputs_stderr), rms(dense.outputs_stderr))
    assert rms(gated.outputs, dense.outputs) > 3 * error


@slow
def test_a_new_layer_that_repeats_the_residual_one_equals_it():
    class Again(dmft.layers.Layer):
        def forward(self, below, branch):
            return below + branch

        def branch_scale(self, depth):
            return depth**-0.5

    found, expected = (
        dmft.solve(
            dmft.MLP(depth=2, layer=layer), random_tasks(), using(layer_rates=[1] * 3), SMALL
        )
        for layer in (Again(), dmft.layers.Residual())
    )
    np.testing.assert_allclose(found.outputs, expected.outputs, atol=1e-4)
    assert expected.settings["network"]["skip"]


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda below, branch: below + jax.nn.relu(branch), "has a kink"),
        (lambda below, branch: below + jnp.cumsum(branch, -1), "each element by itself"),
        (lambda below, branch: below * branch, "dense and residual layers only"),
    ],
)
def test_a_layer_that_cannot_be_honoured_is_refused(forward, message):
    layer = type("New", (dmft.layers.Layer,), dict(forward=lambda self, *parts: forward(*parts)))
    with pytest.raises(ValueError, match=message):
        dmft.solve(dmft.MLP(depth=2, layer=layer()), random_tasks(), PLAIN, dmft.Exact())

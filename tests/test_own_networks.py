"""A network that a user writes runs in every solver that holds weights, with no other code."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import ENDS, NARROW, ONE_NETWORK, SMALL, assert_agree, random_tasks, rms

import dmft
from dmft.layers import Weights
from dmft.problem._assembly import assemble
from dmft.solvers.population._weights import plain_normals

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:Training did no better")
TRAINING = dmft.GradientDescent(learning_rate=0.2, steps=3)
KEEP = dmft.Record(per_phase=1, checkpoint=True)


class Gated(dmft.Network):
    def forward(self, ops, x):
        x = ops.activate("tanh", ops.input("first", x, bias="first_bias"))
        gate, value = ops.hidden("gate", x, bias="gate_bias"), ops.hidden("value", x)
        h = ops.pointwise(lambda gate, value: jax.nn.sigmoid(gate) * value, gate, value)
        return ops.readout("readout", ops.activate("linear", h))


class Recurrent(dmft.Network):
    def forward(self, ops, x):
        state = ops.activate("tanh", ops.input("in", x[:, 0]))
        for time in range(1, x.shape[1]):
            h = ops.linear(jnp.add, ops.input("in", x[:, time]), ops.hidden("again", state))
            state = ops.activate("tanh", h)
        return ops.readout("readout", state)


def attended(queries, keys, values):
    q, k, v = (x.reshape(*x.shape[:2], -1, 2) for x in (queries, keys, values))
    chances = jax.nn.softmax(jnp.einsum("isnd,itnd->inst", q, k))
    return jnp.einsum("inst,itnd->isnd", chances, v).reshape(values.shape)


class Attention(dmft.Network):
    def forward(self, ops, x):
        x = ops.input("embedding", x)
        square = ops.mean(ops.pointwise(jnp.square, x))
        gain = ops.vector(Weights("gain", law="constant"), x)
        x = ops.pointwise(lambda x, square, gain: gain * x / jnp.sqrt(square), x, square, gain)
        heads = [ops.hidden(name, x, size=2) for name in ("queries", "keys", "values")]
        h = ops.hidden("out", ops.pointwise(attended, *heads))
        return ops.readout("readout", ops.activate("tanh", h))


class Plain:
    """The operations on raw weights, as their docstrings define them."""

    def __init__(self, weights):
        self.weights = weights

    def input(self, name, x, bias=None, size=1):
        return x @ self.weights[name] / x.shape[-1] ** 0.5 + self.weights.get(bias, 0)

    hidden = input

    def readout(self, name, x):
        width, x = x.shape[-1], x.reshape(len(x), -1)
        return x @ self.weights[name].reshape(-1, x.shape[1]).T / (width * x.shape[1]) ** 0.5

    def vector(self, weights, like):
        return self.weights[weights.name]

    def activate(self, name, h):
        return jnp.tanh(h) if name == "tanh" else h

    def pointwise(self, function, *vectors):
        return function(*vectors)

    linear = pointwise

    def mean(self, x):
        return x.mean(axis=-1, keepdims=True)


def tasks_for(network):
    shape = (5,) if isinstance(network, Gated) else (3, 4)
    rng = np.random.default_rng(0)
    return [dmft.Task(rng.normal(size=(3, *shape)), rng.normal(size=(3, 2))) for _ in range(2)]


@pytest.mark.parametrize(
    "kind", [Gated, pytest.param(Recurrent, marks=slow), pytest.param(Attention, marks=slow)]
)
def test_a_real_network_trains_as_plain_autodiff_has_it(kind):
    network, width = kind(richness=0.7), ONE_NETWORK.width
    tasks = tasks_for(network)
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), 0), 2)
    weights = initial = plain_normals(assemble(network, tasks, TRAINING), width, key)
    weights = initial = initial | dict(gain=jnp.ones(width))

    def outputs(weights, x):
        return (network.forward(Plain(weights), x) - network.forward(Plain(initial), x)) / 0.7

    @jax.jit
    def step(weights, x, y):
        slope = jax.grad(lambda w: jnp.sum((outputs(w, x) - y) ** 2) / (2 * len(x)))(weights)
        return optax.tree.add_scale(weights, -0.2 * 0.7**2 * width, slope)

    for task in (task for task in tasks for _ in range(3)):
        weights = step(weights, task.x, task.y)
    found = dmft.solve(network, tasks, TRAINING, ONE_NETWORK, record=ENDS).outputs[-1]
    expected = outputs(weights, jnp.concatenate([task.x for task in tasks]))
    assert rms(expected, 0) > 0.05
    np.testing.assert_allclose(found, expected, atol=2e-5)


@slow
@pytest.mark.parametrize("richness", [0.0, 1.0])
def test_wide_gated_networks_approach_their_limit(richness):
    problem = Gated(richness=richness), tasks_for(Gated()), dataclasses.replace(TRAINING, steps=10)
    solvers = dmft.Causal(samples=2048, replicas=8), dmft.FiniteWidth(width=512, replicas=8)
    limit, real = (dmft.solve(*problem, solver, record=ENDS) for solver in solvers)
    assert limit.stats["rank"].max() < 200 and rms(limit.outputs[-1], 0) > 0.1
    assert_agree(limit, real)


class Dropped(dmft.Network):
    rate: jax.Array

    def forward(self, ops, x):
        features = ops.activate("linear", ops.input("first", x))
        return ops.readout(Weights("readout", init=1.0), ops.dropout(features, self.rate))


@slow
def test_dropout_before_the_readout_keeps_only_the_mean_of_its_masks_in_a_lazy_network():
    """A mask's square acts on the example's own output in training, but not at a record."""
    tasks, solver = random_tasks((4,)), dmft.Causal(samples=4096, replicas=4)
    one = dmft.GradientDescent(learning_rate=0.2, steps=1)
    kept, dropped = (
        dmft.solve(Dropped(jnp.array(rate), richness=0.0), tasks, one, solver, record=ENDS)
        for rate in (0.0, 0.5)
    )
    x, y = tasks[0].x, tasks[0].y
    expected = 0.2 * 2 * (x @ x.T / x.shape[1]) @ y / len(x)
    for found in (kept, dropped):
        assert rms(found.outputs[-1], expected) < 0.03 * rms(expected, 0)
    assert rms(dropped.outputs_stderr[-1], 0) > 3 * rms(kept.outputs_stderr[-1], 0)


@slow
@pytest.mark.parametrize("network", [Gated(), Dropped(jnp.array(0.3)), Recurrent()])
def test_it_goes_on_through_a_file_with_adam_and_a_method(network, tmp_path):
    tasks = tasks_for(network if isinstance(network, Recurrent) else Gated())
    terms = dict(optimizer=dmft.MuP(optax.adam(0.1, eps=1e-3)), method=dmft.methods.EWC(1.0))
    training = dmft.GradientDescent(steps=2, **terms)
    whole = dmft.solve(network, tasks, training, SMALL, record=ENDS)
    dmft.solve(network, tasks[0], training, SMALL, record=KEEP).save(tmp_path / "a.nc")
    start = dmft.Solution.load(tmp_path / "a.nc")
    with pytest.raises(ValueError, match="your own `forward`"):
        dmft.predict(start, tasks[0].x)
    later = dmft.solve(network, tasks, dataclasses.replace(training, phases=[1]), start=start)
    seen = dmft.predict(start, tasks[0].x, network=network).value
    np.testing.assert_allclose(seen, start.outputs[-1], atol=1e-5)
    # Alone, the first task gives the quasi-random points other directions.
    assert rms(later.outputs[-1], whole.outputs[-1]) < 4 * rms(whole.outputs_stderr[-1], 0) + 1e-5


def written(body):
    class Written(dmft.Network):
        def forward(self, ops, x):
            return ops.readout("readout", body(ops, ops.activate("tanh", ops.input("first", x))))

    return Written()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda ops, h: h + h, "with a hidden vector directly"),
        (lambda ops, h: jnp.tanh(h), "with a hidden vector directly"),
        (lambda ops, h: ops.pointwise(jax.nn.softmax, h), "depends on the width"),
        (lambda ops, h: ops.pointwise(lambda h: h - h.mean(axis=0), h), "mixes examples"),
        (lambda ops, h: ops.linear(jnp.square, h), "not linear"),
        (lambda ops, h: ops.hidden("second", ops.mean(h)), "not a mean"),
        (lambda ops, h: ops.hidden("first", h), "`first` is shared"),
        (lambda ops, h: ops.input("second", h), "takes data"),
        (lambda ops, h: ops.hidden(Weights("second", law="he"), h), "Unknown `law`"),
        (lambda ops, h: ops.activate(jnp.cumsum, h), "each element by itself"),
    ],
)
def test_what_has_no_limit_is_refused_by_its_cause(body, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dmft.solve(written(body), random_tasks(), TRAINING, NARROW)


def test_noise_needs_steps():
    with pytest.raises(ValueError, match="use GradientDescent"):
        dmft.solve(Dropped(jnp.array(0.1)), random_tasks(), dmft.GradientFlow(duration=1.0))

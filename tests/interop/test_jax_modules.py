"""Flax and Equinox modules are read as the networks that they are, or refused with the cause."""

import sys

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import rms
from flax import linen
from flax.traverse_util import unflatten_dict
from scipy import stats

import dmft
from dmft.interop._initial_laws import Parameter, laws_of

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:Training did no better")
RNG = np.random.default_rng(0)


def described(network):
    return network.width, network.depth, network.activation.name, network.init


def roles(network):
    return {name: network._role_of(name) for name in network._traced.shapes}


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=Exception)


class Compact(linen.Module):
    between: object = lambda self, h, train: h

    @linen.compact
    def __call__(self, x, train=False):
        return linen.Dense(3)(
            self.between(self, linen.gelu(linen.Dense(16, name="first")(x)), train)
        )


def test_a_linen_mlp_is_a_standard_one_and_needs_no_nnx(monkeypatch):
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    monkeypatch.delattr(flax, "nnx", raising=False)
    assert described(dmft.from_flax(Compact(), inputs=5)) == (16, 1, "gelu_tanh", "flax")
    with pytest.raises(ValueError, match="pass `inputs="):
        dmft.from_flax(Compact())


class Mixed(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        h = linen.BatchNorm(not train, momentum=0.6)(linen.Conv(4, (2, 2))(x))
        h = linen.max_pool(linen.relu(h), (2, 1), (2, 1)).reshape(len(x), -1, 4)
        h += linen.MultiHeadDotProductAttention(2)(linen.LayerNorm()(h))
        return linen.Dense(2)(linen.RNN(linen.OptimizedLSTMCell(5))(h)[:, -1])


@slow
def test_a_linen_module_trains_as_its_script_does():
    model, x, y = (
        Mixed(),
        np.float32(RNG.normal(size=(5, 2, 3, 2))),
        np.float32(RNG.normal(size=(5, 2))),
    )
    network, optimizer = dmft.from_flax(model, x), optax.sgd(0.3, momentum=0.5)
    assert network._laws["OptimizedLSTMCell_0.hi.kernel"].name == "orthogonal"
    training, record = (
        dmft.GradientDescent(optimizer=optimizer, steps=3),
        dmft.Record(per_phase=1, checkpoint=True),
    )
    solution = dmft.solve(
        network, dmft.Task(x, y), training, dmft.FiniteWidth(replicas=1), record=record
    )
    weights = unflatten_dict(dmft.raw_weights(solution, trained=False), ".")
    fresh = jax.jit(model.init, static_argnums=2)(jax.random.key(0), x, False)
    carry = weights, optimizer.init(weights), dict(batch_stats=fresh["batch_stats"])

    @jax.jit
    def step(weights, state, statistics):
        def loss(weights):
            f, new = model.apply(dict(params=weights, **statistics), x, True, mutable="batch_stats")
            return optax.l2_loss(f, y).sum() / len(x), new

        slopes, statistics = jax.grad(loss, has_aux=True)(weights)
        updates, state = optimizer.update(slopes, state)
        return optax.apply_updates(weights, updates), state, statistics

    for _ in range(3):
        carry = step(*carry)
    expected = jax.jit(model.apply, static_argnums=2)(dict(params=carry[0], **carry[2]), x, False)
    assert rms(expected, solution.outputs[0]) > 0.05
    np.testing.assert_allclose(solution.outputs[-1], expected, atol=1e-4)


def counted(module, h, train):
    module.variable("counts", "calls", jnp.zeros, ())
    return h


@jax.custom_jvp
def surrogate(h):
    return jnp.tanh(h)


surrogate.defjvps(lambda tangent, *_: tangent)


@slow
@pytest.mark.parametrize(
    ("between", "message"),
    [
        (lambda m, h, t: surrogate(h), "`first.* not that of backpropagation"),
        (counted, "`calls`: it is state, in `counts`"),
        (lambda m, h, t: linen.softmax(h), "`first.kernel`: a softmax"),
        (lambda m, h, t: h + jax.random.normal(m.make_rng(), h.shape), "random numbers"),
        (lambda m, h, t: jax.lax.cond(h.sum() > 0, jnp.sin, jnp.cos, h), "branches"),
    ],
)
def test_another_linen_module_is_refused(between, message):
    with pytest.raises(ValueError, match=message):
        dmft.from_flax(Compact(between), inputs=5)


@slow
def test_a_bound_linen_module_is_judged_by_its_own_weights():
    fresh = Compact().init(jax.random.key(1), jnp.zeros((1, 5)))
    assert dmft.from_flax(Compact().bind(fresh), inputs=5).init == "flax"
    with pytest.raises(ValueError, match="fresh draw"):
        dmft.from_flax(Compact().bind(jax.tree.map(lambda a: a + 0.5 * (a != 0), fresh)), inputs=5)


@slow
def test_an_nnx_module_is_read_and_left_alone(nnx):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.norm = nnx.Embed(6, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
            self.rnn, self.drop = nnx.RNN(nnx.GRUCell(8, 8, rngs=rngs)), nnx.Dropout(0.2, rngs=rngs)
            self.heads = nnx.List([nnx.Linear(8, size, rngs=rngs) for size in (2, 3)])
            self.calls, self.counts = nnx.Variable(jnp.zeros(())), False

        def __call__(self, x, task):
            if self.counts:
                self.calls[...] += 1
            return self.heads[task](self.drop(self.rnn(self.norm(self.embed(x)))[:, -1]))

    model, tokens = Net(nnx.Rngs(0)), RNG.integers(6, size=(4, 3))
    before = jax.tree.map(np.array, nnx.state(model, (nnx.Param, nnx.BatchStat, nnx.RngCount)))
    network = dmft.from_flax(model, tokens)
    assert network.heads == ((0, 1), (2, 3, 4)) and network._traced.layout.has_noise
    assert roles(network)["rnn.cell.dense_h.kernel"] == "hidden"
    assert eqx.tree_equal(
        jax.tree.map(np.array, nnx.state(model, (nnx.Param, nnx.BatchStat, nnx.RngCount))), before
    )
    model.counts = True
    with pytest.raises(ValueError, match="`calls`: calling the module changes it"):
        dmft.from_flax(model, tokens)
    layers = nnx.Linear(5, 16, rngs=(rngs := nnx.Rngs(0))), nnx.relu, nnx.Linear(16, 3, rngs=rngs)
    assert described(dmft.from_flax(nnx.Sequential(*layers))) == (16, 1, "relu", "flax")


class Reader(eqx.Module):
    embed: eqx.nn.Embedding
    attend: eqx.nn.MultiheadAttention
    cell: eqx.nn.GRUCell
    drop: eqx.nn.Dropout

    def __call__(self, tokens, key):
        h = jax.vmap(self.embed)(tokens)
        h += self.drop(self.attend(h, h, h, jnp.tri(len(h), dtype=bool)), key=key)
        last = jax.lax.scan(lambda state, x: (self.cell(x, state), None), jnp.zeros(8), h)[0]
        return self.embed.weight @ last


@slow
def test_equinox_modules_are_read_or_refused():
    nn, keys = eqx.nn, jax.random.split(jax.random.key(0), 3)
    mlp = nn.MLP(5, 3, 16, 3, jax.nn.softplus, key=keys[0])
    assert described(dmft.from_equinox(mlp)) == (16, 3, "softplus", "pytorch")
    layers = nn.Embedding(6, 8, key=keys[0]), nn.MultiheadAttention(2, 8, key=keys[1])
    found = roles(
        dmft.from_equinox(
            Reader(*layers, nn.GRUCell(8, 8, key=keys[2]), nn.Dropout()), np.arange(3)
        )
    )
    assert found["embed.weight"] == "input and readout" and found["cell.weight_hh"] == "hidden"
    with pytest.raises(ValueError, match=r"\[1\].weight` and `layers\[2\].weight` are alike"):
        dmft.from_equinox(eqx.tree_at(lambda m: m.layers[2].weight, mlp, mlp.layers[1].weight.T))
    with pytest.raises(ValueError, match=r"`layers\[0\]`: it has state"):
        dmft.from_equinox(nn.Sequential([nn.BatchNorm(5, "batch", mode="batch")]), np.ones(5))


def drawn(init, sizes, rng):
    """Each law as its library documents it."""
    found, cut = {}, stats.truncnorm(-2, 2)
    for number, shape in enumerate(sizes):
        reach, bias = shape[0] ** -0.5, np.zeros(shape[1])
        if init == "pytorch":
            weight, bias = (rng.uniform(-reach, reach, size) for size in (shape, shape[1]))
        else:
            weight = cut.rvs(shape, rng) * reach / cut.std()
        found[f"{number}.weight"] = Parameter(
            np.float32(weight), "matrix", shape, np.float32(weight)
        )
        found[f"{number}.bias"] = Parameter(np.float32(bias), "bias", shape)
    return found


@pytest.mark.parametrize(
    ("init", "law", "std"), [("pytorch", "uniform", 3**-0.5), ("flax", "truncated", 1)]
)
def test_a_librarys_default_is_found_at_any_size(init, law, std):
    rng = np.random.default_rng(0)
    for inputs, width, outputs in [(1, 2, 1), (2, 3, 1), (7, 30, 2)] * 8 + [(784, 300, 10)]:
        parameters = drawn(init, [(inputs, width), (width, width), (width, outputs)], rng)
        for name, found in laws_of(parameters, init, None).items():
            if parameters[name].values.any():
                assert found[:2] == (law, pytest.approx(std * parameters[name].fans[0] ** -0.5))


def test_a_matrix_with_structure_is_refused_although_its_entries_look_right():
    rng = np.random.default_rng(0)
    weight, spike = 0.1 * rng.normal(size=(100, 100)), np.outer(*rng.choice([-1, 1], (2, 100)))
    for array, message in (
        (weight * 0.875**0.5 + spike / 28, "correlated"),
        (np.tile(weight[:, :50], 2), "equal"),
    ):
        with pytest.raises(ValueError, match=message):
            laws_of(
                dict(w=Parameter(np.float32(array), "matrix", (100, 100), np.float32(array))),
                "flax",
                None,
            )

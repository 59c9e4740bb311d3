"""The ready-made transformer and recurrent network, and a label at each position."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import ENDS, ONE_NETWORK, rms

import dmft
from dmft.layers import gated, group_norm, rms_norm
from dmft.problem._assembly import assemble
from dmft.solvers.population._sampling import rectangulars
from dmft.solvers.population._weights import plain_normals

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:Training did no better")
TOKENS = np.random.default_rng(0).integers(4, size=(2, 5, 4))
LABELS = np.where(TOKENS[..., 1:] == 3, -100, TOKENS[..., 1:])
LABELS[..., 0] %= 4
TASKS = [dmft.Task(x[:, :-1], labels=y, classes=4) for x, y in zip(TOKENS, LABELS, strict=True)]
TRAINING = dmft.GradientDescent(learning_rate=0.3, steps=3, loss="cross_entropy")
TRANSFORMER = dmft.Transformer(
    vocabulary=4, head_size=4, causal=True, every_position=True, tied=True
)


def transformer(w, tokens):
    def norm(h, name):
        return jax.nn.standardize(h, epsilon=1e-5) * w[f"gain_{name}"] + w[f"shift_{name}"]

    def through(h, name):
        return h @ w[name] / h.shape[-1] ** 0.5

    h = w["embedding"][tokens] + w["positions"]
    seen = norm(h, "attention_1")
    parts = [through(seen, f"attention_1_{part}") for part in ("queries", "keys", "values")]
    mixed = jax.nn.dot_product_attention(*(x.reshape(-1, 3, 2, 4) for x in parts), is_causal=True)
    h += through(mixed.reshape(h.shape), "attention_1_out")
    h += through(jax.nn.gelu(through(norm(h, "up_1"), "up_1"), False), "down_1")
    return norm(h, "readout") @ w["embedding"].T / 8


def recurrent(cell):
    def outputs(w, tokens):
        state, memory, found = jnp.zeros((len(tokens), 8)), 0, []
        for now in tokens.T:
            fed, back = w["embedding"][now], state @ w["recurrent_1"] / 8**0.5
            if cell == "gru":
                reset, keep = (jax.nn.sigmoid(fed + back)[:, n::3] for n in (0, 1))
                state = keep * state + (1 - keep) * jnp.tanh(fed[:, 2::3] + reset * back[:, 2::3])
            else:
                take, keep, _, show = (jax.nn.sigmoid(fed + back)[:, n::4] for n in range(4))
                memory = keep * memory + take * jnp.tanh(fed + back)[:, 2::4]
                state = show * jnp.tanh(memory)
            found.append(state @ w["readout"].T / 8)
        return jnp.stack(found, axis=1)

    return dmft.RNN(cell=cell, vocabulary=4, every_position=True), outputs


@slow
@pytest.mark.parametrize(
    ("network", "plain"), [(TRANSFORMER, transformer), *map(recurrent, ("gru", "lstm"))]
)
def test_a_real_network_trains_and_scores_as_plain_jax_has_it(network, plain):
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), 0), 2)
    initial = plain_normals(assemble(network, TASKS, TRAINING), 8, key)
    for name in ("attention_1", "up_1", "readout"):
        initial |= {f"gain_{name}": jnp.ones(8), f"shift_{name}": jnp.zeros(8)}

    def losses(weights, task):
        logits = plain(weights, task.x.astype(int)) - plain(initial, task.x.astype(int))
        each = optax.softmax_cross_entropy_with_integer_labels(logits, task.labels % 4)
        return each, logits

    @jax.jit
    def step(weights, task):
        slope = jax.grad(lambda w: losses(w, task)[0].mean(where=task.labels >= 0))(weights)
        return optax.tree.add_scale(weights, -0.3 * 8, slope)

    weights = initial
    for task in (task for task in TASKS for _ in range(3)):
        weights = step(weights, task)
    found = dmft.solve(network, TASKS, TRAINING, ONE_NETWORK, record=ENDS)
    (each, logits), counted = jax.jit(losses)(weights, TASKS[0]), LABELS[0] >= 0
    assert rms(logits) > 0.01 and not counted.all()
    np.testing.assert_allclose(found.outputs[-1, :5], logits.reshape(5, -1), atol=2e-5)
    for score, own in (found.loss, each), (found.accuracy, logits.argmax(-1) == LABELS[0]):
        np.testing.assert_allclose(score[-1, 0], own.mean(1, where=counted).mean(), rtol=1e-4)


@slow
@pytest.mark.parametrize(
    "network", [TRANSFORMER, dmft.RNN(vocabulary=4, every_position=True, richness=0)]
)
def test_fast_matrices_give_the_limit_of_real_networks(network):
    training = dataclasses.replace(TRAINING, steps=6)
    solvers = dmft.Causal(samples=1024, replicas=3), dmft.FiniteWidth(width=256, replicas=12)
    limit, real = (dmft.solve(network, TASKS, training, solver, record=ENDS) for solver in solvers)
    error = np.hypot(rms(limit.outputs_stderr[1:]), rms(real.outputs_stderr[1:]))
    assert "rank" in limit.stats
    assert rms(limit.outputs[1:], real.outputs[1:]) < 2.5 * error < 0.2 * rms(real.outputs[1:])


@slow
def test_a_file_holds_the_network_whole_and_methods_go_by_position(tmp_path):
    network = dmft.RNN(cell="plain", vocabulary=4, every_position=True)
    training = dataclasses.replace(TRAINING, method=[dmft.methods.EWC(30.0), dmft.methods.LwF(3.0)])
    record = dmft.Record(per_phase=1, checkpoint=True)
    free, held = (
        dmft.solve(network, TASKS, t, ONE_NETWORK, record=record) for t in (TRAINING, training)
    )
    np.testing.assert_allclose(held.outputs[1], free.outputs[1], atol=1e-5)
    assert rms(held.outputs[2], held.outputs[1]) < 0.8 * rms(free.outputs[2], free.outputs[1])
    held.save(tmp_path / "a.nc")
    seen = dmft.predict(dmft.Solution.load(tmp_path / "a.nc"), TASKS[0].x).value
    np.testing.assert_allclose(seen, held.outputs[-1, :5], atol=1e-5)


@pytest.mark.parametrize("shape", [(300, 900), (800, 200)])
def test_a_rectangular_matrix_has_a_gaussian_ones_moments_under_a_pattern(shape):
    """The pattern is on the neurons, as a GRU's gates are. A circulant's corner would fail."""
    matrix = jax.jit(lambda key: rectangulars(key, [(5, 7), shape], [False] * 2)[1])(
        jax.random.key(0)
    )
    fast, back = jax.jit(lambda m: (m.apply(jnp.eye(shape[0])), m.transpose(jnp.eye(shape[1]))))(
        matrix
    )
    np.testing.assert_allclose(back.T, fast, atol=1e-6)

    def moments(w):
        w = w[::2, ::2]
        return [np.mean(np.linalg.eigvalsh(w @ w.T) ** power) for power in (1, 2, 3)]

    plain = np.random.default_rng(0).normal(size=shape) / shape[0] ** 0.5
    np.testing.assert_allclose(moments(np.asarray(fast)), moments(plain), rtol=0.1)


class Blocks(dmft.Network):
    width_multiple = 4

    def forward(self, ops, x):
        h = group_norm(ops, "a", ops.input("first", x[..., None]), 4)
        h = gated(ops, "gated", rms_norm(ops, "b", h))
        return ops.project("readout", h)


def test_layers_and_tasks_that_do_not_fit_are_refused():
    assert assemble(Blocks(), TASKS, TRAINING).layout.unit == 4
    for network, task, solver, message in (
        (Blocks(), TASKS, dmft.FiniteWidth(width=6), "multiple of 4"),
        (
            TRANSFORMER,
            dmft.Task(TOKENS[0] + 1, labels=TOKENS[0], classes=4),
            None,
            "0 to 3, and `x` has 4",
        ),
        (
            recurrent("gru")[0],
            dmft.Task(TOKENS[0], labels=[0, 1, 2, 3, 4]),
            None,
            "outputs of shape",
        ),
        (TRANSFORMER, TASKS, dmft.FixedPoint(), "use Causal"),
    ):
        with pytest.raises(ValueError, match=message):
            dmft.solve(network, task, TRAINING, solver)
    with pytest.raises(ValueError, match="pass targets as `y`"):
        dmft.Task(TOKENS[0, :4], labels=np.eye(4, dtype=int))
    with pytest.raises(ValueError, match="Example 0 has no label"):
        dmft.Task(TOKENS[0], labels=np.full((5, 4), -100))

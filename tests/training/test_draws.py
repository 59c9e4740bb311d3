"""Minibatches, buffers and probes: each replica draws its own, and the error bar shows it."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from cases import ENDS, random_tasks

import dmft
from dmft.problem._assembly import assemble
from dmft.problem._draws import salted, shuffled


@pytest.mark.parametrize("count", [1, 2, 4, 7, 60_001])
def test_a_shuffle_is_a_permutation(count):
    order = shuffled(jnp.arange(count), count, salted(count, 1))
    np.testing.assert_array_equal(np.sort(order), np.arange(count))


def test_all_orders_are_equally_likely():
    salts = salted(0, jnp.arange(24_000))[:, None]
    orders = shuffled(jnp.tile(jnp.arange(4), (len(salts), 1)), 4, salts)
    found, counts = np.unique(orders, axis=0, return_counts=True)
    assert found.tolist() == [[*order] for order in itertools.permutations(range(4))]
    assert scipy.stats.chisquare(counts).pvalue > 1e-3


def test_each_replica_has_whole_epochs_and_a_weighted_buffer_of_its_own():
    weights = np.arange(1.0, 7.0)
    tasks = [dmft.Task(task.x, task.y, weights=weights) for task in random_tasks((6, 6))]
    phases = dmft.protocols.replay(2, weight=0.5, buffer=2)
    training = dmft.GradientDescent(learning_rate=1, steps=3, batch_size=4, phases=phases)
    keys = jax.random.split(jax.random.key(0), 600)

    @jax.jit
    @jax.vmap
    def drawn(key):
        own = assemble(dmft.MLP(), tasks, training).for_replica(key)
        places = jnp.stack([own.minibatch(0, step).indices for step in range(3)])
        return places, own.members[1, 6:], own.member_weights[1, 6:]

    places, kept, shares = map(np.asarray, drawn(keys))
    assert (np.sort(places[:, :3, :4].reshape(-1, 6)) == np.arange(6)).all()
    assert len(np.unique(places, axis=0)) == len(keys)
    assert (kept[:, 0] != kept[:, 1]).all()
    assert scipy.stats.chisquare(np.bincount(kept.ravel())).pvalue > 1e-3
    np.testing.assert_allclose(shares, 0.5 * weights[kept] / weights[kept].sum(1)[:, None], 1e-6)


def lazy_script(task, rng):
    """A linear network's lazy limit, whose kernel is 2 x xᵀ / D, under minibatches of one."""
    x, y = np.asarray(task.x), np.asarray(task.y)[:, 0]
    kernel, outputs = 2 * x @ x.T / x.shape[1], np.zeros(len(y))
    for row in np.concatenate([rng.permutation(len(y)) for _ in range(2)]):
        outputs += 0.25 * kernel[:, row] * (y[row] - outputs[row])
    return np.mean((outputs - y) ** 2) / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver", [dmft.Exact(replicas=256), dmft.Causal(samples=256, replicas=256)]
)
def test_the_score_and_its_bar_are_those_of_a_script_over_seeds(solver):
    (task,), rng = random_tasks((8,), inputs=3), np.random.default_rng(0)
    network = dmft.MLP(activation="linear", richness=0)
    training = dmft.GradientDescent(learning_rate=0.25, epochs=2, batch_size=1)
    script = np.array([lazy_script(task, rng) for _ in range(4000)])
    found = dmft.analysis.average(dmft.solve(network, task, training, solver, record=ENDS))
    assert float(found.stderr) == pytest.approx(script.std() / 16, rel=0.3)
    assert abs(found.value - script.mean()) < 3 * found.stderr


@pytest.mark.slow
def test_a_seed_fixes_the_draws_and_exact_has_a_bar_without_one():
    network, tasks = dmft.MLP(richness=0), random_tasks()
    training = dmft.GradientDescent(learning_rate=0.5, steps=3, batch_size=1)
    free = dmft.solve(network, tasks, training, dmft.Exact(), record=ENDS)
    assert free.num_replicas == 16 and free.loss_stderr[-1].min() > 0
    seeded = dataclasses.replace(training, seed=1)
    fixed = dmft.solve(network, tasks, seeded, dmft.Exact(replicas=2), record=ENDS)
    assert fixed.loss_stderr.max() == 0


UNEVEN = [
    dmft.Task(task.x, task.y, test=(task.test.x[:size], task.test.y[:size]))
    for task, size in zip(random_tasks((40, 25), test=30), (30, 2), strict=True)
]


def uneven(**options):
    training = dmft.GradientDescent(learning_rate=0.5, steps=5)
    solver, record = dmft.FiniteWidth(width=64, replicas=64), dmft.Record(per_phase=1, **options)
    return dmft.solve(dmft.MLP(), UNEVEN, training, solver, record=record)


@pytest.mark.slow
def test_the_bar_of_a_probe_holds_the_whole_tasks_score():
    whole, probed = uneven(), uneven(probe=4)
    assert probed.outputs.shape[1] == 8
    for name in ("loss_matrix", "accuracy_matrix"):
        gap = probed.estimate(lambda a, b, name=name: getattr(a, name) - getattr(b, name), whole)
        assert (abs(gap.value) < 3.5 * gap.stderr).all() and (gap.stderr < 0.04).all()
    np.testing.assert_allclose(probed.test_loss, whole.test_loss, rtol=1e-5)


@pytest.mark.slow
def test_the_current_task_is_scored_on_all_its_examples():
    whole, current = uneven(), uneven(current_task=True)
    for name in ("loss", "accuracy", "test_loss", "test_accuracy"):
        found, expected = (getattr(s, f"{name}_matrix") for s in (current, whole))
        np.testing.assert_allclose(found[:, 0], np.diag(expected), rtol=1e-5)
    np.testing.assert_allclose(current.test_outputs[-1, :2], whole.test_outputs[-1, 30:], atol=1e-5)
    assert np.isnan(current.test_outputs[-1, 2:]).all()

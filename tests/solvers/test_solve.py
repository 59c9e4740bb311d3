"""`solve` and its keys, its compilations and its failures."""

import functools
import gc
import pathlib
import pickle
import subprocess
import sys
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import DESCENT, ENDS, SMALL, SOLVERS, random_tasks, rms

import dmft
from dmft.solvers import _compiled
from dmft.solvers._compiled import bounded_jit

SOLVER = SOLVERS["Causal"]
TASKS = random_tasks()


def run(tasks=TASKS, training=DESCENT, *, solver=SOLVER, throw=True, key=0, **network):
    network = dmft.MLP(**network)
    return dmft.solve(network, tasks, training, solver, record=ENDS, key=key, throw=throw)


def test_real_valued_settings_do_not_retrace():
    traces = []

    class Counted(dmft.SaddlePoint):
        def signal(self, batch, outputs):
            traces.append(1)
            return super().signal(batch, outputs)

    run(solver=dmft.Causal(samples=64, replicas=2, equations=Counted))
    first = len(traces)
    run(
        random_tasks(seed=1),
        dmft.GradientDescent(learning_rate=np.float64(0.1), steps=20),
        solver=dmft.Causal(samples=64, replicas=2, equations=Counted),
        key=5,
        richness=2,
        bias_scale=0.3,
        readout_init=0,
    )
    assert len(traces) == first > 0


def test_stats_say_whether_the_lazy_correction_ran():
    assert run().stats["lazy_correction"].all()
    decayed = dmft.GradientDescent(learning_rate=0.4, steps=20, weight_decay=0.1)
    assert not run(training=decayed).stats["lazy_correction"].any()


def test_a_key_fixes_the_draws():
    np.testing.assert_array_equal(run(key=None).outputs, run(key=jax.random.key(0)).outputs)
    assert rms(run(key=1).outputs, run(key=0).outputs) > 1e-4


@pytest.mark.slow
def test_a_failure_is_a_status_or_raises_under_transformations():
    def loss(rate, throw=True):
        return run(training=dmft.GradientDescent(learning_rate=rate, steps=20), throw=throw)

    quiet = loss(50.0, throw=False)
    assert quiet.status.name == "diverged"
    assert np.isnan(quiet.loss_matrix).all()
    with pytest.raises(Exception, match="diverged at step"):
        jax.block_until_ready(jax.jit(lambda rate: loss(rate).loss)(50.0))
    with pytest.raises(Exception, match="diverged at step"):
        jax.block_until_ready(jax.vmap(lambda rate: loss(rate).loss)(jnp.array([0.1, 50.0])))


def test_a_traced_nan_is_reported_as_such():
    def status(x):
        return run([dmft.Task(x, TASKS[0].y), TASKS[1]], throw=False).status

    assert jax.jit(status)(TASKS[0].x.at[1, 2].set(jnp.nan)).name == "invalid"


def test_exact_refuses_feature_learning():
    with pytest.raises(dmft.SolveError, match="richness 0 or the linear activation"):
        run(solver=dmft.Exact())


@pytest.mark.slow
def test_a_flow_that_runs_out_of_steps_says_so():
    with pytest.raises(dmft.SolveError, match="Raise `max_steps`"):
        run(training=dmft.GradientFlow(duration=100, max_steps=3), solver=dmft.Exact(), richness=0)


CROWDED = """
import mmap, sys, jax, dmft

def loss(richness, examples):
    task = dmft.Task([[1.0, -1.0]] * examples, [1.0] * examples)
    training, solver = dmft.GradientDescent(learning_rate=0.1, steps=2), dmft.Exact()
    return dmft.solve(dmft.MLP(richness=richness), task, training, solver).loss[-1, 0]

first = loss(0.0, 1)
free = int(sys.argv[1]) - len(open("/proc/self/maps").readlines())
held = [mmap.mmap(-1, 4096) for _ in range(free - 500)]
for examples in range(2, 8):
    loss(0.0, examples)
assert abs(jax.jit(loss, static_argnums=1)(0.0, 1) - first) < 1e-6  # one program rounds otherwise
"""


@pytest.mark.slow
def test_compiling_many_solves_does_not_exhaust_the_memory_mappings():
    limit = pathlib.Path("/proc/sys/vm/max_map_count")
    if not limit.exists() or int(limit.read_text()) > 2**18:
        pytest.skip("this system has no low limit on mappings")
    subprocess.run([sys.executable, "-c", CROWDED, limit.read_text()], check=True)


@pytest.mark.slow
def test_programs_for_old_shapes_are_freed(monkeypatch):
    monkeypatch.setattr(
        _compiled, "_program", functools.lru_cache(2)(_compiled._program.__wrapped__)
    )
    traces = []

    def double(x):
        traces.append(len(x))
        return 2 * x

    def live():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    compiled, before = bounded_jit(double), live()
    for size in (1, 2, 1, 3, 4, 5, 6, 5):
        assert compiled(np.ones(size)).tolist() == [2] * size
    assert traces == [1, 2, 3, 4, 5, 6]
    assert live() <= before + 2


@pytest.mark.slow
def test_large_data_inside_a_users_jit_is_not_folded_aloud(capfd):
    x = np.random.default_rng(0).normal(size=(40_000, 100))
    task = dmft.Task(x, labels=np.argmax(x[:, :10], axis=1))
    training = dmft.GradientDescent(learning_rate=1, steps=50, batch_size=64)
    solver = SMALL
    found = jax.jit(lambda richness: run(task, training, solver=solver, richness=richness))(1.0)
    assert found.loss[-1, 0] < 0.5
    assert "folding" not in capfd.readouterr().err


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "linear", "tanh", "gelu", "elu"])
def test_a_network_pickles_as_itself(activation):
    network = dmft.MLP(depth=2, activation=activation, richness=0.3)
    assert eqx.tree_equal(pickle.loads(pickle.dumps(network)), network)


@pytest.mark.slow
def test_a_whole_problem_and_its_checkpoint_pickle():
    problem = dmft.MLP(), TASKS, DESCENT, SOLVER
    keep = dmft.Record(per_phase=1, checkpoint=True)
    solution = pickle.loads(
        pickle.dumps(dmft.solve(*pickle.loads(pickle.dumps(problem)), record=keep))
    )
    np.testing.assert_allclose(solution.outputs, run().outputs, atol=1e-6)
    found = dmft.predict(solution, TASKS[0].x)
    assert rms(found.value, solution.outputs[-1, :4]) < 3 * rms(found.stderr)


def test_training_that_learns_only_the_mean_is_pointed_out():
    x = np.ones((4, 10))
    with pytest.warns(UserWarning, match="no better than the constant solution"):
        run([dmft.Task(x, [3, 4, 3, 4]), dmft.Task(x, [1, 0, 1, 0])])
    with warnings.catch_warnings(action="error"):
        run()

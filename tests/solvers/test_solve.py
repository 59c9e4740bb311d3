"""`solve` under JAX's transformations, on awkward inputs, and when it fails."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import DESCENT, ENDS, random_tasks, rms
from hypothesis import given, settings
from hypothesis import strategies as st

import dmft

SOLVER = dmft.Causal(samples=512, replicas=8)
TASKS = random_tasks()
properties = settings(max_examples=5, deadline=None, derandomize=True, database=None)


def run(tasks=TASKS, training=DESCENT, *, solver=SOLVER, throw=True, key=0, **network):
    network = dmft.MLP(**network)
    return dmft.solve(network, tasks, training, solver, record=ENDS, key=key, throw=throw)


@pytest.mark.parametrize("solver", [SOLVER, dmft.FixedPoint(samples=512, replicas=2)])
def test_jit_and_vmap_give_the_plain_value(solver):
    richness = jnp.array([0.0, 0.3, 1.0])
    batch = jax.jit(jax.vmap(lambda r: run(solver=solver, activation="tanh", richness=r)))(richness)
    for number, value in enumerate(richness):
        plain = run(solver=solver, activation="tanh", richness=value)
        np.testing.assert_allclose(batch.loss_matrix[number], plain.loss_matrix, atol=1e-4)
        np.testing.assert_allclose(batch.loss_stderr[number], plain.loss_stderr, atol=1e-4)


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


def test_a_key_fixes_the_draws():
    np.testing.assert_array_equal(run(key=None).outputs, run(key=jax.random.key(0)).outputs)
    assert rms(run(key=1).outputs, run(key=0).outputs) > 1e-4


def test_a_zero_example_stays_at_zero():
    solution = run([dmft.Task(task.x.at[0].set(0), task.y) for task in TASKS])
    assert not solution.outputs[:, [0, 4]].any()
    assert rms(solution.outputs[-1, 5:], TASKS[1].y[1:]) < 0.5


def test_identical_tasks_are_one_task_twice_as_long():
    twice = run([TASKS[0]] * 2)
    once = run(TASKS[0], dmft.GradientDescent(learning_rate=0.4, steps=40))
    error = np.hypot(rms(twice.outputs_stderr[-1]), rms(once.outputs_stderr[-1]))
    assert rms(twice.outputs[-1, :4], once.outputs[-1]) < 3 * error < 0.01


def test_one_example_and_an_empty_phase():
    training = dmft.GradientDescent(learning_rate=0.5, steps=[0, 40])
    solution = run(random_tasks((1, 1)), training)
    np.testing.assert_allclose(solution.loss_matrix[0], 0.5)
    assert solution.loss_matrix[1, 1] < 1e-6


@properties
@given(seed=st.integers(0, 1000))
def test_reordering_examples_and_rotating_inputs_change_nothing(seed):
    rng, tasks = np.random.default_rng(seed), random_tasks(seed=seed)
    rotation, order = np.linalg.qr(rng.normal(size=(10, 10)))[0], rng.permutation(4)
    plain, moved = run(tasks), run([dmft.Task(t.x[order] @ rotation, t.y[order]) for t in tasks])
    error = np.hypot(rms(plain.outputs_stderr), rms(moved.outputs_stderr))
    assert rms(plain.outputs[:, np.r_[order, 4 + order]], moved.outputs) < 3 * error < 0.03


@properties
@given(scale=st.floats(0.1, 10))
def test_larger_targets_act_as_a_larger_richness(scale):
    scaled = run([dmft.Task(t.x, scale * t.y) for t in TASKS], richness=1 / scale)
    np.testing.assert_allclose(scaled.outputs / scale, run().outputs, atol=1e-3)


@pytest.mark.parametrize(
    "solver", [SOLVER, dmft.FixedPoint(samples=512, replicas=2), dmft.FiniteWidth(), dmft.Exact()]
)
def test_divergence_names_a_rate_that_works(solver):
    tasks = [TASKS[0], dmft.Task(np.abs(TASKS[1].x) * 128, TASKS[1].y)]
    richness = 0 if isinstance(solver, dmft.Exact) else 1
    with (
        pytest.warns(UserWarning, match="normalize"),
        pytest.raises(dmft.SolveError, match=r"diverged at step \d+ of task 1") as failure,
    ):
        run(tasks, solver=solver, richness=richness)
    rate = float(re.search(r"about (\S+) should", str(failure.value))[1])
    with pytest.warns(UserWarning, match="normalize"):
        calm = run(
            tasks,
            dmft.GradientDescent(learning_rate=rate, steps=20),
            solver=solver,
            richness=richness,
        )
    assert calm.loss_matrix[1, 1] < calm.loss_matrix[0, 1]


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


def test_a_flow_that_runs_out_of_steps_says_so():
    with pytest.raises(dmft.SolveError, match="Raise `max_steps`"):
        run(training=dmft.GradientFlow(duration=100, max_steps=3), solver=dmft.Exact(), richness=0)

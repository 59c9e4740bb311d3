"""Inputs that have broken similar tools, for every solver."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
from cases import DESCENT, ENDS, SOLVERS, assert_close, random_tasks, rms, run_with
from hypothesis import given, settings
from hypothesis import strategies as st

import dmft

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
TASKS = random_tasks()
properties = settings(max_examples=4, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 1000)
every = pytest.mark.parametrize("name", SOLVERS)
FEW = dict(
    Causal=dmft.Causal(samples=256, replicas=1),
    FixedPoint=dmft.FixedPoint(samples=256, replicas=1),
    FiniteWidth=dmft.FiniteWidth(width=128, replicas=1),
    Exact=dmft.Exact(),
)


@every
def test_a_zero_example_stays_at_zero(name):
    solution = run_with(name, [dmft.Task(task.x.at[0].set(0), task.y) for task in TASKS])
    assert not solution.outputs[:, [0, 4]].any()
    assert rms(solution.outputs[-1, 5:], TASKS[1].y[1:]) < 0.6


@every
def test_identical_tasks_are_one_task_twice_as_long(name):
    twice = run_with(name, [TASKS[0]] * 2)
    once = run_with(name, TASKS, dmft.GradientDescent(learning_rate=0.4, steps=20, phases=[0, 0]))
    assert_close(twice, once, twice.outputs[1:, 4:], once.outputs[1:, :4])


def lazy_relu_outputs(tasks, rate, steps):
    """Descent under the arc-cosine kernel, in NumPy."""
    x, y = (np.concatenate([getattr(task, name) for task in tasks]).astype(float) for name in "xy")
    gram = x @ x.T / x.shape[1]
    sizes = np.sqrt(np.outer(np.diag(gram), np.diag(gram)))
    angle = np.arccos(np.clip(gram / sizes, -1, 1))
    ntk = (sizes * np.sin(angle) + 2 * gram * (np.pi - angle)) / (2 * np.pi)
    found = [np.zeros_like(y)]
    for rows in np.split(np.arange(len(x)), len(tasks)):
        f = found[-1]
        for _ in range(steps):
            f = f + rate * ntk[:, rows] @ (y - f)[rows] / len(rows)
        found.append(f)
    return np.array(found)


@every
@pytest.mark.parametrize("richness", [0, 1e-6, 1e-3])
def test_a_tiny_richness_is_the_lazy_answer(name, richness):
    found, lazy = run_with(name, TASKS, richness=richness), lazy_relu_outputs(TASKS, 0.4, 20)
    assert rms(found.outputs, lazy) < 3 * rms(found.outputs_stderr) + 1e-4 < 0.1 * rms(lazy)
    if name != "Exact":  # which has no other richness
        still = run_with(name, TASKS, richness=0)
        np.testing.assert_allclose(found.outputs, still.outputs, atol=1e-3)


@every
def test_bytes_lists_and_frames_are_their_values(name):
    x, y = np.arange(40).reshape(4, 10) * 6 % 251, np.array([250, 3, 128, 0])

    def outputs(x, y):
        return run_with(name, [dmft.Task(x, y)] * 2, richness=0.001, weight_scale=0.005).outputs

    plain = outputs(x.astype(float), y.astype(float))
    assert rms(plain[-1], np.tile(y, 2)[:, None]) < rms(y) - 1
    np.testing.assert_array_equal(outputs(x.astype(np.uint8), y.astype(np.uint8)), plain)
    np.testing.assert_array_equal(outputs(pandas.DataFrame(x), y.tolist()), plain)


def assert_learns_or_names_a_rate(solve):
    with pytest.raises(dmft.SolveError, match=r"diverged at step \d+ of task") as failure:
        solve(DESCENT)
    rate = float(re.search(r"about (\S+) should", str(failure.value))[1])
    calm = solve(dmft.GradientDescent(learning_rate=rate, steps=20))
    assert calm.loss_matrix[1, 1] < calm.loss_matrix[0, 1]


@every
def test_raw_pixels_diverge_with_a_rate_that_works(name):
    tasks = [TASKS[0], dmft.Task(np.abs(TASKS[1].x) * 128, TASKS[1].y)]
    with pytest.warns(UserWarning, match="normalize"):
        assert_learns_or_names_a_rate(lambda training: run_with(name, tasks, training))


@slow
@every
def test_wide_one_dimensional_inputs_diverge_with_a_rate_that_works(name):
    x = np.linspace(-31, 31, 100)
    tasks = [dmft.Task(x[n::2], np.sin(x[n::2] / 9) * (-1) ** n) for n in range(2)]
    with pytest.warns(UserWarning, match="normalize"):
        assert_learns_or_names_a_rate(lambda training: run_with(name, tasks, training))


@slow
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[exhaustive] * (n == "FixedPoint")) for n in SOLVERS]
)
def test_a_huge_weight_scale_at_depth_fails_with_a_rate_that_works(name):
    solver = dmft.FixedPoint(samples=256, replicas=1, max_iterations=10)
    solver = solver if name == "FixedPoint" else FEW[name]
    depth = 2 if isinstance(solver, dmft.FixedPoint) else 6  # its program grows as depth²
    network = dmft.MLP(depth=depth, weight_scale=16, richness=0 if solver._exact else 1)

    def solve(rate):
        training = dmft.GradientDescent(learning_rate=rate, steps=2)
        return dmft.solve(network, TASKS, training, solver, record=ENDS, throw=False)

    with (
        pytest.warns(UserWarning)
        if isinstance(solver, dmft.FixedPoint)
        else contextlib.nullcontext()
    ):
        failed = solve(0.4).status
        calm = solve(failed.stable_rate)
    assert failed.name in ("diverged", "not_converged")
    assert calm.loss_matrix[1, 1] < calm.loss_matrix[0, 1]


@slow
@every
def test_two_rates_to_the_same_time_overlay(name):
    coarse, fine = (
        run_with(name, TASKS, dmft.GradientDescent(learning_rate=4 / steps, steps=steps))
        for steps in (40, 400)
    )
    np.testing.assert_allclose(coarse.times, fine.times, rtol=1e-5)
    assert rms(coarse.outputs, fine.outputs) < 0.02 * rms(fine.outputs)


@slow
@pytest.mark.parametrize("name", SOLVERS)
def test_one_example_and_an_empty_phase(name):
    training = dmft.GradientDescent(learning_rate=0.5, steps=[0, 40])
    solution = run_with(name, random_tasks((1, 1)), training)
    np.testing.assert_allclose(solution.loss_matrix[0], 0.5)
    assert solution.loss_matrix[1, 1] < 1e-6


@slow
@every
def test_transformations_keep_the_value_and_singular_inputs_have_finite_gradients(name):
    network, solver = dmft.MLP(richness=0 if name == "Exact" else 1), FEW[name]

    def loss(x):
        tasks = [dmft.Task(x, TASKS[0].y), dmft.Task(x, TASKS[1].y)]
        return dmft.solve(network, tasks, DESCENT, solver, record=ENDS).loss_matrix[-1, 0]

    x = TASKS[0].x
    inputs = jnp.stack([x.at[0].set(0), x.at[0].set(x[1]), 10**0.5 * jnp.eye(4, 10)])
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(loss)))(inputs)
    np.testing.assert_allclose(values, [loss(x) for x in inputs], rtol=3e-3)
    assert np.isfinite(gradients).all()
    assert np.abs(gradients).max(axis=(1, 2)).all()


@every
@properties
@given(seed=seeds)
def test_reordering_examples_and_rotating_inputs_change_nothing(name, seed):
    rng, tasks = np.random.default_rng(seed), random_tasks(seed=seed)
    rotation, order = np.linalg.qr(rng.normal(size=(10, 10)))[0], rng.permutation(4)
    plain = run_with(name, tasks)
    moved = run_with(name, [dmft.Task(t.x[order] @ rotation, t.y[order]) for t in tasks])
    assert_close(plain, moved, plain.outputs[:, np.r_[order, 4 + order]], moved.outputs)


@every
@properties
@given(scale=st.floats(0.1, 10))
def test_larger_targets_act_as_a_larger_richness(name, scale):
    scaled = run_with(name, [dmft.Task(t.x, scale * t.y) for t in TASKS], richness=1 / scale)
    np.testing.assert_allclose(scaled.outputs / scale, run_with(name, TASKS).outputs, atol=2e-3)


@slow
@pytest.mark.parametrize("name", SOLVERS)
@properties
@given(seed=seeds)
def test_cutting_a_phase_and_adding_an_example_of_weight_zero_change_nothing(name, seed):
    longer = random_tasks((5, 5), seed=seed)
    plain = run_with(name, [dmft.Task(t.x[:4], t.y[:4]) for t in longer])
    training = dmft.GradientDescent(learning_rate=0.4, steps=[7, 13, 20], phases=[0, 0, 1])
    tasks = [dmft.Task(t.x, t.y, weights=[1, 1, 1, 1, 0]) for t in longer]
    cut = run_with(name, tasks, training, record=dmft.Record(per_phase=1, kernels=True))
    assert_close(plain, cut, plain.outputs[1:], np.delete(cut.outputs[2:], [4, 9], axis=1))
    for kernel in (cut.feature_kernel, cut.gradient_kernel, cut.ntk):
        values = np.linalg.eigvalsh(kernel)
        assert values.min() > -1e-5 * values.max()

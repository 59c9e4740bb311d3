"""`start=`: what carries on, and what the earlier training keeps as it was."""

import dataclasses
import pathlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import ENDS, random_tasks, rms

import dmft
from dmft.solvers._continuing import checkpoint_of

STORED = pathlib.Path(__file__).parents[1] / "stored"
slow = pytest.mark.slow
KEEP = dmft.Record(per_phase=1, checkpoint=True)
FINITE = dmft.FiniteWidth(width=32, replicas=2)


def in_two_solves(network, training, solver, **options):
    tasks = random_tasks()
    first, second = (dataclasses.replace(training, phases=[task]) for task in range(2))
    start = dmft.solve(network, tasks, first, solver, record=KEEP)
    return dmft.solve(network, tasks, second, record=ENDS, start=start, **options)


@pytest.mark.parametrize(
    ("depth", "solver", "terms"),
    [
        (1, FINITE, dict(optimizer=optax.adam(optax.linear_schedule(0.3, 0.1, 12)), batch_size=3)),
        pytest.param(2, FINITE, dict(momentum=0.8), marks=slow),
        pytest.param(1, dmft.FixedPoint(samples=256, replicas=2), dict(momentum=0.8), marks=slow),
        pytest.param(2, dmft.Causal(samples=512, replicas=2), dict(momentum=0.8), marks=slow),
    ],
)
def test_two_solves_that_keep_the_optimizers_state_equal_one(depth, solver, terms):
    network = dmft.MLP(depth=depth, activation="tanh")
    # Layer rates turn off the lazy correction, which a second solve goes without.
    training = dmft.GradientDescent(
        learning_rate=0.2, steps=6, layer_rates=[1] * (depth + 1), **terms
    )
    one = dmft.solve(network, random_tasks(), training, solver, record=ENDS).outputs[-1]
    with warnings.catch_warnings(action="error"):
        kept = in_two_solves(network, training, solver, keep_optimizer_state=True)
    np.testing.assert_allclose(kept.outputs[-1], one, atol=1e-3)
    with pytest.warns(UserWarning, match="starts afresh"):
        assert rms(in_two_solves(network, training, solver).outputs[-1], one) > 0.03


def test_a_state_of_another_kind_is_refused():
    network, tasks = dmft.MLP(activation="tanh"), random_tasks()
    adam, others = optax.adam(0.1), [dict(optimizer=optax.sgd(0.1, 0.9)), dict(momentum=0.9)]
    training = dmft.GradientDescent(optimizer=adam, steps=2)
    start = dmft.solve(network, tasks, training, FINITE, record=KEEP)
    for terms in others:
        other = dmft.GradientDescent(learning_rate=0.1, steps=2, **terms)
        with pytest.raises(ValueError, match="`keep_optimizer_state` needs"):
            dmft.solve(network, tasks, other, start=start, keep_optimizer_state=True)


@slow
def test_two_time_kernels_keep_the_pasts_richness_and_momentum():
    first, second = random_tasks((3, 3))
    network = dmft.MLP(depth=2, activation="tanh")
    training = dmft.GradientDescent(learning_rate=0.2, steps=5, momentum=0.6)
    later = dmft.Task(second.x, second.y, richness=2)

    def outputs(solver):
        start = dmft.solve(network, first, training, solver, record=KEEP)
        return dmft.solve(
            network, later, training, record=ENDS, start=start, keep_optimizer_state=True
        )

    limit, real = outputs(dmft.FixedPoint(replicas=8)), outputs(dmft.FiniteWidth(replicas=16))
    error = np.hypot(rms(limit.outputs_stderr), rms(real.outputs_stderr))
    assert rms(limit.outputs, real.outputs) < 3 * error < 0.03


def saved_and_loaded(solution, tmp_path):
    for _ in range(2):  # the second time from a Solution that was loaded
        solution.save(tmp_path / "a.nc")
        solution = dmft.Solution.load(tmp_path / "a.nc")
    return solution


@pytest.mark.parametrize(
    ("network", "solver", "terms"),
    [
        (dmft.MLP(depth=2), dmft.Causal(samples=256, replicas=2), dict(momentum=0.5)),
        pytest.param(dmft.CNN(depth=1), FINITE, dict(optimizer=optax.adam(0.1)), marks=slow),
        pytest.param(
            dmft.MLP(depth=2, activation="tanh"),
            dmft.FixedPoint(samples=256, replicas=2),
            {},
            marks=slow,
        ),
    ],
)
def test_a_checkpoint_is_the_same_after_a_file(network, solver, terms, tmp_path):
    task = dmft.Task(np.random.default_rng(0).normal(size=(2, 2, 2)), [1, -1])
    training = dmft.GradientDescent(learning_rate=0.2, steps=2, **terms)
    start = dmft.solve(network, task, training, solver, record=KEEP)
    expected, found = (
        dmft.solve(network, task, training, record=KEEP, start=one, keep_optimizer_state=True)
        for one in (start, saved_and_loaded(start, tmp_path))
    )
    np.testing.assert_array_equal(found.outputs, expected.outputs)
    assert rms(found.outputs[-1], start.outputs[-1]) > 0.01
    again = checkpoint_of(saved_and_loaded(found, tmp_path), "")  # now with two pasts in it
    assert jax.tree.structure(again) == jax.tree.structure(found._checkpoint)


def test_a_checkpoint_that_needs_a_users_code_stays_out_of_the_file(tmp_path):
    training = dmft.GradientDescent(learning_rate=0.1, steps=1)
    solution = dmft.solve(
        dmft.MLP(activation=jnp.sin), random_tasks(), training, FINITE, record=KEEP
    )
    with pytest.warns(UserWarning, match="not the checkpoint, which needs your own `sin`"):
        solution.save(tmp_path / "a.nc")
    np.testing.assert_array_equal(dmft.Solution.load(tmp_path / "a.nc").outputs, solution.outputs)


def test_format_version_2_predicts_what_it_did():
    """The files are `stored_checkpoints()` as first written. They must never be written again."""
    x = np.concatenate([task.x for task in random_tasks((2, 2), 3)])
    for name in ("causal", "finite"):
        solution = dmft.Solution.load(STORED / f"solution_v2_{name}.nc")
        np.testing.assert_allclose(dmft.predict(solution, x).value, solution.outputs[-1], atol=1e-4)


def stored_checkpoints():
    training = dmft.GradientDescent(learning_rate=0.2, steps=3, momentum=0.5, weight_decay=0.1)
    problem = dmft.MLP(depth=2, activation="tanh"), random_tasks((2, 2), 3), training
    solvers = dict(causal=dmft.Causal(samples=64, replicas=2), finite=FINITE)
    return {name: dmft.solve(*problem, solver, record=KEEP) for name, solver in solvers.items()}

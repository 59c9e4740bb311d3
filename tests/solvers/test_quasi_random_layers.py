"""Quasi-random noise in the deeper layers keeps the limit, and lowers the scatter around it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import DESCENT, ENDS, assert_agree, random_tasks, rms

import dmft
from dmft.estimators._matrices import Conditioned
from dmft.solvers.population._sampling import circulants, whitened


def test_a_conditioned_matrix_has_the_given_images_and_its_transpose():
    rng = np.random.default_rng(0)
    base = jax.tree.map(lambda x: x[0], circulants(jax.random.key(0), 1, 32))
    directions, images = whitened(jnp.asarray(rng.normal(size=(3, 32)))), rng.normal(size=(3, 32))
    matrix = Conditioned(base, directions, images - base.apply(directions))
    np.testing.assert_allclose(matrix.apply(directions), images, atol=1e-4)
    np.testing.assert_allclose(
        matrix.apply(jnp.eye(32)).T, matrix.transpose(jnp.eye(32)), atol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("skip", [False, True])
def test_the_limit_is_the_exact_one_and_without_skips_the_scatter_falls(skip):
    """The tasks share an example, so the features' directions are degenerate."""
    first, second = random_tasks()
    tasks = [first, dmft.Task(second.x.at[0].set(first.x[0]), second.y)]
    network = dmft.MLP(depth=3, activation="linear", skip=skip, bias_scale=0.3)
    problem = network, tasks, dmft.GradientDescent(learning_rate=0.1, steps=15)
    exact = dmft.solve(*problem, dmft.Exact(), record=ENDS)
    quasi, plain = (
        dmft.solve(*problem, dmft.Causal(samples=samples, replicas=32), record=ENDS)
        for samples in (1024, 1008)
    )
    assert_agree(quasi, exact)
    assert skip or rms(quasi.outputs_stderr) < 0.7 * rms(plain.outputs_stderr)


@pytest.mark.slow
def test_a_saved_checkpoint_draws_the_same_layers_for_other_inputs(tmp_path):
    network, tasks = dmft.MLP(depth=2, activation="tanh"), random_tasks()
    solver, keep = dmft.Causal(samples=1024, replicas=2), dmft.Record(per_phase=1, checkpoint=True)
    solution = dmft.solve(network, tasks, DESCENT, solver, record=keep)
    solution.save(tmp_path / "deep.nc")
    found = dmft.predict(dmft.Solution.load(tmp_path / "deep.nc"), tasks[1].x)
    # A weight decay of 0 turns off the lazy correction, which a prediction does not have.
    other = dmft.solve(network, tasks, dataclasses.replace(DESCENT, weight_decay=0), solver)
    np.testing.assert_allclose(found.value, other.outputs[-1, solution.examples(1)], atol=1e-4)

"""`tolerance=` adds work until the answer is that accurate."""

import jax
import numpy as np
import pytest
from cases import DESCENT, ENDS, random_tasks, reference, reference_error, rms

import dmft


def scatter(solution):
    """The largest standard error of an output, without its bias."""
    return np.std(solution.replicas.outputs, axis=0, ddof=1).max() / solution.num_replicas**0.5


@pytest.mark.slow
@pytest.mark.parametrize("kind", [dmft.Causal, dmft.FixedPoint])
def test_a_small_population_grows_until_it_meets_the_reference(kind):
    case, problem = reference("one_layer_relu")
    solution = dmft.solve(*problem, kind(samples=64, replicas=4, tolerance=0.005), record=ENDS)
    assert solution.settings["solver"]["samples"] > 64
    assert max(solution.stats["error"], solution.stats["bias"]) <= 0.005
    assert reference_error(case, solution) < 2 * 0.005


@pytest.mark.slow
def test_many_replicas_do_not_hide_the_bias_of_a_tiny_population():
    case, problem = reference("one_layer_relu")
    size = dict(samples=8, replicas=2048)
    plain = dmft.solve(*problem, dmft.Causal(**size), record=ENDS)
    assert scatter(plain) < 0.015 < reference_error(case, plain)
    solution = dmft.solve(*problem, dmft.Causal(**size, tolerance=0.015), record=ENDS)
    assert reference_error(case, solution) < 0.015


@pytest.mark.slow
def test_coarse_blocks_are_refined_too():
    """The examples are alike, so a coarse basis leaves out what tells them apart."""
    rng = np.random.default_rng(0)
    shared = rng.normal(size=16)
    tasks = [
        dmft.Task(shared + 0.5 * rng.normal(size=(5, 16)), rng.choice([-1.0, 1.0], 5))
        for _ in range(2)
    ]
    network = dmft.MLP(depth=2, activation="linear", richness=2)
    problem = network, tasks, dmft.GradientDescent(learning_rate=0.1, steps=40)
    exact, size = dmft.solve(*problem, dmft.Exact(), record=ENDS), dict(replicas=16, samples=512)
    plain = dmft.solve(*problem, dmft.Causal(**size, rank=0, blocks=32), record=ENDS)
    error = rms(plain.outputs, exact.outputs)
    assert error > 2 * rms(plain.replicas.outputs, plain.outputs) / 16**0.5
    solver = dmft.Causal(**size, rank=0, blocks=32, tolerance=0.01)
    found = dmft.solve(*problem, solver, record=ENDS)
    assert found.settings["solver"]["samples"] > 512
    assert rms(found.outputs, exact.outputs) < error / 2


def test_what_cannot_be_reached_is_refused():
    def solve(richness=1.0, **options):
        solver = dmft.Causal(**dict(samples=64, replicas=4) | options)
        return dmft.solve(dmft.MLP(richness=richness), random_tasks(), DESCENT, solver).loss

    with pytest.raises(ValueError, match="finer than float32"):
        solve(tolerance=1e-9)
    with pytest.raises(ValueError, match="would need about"):
        solve(tolerance=1e-5)
    with pytest.raises(ValueError, match="at least 4 `replicas`"):
        solve(tolerance=0.1, replicas=1)
    with pytest.raises(ValueError, match="cannot work under `jit`"):
        jax.jit(lambda richness: solve(richness, tolerance=0.1))(1.0)

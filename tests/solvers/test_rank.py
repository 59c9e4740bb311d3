"""Causal at depth: the bases, and the blocks that make up for what they leave."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import DESCENT, ENDS, assert_agree, random_tasks, rms

import dmft
from dmft.estimators._basis import Basis, Growth, grow_all

PROBLEM = dmft.MLP(depth=2, activation="tanh", richness=1.5), random_tasks(), DESCENT


ADAM = dmft.GradientDescent(optimizer=dmft.MuP(optax.adam(0.05, eps=1e-2)), steps=15)


def paired_bias(problem, solver):
    """The RMS gap to dense matrices on the same draws, less its noise; and a replica's scatter."""
    both = solver, dataclasses.replace(solver, blocks=1)
    own, dense = (dmft.solve(*problem, one, record=ENDS).replicas.outputs[:, -1] for one in both)
    gap = np.asarray(own - dense)
    square = np.mean(gap.mean(axis=0) ** 2) - gap.var(axis=0, ddof=1).mean() / len(gap)
    return max(square, 0) ** 0.5, rms(np.std(dense, axis=0, ddof=1))


@pytest.mark.slow
def test_a_rank_that_is_far_too_small_costs_little_and_works_under_jit():
    tight = dmft.Causal(samples=512, replicas=2, rank=4)
    traced = jax.jit(lambda: dmft.solve(*PROBLEM, tight, record=ENDS))()
    assert traced.stats["rank"].max() == 4 and traced.stats["truncated"].min() > 0.2
    dense = dmft.solve(*PROBLEM, dmft.Causal(samples=512, replicas=2, rank=256), record=ENDS)
    assert rms(traced.outputs, dense.outputs) < 0.02 < 0.1 * rms(dense.outputs)
    roomy = dmft.solve(*PROBLEM, dmft.Causal(samples=512, replicas=2), record=ENDS)
    assert rms(roomy.outputs, dense.outputs) < 1e-3 and roomy.width_bias is None


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("training", [dataclasses.replace(DESCENT, steps=15), ADAM])
def test_the_bias_of_blocks_alone_falls_with_their_size(training):
    problem = dmft.MLP(depth=2), random_tasks((6, 6)), training
    small, large = (
        paired_bias(problem, dmft.Causal(samples=256, replicas=64, rank=0, blocks=count))[0]
        for count in (64, 8)
    )
    assert large < small / 4 and small > 0.01


@pytest.mark.slow
@pytest.mark.optimized
def test_many_examples_in_minibatches_meet_the_exact_linear_network():
    tasks, network = random_tasks((150, 150), 24, 4), dmft.MLP(depth=3, activation="linear")
    training = dmft.GradientDescent(learning_rate=0.2, steps=20, batch_size=25, seed=0)
    exact = dmft.solve(network, tasks, training, dmft.Exact(rank=256), record=ENDS)
    found = dmft.solve(network, tasks, training, dmft.Causal(replicas=4), record=ENDS)
    assert found.stats["rank"].max() <= 64 and found.width_bias is not None
    assert_agree(found, exact)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("terms", [dict(learning_rate=0.3), dict(optimizer=ADAM.optimizer)])
def test_convolutions_with_fast_matrices_meet_those_with_dense_ones(terms):
    rng = np.random.default_rng(0)
    task = dmft.Task(rng.normal(size=(4, 3, 3)), [1.0, -1.0, 1.0, -1.0])
    network = dmft.CNN(depth=2, activation="tanh", pooling="none", batch_norm=False, flatten=True)
    problem = network, task, dmft.GradientDescent(steps=8, **terms)
    fast, dense = (
        dmft.solve(*problem, dmft.Causal(samples=256, replicas=8, **form), record=ENDS)
        for form in (dict(blocks=4, rank=32), {})
    )
    assert "rank" in fast.stats and "rank" not in dense.stats
    assert_agree(fast, dense)


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [(DESCENT, ADAM), (ADAM, DESCENT), (ADAM, ADAM)])
def test_what_was_learned_carries_into_another_form_with_its_bias(first, second, tmp_path):
    network, tasks = PROBLEM[:2]
    solver, keep = dmft.Causal(samples=256, replicas=4), dmft.Record(per_phase=1, checkpoint=True)
    first = dataclasses.replace(first, phases=[0], layer_rates=[1, 1, 1])  # no lazy correction
    start = dmft.solve(network, tasks, first, solver, record=keep)
    start.save(tmp_path / "a.nc")
    loaded, second = dmft.Solution.load(tmp_path / "a.nc"), dataclasses.replace(second, phases=[1])
    np.testing.assert_allclose(loaded.loss_stderr, start.loss_stderr, rtol=1e-4)
    later = dmft.solve(network, tasks, second, record=ENDS, start=loaded)
    for name in ("outputs", "width_bias"):
        np.testing.assert_allclose(getattr(later, name)[0], getattr(start, name)[-1], atol=1e-4)
    assert later.loss[-1, 1] < later.loss[0, 1] / 2


@pytest.mark.slow
def test_dense_populations_estimate_their_own_bias():
    limit = dmft.solve(*PROBLEM, dmft.Causal(samples=4096, replicas=128), record=ENDS)
    narrow = dmft.solve(*PROBLEM, dmft.Causal(samples=32, replicas=8192), record=ENDS)
    bias = narrow.outputs - limit.outputs
    assert rms(bias) > 3 * rms(narrow.width_bias_stderr)
    assert rms(narrow.width_bias, bias) < 0.6 * rms(bias)


@pytest.mark.slow
def test_many_bases_grow_together_as_each_does_alone():
    rng = np.random.default_rng(0)
    bases = alone = (Basis.empty(12, 64),) * 5
    first = [jnp.asarray(rng.normal(size=(3, 64))) for _ in bases]
    for moved in ([], [1, 4], []):  # all grow, then two of them, then none
        xs = [x + (n in moved) * rng.normal(size=x.shape) for n, x in enumerate(first)]
        bases = jax.jit(grow_all, static_argnums=2)(bases, xs, Growth(0.05))
        alone = tuple(basis.grow(x, Growth(0.05)) for basis, x in zip(alone, xs, strict=True))
    assert [int(basis.rank) for basis in bases] == [3, 6, 3, 3, 6]
    np.testing.assert_allclose([b.vectors for b in bases], [b.vectors for b in alone], atol=1e-4)


@pytest.mark.slow
def test_a_deep_network_agrees_with_exact_and_its_kernels_with_the_closed_form():
    network, tasks = dmft.MLP(depth=6, activation="linear", richness=0.5), random_tasks((2, 2))
    training = dmft.GradientDescent(learning_rate=0.05, steps=10)
    exact = dmft.solve(network, tasks, training, dmft.Exact(), record=ENDS)
    assert_agree(dmft.solve(network, tasks, training, record=ENDS), exact)
    # At variance 2, a ReLU layer keeps each input's square, and adds it to the NTK's diagonal.
    ntk = dmft.lazy_kernels(dmft.MLP(depth=9, weight_scale=2**0.5), tasks[0]).ntk
    np.testing.assert_allclose(np.diag(ntk), 10 * np.mean(tasks[0].x ** 2, axis=1), rtol=1e-4)

"""Causal at depth, as the learned weights outgrow their room."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import DESCENT, ENDS, assert_agree, random_tasks, rms

import dmft
from dmft.estimators._basis import Basis, grow_all

PROBLEM = dmft.MLP(depth=2, activation="tanh", richness=1.5), random_tasks(), DESCENT


@pytest.mark.slow
def test_the_rank_grows_outside_jit_and_is_reported_inside():
    tight = dmft.Causal(samples=512, replicas=2, rank=16)
    traced = jax.jit(lambda: dmft.solve(*PROBLEM, tight, record=ENDS, throw=False))()
    assert traced.status.name == "rank_exhausted"
    assert "larger `rank`" in traced.status.message
    grown = dmft.solve(*PROBLEM, tight, record=ENDS)
    assert grown.stats["rank"].max() > 16
    assert grown.width_bias is None

    with pytest.warns(UserWarning, match="dense matrices"):
        dense = dmft.solve(*PROBLEM, dmft.Causal(samples=512, replicas=2, rank=256), record=ENDS)
    assert rms(grown.outputs, dense.outputs) < 1e-3  # the same draws, with nothing truncated


@pytest.mark.slow
def test_dense_populations_estimate_their_own_bias():
    limit = dmft.solve(*PROBLEM, dmft.Causal(samples=4096, replicas=128), record=ENDS)
    with pytest.warns(UserWarning, match="width_bias"):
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
        bases = jax.jit(grow_all, static_argnums=2)(bases, xs, 0.05)
        alone = tuple(basis.grow(x, 0.05) for basis, x in zip(alone, xs, strict=True))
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

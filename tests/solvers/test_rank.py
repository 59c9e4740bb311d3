"""Causal at depth, as the learned weights outgrow their room."""

import jax
import pytest
from cases import DESCENT, ENDS, random_tasks, rms

import dmft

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
    limit = dmft.solve(*PROBLEM, dmft.Causal(samples=4096), record=ENDS)
    with pytest.warns(UserWarning, match="width_bias"):
        narrow = dmft.solve(*PROBLEM, dmft.Causal(samples=32, replicas=8192), record=ENDS)
    bias = narrow.outputs - limit.outputs
    assert rms(bias) > 3 * rms(narrow.width_bias_stderr)
    assert rms(narrow.width_bias, bias) < 0.6 * rms(bias)

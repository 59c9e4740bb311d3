"""Residual networks at a few depths give the limit of infinite depth."""

import numpy as np
import optax
import pytest
from cases import ENDS, random_tasks, rms

import dmft
from dmft.analysis import forgetting, infinite_depth
from dmft.networks._activations import Activation
from dmft.results._extrapolation import extrapolated

TASKS, RATE, STEPS = random_tasks((3, 3)), 0.05, 10
TRAINING = dmft.GradientDescent(learning_rate=RATE, steps=STEPS)
EXACT = dmft.Exact()


def solve(depth, solver=EXACT, training=TRAINING, **network):
    network = dmft.MLP(depth=depth, **dict(activation="linear", skip=True) | network)
    return dmft.solve(network, TASKS, training, solver, record=ENDS, throw=False)


def final(solution):
    return solution.outputs[-1, :, 0]


def test_a_polynomial_in_the_inverse_size_is_extrapolated_exactly():
    rng = np.random.default_rng(0)
    for count in range(1, 5):
        sizes, terms = rng.choice(np.arange(2, 40), count, replace=False), rng.normal(size=count)
        values = [np.polyval(terms, 1 / size) for size in sizes]
        assert extrapolated(list(sizes), values) == pytest.approx(terms[-1])


@pytest.mark.slow
def test_a_lazy_linear_network_reaches_its_closed_form():
    """Its NTK tends to 3e Kˣ: e each from the first layer, all the blocks, and the readout."""
    x, y = (np.concatenate([getattr(task, name) for task in TASKS]) for name in "xy")
    ntk, expected = 3 * np.e * x @ x.T / x.shape[1], np.zeros(6)
    for rows in (slice(0, 3), slice(3, 6)):
        for _ in range(STEPS):
            expected += RATE * ntk[:, rows] @ (y.ravel() - expected)[rows] / 3
    # Without its name it is solved by its kernels, which compile quickly at any depth.
    linear = Activation(lambda h: h, "custom")
    solutions = [solve(depth, activation=linear, richness=0) for depth in (16, 4, 8)]
    found = infinite_depth(final, solutions)
    assert rms(found.value, expected) < rms(found.stderr) < 0.2 * rms(final(solutions[0]), expected)


@pytest.mark.exhaustive
def test_a_rich_linear_network_gives_what_deep_real_networks_do():
    deep = solve(48, dmft.FiniteWidth(width=512, replicas=32))
    noise = rms(deep.outputs_stderr[-1])
    shallow = [solve(depth, dmft.Exact(rank=24)) for depth in (2, 3, 4)]
    found = infinite_depth(final, shallow)
    assert rms(found.value, final(deep)) < 2 * noise + rms(found.stderr)
    assert rms(found.value, final(deep)) < 0.5 * rms(final(shallow[-1]), final(deep))

    sampled = [solve(depth, dmft.FiniteWidth(width=256, replicas=64)) for depth in (2, 4, 8)]
    noisy = infinite_depth(final, sampled)
    assert rms(noisy.stderr) > rms(sampled[-1].outputs_stderr[-1])
    assert rms(noisy.value, final(deep)) < 3 * rms(noisy.stderr) < 0.3 * rms(final(deep))


@pytest.mark.slow
def test_a_metric_is_a_quantity_and_what_has_no_limit_is_refused():
    lazy = dict(activation="relu", richness=0)
    first, second, third = (solve(depth, **lazy) for depth in (4, 8, 16))
    by_hand = (forgetting(first).value - 6 * forgetting(second).value) / 3
    by_hand += 8 * forgetting(third).value / 3
    assert float(infinite_depth(forgetting, [first, second, third])) == pytest.approx(
        float(by_hand), abs=1e-5
    )
    too_fast = dmft.GradientDescent(learning_rate=50, steps=STEPS)
    for solutions, message in [
        ([first, second], "at least three depths"),
        ([first, second, second], "each once"),
        ([first, second, solve(16, **lazy, bias_scale=0.5)], "differ in their network"),
        ([first, second, solve(16, training=too_fast, **lazy)], "at depth 16 failed"),
        ([solve(1, **lazy, skip=False), first, second], "skip=True"),
    ]:
        with pytest.raises(ValueError, match=message):
            infinite_depth(final, solutions)
    adam = dmft.GradientDescent(optimizer=dmft.MuP(optax.adam(0.01)), steps=1)
    with pytest.raises(ValueError, match="no `optimizer`"):
        infinite_depth(final, [solve(1, dmft.FiniteWidth(width=4), adam), first, second])

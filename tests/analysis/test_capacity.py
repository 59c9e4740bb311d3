"""Manifold capacity, against closed forms and the public replicaMFT."""

import numpy as np
import pytest
from cases import SOLVERS, approx
from scipy.optimize import linprog, nnls

import dmft
from dmft.analysis import _manifolds, layer_capacity, manifold_capacity, simulated_capacity

pytestmark = pytest.mark.optimized


def balls(count, dimension, radius, features=400):
    """Unit centres, with random axes. In 2 dimensions, 40 points stand for the circle."""
    rng = np.random.default_rng(0)
    frames = np.linalg.qr(rng.normal(size=(count, features, 1 + dimension)))[0].mT
    angles = np.linspace(0, 2 * np.pi, 2 if dimension == 1 else 40, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)[:, :dimension]
    return frames[:, :1] + radius * circle @ frames[:, 1:]


def assert_near(estimate, expected):
    assert abs(estimate.value - expected) < 4 * estimate.stderr < 0.15 * expected


@pytest.mark.slow
def test_points_segments_and_discs():
    points = manifold_capacity(balls(30, 1, 0)[:, :1], center=False)
    assert_near(points.capacity, 2)
    assert points.radius is None
    for radius in (0.5, 2):
        found = manifold_capacity(balls(30, 1, radius), center=False)
        assert_near(found.capacity, 1 / (0.5 + 2 / np.pi * np.arctan(radius)))
    discs = manifold_capacity(balls(30, 2, 1), center=False)
    assert_near(discs.capacity, 2 / 3)
    identity = discs.utility.value * (1 + discs.radius.value**-2) / discs.dimension.value
    assert discs.capacity.value == approx(identity, rel=1e-5)
    assert 0.8 < discs.radius.value < 1.05
    assert 1.7 < discs.dimension.value < 2.1
    # Random directions in 400 dimensions have a mean absolute cosine of √(2 / 400π).
    for found in (discs.center_alignment, discs.axis_alignment, discs.center_axis_alignment):
        assert found.value == approx((2 / np.pi / 400) ** 0.5, rel=0.1)


@pytest.mark.slow
def test_the_reference_clouds():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(10, 1, 500)) + 0.5 * rng.normal(size=(10, 50, 500))
    simulated = simulated_capacity(points, draws=600)
    assert abs(simulated.value - 0.467) < 3 * simulated.stderr + 0.007  # replicaMFT, and 0.46 found
    mean_field = manifold_capacity(points, draws=2000).capacity
    assert abs(mean_field.value - 0.41) < 3 * np.hypot(mean_field.stderr, 0.02)


@pytest.mark.slow
def test_the_simulated_capacity_approaches_the_mean_field():
    def gap(count):
        points = balls(count, 1, 0.5)
        return abs(
            simulated_capacity(points, draws=500).value
            / manifold_capacity(points, draws=500).capacity.value
            - 1
        )

    assert gap(48) < 0.03 < gap(3)


def test_the_two_solvers_equal_plain_ones():
    rng = np.random.default_rng(0)
    manifolds = _manifolds.as_manifolds(
        [rng.normal(size=(n, 12)) + 2 for n in (3, 9, 5, 1)], None, True
    )
    verdicts = set()
    for columns in range(1, 13):
        signs, t = manifolds.labelled(rng), rng.normal(size=12)
        signed = signs[:, None] * manifolds.points
        found = signed.T @ _manifolds.cone_weights(manifolds, signs, t)
        np.testing.assert_allclose(found, signed.T @ nnls(signed.T, t)[0], atol=1e-7)
        seen = signed[:, :columns]
        feasible = linprog(np.zeros(columns), -seen, -np.ones(18), bounds=(None, None)).success
        assert _manifolds.separable(seen) == feasible
        verdicts.add(feasible)
    assert verdicts == {True, False}


@pytest.mark.slow
def test_a_kernel_stands_in_for_its_points():
    points = balls(12, 1, 0.7, features=30)
    rows, order = points.reshape(24, -1), np.random.default_rng(0).permutation(24)
    kernel = manifold_capacity((rows @ rows.T)[order][:, order], order // 2, draws=2000).capacity
    plain = manifold_capacity(points, draws=2000).capacity
    assert abs(kernel.value - plain.value) < 4 * np.hypot(kernel.stderr, plain.stderr) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("solver", [SOLVERS["Causal"], dmft.FiniteWidth(replicas=4)])
def test_rich_training_raises_a_layers_capacity(solver):
    task = dmft.data.permuted(dmft.data.load("digits", normalize=True), num_tasks=1, per_class=6)
    training = dmft.GradientDescent(learning_rate=2, steps=100, loss="cross_entropy")
    record = dmft.Record(per_phase=1, kernels=True)
    solution = dmft.solve(dmft.MLP(richness=2), task, training, solver, record=record)
    before, after = (layer_capacity(solution, record=n) for n in (0, 1))
    assert after.capacity.interval()[0] > before.capacity.interval()[1]
    assert after.radius.value < before.radius.value


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="at least two manifolds"):
        manifold_capacity(np.ones((1, 5, 3)))
    with pytest.raises(ValueError, match="not a covariance"):
        manifold_capacity(-np.eye(4), [0, 0, 1, 1])
    with pytest.raises(ValueError, match="manifold 1 has shape"):
        manifold_capacity([np.ones((2, 3)), np.ones((2, 4))])
    with pytest.raises(ValueError, match="no projection separates half"):
        simulated_capacity(np.random.default_rng(0).normal(size=(20, 3, 4)))

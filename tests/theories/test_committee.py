"""Saad and Solla's equations, against outside values, closed forms and online SGD."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import approx, rms

import dmft
from dmft.theories import committee
from dmft.theories.committee._averages import activate, pairs, quadruples

pytestmark = pytest.mark.optimized

slow = pytest.mark.slow
C = np.array(
    [[1, 0.3, 0.2, -0.1], [0.3, 1.5, 0.4, 0.25], [0.2, 0.4, 0.8, 0.35], [-0.1, 0.25, 0.35, 2]]
)
START = np.diag([0.3, 0.6]), np.array([[0.1, 0.0], [0.05, -0.1]]), np.array([[1, 0.2], [0.2, 1.5]])


def averages(name, c):
    c = jnp.asarray(c)
    found = pairs(name, c)
    third = c[0, 1] * found.bent[0, 2] + c[1, 2] * found.slopes[0, 2]
    return [found.values[0, 1], third, quadruples(name, c, 2)[0, 1, 2, 3], found.slopes[0, 1]]


def test_the_erf_averages_equal_lees():
    expected = 0.08566983773883, 0.12484088767976, 0.02597167483264, 0.28730248136457
    with jax.enable_x64():
        np.testing.assert_allclose(
            jax.jit(averages, static_argnums=0)("erf", C), expected, rtol=1e-11
        )


@pytest.mark.parametrize("fields", [[0, 1, 2, 3], [0, 1, 0, 1], [0, 0, 0, 2], [1, 1, 1, 1]])
def test_the_relu_averages_equal_samples_also_where_fields_coincide(fields):
    x = np.random.default_rng(0).multivariate_normal(np.zeros(4), C, 2**20).T[fields]
    g, on = np.asarray(activate("relu", x)), x > 0
    samples = np.array(
        [g[0] * g[1], on[0] * x[1] * g[2], on[0] * on[1] * g[2] * g[3], on[0] * on[1]]
    )
    found = jax.jit(averages, static_argnums=0)("relu", C[fields][:, fields])
    assert (abs(np.array(found) - samples.mean(1)) < 4 * samples.std(1) / 2**10).all()


@slow
def test_the_curve_equals_goldts():
    curve = committee.learning_curve(
        np.diag([0.1, 0.25, 0.4]), np.zeros((3, 3)), np.diag([1, 2, 3]), 1, [10.044, 49.562, 98.33]
    )
    np.testing.assert_allclose(curve.error, [0.138641, 0.135406, 0.0687138], rtol=3e-3)
    lengths = np.sqrt(np.outer(np.diag(curve.Q[-1]), [1, 2, 3]))
    np.testing.assert_allclose(curve.cosines[-1] * lengths, curve.R[-1], rtol=1e-5)


@slow
def test_the_plateau_and_its_escape():
    with jax.enable_x64():
        rate, found = 1e-3, committee.plateau(3, 1e-3)
        assert found.error == approx(0.020297, abs=1e-6)
        times = np.array([0, 4, 6]) / float(found.escape_rate)
        start = found.Q + 1e-8 * np.eye(3), found.R + 1e-7 * (np.eye(3) - 1 / 3), np.eye(3)
        curve = committee.learning_curve(*start, rate, times)
        np.testing.assert_allclose(curve.error, found.error, rtol=2e-3)
        apart = curve.R[:, 0, 0] - curve.R[:, 0, 1]
        assert np.log(apart[2] / apart[1]) == approx(2, rel=0.01)
        assert found.length(2000) == approx(np.log(2000) / (2 * found.escape_rate))
        even = committee.learning_curve(0.2 * np.eye(3), np.zeros((3, 3)), np.eye(3), rate, times)
        assert np.ptp(even.R[-1]) < 1e-9
        assert even.error[-1] > 0.9 * found.error


@pytest.mark.parametrize(
    ("units", "expected"),
    [pytest.param(1, 4.05578, marks=slow), pytest.param(2, 2.30683, marks=slow), (3, 1.62067)],
)
def test_the_largest_stable_rate(units, expected):
    assert committee.largest_stable_rate(np.eye(units)) == approx(expected, rel=1e-4)


@slow
@pytest.mark.parametrize("extra", [0, 1])
def test_the_noise_floor(extra):
    R = np.eye(2 + extra, 2)
    with jax.enable_x64():
        curve = committee.learning_curve(R @ R.T, R, np.eye(2), 0.02, [1e5], noise=0.1)
    assert curve.error[0] == approx(0.01 * 0.02 * (extra + 2 / 3**0.5) / (2 * np.pi), rel=0.03)


def two_teachers(similarity):
    T = jnp.array([[1, similarity], [similarity, 1]])
    heads = dict(heads=[[1e-3, -5e-4], [5e-4, 1e-3]], teacher_heads=np.eye(2), head_rate=1)
    start = 1e-6 * np.eye(2), np.zeros((2, 2)), T
    return committee.learning_curve(*start, 1, [100, 200], switches=[100], **heads).error


@slow
def test_forgetting_is_worst_at_a_middle_similarity_and_has_a_gradient():
    with jax.enable_x64():
        found = jax.vmap(two_teachers)(jnp.array([0, 0.4, 1, 0.399, 0.401]))
        np.testing.assert_allclose(found[:3, 1, 0], [0.015560, 0.181809, 0.001545], rtol=1e-3)
        assert dmft.analysis.forgetting(found[1]).value == approx(0.1818, abs=2e-3)
        slope = jax.jit(jax.grad(lambda similarity: two_teachers(similarity)[1, 0]))(0.4)
        assert slope == approx((found[4, 1, 0] - found[3, 1, 0]) / 0.002, rel=1e-3)


SETTINGS = {
    "noise, decay and heads": dict(noise=0.3, weight_decay=0.05, head_rate=0.5, heads=[0.5, 1]),
    "relu": dict(activation="relu", noise=0.2),
    "linear": dict(activation="linear", heads=[0.5, -0.3]),
    "two teachers": dict(switches=[1.5], teacher_heads=np.eye(2), head_rate=1),
    "gossip": dict(laplacian=[[0.3, -0.3], [-0.3, 0.3]], noise=0.3),
    "hidden manifold": dict(latent_ratio=0.1),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow) for name in SETTINGS])
def test_online_sgd_follows_the_equations(name):
    problem = *START, 0.8, [0.5, 1.5, 3]
    theory = committee.learning_curve(*problem, **SETTINGS[name])
    real = committee.simulate(*problem, **SETTINGS[name])
    for field in ("error", "Q", "R"):
        found = getattr(real, field)
        assert (
            rms(found.value, getattr(theory, field))
            < 3 * rms(found.stderr)
            < 0.1 * rms(found.value)
        )


def test_a_round_of_gossip_mixes_the_weights():
    rng = np.random.default_rng(0)
    w, teacher, mixing = (
        rng.normal(size=(2, 3, 9)),
        rng.normal(size=(2, 9)),
        np.array([[0.7, 0.3], [0.4, 0.6]]),
    )
    old, new = w.reshape(6, 9), np.einsum("ab,bin->ain", mixing, w).reshape(6, 9)
    found = committee.mix(old @ old.T, old @ teacher.T, mixing)
    np.testing.assert_allclose(found[0], new @ new.T, atol=1e-5)
    np.testing.assert_allclose(found[1], new @ teacher.T, atol=1e-5)


@slow
def test_mistakes_are_named():
    eye, zero = np.eye(3), np.zeros((3, 3))
    with pytest.raises(ValueError, match="not a covariance"):
        committee.learning_curve(eye, 2 * eye, eye, 1, [1])
    with pytest.raises(ValueError, match="`times` must be a list"):
        committee.learning_curve(eye, zero, eye, 1, [2, 1])
    with pytest.raises(ValueError, match="`fold` must be odd"):
        committee.learning_curve(eye, zero, eye, 1, [1], latent_ratio=0.1, fold="relu")
    with pytest.raises(dmft.SolveError, match=r"unstable: above 1\.62"):
        committee.learning_curve(eye, zero, eye, 2, [1, 2, 3])
    with pytest.raises(dmft.SolveError, match="grow without bound"):
        committee.learning_curve(eye, zero, eye, 2, [1, 2, 3], activation="linear")

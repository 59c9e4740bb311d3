"""Exact linear dynamics, against known values, autodiff and real networks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import approx, rms

import dmft
from dmft.theories import constant_solution as theory

pytestmark = pytest.mark.optimized

X, Y = map(np.asarray, theory.hierarchy())


def test_the_known_values_of_the_hierarchy():
    with jax.enable_x64():
        times = np.linspace(0, 20, 2001)
        biased, plain = (theory.trajectory(X, Y, times, bias) for bias in (True, False))
        assert biased.singular_values[0] == approx(3 * 7**0.5 / 8)
        assert biased.input_variances[0] == approx(9 / 8)
        assert plain.singular_values[0] == approx(plain.singular_values[1])
        np.testing.assert_allclose(
            [biased.loss[1000], plain.loss[1000]], [1.0349653140, 1.4488062830], rtol=1e-9
        )
        least = theory.true_negative_rates(biased.outputs, Y).min(axis=0)
        np.testing.assert_allclose(least, [0.504078, 0.751209, 0.875371], atol=2e-6)
    constant = np.broadcast_to(Y.mean(axis=0), Y.shape)
    np.testing.assert_allclose(theory.true_negative_rates(constant, Y), [1 / 2, 3 / 4, 7 / 8])
    assert np.sum((Y - constant) ** 2) / 16 == 1.0625


@pytest.mark.slow
@pytest.mark.parametrize("deep", [True, False])
def test_real_networks_follow_it_with_correlated_inputs(deep):
    problem = X + 0.3, Y, np.linspace(0, 40, 11), False
    exact, real = (
        theory.trajectory(*problem, deep=deep),
        theory.simulate(*problem, deep=deep, width=1024),
    )
    assert rms(real.outputs.value, exact.outputs) < max(3 * rms(real.outputs.stderr), 1e-5) < 0.01


@pytest.mark.slow
def test_gradients_hold_where_modes_turn_and_repeated_ones_split():
    skew = np.random.default_rng(0).normal(size=(8, 8))

    def value(point):
        turn = jax.scipy.linalg.expm(point[0] * (skew - skew.T))
        y = turn @ (Y * jnp.where(jnp.arange(14) < 2, 1 + point[1], 1))
        outputs = theory.trajectory(turn @ (X + point[2]), y, [8.0], False, 1e-3 + point[3]).outputs
        return jnp.sum(outputs[0, :, :8] * skew)

    with jax.enable_x64():
        value, point = jax.jit(value), jnp.zeros(4)
        expected = [(value(move) - value(-move)) / 2e-6 for move in 1e-6 * jnp.eye(4)]
        np.testing.assert_allclose(jax.grad(value)(point), expected, rtol=1e-4)


def test_correlations_that_do_not_commute_are_refused():
    with pytest.raises(ValueError, match="do not commute"):
        theory.trajectory(np.random.default_rng(0).normal(size=(8, 5)), Y, [1])


def test_the_ntk_is_that_of_autodiff():
    rng = np.random.default_rng(0)
    x, *weights = (jnp.asarray(rng.normal(size=s)) for s in [(3, 4), (5, 4), 5, (2, 5), 2])
    slopes = jax.jacobian(lambda w: (x @ w[0].T + w[1]) @ w[2].T + w[3])(weights)
    flat = np.concatenate([slope.reshape(3, 2, -1) for slope in slopes], axis=-1)
    np.testing.assert_allclose(
        theory.ntk(x, *weights[:3]), np.einsum("icp,jdp->icjd", flat, flat), atol=1e-4
    )


@pytest.mark.slow
def test_an_output_bias_takes_a_lazy_network_through_the_constant_solution():
    def distances(bias):
        network = dmft.MLP(activation="linear", richness=0, output_bias_scale=bias)
        training = dmft.GradientDescent(learning_rate=0.01, steps=200)
        task = dmft.Task(8**0.5 * X, Y)
        return theory.distance(dmft.solve(network, task, training, dmft.Exact())).value[:, 0]

    # Without it all modes move together, by a share a: the distance is √((1 − a)² + 17 a² / 7).
    assert distances(0.0)[0] == approx(1)
    assert distances(0.0).min() == approx((17 / 24) ** 0.5, rel=1e-3)
    assert distances(7.0).min() < 0.06

"""At a richness of 0, a second derivative is right or refused."""

import jax
import pytest
from cases import DESCENT, ENDS, ONE_NETWORK, approx, random_tasks

import dmft


def loss(richness, solver, activation="tanh", training=DESCENT):
    network = dmft.MLP(activation=activation, richness=richness)
    return dmft.solve(network, random_tasks(), training, solver, record=ENDS).loss[-1, 0]


@pytest.mark.parametrize(
    ("solver", "activation"),
    [
        (dmft.Exact(), "tanh"),
        pytest.param(ONE_NETWORK, "tanh", marks=pytest.mark.slow),
        pytest.param(dmft.Causal(samples=8, replicas=1), "relu", marks=pytest.mark.slow),
    ],
)
def test_a_second_derivative_that_would_be_wrong_is_refused(solver, activation):
    with pytest.raises(ValueError, match="no second derivative in `richness`"):
        jax.jacfwd(jax.jacfwd(loss))(0.0, solver, activation)


@pytest.mark.slow
def test_exact_keeps_the_derivatives_that_it_has():
    def of_both(richness, rate):
        training = dmft.GradientDescent(learning_rate=rate, steps=20)
        return loss(richness, dmft.Exact(), training=training)

    assert jax.grad(jax.grad(of_both, 0), 1)(0.0, 0.4) == 0
    slope = jax.grad(of_both, 1)
    expected = (slope(0.0, 0.41) - slope(0.0, 0.39)) / 0.02
    assert jax.grad(slope, 1)(0.0, 0.4) == approx(expected, rel=0.01)
    with pytest.raises(Exception, match="no second derivative in `richness`"):
        jax.block_until_ready(jax.jit(jax.hessian(of_both))(0.0, 0.4))


@pytest.mark.slow
def test_causal_has_the_curvature_of_real_networks():
    found = jax.jacfwd(jax.jacfwd(loss))(0.0, dmft.Causal(samples=4096))
    real = dmft.FiniteWidth(width=2**16, replicas=16)
    expected = 2 * (loss(0.15, real) - loss(0.0, real)) / 0.15**2
    assert found == approx(expected, rel=0.15)

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import erf

import dmft
from dmft.networks._activations import Activation

X = np.random.default_rng(0).normal(size=(5, 6))
X[1], X[2] = X[0], -2 * X[0]


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("relu", lambda h: jnp.maximum(h, 0)),
        ("leaky_relu", lambda h: jnp.maximum(h, 0.01 * h)),
        ("erf", lambda h: erf(h)),
        ("gelu", lambda h: jax.nn.gelu(h, approximate=False)),
    ],
)
def test_quadrature_equals_the_closed_forms(name, function):
    settings = dict(depth=3, weight_scale=1.3, skip=True)
    unnamed = Activation(function, "custom", kinked="relu" in name)
    closed, integrated = (
        dmft.lazy_kernels(dmft.MLP(activation=a, **settings), X) for a in (name, unnamed)
    )
    np.testing.assert_allclose(integrated.nngp, closed.nngp, rtol=2e-4, atol=1e-5)
    np.testing.assert_allclose(integrated.ntk, closed.ntk, rtol=2e-4, atol=1e-5)


def test_a_rectangular_kernel_is_a_block_of_the_square_one():
    network = dmft.MLP(depth=2, bias_scale=0.2)
    block, square = dmft.lazy_kernels(network, X[:2], X[2:]), dmft.lazy_kernels(network, X)
    np.testing.assert_allclose(block.ntk, square.ntk[:2, 2:], rtol=1e-5)


def test_the_gradient_on_the_diagonal_is_finite_and_right():
    """One ReLU layer's NTK of an example with itself is its mean square."""
    gradient = jax.grad(lambda x: jnp.trace(dmft.lazy_kernels(dmft.MLP(), x).ntk))(jnp.asarray(X))
    np.testing.assert_allclose(gradient, 2 * X / 6, rtol=1e-5)

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import erf

import dmft

FORMULAS = {
    "relu": lambda h: np.maximum(h, 0),
    "leaky_relu": lambda h: np.maximum(h, 0.01 * h),
    "linear": lambda h: h,
    "tanh": np.tanh,
    "erf": erf,
    "gelu": lambda h: h * (1 + erf(h / 2**0.5)) / 2,
    "softplus": lambda h: np.logaddexp(0, h),
    "sigmoid": lambda h: 1 / (1 + np.exp(-h)),
    "silu": lambda h: h / (1 + np.exp(-h)),
    "elu": lambda h: np.where(h > 0, h, np.expm1(h)),
}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("richness", [1e-6, 1e-3, 0.03, 1.0])
def test_the_difference_quotient_keeps_its_digits_in_float32(name, richness):
    initial, shift = np.random.default_rng(0).normal(size=(2, 1000)).astype(np.float32)
    formula, h = FORMULAS[name], initial.astype(float)
    expected = (formula(h + richness * shift.astype(float)) - formula(h)) / richness
    activation = dmft.MLP(activation=name).activation
    found = activation.change(jnp.asarray(initial), jnp.asarray(shift), jnp.float32(richness))
    np.testing.assert_allclose(found, expected, atol=2e-3 if name == "elu" else 1e-4)


@pytest.mark.parametrize(
    ("function", "kinked"),
    [
        (jnp.abs, True),
        (jax.nn.relu6, True),
        (lambda h: jnp.maximum(h - 0.7, 0), True),
        (jnp.sin, False),
        (lambda h: jax.nn.relu(h) ** 2, False),
    ],
)
def test_kinks_in_a_users_function_are_found(function, kinked):
    assert dmft.MLP(activation=function).activation.kinked == kinked

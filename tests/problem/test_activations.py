import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ONE_NETWORK
from scipy.special import erf

import dmft
from dmft.networks._activations import ACTIVATIONS, _has_kink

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


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_named_activation_knows_whether_it_has_a_kink(name):
    assert ACTIVATIONS[name].kinked == _has_kink(ACTIVATIONS[name].function)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (jax.nn.gelu, "gelu_tanh"),
        (functools.partial(jax.nn.gelu, approximate=False), "gelu"),
        (eqx.nn.Lambda(jax.nn.swish), "silu"),
        (lambda h: h * jax.nn.sigmoid(h), "silu"),
        (jax.nn.leaky_relu, "leaky_relu"),
        (jax.nn.celu, "elu"),
        (jax.nn.hard_swish, "hard_silu"),
        (jax.lax.tanh, "tanh"),
        (lambda h: jnp.maximum(h, 0), "relu"),
        (lambda h: jnp.clip(h, 0, 1000), "custom"),
        (lambda h: jax.nn.leaky_relu(h, 0.0101), "custom"),
        (lambda h: jnp.tanh(1.0001 * h), "custom"),
        (lambda h: h + jax.lax.stop_gradient(jnp.tanh(h) - h), "custom"),
        (jax.tree_util.Partial(jax.nn.leaky_relu, negative_slope=0.01), "custom"),
    ],
)
def test_any_spelling_of_a_named_activation_gets_its_name_and_no_other_does(function, name):
    assert dmft.MLP(activation=function).activation.name == name


def test_a_spelling_is_known_under_jit_and_in_float64():
    traced = eqx.filter_jit(lambda: dmft.MLP(activation=jax.nn.gelu))()
    assert traced.activation.name == "gelu_tanh"
    with jax.enable_x64():
        assert dmft.MLP(activation=jax.nn.gelu).activation.name == "gelu_tanh"
        assert dmft.MLP(activation=lambda h: jnp.tanh(h + 1e-9)).activation.name == "custom"


@pytest.mark.slow
def test_a_network_with_flaxs_gelu_keeps_its_checkpoint(tmp_path):
    network, task = dmft.MLP(activation=jax.nn.gelu), dmft.Task(np.eye(3), np.ones(3))
    training = dmft.GradientDescent(learning_rate=0.5, steps=2)
    solver, record = ONE_NETWORK, dmft.Record(checkpoint=True)
    solution = dmft.solve(network, task, training, solver, record=record)
    solution.save(tmp_path / "run.nc")
    loaded = dmft.Solution.load(tmp_path / "run.nc")
    np.testing.assert_equal(dmft.raw_weights(loaded), dmft.raw_weights(solution))

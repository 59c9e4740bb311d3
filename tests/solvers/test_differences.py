"""The rule of differences, on functions whose derivatives are known and that compile at once."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dmft
from dmft.problem._status import Code, Status, code_if, note, success
from dmft.solvers.derivatives import _kinks
from dmft.solvers.derivatives._policy import Policy

SOLVES = []
RELU = dmft.MLP()


class Outputs(eqx.Module):
    """As much of a Solution as the rule reads."""

    outputs: jax.Array
    status: Status
    unknown: jax.Array
    test_outputs = validation_outputs = None


class Timeline(eqx.Module):
    marks = (0,)


def decayed(settings, *_):
    """Each output decays on its own scale of the setting. A negative setting fails, as does 9."""
    value, scale = settings[2]
    jax.debug.callback(lambda _: SOLVES.append(1), value)
    failed = code_if((value.min() < 0) | (value.max() > 9), Code.DIVERGED)
    return Outputs(1 + jnp.exp(-value / scale), note(success(), failed), jnp.nan * value)


def outputs(value, scale=1.0, *, work=1.0, throw=True, is_limited=True):
    policy = Policy(dmft.Differences(), dmft.Differences(), is_limited, True)
    solve = _kinks.KinkedSolve(decayed, None, Timeline(), policy, work, 1.0, throw)
    settings = RELU, (), (value, jnp.broadcast_to(scale, value.shape)), None, None
    return solve(settings, jax.random.key(0)).outputs


def total(value, scale=1.0, **options):
    return outputs(value, scale, **options).sum()


def solves_in(function):
    SOLVES.clear()
    jax.block_until_ready(function())
    jax.effects_barrier()
    return len(SOLVES)


ORDINARY = jnp.linspace(0.5, 1.5, 6)


@pytest.mark.parametrize(
    ("value", "scale"),
    [
        (ORDINARY, 1.0),
        (jnp.array([0, 1e-30, 1e-9, 1e-5, 1e-2, 1]), 1.0),  # far below their scale
        (1e-3 * ORDINARY, 1e-3),  # small, and on their scale
        (jnp.zeros(6), jnp.array([1e-3, 1e-2, 0.1, 1, 3, 10])),
    ],
)
def test_entries_at_and_near_zero_in_both_modes(value, scale):
    expected = -np.exp(-value / scale) / scale
    np.testing.assert_allclose(jax.grad(total)(value, scale), expected, rtol=5e-3)
    direction = scale * jnp.array([1, -1, 1, -1, 1, -1])
    slopes = jax.jvp(lambda v: outputs(v, scale), (value,), (direction,))[1]
    np.testing.assert_allclose(slopes, expected * direction, rtol=5e-3, atol=5e-3)


def test_forward_mode_takes_one_difference_and_reverse_mode_one_for_each_entry():
    assert solves_in(lambda: jax.jvp(total, (ORDINARY,), (ORDINARY,))) == 1 + 2
    assert solves_in(lambda: jax.grad(total)(ORDINARY)) == 1 + 2 * 6


@pytest.mark.slow
def test_transformations_compose():
    points, slope = jnp.stack([ORDINARY, 0.8 * ORDINARY]), -np.exp(-ORDINARY)
    for found in (
        jax.vmap(jax.grad(total))(points),
        jax.grad(lambda p: jax.jit(jax.vmap(total))(p).sum())(points),
        jax.jacfwd(lambda p: jax.vmap(total)(p).sum())(points),
    ):
        np.testing.assert_allclose(found, -np.exp(-points), rtol=5e-3)
    for jacobian in (jax.jit(jax.jacfwd(outputs)), jax.jacrev(outputs)):
        np.testing.assert_allclose(jacobian(ORDINARY), np.diag(slope), rtol=5e-3)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_a_sweep_that_is_compiled_first_and_differentiated_later(mode):
    points = jnp.stack([ORDINARY, 2 * ORDINARY])
    found = mode(jax.jit(lambda points: jax.vmap(total)(points).sum()))(points)
    np.testing.assert_allclose(found, -np.exp(-points), rtol=0.02)


@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("on_cpu", [True, False])
def test_second_derivatives(inner, outer, on_cpu, monkeypatch):
    monkeypatch.setattr(_kinks, "on_cpu", lambda: on_cpu)
    found = outer(inner(lambda x: total(x**2 * ORDINARY)))(1.0)
    expected = np.sum((4 * ORDINARY**2 - 2 * ORDINARY) * np.exp(-ORDINARY))
    np.testing.assert_allclose(found, expected, rtol=0.01)


def test_an_accelerator_takes_the_entries_in_batches(monkeypatch):
    monkeypatch.setattr(_kinks, "on_cpu", lambda: False)
    monkeypatch.setattr(_kinks, "available_bytes", lambda: 16)  # room for 4, which leaves 3 over
    value = jnp.array([0, 1e-6, 0.1, 0.5, 1, 1.2, 1.5])
    np.testing.assert_allclose(jax.grad(total)(value), -np.exp(-value), rtol=5e-3)


def test_a_neighbour_that_fails_is_an_error_or_nan():
    edge = ORDINARY.at[0].set(8.9)
    with pytest.raises(dmft.SolveError, match="runs close to this one"):
        jax.grad(total)(edge)
    assert np.isnan(jax.grad(total)(edge, throw=False)).all()


def test_the_limit_on_cost_holds_in_every_mode_and_comes_before_any_solve():
    def costly(value, **options):
        return total(value, work=1e12, **options)

    def refused(function):
        with pytest.raises(ValueError, match=r"(?s)80 solves.*jvp.*Differences.*Crossings.*Smooth"):
            function(jnp.ones(40))

    assert solves_in(lambda: refused(jax.grad(costly))) == 0
    refused(jax.grad(jax.jit(costly)))
    refused(jax.jacfwd(costly))
    assert jax.eval_shape(jax.grad(costly), jnp.ones(32)).shape == (32,)
    assert jax.eval_shape(jax.grad(lambda v: costly(v, is_limited=False)), jnp.ones(40)).size == 40
    assert jax.jvp(costly, (jnp.ones(40),), (jnp.ones(40),))[1] < 0

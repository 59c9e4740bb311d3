"""Costly branches stay branches under `vmap`, as on an accelerator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import DESCENT, ENDS, random_tasks
from jax.extend.core import jaxprs_in_params

import dmft
from dmft.estimators import _basis
from dmft.solvers.fixed_point import _windows

GROWTH = _basis.Growth(0.05)


@pytest.mark.parametrize("layers", [1, 4])
def test_a_basis_is_extended_only_when_one_of_the_batch_needs_it(layers, monkeypatch):
    calls, orthonormalize = [], _basis._orthonormalize

    def counted(rest, least):
        jax.debug.callback(lambda: calls.append(1))
        return orthonormalize(rest, least)

    old, new = np.random.default_rng(0).normal(size=(2, 2, 16)).astype(np.float32)
    basis = _basis.Basis.empty(8, 16).grow(old, GROWTH)
    monkeypatch.setattr(_basis, "_orthonormalize", counted)
    grow = jax.jit(jax.vmap(lambda x: _basis.grow_all([basis] * layers, [x] * layers, GROWTH)[-1]))
    # The second is within the tolerance, but an extension would take it in.
    for batch, ranks, count in (([old, old], [2, 2], 0), ([new, old + 0.04 * new], [4, 2], layers)):
        np.testing.assert_array_equal(grow(jnp.stack(batch)).rank, ranks)
        jax.effects_barrier()
        assert len(calls) == count


@pytest.mark.slow
def test_a_window_is_solved_inside_a_branch(monkeypatch):
    def marked(*given):
        with jax.named_scope("window"):
            return solve_window(*given)

    def places(jaxpr, above=()):
        for equation in jaxpr.eqns:
            if "window" in str(equation.source_info.name_stack).split("/"):
                yield above
                continue
            for inner in jaxprs_in_params(equation.params):
                yield from places(inner, (*above, equation.primitive.name))

    def loss(key):
        solver = dmft.FixedPoint(samples=24, replicas=1)
        network = dmft.MLP(activation="tanh")
        return dmft.solve(network, random_tasks(), DESCENT, solver, record=ENDS, key=key).loss

    solve_window = _windows._solve_window
    monkeypatch.setattr(_windows, "_solve_window", marked)
    found = set(places(jax.make_jaxpr(jax.vmap(loss))(jnp.arange(2)).jaxpr))
    assert found
    assert all(place[-2:] == ("cond", "while") for place in found), str(found)

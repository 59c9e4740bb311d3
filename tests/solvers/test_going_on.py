"""`start=`: what carries on, and what the earlier training keeps as it was."""

import dataclasses
import warnings

import numpy as np
import optax
import pytest
from cases import ENDS, random_tasks, rms

import dmft

slow = pytest.mark.slow
KEEP = dmft.Record(per_phase=1, checkpoint=True)
FINITE = dmft.FiniteWidth(width=32, replicas=2)


def in_two_solves(network, training, solver, **options):
    tasks = random_tasks()
    first, second = (dataclasses.replace(training, phases=[task]) for task in range(2))
    start = dmft.solve(network, tasks, first, solver, record=KEEP)
    return dmft.solve(network, tasks, second, record=ENDS, start=start, **options)


@pytest.mark.parametrize(
    ("depth", "solver", "terms"),
    [
        (1, FINITE, dict(optimizer=optax.adam(optax.linear_schedule(0.3, 0.1, 12)), batch_size=3)),
        pytest.param(2, FINITE, dict(momentum=0.8), marks=slow),
        pytest.param(1, dmft.FixedPoint(samples=256, replicas=2), dict(momentum=0.8), marks=slow),
        pytest.param(2, dmft.Causal(samples=512, replicas=2), dict(momentum=0.8), marks=slow),
    ],
)
def test_two_solves_that_keep_the_optimizers_state_equal_one(depth, solver, terms):
    network = dmft.MLP(depth=depth, activation="tanh")
    # Layer rates turn off the lazy correction, which a second solve goes without.
    training = dmft.GradientDescent(
        learning_rate=0.2, steps=6, layer_rates=[1] * (depth + 1), **terms
    )
    one = dmft.solve(network, random_tasks(), training, solver, record=ENDS).outputs[-1]
    with warnings.catch_warnings(action="error"):
        kept = in_two_solves(network, training, solver, keep_optimizer_state=True)
    np.testing.assert_allclose(kept.outputs[-1], one, atol=1e-3)
    with pytest.warns(UserWarning, match="starts afresh"):
        assert rms(in_two_solves(network, training, solver).outputs[-1], one) > 0.03


def test_a_state_of_another_kind_is_refused():
    network, tasks = dmft.MLP(activation="tanh"), random_tasks()
    adam, others = optax.adam(0.1), [dict(optimizer=optax.sgd(0.1, 0.9)), dict(momentum=0.9)]
    training = dmft.GradientDescent(optimizer=adam, steps=2)
    start = dmft.solve(network, tasks, training, FINITE, record=KEEP)
    for terms in others:
        other = dmft.GradientDescent(learning_rate=0.1, steps=2, **terms)
        with pytest.raises(ValueError, match="`keep_optimizer_state` needs"):
            dmft.solve(network, tasks, other, start=start, keep_optimizer_state=True)


@slow
def test_two_time_kernels_keep_the_pasts_richness_and_momentum():
    first, second = random_tasks((3, 3))
    network = dmft.MLP(depth=2, activation="tanh")
    training = dmft.GradientDescent(learning_rate=0.2, steps=5, momentum=0.6)
    later = dmft.Task(second.x, second.y, richness=2)

    def outputs(solver):
        start = dmft.solve(network, first, training, solver, record=KEEP)
        return dmft.solve(
            network, later, training, record=ENDS, start=start, keep_optimizer_state=True
        )

    limit, real = outputs(dmft.FixedPoint(replicas=8)), outputs(dmft.FiniteWidth(replicas=16))
    error = np.hypot(rms(limit.outputs_stderr), rms(real.outputs_stderr))
    assert rms(limit.outputs, real.outputs) < 3 * error < 0.03

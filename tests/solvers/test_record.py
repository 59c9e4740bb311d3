import jax
import numpy as np
import pytest
from cases import DESCENT, random_tasks, rms

import dmft

TASKS = random_tasks((5, 3), outputs=2)
LAZY = dmft.MLP(richness=0)


@pytest.mark.parametrize(
    ("record", "steps"),
    [
        (dmft.Record(every=8), [0, 8, 16, 20, 28, 36, 40]),
        (dmft.Record(steps=[33, 20, 1]), [0, 1, 20, 33, 40]),
    ],
)
def test_records_fall_where_they_were_asked_for(record, steps):
    every = dmft.solve(LAZY, TASKS, DESCENT, dmft.Exact(), record=dmft.Record(every=1))
    solution = dmft.solve(LAZY, TASKS, DESCENT, dmft.Exact(), record=record)
    assert solution.steps.tolist() == steps
    np.testing.assert_allclose(solution.times, 0.4 * np.array(steps), rtol=1e-6)
    np.testing.assert_allclose(solution.outputs, every.outputs[np.array(steps)], atol=1e-5)
    np.testing.assert_allclose(solution.loss_matrix, every.loss[np.array([20, 40])], atol=1e-5)


def test_a_time_on_a_task_boundary_is_one_finite_row():
    flow, record = dmft.GradientFlow(duration=[0.3, 0.6]), dmft.Record(times=[0.1, 0.3, 0.9])
    solution = dmft.solve(LAZY, TASKS, flow, dmft.Exact(), record=record)
    np.testing.assert_allclose(solution.times, [0, 0.1, 0.3, 0.9], rtol=1e-6)
    assert np.all(np.diff(solution.loss[:3, 0]) < 0)


@pytest.mark.slow
def test_kernels_and_samples():
    network = dmft.MLP(activation="tanh", bias_scale=0.5)
    record = dmft.Record(every=1, per_output=True, samples=1024)
    training = dmft.GradientDescent(learning_rate=0.02, steps=100)
    solution = dmft.solve(
        network, TASKS, training, dmft.Causal(samples=1024, replicas=4), record=record
    )
    h, g = np.asarray(solution.preactivations[-1, 0]), np.asarray(solution.gradients[-1, 0])
    assert g.shape == (8, 2, 4096)
    features = np.tanh(h) @ np.tanh(h).T / 4096
    np.testing.assert_allclose(solution.feature_kernel[-1, 0], features, atol=1e-5)
    gradients = np.einsum("ics,jds->icjd", g, g) / 4096
    np.testing.assert_allclose(solution.gradient_kernel[-1, 0], gradients, atol=1e-5)
    assert np.linalg.eigvalsh(solution.ntk[-1].reshape(16, 16)).min() > 0

    # The first task's outputs move by the cross-task NTK times the second task's errors.
    errors = (TASKS[1].y - solution.outputs[150, 5:]) / 3
    predicted = 0.02 * np.einsum("icjd,jd->ic", solution.ntk[150, :5, :, 5:], errors)
    moved = solution.outputs[151, :5] - solution.outputs[150, :5]
    assert rms(predicted, moved) < 0.05 * rms(moved)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [dmft.Causal, dmft.FixedPoint])
def test_memory_does_not_follow_the_steps(solver):
    def temporary(steps):
        training = dmft.GradientDescent(learning_rate=0.01, steps=steps)

        def loss(richness):
            return dmft.solve(dmft.MLP(richness=richness), TASKS, training, solver()).loss

        return jax.jit(loss).lower(1.0).compile().memory_analysis().temp_size_in_bytes

    assert temporary(100_000) < 1.2 * temporary(100)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (dict(steps=[41]), "training ends at 40"),
        (dict(times=[1.0]), "is for GradientFlow"),
        (dict(samples=10**6), "exceeds the solver's `samples`"),
        (dict(two_time=True), "Only FixedPoint"),
        (dict(every=2, per_phase=2), "only one of"),
    ],
)
def test_impossible_records_are_refused(record, message):
    with pytest.raises(ValueError, match=message):
        dmft.solve(LAZY, TASKS, DESCENT, record=dmft.Record(**record))

"""Transfer, the stability gap and plasticity, and the records that they are read from."""

import numpy as np
import optax
import pytest
from cases import approx, random_tasks

import dmft
from dmft.analysis import average, backward_transfer, forward_transfer, learning, stability_gap

TASKS = random_tasks((6, 6, 6), inputs=4, test=3)
TRAINING = dmft.GradientDescent(learning_rate=1.0, steps=8, phases=dmft.protocols.replay(3))


def solved(solver=dmft.FiniteWidth(width=6, replicas=3), **record):  # noqa: B008
    return dmft.solve(dmft.MLP(depth=2), TASKS, TRAINING, solver, record=dmft.Record(**record))


@pytest.fixture(scope="module")
def whole():
    return solved(per_phase=1, after_switch=8, kernels=True, samples=6, plasticity=True)


@pytest.mark.parametrize(("score", "sign"), [("loss", 1), ("test_accuracy", -1)])
def test_the_metrics_follow_their_definitions(whole, score, sign):
    assert whole.steps.tolist() == [0, *range(8, 25)]

    def by_hand(solution):
        bad = sign * np.asarray(getattr(solution, score))
        spans = [bad[1:10, 0], bad[9:, 0], bad[9:, 1]]
        return [
            np.mean([bad[1, 0] - bad[-1, 0], bad[9, 1] - bad[-1, 1]]),
            np.mean([bad[0, 1] - bad[1, 1], bad[0, 2] - bad[9, 2]]),
            np.mean([span.max() - span[0] for span in spans]),
            np.mean([span.max() - max(span[0], span[-1]) for span in spans]),
        ]

    expected = whole.estimate(by_hand)
    found = [
        metric(whole, score) for metric in (backward_transfer, forward_transfer, stability_gap)
    ]
    found.append(stability_gap(whole, score, recovered=True))
    np.testing.assert_allclose([f.value for f in found], expected.value, atol=1e-6)
    np.testing.assert_allclose([f.stderr for f in found], expected.stderr, atol=1e-5)


def test_backward_transfer_of_a_plain_matrix():
    matrix = [[0.9, 0.1, 0.2], [0.7, 0.8, 0.3], [0.6, 0.9, 0.95]]
    assert backward_transfer(matrix, "accuracy").value == approx(-0.1, abs=1e-6)
    with pytest.raises(ValueError, match="needs a Solution"):
        forward_transfer(matrix, "accuracy")


def test_dead_units_and_the_effective_rank(whole):
    h = np.asarray(whole.replicas.preactivations)
    np.testing.assert_allclose(whole.dead_units, (h <= 0).all(-2).mean((0, -1)), atol=1e-6)
    values = np.linalg.svd(np.maximum(h, 0), compute_uv=False)
    shares = values / values.sum(-1, keepdims=True)
    ranks = np.prod(shares**-shares, axis=-1)
    np.testing.assert_allclose(whole.effective_rank, ranks.mean(0), rtol=1e-3)


@pytest.mark.slow
def test_a_probe_records_a_part_of_the_whole(whole, tmp_path):
    solved(per_phase=1, probe=2, kernels=True, plasticity=True).save(tmp_path / "probe.nc")
    probed = dmft.Solution.load(tmp_path / "probe.nc")
    rows = np.abs(probed.outputs[-1] - whole.outputs[-1].T).argmin(axis=1)
    assert (rows // 6).tolist() == [0, 0, 1, 1, 2, 2]
    np.testing.assert_allclose(probed.ntk[-1], whole.ntk[-1][np.ix_(rows, rows)], atol=1e-4)
    np.testing.assert_allclose(probed.test_loss_matrix, whole.test_loss_matrix, atol=1e-5)
    with pytest.raises(ValueError, match="after_switch"):
        stability_gap(probed)


def test_the_current_task_is_the_diagonal_of_the_whole(whole, tmp_path):
    solved(per_phase=1, current_task=True).save(tmp_path / "current.nc")
    current = dmft.Solution.load(tmp_path / "current.nc")
    np.testing.assert_allclose(current.test_loss[1:, 0], np.diag(whole.test_loss_matrix), atol=1e-5)
    for part in ("value", "stderr"):
        found, expected = (getattr(learning(s, "test_loss"), part) for s in (current, whole))
        assert found == approx(expected, rel=1e-3)
    with pytest.raises(ValueError, match="needs every task's record"):
        average(current)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*constant solution")
def test_a_deep_populations_effective_rank_is_that_of_its_kernel():
    """Its SVD once pulled the FFT before it into a layout that XLA cannot run."""
    rng = np.random.default_rng(0)
    tasks = [dmft.Task(rng.normal(size=(12, 20)), rng.normal(size=12)) for _ in range(2)]
    training = dmft.GradientDescent(optimizer=dmft.MuP(optax.adam(0.01)), steps=2, batch_size=4)
    problem = dmft.MLP(depth=2), tasks, training, dmft.Causal(samples=64, replicas=2)
    record = dmft.Record(per_phase=1, probe=6, plasticity=True)
    found = dmft.solve(*problem, record=record).replicas.effective_rank
    kernels = dmft.solve(*problem, record=dmft.Record(per_phase=1, probe=6, kernels=True))
    values = np.sqrt(np.linalg.eigvalsh(kernels.replicas.feature_kernel))
    shares = values / values.sum(axis=-1, keepdims=True)
    np.testing.assert_allclose(found, np.exp(-np.sum(shares * np.log(shares), axis=-1)), rtol=1e-3)

import numpy as np
import pytest
from cases import DESCENT, SMALL, SOLVERS, approx, random_tasks

import dmft
from dmft.analysis import average, feature_evolution, forgetting, forgetting_rate, learning
from dmft.results._ranges import range_of

ACCURACY = [[0.9, 0.5, 0.1], [1.0, 0.4, 0.2], [0.8, 0.3, 0.7]]
LOSS = [[0.1, 9.0, 9.0], [0.05, 0.2, 9.0], [0.4, 0.3, 0.6]]


@pytest.mark.parametrize(
    ("metric", "on_accuracy", "on_loss"),
    [
        (learning, 2 / 3, 0.3),
        (average, 0.6, 1.3 / 3),
        (forgetting, (0.2 + 0.1) / 2, (0.3 + 0.1) / 2),
        (forgetting_rate, (0.2 + 0.25) / 2, (3 + 0.5) / 2),
    ],
)
def test_worked_examples(metric, on_accuracy, on_loss):
    assert float(metric(ACCURACY, "accuracy")) == approx(on_accuracy)
    assert float(metric(LOSS)) == approx(on_loss)


@pytest.mark.slow
def test_scores_of_a_solution_on_held_out_digits():
    digits = dmft.data.load("digits", normalize=True)
    tasks = dmft.data.split(digits, classes=[[0, 1], [2, 3]], per_class=5, test_per_class=20)
    training = dmft.GradientDescent(learning_rate=1, steps=40, loss="cross_entropy")
    solution = dmft.solve(dmft.MLP(), tasks, training, SOLVERS["Causal"])
    guesses = np.argmax(solution.test_outputs[np.array(solution.phase_ends)], axis=-1)
    right = guesses == np.concatenate([task.test.labels for task in tasks])
    accuracy = right.reshape(2, 2, 40).mean(axis=-1)
    np.testing.assert_allclose(solution.test_accuracy_matrix, accuracy, rtol=1e-6)
    drop = accuracy[0, 0] - accuracy[1, 0]
    assert float(forgetting(solution, "test_accuracy")) == approx(drop)
    assert drop > 0.2
    assert float(average(solution, "test_error")) == approx(1 - accuracy[1].mean())
    with pytest.raises(ValueError, match="no validation set"):
        average(solution, "validation_loss")


def test_a_revisited_task_is_measured_from_its_first_phase():
    training = dmft.GradientDescent(learning_rate=0.4, steps=20, phases=[1, 0, 1])
    solution = dmft.solve(dmft.MLP(richness=0), random_tasks(), training, dmft.Exact())
    loss = np.asarray(solution.loss_matrix)
    expected = (loss[2, 0] - loss[1, 0] + loss[2, 1] - loss[0, 1]) / 2
    assert float(forgetting(solution)) == approx(expected, abs=1e-7)


def test_forgetting_of_one_task_is_undefined():
    with pytest.raises(ValueError, match="undefined for one task"):
        forgetting([[0.5]])


@pytest.mark.slow
def test_feature_evolution_is_one_less_the_cka_of_the_features():
    record = dmft.Record(per_phase=2, kernels=True, samples=256)
    solver = SMALL
    rich, lazy = (
        dmft.solve(dmft.MLP(richness=richness), random_tasks(), DESCENT, solver, record=record)
        for richness in (2, 0)
    )
    features = np.maximum(np.asarray(rich.preactivations[2:, 0, :4], float), 0)
    own, *later = features - features.mean(axis=1, keepdims=True)
    norm = np.linalg.norm
    cka = [norm(own.T @ f) ** 2 / (norm(own.T @ own) * norm(f.T @ f)) for f in later]
    assert float(feature_evolution(rich)) == approx(1 - np.mean(cka), rel=1e-3)
    assert abs(float(feature_evolution(lazy))) < 1e-6


def test_the_forgetting_rate_of_a_task_learned_to_no_loss_is_undefined():
    with pytest.raises(ValueError, match="Forgetting rate is undefined"):
        dmft.analysis.forgetting_rate([[1e-13, 0.5], [0.05, 1e-13]])
    assert float(dmft.analysis.forgetting_rate([[1e-4, 0.5], [0.05, 0]])) == pytest.approx(499)


def test_a_task_that_is_never_trained_is_neither_learned_nor_forgotten():
    training = dmft.GradientDescent(learning_rate=0.4, steps=20, phases=[2, 0])
    solution = dmft.solve(dmft.MLP(richness=0), random_tasks((4, 4, 4)), training, dmft.Exact())
    losses = np.asarray(solution.loss_matrix)
    assert float(dmft.analysis.forgetting(solution)) == pytest.approx(losses[1, 2] - losses[0, 2])
    assert float(dmft.analysis.learning(solution)) == pytest.approx(
        (losses[0, 2] + losses[1, 0]) / 2
    )


def test_only_a_mean_of_scores_has_its_interval_cut_to_their_range():
    shapes = dict(accuracy=(3, 2))

    def found(quantity):
        return np.array(range_of(lambda x: quantity(x["accuracy"]), shapes, is_bounded=True))

    np.testing.assert_allclose(found(lambda a: 100 * (1 - a[-1].mean())), [0, 100])
    for other in (lambda a: a[0, 0] - a[1, 0], lambda a: 2 * a[0, 0] - a[1, 0]):
        assert np.isinf(found(other)).all()

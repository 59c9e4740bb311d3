import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import approx

import dmft

DIGITS = dmft.data.load("digits")


def test_permuted_tasks_shuffle_the_same_examples_and_their_test_set():
    first, second, third = dmft.data.permuted(DIGITS, num_tasks=3, per_class=3, test_per_class=2)
    assert first.labels.tolist() == np.repeat(range(10), 3).tolist()
    assert len(first.test.x) == 20

    def pixels(task):
        columns = np.concatenate([task.x, task.test.x]).reshape(50, 64).T
        return sorted(map(tuple, columns))

    assert pixels(first) == pixels(second) == pixels(third)
    assert np.mean(first.x != second.x) > 0.4
    assert np.mean(second.x != third.x) > 0.4


@pytest.mark.parametrize(("similarity", "side"), [(1.0, 0), (0.75, 4), (0.0, 8)])
def test_similarity_shuffles_the_central_square(similarity, side):
    image = dmft.Task(np.arange(64.0).reshape(1, 8, 8), [0.0])
    tasks = dmft.data.permuted(image, num_tasks=20, similarity=similarity)
    moved = np.any([task.x[0] != image.x[0] for task in tasks], axis=0)
    np.testing.assert_array_equal(moved, np.pad(np.ones((side, side), bool), 4 - side // 2))


def test_a_seed_fixes_the_draw_and_the_label_can_be_the_target():
    one, same, other = (
        dmft.data.permuted(DIGITS, per_class=1, target="label", seed=seed)[1] for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(one.x, same.x)
    assert np.any(one.x != other.x)
    assert one.y[:, 0].tolist() == list(range(10))


@pytest.mark.parametrize(
    ("scenario", "labels", "columns", "head"),
    [("class", [2, 3], 10, None), ("task", [2, 3], 10, (2, 3)), ("domain", [0, 1], 2, None)],
)
def test_split_scenarios(scenario, labels, columns, head):
    tasks = dmft.data.split(DIGITS, per_class=1, scenario=scenario)
    assert len(tasks) == 5
    assert tasks[1].labels.tolist() == tasks[1].test.labels.tolist() == labels
    assert (tasks[1].y.shape[1], tasks[1].outputs) == (columns, head)


def test_split_without_a_draw_loses_no_example():
    tasks = dmft.data.split(DIGITS, num_tasks=3)
    assert sum(len(task.x) for task in tasks) == 1437
    assert sum(len(task.test.x) for task in tasks) == 360


@pytest.mark.parametrize("similarity", [-1.0, 0.0, 0.4, 1.0])
def test_similar_tasks_have_their_gram_matrix(similarity):
    tasks = dmft.data.similar(similarity=similarity, examples=3, dimension=9)
    x = np.concatenate([task.x for task in tasks])
    expected = np.kron([[1, similarity], [similarity, 1]], np.eye(3))
    np.testing.assert_allclose(x @ x.T / 9, expected, atol=1e-5)


def test_normalize_uses_the_training_scale_for_the_test_set():
    scaled = dmft.data.load("digits", normalize=True)
    assert np.mean(scaled.x**2) == approx(1, rel=1e-5)
    np.testing.assert_allclose(scaled.test.x, DIGITS.test.x * scaled.x.max(), rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dmft.data.load("mnits"), "Did you mean 'mnist'"),
        (lambda: dmft.data.permuted(DIGITS, per_class=500), "class 0 has only 143"),
        (lambda: dmft.data.permuted(DIGITS, similarity=2), "between 0 and 1"),
        (lambda: dmft.data.split(DIGITS, num_tasks=11), "only 10 classes"),
        (lambda: dmft.data.split(DIGITS, classes=[[0, 12]]), "Unknown class 12"),
    ],
)
def test_impossible_sequences_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_rotation_by_a_right_angle():
    first, _, third = dmft.data.rotated(DIGITS, num_tasks=3, angle=45, per_class=1)
    np.testing.assert_allclose(third.x, np.rot90(first.x, axes=(1, 2)), atol=1e-6)
    np.testing.assert_allclose(third.test.x, np.rot90(first.test.x, axes=(1, 2)), atol=1e-6)


def test_teachers_have_their_overlap():
    tasks = dmft.data.teacher_student(num_tasks=3, activation="linear", similarity=0.6)
    teachers = np.hstack([np.linalg.lstsq(task.x, task.y)[0] for task in tasks])
    overlaps = teachers.T @ teachers
    np.testing.assert_allclose(np.diag(overlaps), 1, atol=1e-5)
    np.testing.assert_allclose(np.diag(overlaps, 1), 0.6, atol=1e-5)


def test_a_gram_matrix_stands_in_for_inputs_also_in_gradients():
    def overlap(rho):
        gram = jnp.kron(jnp.array([[1, rho], [rho, 1]]), jnp.eye(2))
        first, second = dmft.data.from_gram(gram, jnp.ones(4), task=["a", "a", "b", "b"])
        return first.x[0] @ second.x[0] / 4

    for rho in (0.0, 0.5, 1.0):
        np.testing.assert_allclose(jax.value_and_grad(overlap)(rho), [rho, 1], atol=1e-3)
    with pytest.raises(ValueError, match="positive semi-definite"):
        overlap(2.0)


def test_data_with_no_test_set_gives_one_up_from_training():
    data = dmft.Task(np.arange(12.0), labels=np.arange(12) % 2)
    (task,) = dmft.data.split(data, test_per_class=2)
    assert (task.labels.tolist().count(0), task.test.labels.tolist()) == (4, [0, 0, 1, 1])
    assert sorted([*task.x.tolist(), *task.test.x.tolist()]) == [*range(12)]
    assert (task.test.x % 2 == task.test.labels).all()
    with pytest.raises(ValueError, match="class 0 has only 6"):
        dmft.data.split(data, test_per_class=6)

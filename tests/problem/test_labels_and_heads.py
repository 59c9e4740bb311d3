"""Which output a class owns, and what counts as right."""

import jax
import numpy as np
import pandas
import pytest
from cases import ENDS, ONE_NETWORK

import dmft

X = np.random.default_rng(0).normal(size=(4, 12))
LONG = dmft.GradientDescent(learning_rate=1, steps=300)


def lazily(tasks, training=LONG, **options):
    return dmft.solve(dmft.MLP(richness=0), tasks, training, dmft.Exact(), record=ENDS, **options)


@pytest.mark.parametrize(
    "options",
    [
        dict(labels=[2, 3, 2, 3], classes=4),
        dict(labels=[0, 1, 2, 1], classes=4),
        dict(y=np.eye(4)[[2, 3, 2, 3]]),
        dict(labels=[0, 1, 0, 1], classes=4, test=(X, [0, 1, 0, 3])),
        dict(labels=[0, 1, 0, 1], classes=4, validation=dmft.Task(X, labels=[3] * 4)),
    ],
)
def test_a_label_outside_the_head_is_refused(options):
    with pytest.raises(ValueError, match="outside the head"):
        dmft.Task(X, outputs=[0, 1], **options)


def test_a_traced_label_outside_the_head_is_invalid():
    def status(labels):
        return lazily(dmft.Task(X, labels=labels, classes=4, outputs=[0, 1]), throw=False).status

    assert jax.jit(status)(np.array([0, 1, 0, 3])).name == "invalid"


@pytest.mark.parametrize("order", [[3, 1, 2, 0], [1, 0, 2, 3]])
def test_a_class_owns_its_output_in_any_order(order):
    tasks = dmft.data.split(dmft.Task(X, labels=range(4)), classes=[order], scenario="task")
    np.testing.assert_allclose(lazily(tasks).outputs[-1], np.eye(4), atol=0.01)


def test_a_heads_accuracy_knows_only_its_own_levels():
    other = np.random.default_rng(1).normal(size=(4, 12))
    tasks = [
        dmft.Task(X, [-1, 1, 1, -1], outputs=[0]),
        dmft.Task(other, [0, 0.5, 0.25, 0.5], outputs=[1]),
        dmft.Task(-X, labels=[0, 1, 1, 0], outputs=[2, 3]),
    ]
    found = lazily(tasks, dmft.GradientDescent(learning_rate=1, steps=[1, 300, 300]))
    assert np.abs(found.outputs[1, :4, 0]).max() < 0.6  # nearer to the other head's levels
    assert np.diag(found.accuracy_matrix).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("labels", "outputs"),
    [([10, 11, 12, 13], 4), ([1, 2, 3, 4], 5), ([-2, -1, 1, 2], 4), ([0, 1, 8001, 10**12], 4)],
)
def test_labels_need_not_start_at_0(labels, outputs):
    tasks = dmft.data.split(dmft.Task(X, labels=labels, test=(X, labels)), num_tasks=2)
    found = [[task.classes[place] for place in task.test.labels] for task in tasks]
    assert (found, tasks[0].y.shape[1]) == ([labels[:2], labels[2:]], outputs)


@pytest.mark.parametrize(
    "labels",
    [
        ["a", float("nan"), "b", "a"],
        ["a", None, "b", "a"],
        pandas.Series(["a", None, "b", "a"], dtype="string"),
        pandas.Categorical(["a", None, "b", "a"]),
        [0, np.nan, 1, 0],
        np.ma.masked_equal([0, 9, 1, 0], 9),
    ],
)
def test_a_missing_label_is_no_class(labels):
    with pytest.raises(ValueError, match=r"missing value|masked"):
        dmft.Task(X, labels=labels)


def test_masked_values_are_not_used():
    for x in (np.ma.masked_greater(X, 1), list(np.ma.masked_greater(X, 1))):
        with pytest.raises(ValueError, match="`x` has masked values"):
            dmft.Task(x, np.ones(4))
    assert dmft.Task(np.ma.masked_greater(X, 99), np.ones(4)).x.shape == X.shape


def test_a_data_frames_columns_go_by_name():
    frame = pandas.DataFrame(X[:, :5], columns=list("abcde"))
    x, y = frame[list("abc")], frame[list("de")]
    task = dmft.Task(x, y, test=(x[list("cab")], y[list("ed")]))
    assert (task.test.x.tolist(), task.test.y.tolist()) == (task.x.tolist(), task.y.tolist())
    with pytest.raises(ValueError, match=r"differ in their columns: \['c', 'd'\]"):
        dmft.Task(x, y, test=(frame[list("abd")], y))
    with pytest.raises(ValueError, match="in another order"):
        lazily([task, dmft.Task(x[list("cab")], y)])
    solver, keep = ONE_NETWORK, dmft.Record(checkpoint=True)
    solution = dmft.solve(dmft.MLP(), task, LONG, solver, record=keep)
    found = dmft.predict(solution, x[list("bca")]).value
    np.testing.assert_allclose(found, solution.outputs[-1], atol=1e-5)

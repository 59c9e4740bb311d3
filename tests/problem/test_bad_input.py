"""Each mistake gets an error that names its cause, before any work."""

import jax.numpy as jnp
import numpy as np
import pytest
from cases import DESCENT, random_tasks

import dmft
from dmft import MLP, GradientDescent, GradientFlow, Task

X, Y = np.ones((3, 2)), np.arange(3.0)
TASKS = random_tasks()


def solve(tasks=TASKS, **training):
    return dmft.solve(MLP(), tasks, GradientDescent(**dict(learning_rate=1, steps=5) | training))


MISTAKES = {
    r"`x` holds NaN at index \[1, 0\]": lambda: Task([[0.0], [np.nan]], [1, 2]),
    "`y` holds a value that is infinite": lambda: Task(X, [1, 2, 1e300]),
    "`x` has 3 examples but `y` has 2": lambda: Task(X, Y[:2]),
    "`x` must be real numbers": lambda: Task([[1, 2], [3]], [1, 2]),
    "`y` must be real numbers": lambda: Task(X, ["a", "b", "c"]),
    "either targets `y` or `labels`": lambda: Task(X),
    "3 at example 2, which is outside `classes`": lambda: Task(X, labels=[0, 1, 3], classes=3),
    "-1 at example 0": lambda: Task(X, labels=[-1, 1, 0]),
    "`weights` must be at least 0": lambda: Task(X, Y, weights=[1, -1, 1]),
    "`test` has inputs of shape": lambda: Task(X, Y, test=(np.ones((2, 5)), [1, 2])),
    "Unknown activation 'rellu'. Did you mean 'relu'": lambda: MLP(activation="rellu"),
    "each element by itself": lambda: MLP(activation=lambda h: h / jnp.sum(h**2)),
    "`richness` must be at least 0": lambda: MLP(richness=-1),
    "`richness` holds NaN": lambda: MLP(richness=np.nan),
    "`richness` must be one number": lambda: MLP(richness=[1, 2]),
    "`depth` must be at least 1": lambda: MLP(depth=0),
    "`steps` must be at least 0": lambda: solve(steps=-1),
    "`steps` must be a plain integer": lambda: solve(steps=2.5),
    "`steps` has 3 values, but there are 2 phases": lambda: solve(steps=[1, 2, 3]),
    r"`learning_rate` has shape \(7,\)": lambda: solve(learning_rate=np.ones(7)),
    "Unknown loss 'mse'": lambda: solve(loss="mse"),
    r"`phases\[1\]` names task 2": lambda: solve(phases=[0, 2]),
    "`duration` must be at least 0": lambda: GradientFlow(duration=-1),
    "`tasks` is empty": lambda: solve([]),
    r"\(10,\) in task 0 and \(2,\) in task 1": lambda: solve([TASKS[0], Task(X, Y)]),
    "`y` of task 0 has 1 outputs": lambda: solve([Task(X, Y), Task(X, X)]),
    "Task 1 has no `test` set": lambda: solve([Task(X, Y, test=(X, Y)), Task(X, Y)]),
    "Cross-entropy needs at least two outputs": lambda: solve(loss="cross_entropy"),
    "probabilities": lambda: solve(Task(X, X), loss="cross_entropy"),
    "`samples` must be at least 1": lambda: dmft.Causal(samples=0),
    "takes GradientFlow only as a whole": lambda: dmft.solve(
        MLP(),
        TASKS,
        GradientFlow(duration=1),
        dmft.FixedPoint(),
        record=dmft.Record(checkpoint=True),
    ),
    "`rtol`=1e-12 is finer than float32": lambda: dmft.solve(
        MLP(), TASKS, GradientFlow(duration=1, rtol=1e-12)
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


def test_arguments_in_the_wrong_order():
    with pytest.raises(TypeError, match=r"`network` must be a dmft\.MLP"):
        dmft.solve(TASKS, MLP(), DESCENT)


def test_bytes_and_lists_are_taken_as_their_values():
    task = Task(np.array([[255, 0], [200, 1]], np.uint8), np.array([250, 3], np.uint8))
    assert (task.x**2).max() == 255**2
    assert (-task.y).tolist() == [[-250], [-3]]
    worded = Task([[1], [2], [3]], labels=["dog", "cat", "dog"])
    assert worded.classes == ("cat", "dog")
    assert worded.y.tolist() == [[0, 1], [1, 0], [0, 1]]


def test_unit_norm_inputs_get_a_warning():
    x = np.random.default_rng(0).normal(size=(4, 10))
    task = Task(x / np.linalg.norm(x, axis=1, keepdims=True), np.ones(4))
    with pytest.warns(UserWarning, match="normalize"):
        dmft.solve(MLP(richness=0), task, DESCENT, dmft.Exact())

"""A network, its tasks and their training, checked and laid out as the solvers read them."""

import warnings
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ._arrays import Scalar, check_finite, divide, known
from ._losses import Loss
from ._networks import MLP
from ._tasks import Task
from ._training import GradientDescent, GradientFlow, Phase, Training, per_phase, phase_rates

SPLITS = ("train", "test", "validation")


class Batch(eqx.Module):
    """The examples that a step sees, with the weights m on their losses."""

    indices: Int[Array, " example"]
    weights: Float[Array, " example"]
    targets: Float[Array, "example output"]
    heads: Bool[Array, "example output"]
    loss: Loss

    def objective(self, outputs: Float[Array, "example output"]) -> Scalar:
        return jnp.sum(self.weights * self.loss(outputs, self.targets, self.heads))

    def signal(self, outputs: Float[Array, "example output"]) -> Float[Array, "example output"]:
        """Δ_μ = −m_μ ∂ℓ/∂f_μ."""
        return -jax.grad(self.objective)(outputs)


class Problem(eqx.Module):
    """Examples are numbered through all tasks: training ones, then test, then validation."""

    network: MLP
    training: Training
    x: Float[Array, "example input"]
    y: Float[Array, "example output"]
    heads: Bool[Array, "example output"]
    # Phases are padded to one size, with weight 0, so that they share one compiled step.
    members: Int[Array, "phase member"]
    member_weights: Float[Array, "phase member"]
    task_weights: Float[Array, "phase task"]
    sizes: tuple[tuple[int, ...], ...] = eqx.field(static=True)  # [split][task]

    @property
    def trained(self) -> int:
        return sum(self.sizes[0])

    @property
    def num_outputs(self) -> int:
        return self.y.shape[1]

    @property
    def num_phases(self) -> int:
        return len(self.members)

    @property
    def steps(self) -> tuple[int, ...]:
        assert isinstance(self.training, GradientDescent)
        return per_phase(self.training.steps, self.num_phases, "steps")

    @property
    def durations(self) -> Float[Array, " phase"]:
        assert isinstance(self.training, GradientFlow)
        return jnp.broadcast_to(self.training.duration, (self.num_phases,))

    @property
    def target_scale(self) -> Scalar:
        square = jnp.mean(jax.lax.stop_gradient(self.y[: self.trained]) ** 2)
        return jnp.where(square > 0, jnp.sqrt(square), 1)

    def rows(self, split: str) -> slice:
        number = SPLITS.index(split)
        start = sum(map(sum, self.sizes[:number]))
        return slice(start, start + sum(self.sizes[number]))

    def batch(self, phase: Int[Array, ""]) -> Batch:
        indices = self.members[phase]
        weights = self.member_weights[phase]
        return Batch(indices, weights, self.y[indices], self.heads[indices], self.training.loss)

    def rates(self) -> "Rates":
        assert isinstance(self.training, GradientDescent)
        rates = [jnp.atleast_1d(rate) for rate in phase_rates(self.training, self.steps)]
        lengths = np.array([len(rate) for rate in rates])
        values = jnp.concatenate([*rates, jnp.zeros(1)])
        return Rates(values, jnp.asarray(np.cumsum(lengths) - lengths), jnp.asarray(lengths != 1))


class Rates(eqx.Module):
    """Learning rates by phase and step. A constant one is stored once."""

    values: Float[Array, " value"]
    starts: Int[Array, " phase"]
    scheduled: Bool[Array, " phase"]

    def at(self, phase: Int[Array, "*shape"], step: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
        index = self.starts[phase] + jnp.where(self.scheduled[phase], step, 0)
        return self.values.at[index].get(mode="clip")

    def elapsed(self, phase: Array, step: Array) -> Array:
        """The time that a phase has run after `step` steps."""
        start = self.starts[phase]
        total = jnp.concatenate([jnp.zeros(1), jnp.cumsum(self.values)])
        summed = total.at[start + step].get(mode="clip") - total[start]
        return jnp.where(self.scheduled[phase], summed, step * self.values[start])


def _phases(training: Training, tasks: int) -> tuple[Phase, ...]:
    return training.phases or tuple(Phase((task,), (jnp.ones(()),)) for task in range(tasks))


def count_phases(training: Training, tasks: Sequence[Task]) -> int:
    return len(training.phases or tasks)


def _columns(task: Task) -> int:
    """How many outputs the network needs for this task."""
    return max(task.y.shape[1], max(task.outputs or (0,)) + 1)


def _targets(task: Task, part: Task, outputs: int) -> tuple[Array, np.ndarray]:
    head = np.array(task.outputs or range(outputs))
    columns = head if part.y.shape[1] == len(head) else np.arange(part.y.shape[1])
    y = jnp.zeros((len(part.y), outputs)).at[:, columns].set(part.y)
    return y, np.broadcast_to(np.isin(np.arange(outputs), head), y.shape)


def assemble(network: MLP, tasks: Sequence[Task], training: Training) -> Problem:
    outputs = max(map(_columns, tasks))
    splits = [list(tasks)] + [[getattr(task, split) for task in tasks] for split in SPLITS[1:]]
    parts = [(t, p) for split in splits for t, p in zip(tasks, split, strict=True) if p is not None]
    targets, heads = zip(*(_targets(task, part, outputs) for task, part in parts), strict=True)
    sizes = tuple(tuple(0 if part is None else len(part.x) for part in split) for split in splits)

    starts = np.cumsum((0, *sizes[0]))
    shares = [jnp.ones(len(task.x)) if task.weights is None else task.weights for task in tasks]
    phases = _phases(training, len(tasks))
    size = max(sum(sizes[0][task] for task in phase.tasks) for phase in phases)
    members, weights = [], []
    for phase in phases:
        rows = np.concatenate([np.arange(starts[task], starts[task + 1]) for task in phase.tasks])
        members.append(np.pad(rows, (0, size - len(rows)), mode="edge"))
        terms = [
            weight * divide(shares[task], shares[task].sum())
            for task, weight in zip(phase.tasks, phase.weights, strict=True)
        ]
        weights.append(jnp.pad(jnp.concatenate(terms), (0, size - len(rows))))
    task_weights = [
        jnp.zeros(len(tasks)).at[np.array(phase.tasks)].set(jnp.stack(phase.weights))
        for phase in phases
    ]
    return Problem(
        network,
        training,
        x=jnp.concatenate([part.x.reshape(len(part.x), -1) for _, part in parts]),
        y=jnp.concatenate(targets),
        heads=jnp.asarray(np.concatenate(heads)),
        members=jnp.asarray(np.stack(members)),
        member_weights=jnp.stack(weights),
        task_weights=jnp.stack(task_weights),
        sizes=sizes,
    )


def is_valid(problem: Problem) -> Bool[Array, ""]:
    """The checks on values that could not be made while they were traced."""
    floats = jax.tree.leaves(eqx.filter(problem, eqx.is_inexact_array))
    network, training = problem.network, problem.training
    pace = training.duration if isinstance(training, GradientFlow) else training.learning_rate
    signed = jax.tree.leaves((network.richness, pace, problem.member_weights))
    checks = [jnp.isfinite(leaf).all() for leaf in floats] + [(leaf >= 0).all() for leaf in signed]
    return jnp.stack(checks).all()


def check(network: MLP, tasks: Task | Sequence[Task], training: Training) -> tuple[Task, ...]:
    """Raise on whatever is wrong across the arguments, and return the tasks as a tuple."""
    if not isinstance(network, MLP):
        raise TypeError(f"`network` must be a dmft.MLP, not {type(network).__name__}")
    if not isinstance(training, Training):
        raise TypeError(
            f"`training` must be a GradientDescent or a GradientFlow, not {type(training).__name__}"
        )
    tasks = as_tasks(tasks)
    _check_phases(training, tasks)
    if training.loss.name == "cross_entropy":
        _check_probabilities(tasks)
    _warn_of_scale(network, tasks)
    return tasks


def as_tasks(tasks: Task | Sequence[Task]) -> tuple[Task, ...]:
    tasks = (tasks,) if isinstance(tasks, Task) else tuple(tasks)
    if not tasks:
        raise ValueError("`tasks` is empty: give at least one Task")
    for number, task in enumerate(tasks):
        if not isinstance(task, Task):
            raise TypeError(f"`tasks[{number}]` must be a dmft.Task, not {type(task).__name__}")
    outputs, first = max(map(_columns, tasks)), tasks[0]
    for number, task in enumerate(tasks):
        if task.x.size // len(task.x) != first.x.size // len(first.x):
            raise ValueError(
                f"Tasks must share one input dimension, but `x` has examples of shape "
                f"{first.x.shape[1:]} in task 0 and {task.x.shape[1:]} in task {number}"
            )
        if task.outputs is None and task.y.shape[1] != outputs:
            raise ValueError(
                f"`y` of task {number} has {task.y.shape[1]} outputs, but another task has "
                f"{outputs}: give them the same `classes`, or each its own head with `outputs=`"
            )
        shared = task.outputs is None and first.outputs is None
        if shared and task.classes and first.classes and task.classes != first.classes:
            raise ValueError(
                f"Task {number} has `classes` {task.classes} and task 0 has {first.classes}: "
                "pass both the same `classes`, so that an output means one thing"
            )
        for name in ("x", "y"):
            seen = known(getattr(task, name))
            if seen is not None:
                check_finite(seen, f"`{name}` of task {number}")
    for split in SPLITS[1:]:
        missing = [number for number, task in enumerate(tasks) if getattr(task, split) is None]
        if 0 < len(missing) < len(tasks):
            raise ValueError(f"Task {missing[0]} has no `{split}` set: give one to all, or none")
    return tasks


def _check_phases(training: Training, tasks: tuple[Task, ...]) -> None:
    for number, phase in enumerate(training.phases or ()):
        if phase.listed not in (None, len(tasks)):
            raise ValueError(
                f"`phases[{number}]` has {phase.listed} weights, but there are {len(tasks)} tasks"
            )
        if max(phase.tasks) >= len(tasks):
            raise ValueError(
                f"`phases[{number}]` names task {max(phase.tasks)}, "
                f"but tasks run from 0 to {len(tasks) - 1}"
            )
    phases = count_phases(training, tasks)
    if isinstance(training, GradientDescent):
        per_phase(training.steps, phases, "steps")
    elif training.duration.ndim:
        per_phase((None,) * len(training.duration), phases, "duration")


def _check_probabilities(tasks: tuple[Task, ...]) -> None:
    for number, task in enumerate(tasks):
        if len(task.outputs or range(task.y.shape[1])) < 2:
            raise ValueError(
                f"Cross-entropy needs at least two outputs, but task {number} has one: "
                "build it with `labels=` and `classes=`, or use the squared loss"
            )
        y = known(task.y)
        if y is None:
            continue
        if task.outputs and y.shape[1] != len(task.outputs):
            y = y[:, list(task.outputs)]
        if (y < 0).any() or not np.allclose(y.sum(axis=1), 1, atol=1e-2):
            raise ValueError(
                f"Cross-entropy needs each row of `y` to be probabilities over the task's outputs, "
                f"but those of task {number} are not: build it with `labels=` and `classes=`"
            )


def _warn_of_scale(network: MLP, tasks: tuple[Task, ...]) -> None:
    seen = [known(task.x) for task in tasks]
    scale = known(network.weight_scale)
    if scale is None or any(x is None for x in seen):
        return
    rows = [x.reshape(len(x), -1)[:1024].astype(float) for x in seen if x is not None]
    squares = np.concatenate([np.mean(x**2, axis=1) for x in rows])
    dimension = rows[0].shape[1]
    unit_norm = dimension >= 8 and np.allclose(squares * dimension, 1, atol=1e-3)
    least = 0.2 if unit_norm else 0.05
    if not any(least < squares.mean() * factor < 20 for factor in (1, scale**2)):
        warnings.warn(
            f"The inputs have a mean square of {squares.mean():.3g}, far from 1, so `richness` and "
            "`learning_rate` are not what they seem: scaling x by s acts as richness / s and "
            "learning_rate × s². See `dmft.data.normalize`.",
            stacklevel=4,
        )

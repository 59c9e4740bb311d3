"""A network, its tasks and their training, laid out as the solvers read them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from ._arrays import Scalar, divide
from ._batch import Batch
from ._kept import buffer_size, buffers
from ._networks import ConvNet, Network
from ._protocol import Hyperparameters, Minibatches, Rates, StepInfo, minibatches
from ._schedules import per_phase
from ._spaces import Space
from ._standard import StandardMLP
from ._tasks import Task
from ._training import GradientDescent, GradientFlow, Phase, SteppedFlow, Training, phase_rates

SPLITS = ("train", "test", "validation")


class Problem(eqx.Module):
    """Examples are numbered through all tasks: training ones, then test, then validation.

    Those that a method has kept from the training before `start` come last.
    """

    network: Network
    training: Training
    x: Float[Array, "example input"]
    y: Float[Array, "example output"]
    heads: Bool[Array, "example output"]
    # Phases are padded to one size, with weight 0, so that they share one compiled step.
    members: Int[Array, "phase member"]
    member_weights: Float[Array, "phase member"]
    kept_weights: Float[Array, "phase member"] | None
    task_weights: Float[Array, "phase task"]
    scales: Float[Array, " output"] | None
    hyperparameters: Hyperparameters
    minibatches: Minibatches | None
    final_buffer: tuple[Int[Array, " kept"], Float[Array, " kept"]] | None  # rows and weights
    start: Any  # the checkpoint that training goes on from, if any
    sizes: tuple[tuple[int, ...], ...] = eqx.field(static=True)  # [split][task]
    example_shape: tuple[int, ...] = eqx.field(static=True)
    task_heads: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    final_buffer_sizes: tuple[int, ...] = eqx.field(static=True)
    space: Space = eqx.field(static=True, default=Space.COEFFICIENTS)  # the cheapest that serves

    @property
    def trained(self) -> int:
        return sum(self.sizes[0])

    @property
    def inherited(self) -> int:
        """The number of examples that were kept from the training before `start`."""
        return len(self.x) - sum(map(sum, self.sizes))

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

    @property
    def plain(self) -> bool:
        """Whether training is plain descent, so that a step changes only what its batch does."""
        return not (self.methods or self.optimizer or jax.tree.leaves(self.hyperparameters))

    @property
    def optimizer(self) -> Any:
        """A `MuP`, a user's update rule, a bare optax optimiser, or None."""
        return self.training.optimizer if isinstance(self.training, GradientDescent) else None

    @property
    def methods(self) -> tuple[Any, ...]:
        return self.training.method if isinstance(self.training, GradientDescent) else ()

    @property
    def batch_size(self) -> int:
        return (self.members if self.minibatches is None else self.minibatches.places).shape[1]

    def at_heads(self, outputs: Array) -> Array:
        return outputs if self.scales is None else outputs * self.scales

    def examples(self, indices: Int[Array, " example"], weights: Array) -> Batch:
        targets, heads = self.y[indices], self.heads[indices]
        return Batch(indices, weights, targets, heads, self.training.loss, self.scales)

    def batch(self, phase: Int[Array, ""]) -> Batch:
        return self._members_at(phase, slice(None), 1.0)

    def minibatch(self, phase: Int[Array, ""], step: Int[Array, ""]) -> Batch:
        assert self.minibatches is not None
        return self._members_at(phase, *self.minibatches.at(phase, step))

    def batch_at(self, phase: Int[Array, ""], step: Int[Array, ""]) -> Batch:
        """A step's batch, as weights on all its phase's members."""
        if self.minibatches is None:
            return self.batch(phase)
        places, factors = self.minibatches.at(phase, step)
        factors = jnp.zeros(self.members.shape[1]).at[places].add(factors)
        return self._members_at(phase, slice(None), factors)

    def _members_at(self, phase: Array, places: Array | slice, factors: Array | float) -> Batch:
        weights = factors * self.member_weights[phase, places]
        kept = None if self.kept_weights is None else factors * self.kept_weights[phase, places]
        return dataclasses.replace(self.examples(self.members[phase, places], weights), kept=kept)

    def step_info(
        self, rates: Rates, phase: Int[Array, "*shape"], step: Int[Array, "*shape"]
    ) -> StepInfo:
        own = jax.tree.map(lambda values: values[phase], self.hyperparameters)
        is_last = step == jnp.array(self.steps)[phase] - 1
        return StepInfo(phase, step, rates.at(phase, step), is_last, own)

    def rates(self) -> Rates:
        assert isinstance(self.training, GradientDescent)
        rates = [jnp.atleast_1d(rate) for rate in phase_rates(self.training, self.steps)]
        lengths = np.array([len(rate) for rate in rates])
        values = jnp.concatenate([*rates, jnp.zeros(1)])
        return Rates(values, jnp.asarray(np.cumsum(lengths) - lengths), jnp.asarray(lengths != 1))


def phases_of(training: Training, tasks: int) -> tuple[Phase, ...]:
    return training.phases or tuple(Phase((task,), (jnp.ones(()),)) for task in range(tasks))


def columns_needed(task: Task) -> int:
    """How many outputs the network needs for this task."""
    return max(task.y.shape[1], max(task.outputs or (0,)) + 1)


def _targets(task: Task, part: Task, outputs: int) -> tuple[Array, np.ndarray]:
    head = np.array(task.outputs or range(outputs))
    # A class owns its output, in whatever order the head lists them.
    owned = task.classes is not None and part.y.shape[1] == outputs
    columns = head if part.y.shape[1] == len(head) and not owned else np.arange(part.y.shape[1])
    y = jnp.zeros((len(part.y), outputs)).at[:, columns].set(part.y)
    return y, np.broadcast_to(np.isin(np.arange(outputs), head), y.shape)


def _members(phase: Phase, tasks: Sequence[Task], seed: int) -> tuple[np.ndarray, Array]:
    """A phase's examples, and the weights on their losses."""
    sizes = [len(task.x) for task in tasks]
    rows, weights = [], []
    for task, weight, count in zip(phase.tasks, phase.weights, phase.counts(sizes), strict=True):
        # One order for each task, so that a shrinking buffer keeps examples that it had.
        kept = np.sort(np.random.default_rng([seed, task]).permutation(sizes[task])[:count])
        own = tasks[task].weights
        shares = jnp.ones(count) if own is None else own[kept]
        rows.append(sum(sizes[:task]) + kept)
        weights.append(weight * divide(shares, shares.sum()))
    return np.concatenate(rows), jnp.concatenate(weights)


def _head_scales(network: Network, tasks: Sequence[Task], earlier: Array | None) -> Array | None:
    """Return γ / γ_head for each output, or None if no head has its own richness."""
    scales = earlier
    for task in tasks:
        if task.richness is None:
            continue
        scales = jnp.ones(max(map(columns_needed, tasks))) if scales is None else scales
        head = np.array(task.outputs or range(len(scales)))
        scales = scales.at[head].set(network.richness / task.richness)
    return scales


def _hyperparameters(
    training: Training, groups: list[list[int]], boosts: Array, continued: bool
) -> Hyperparameters:
    if not isinstance(training, GradientDescent):
        return Hyperparameters()
    phases = len(groups)

    def each(value: Array | None, ndim: int = 0) -> Array | None:
        if value is None or value.ndim > ndim:
            return value
        return jnp.broadcast_to(value, (phases, *value.shape))

    pull, stop, size = training.pull, training.stop_loss, training.batch_size
    if pull is not None and pull.ndim == 0:
        pull = pull * (continued | (np.arange(phases) > 0))
    epochs = [max(1.0, max(counts) / (size or np.inf)) for counts in groups]
    has_state = training.momentum is not None or training.optimizer is not None
    has_state |= isinstance(training, SteppedFlow)
    return Hyperparameters(
        momentum=each(training.momentum),
        weight_decay=each(training.weight_decay),
        pull=pull,
        layer_rates=each(training.layer_rates, 1),
        stop_loss=None if stop is None else stop * boosts,
        reset=jnp.ones(phases) if training.reset_optimizer and has_state else None,
        epoch=None if stop is None else jnp.array(epochs),
    )


def earlier_phases(start: PyTree) -> int:
    """The phases that came before, if training goes on as if it had never stopped."""
    return start.phases if start is not None and start.uninterrupted else 0


def assemble(
    network: Network, tasks: Sequence[Task], training: Training, start: PyTree = None
) -> Problem:
    outputs = max(map(columns_needed, tasks))
    splits = [list(tasks)] + [[getattr(task, split) for task in tasks] for split in SPLITS[1:]]
    parts = [(t, p) for split in splits for t, p in zip(tasks, split, strict=True) if p is not None]
    targets, heads = zip(*(_targets(task, part, outputs) for task, part in parts), strict=True)
    sizes = tuple(tuple(0 if part is None else len(part.x) for part in split) for split in splits)

    phases, seed = phases_of(training, len(tasks)), getattr(training, "seed", 0)
    members = [_members(phase, tasks, seed) for phase in phases]
    groups = [phase.counts(sizes[0]) for phase in phases]
    task_weights = jnp.stack(
        [
            jnp.zeros(len(tasks)).at[np.array(phase.tasks)].set(jnp.stack(phase.weights))
            for phase in phases
        ]
    )
    # A head's phases train at its own γ², which is the same as weighting their loss.
    scales, boosts = _head_scales(network, tasks, start and start.scales), jnp.ones(len(phases))
    if isinstance(network, StandardMLP):
        scales = jnp.full(outputs, network.width**0.5)
    elif scales is not None:
        own = jnp.stack([scales[(task.outputs or (0,))[0]] for task in tasks])
        boosts = own[jnp.argmax(task_weights, axis=1)] ** -2
    hyperparameters = _hyperparameters(training, groups, boosts, start is not None)

    transposed = isinstance(network, ConvNet) and tasks[0]._channels_first
    inputs = [jnp.moveaxis(part.x, 1, -1) if transposed else part.x for _, part in parts]
    x = jnp.concatenate([x.reshape(len(x), -1) for x in inputs])
    factor = network._input_factor(x.shape[1])
    data = x if factor == 1 else factor * x, jnp.concatenate(targets), np.concatenate(heads)

    rows, weights = map(list, zip(*members, strict=True))
    kept = final = batches = None
    if isinstance(training, GradientDescent):
        steps = per_phase(training.steps, len(phases), "steps")
        if (room := buffer_size(training.method)) != 0:
            earlier = start and start.kept
            *held, final = buffers(room, tasks, phases, steps, seed, earlier, len(x))
            kept = [jnp.pad(b.mean_weights, (len(r), 0)) for r, b in zip(rows, held, strict=True)]
            rows = [np.concatenate([r, b.rows]) for r, b in zip(rows, held, strict=True)]
            groups = [[*g, len(b.rows)] for g, b in zip(groups, held, strict=True)]
            if earlier is not None:
                more = earlier.x, earlier.y, earlier.heads
                data = jax.tree.map(lambda *both: jnp.concatenate(both), data, more)
        if training.batch_size and training.batch_size < max(map(max, groups)):
            batches = minibatches(groups, steps, training.batch_size, seed, earlier_phases(start))
    size = max(map(len, rows))

    def padded(each: Sequence[Array]) -> Array:
        return jnp.stack([jnp.pad(values, (0, size - len(values))) for values in each])

    return Problem(
        network,
        training,
        jnp.asarray(data[0]),
        jnp.asarray(data[1]),
        jnp.asarray(data[2]),
        members=jnp.asarray(np.stack([np.pad(r, (0, size - len(r)), "edge") for r in rows])),
        member_weights=boosts[:, None] * padded(weights),
        kept_weights=None if kept is None else padded(kept),
        task_weights=task_weights,
        scales=scales,
        hyperparameters=hyperparameters,
        minibatches=batches,
        final_buffer=final and (jnp.asarray(final.rows), final.weights),
        start=start,
        sizes=sizes,
        example_shape=inputs[0].shape[1:],
        task_heads=tuple(task.outputs or tuple(range(outputs)) for task in tasks),
        final_buffer_sizes=final.sizes if final else (),
    )

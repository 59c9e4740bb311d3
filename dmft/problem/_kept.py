"""The examples of earlier tasks that a method keeps. They join each later phase, at weight 0."""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ._arrays import divide
from ._tasks import Task
from ._training import Phase, share_of_buffer


class KeptExamples(eqx.Module):
    """What a checkpoint keeps of its tasks: `sizes` examples of each, the last to go first."""

    x: Float[Array, "example input"]
    y: Float[Array, "example output"]
    heads: Bool[Array, "example output"]
    weights: Float[Array, " example"]
    sizes: tuple[int, ...] = eqx.field(static=True)


class Buffer(NamedTuple):
    """Examples by their numbers, with weights of about 1, and their tasks' shares."""

    rows: np.ndarray
    weights: Float[Array, " example"]
    sizes: tuple[int, ...]

    @property
    def mean_weights(self) -> Float[Array, " example"]:
        return divide(self.weights, self.weights.sum())


def buffer_size(methods: Sequence[eqx.Module]) -> int | None:
    """How many examples these methods keep. None stands for all."""
    sizes = {getattr(method, "buffer", 0) for method in methods} - {0}
    if len(sizes) > 1:
        raise ValueError(f"Methods share one `buffer`, so give them one size, not {sizes}")
    return sizes.pop() if sizes else 0


def buffers(
    size: int | None,
    tasks: Sequence[Task],
    phases: Sequence[Phase],
    steps: Sequence[int],
    seed: int,
    earlier: KeptExamples | None,
    first_earlier: int,
) -> list[Buffer]:
    """Return the buffer as each phase begins, and after the last.

    `earlier` examples have the problem's numbers from `first_earlier` on.
    """
    starts = np.cumsum([0, *(len(task.x) for task in tasks)])
    weights = [jnp.ones(len(t.x)) if t.weights is None else t.weights for t in tasks]
    every = jnp.concatenate([divide(own, own.mean()) for own in weights])
    orders: list[np.ndarray] = []
    if earlier is not None:
        every = jnp.concatenate([jnp.pad(every, (0, first_earlier - len(every))), earlier.weights])
        orders = np.split(first_earlier + np.arange(len(earlier.x)), np.cumsum(earlier.sizes))[:-1]

    def now() -> Buffer:
        counts = share_of_buffer([len(order) for order in orders], size)
        parts = [order[:count] for order, count in zip(orders, counts, strict=True)]
        rows = np.concatenate([np.zeros(0, int), *parts])
        return Buffer(rows, every[rows], tuple(counts))

    found, seen = [now()], set()
    for phase, length in zip(phases, steps, strict=True):
        for task in phase.tasks if length else ():
            if task not in seen:
                rng = np.random.default_rng([seed, len(orders)])
                orders.append(starts[task] + rng.permutation(len(tasks[task].x)))
                seen.add(task)
        found.append(now())
    return found

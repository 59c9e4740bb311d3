"""The examples of earlier tasks that a method keeps. They join each later phase, at weight 0."""

from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float

from ._training import Phase, share_of_buffer


class KeptExamples(eqx.Module):
    """The tasks that a checkpoint keeps for later buffers to draw from, of `sizes` examples."""

    x: Float[Array, "example input"]
    y: Float[Array, "example output"]
    heads: Bool[Array, "example output"]
    weights: Float[Array, " example"]
    sizes: tuple[int, ...] = eqx.field(static=True)


class Pool(NamedTuple):
    """A task that has been trained: `size` examples, numbered from `first`."""

    first: int
    size: int


def buffer_size(methods: Sequence[eqx.Module]) -> int | None:
    """How many examples these methods keep. None stands for all."""
    sizes = {getattr(method, "buffer", 0) for method in methods} - {0}
    if len(sizes) > 1:
        raise ValueError(f"Methods share one `buffer`, so give them one size, not {sizes}")
    return sizes.pop() if sizes else 0


def pools(
    sizes: Sequence[int],
    phases: Sequence[Phase],
    steps: Sequence[int],
    earlier: Sequence[Pool],
    seen: Sequence[int],
) -> list[list[Pool]]:
    """Return the trained tasks as each phase begins, and after the last.

    `earlier` ones come from a checkpoint, and the tasks that are `seen` are among them.
    """
    found, known = [list(earlier)], set(seen)
    for phase, length in zip(phases, steps, strict=True):
        new = [task for task in phase.tasks if length and task not in known]
        found.append(found[-1] + [Pool(sum(sizes[:task]), sizes[task]) for task in new])
        known.update(new)
    return found


def buffer(room: int | None, trained: Sequence[Pool], seed: int) -> list[np.ndarray]:
    """Return each task's examples in the buffer, by their numbers."""
    counts = share_of_buffer([pool.size for pool in trained], room)
    return [
        pool.first + np.random.default_rng([seed, number]).permutation(pool.size)[:count]
        for number, (pool, count) in enumerate(zip(trained, counts, strict=True))
    ]

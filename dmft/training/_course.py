"""A timeline as arrays, so that one compiled loop serves any numbers of steps."""

import itertools
import math
from typing import NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, Real

from .._arrays import rounded_up
from ._record import Timeline


class Chunk(NamedTuple):
    """A stretch of one phase, in steps or as fractions of a flow, and the record that ends it."""

    phase: Int[Array, "*chunk"]
    start: Real[Array, "*chunk"]
    length: Real[Array, "*chunk"]
    slot: Int[Array, "*chunk"]


class Course(eqx.Module):
    """The first `count` chunks are all of training, and the others do nothing.

    Attributes:
        phases, marks, steps, is_end: for each record, its phase, its place in that, the steps
            taken so far, and whether it ends the phase.
        longest: the most steps that a chunk may have.
        group: how many chunks share a checkpoint of reverse mode. It is None where nothing is
            differentiated, and the loops can then be plain ones, of any length.
    """

    chunks: Chunk
    count: Int[ArrayLike, ""]
    phases: Int[np.ndarray, " time"]
    marks: Real[np.ndarray, " time"]
    steps: Int[np.ndarray, " time"]
    is_end: Bool[np.ndarray, " time"]
    flow: bool = eqx.field(static=True)
    longest: int = eqx.field(static=True)
    group: int | None = eqx.field(static=True)

    @property
    def size(self) -> int:
        return len(self.phases)


def course_of(timeline: Timeline, *, is_differentiable: bool) -> Course:
    """About √steps steps lie between two checkpoints, which bounds the memory of reverse mode."""
    span = math.isqrt(int(timeline.steps[-1])) + 1
    most = max(span, 32) if is_differentiable else rounded_up(span, 64)
    rows: list[tuple[int, float, float, int]] = [(0, 0, 0, 0)]
    slot, size = 0, timeline.size
    for phase, marks in enumerate(timeline.marks):
        for start, end in zip((0, *marks), marks, strict=False):
            slot += 1
            pieces = 1 if timeline.flow else math.ceil((end - start) / most)
            edges = [start + (end - start) * k // pieces for k in range(pieces)] + [end]
            for a, b in itertools.pairwise(edges):
                rows.append((phase, a, b - a, slot if b == end else size))
    count, longest = len(rows), max(1, math.ceil(max(row[2] for row in rows)))
    idle = 1 if is_differentiable else rounded_up(count, 256) - count
    rows += [(len(timeline.marks) - 1, 0, 0, size)] * idle
    return Course(
        Chunk._make(map(np.array, zip(*rows, strict=True))),
        np.array(count),
        *timeline.records,
        timeline.steps,
        np.isin(np.arange(size), timeline.phase_ends),
        timeline.flow,
        longest if is_differentiable else most,
        max(1, span // longest) if is_differentiable else None,
    )

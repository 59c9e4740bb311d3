"""Replicas that train side by side, and the programs that draw and train such a group."""

import time
from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from .._arrays import is_eager
from .._loops import is_batched
from ..problem._problem import Problem
from ..training._course import Course
from ..training._driver import drive
from ..training._model import Model, Run
from ..training._record import Record
from ._compiled import Sealed
from ._solver import Solver
from ._stages import draw
from .checkpoints._checkpoint import SamplingDesign

Result = TypeVar("Result")


class TracedError(Exception):
    """A user's function has closed over a traced value, so the host cannot wait for results."""


class Group(eqx.Module):
    """Replicas that train side by side. What they have in common, such as the data, is held once.

    A shared richness also keeps `lax.cond` a branch: on a batch of them it would run both sides.
    """

    shared: Model
    own: Model | None
    size: int = eqx.field(static=True)

    def map(self, function: Callable[..., Result], *each: PyTree) -> Result:
        """Call `function(model, *each)` for every replica. A lone one has no leading axis."""
        if self.own is None:
            return function(self.shared, *each)

        def one(own: Model, *each: PyTree) -> Result:
            return function(eqx.combine(own, self.shared), *each)

        return eqx.filter_vmap(one, axis_size=self.size)(self.own, *each)

    def with_axis(self, run: Run) -> Run:
        return jax.tree.map(lambda x: x[None], run) if self.own is None else run


def draw_group(
    solver: Solver,
    problem: Problem,
    design: SamplingDesign,
    record: Record,
    numbers: Int[Array, " group"],
) -> tuple[Group]:
    if len(numbers) == 1:
        return (Group(draw(solver, problem, design, record, numbers[0]), None, 1),)

    def one(number: Int[Array, ""]) -> tuple[Model, Model]:
        model = draw(solver, problem, design, record, number)
        return eqx.partition(model, is_batched(model))

    own, shared = eqx.filter_vmap(one, out_axes=(0, None))(numbers)
    return (Group(shared, own, len(numbers)),)


def train_group(group: Group, record: Record, course: Course) -> Run:
    return group.with_axis(group.map(lambda model: drive(model, record, course)))


def stacked(groups: list[Sealed]) -> Sealed:
    """Join them on the host, since a program with an argument for every replica compiles slowly."""

    def join(*parts: Array) -> Array | np.ndarray | jax.ShapeDtypeStruct:
        first = parts[0]
        if isinstance(first, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct((len(parts) * len(first), *first.shape[1:]), first.dtype)
        if jnp.issubdtype(first.dtype, jax.dtypes.prng_key):
            return jnp.concatenate(parts)
        return np.concatenate(parts)

    return groups[0] if len(groups) == 1 else jax.tree.map(join, *groups)


def waited(tree: Result) -> Result:
    """Wait in Python, where Ctrl-C is felt at once, and not inside XLA."""
    if not is_eager(tree):
        raise TracedError
    pause = 1e-4
    for array in jax.tree.leaves(tree):
        while hasattr(array, "is_ready") and not array.is_ready():
            time.sleep(pause := min(2 * pause, 0.004))
    return tree

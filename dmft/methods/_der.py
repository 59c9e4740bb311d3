"""Dark experience replay."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from .._arrays import Arrays, Outputs, Scalar, as_int
from ..estimators._estimator import Space
from ..problem._batch import Batch
from ..problem._problem import Problem
from ..problem._protocol import StepInfo
from ._base import Method, as_strength, now
from ._evaluator import Evaluator


class Stored(NamedTuple):
    """Each example's outputs, by its number, as its task's first phase ended."""

    outputs: Outputs
    known: Bool[Array, " example"]


class DER(Method):
    """Dark experience replay (Buzzega et al. 2020): replay kept examples' outputs and labels.

    The terms are α × the mean of (f − f⋆)², over kept examples and the outputs of each one's head,
    and β × the mean loss. f⋆ is stored as an example's task ends. With α = 0 this is plain
    rehearsal.

    Args:
        buffer: how many examples are kept in all, or None for every one. Earlier tasks share it
            equally, and the training's `seed` draws them. A step takes `batch_size` of them.
        alpha, beta: α and β, each one value or one per phase.
    """

    space: ClassVar[Space] = Space.COEFFICIENTS
    buffer: int | None = eqx.field(static=True)
    alpha: Float[Array, "*phase"]
    beta: Float[Array, "*phase"]

    def __init__(self, buffer: int | None, alpha: ArrayLike = 0.5, beta: ArrayLike = 0.5):
        self.buffer = None if buffer is None else as_int(buffer, "buffer")
        self.alpha, self.beta = as_strength(alpha, "alpha"), as_strength(beta, "beta")

    def _start(self, parameters: Arrays, problem: Problem) -> Stored:
        return Stored(jnp.zeros_like(problem.y), jnp.zeros(len(problem.y), bool))

    def loss(self, state: Stored, batch: Batch, outputs: Outputs, info: StepInfo) -> Scalar:
        assert batch.kept is not None
        compared = batch.heads & state.known[batch.indices, None]
        squares = compared * (outputs - state.outputs[batch.indices]) ** 2
        drift = squares.sum(axis=1) / batch.heads.sum(axis=1)
        terms = now(self.alpha, info) * drift + now(self.beta, info) * batch.losses(outputs)
        return jnp.sum(batch.kept * terms)

    def end_phase(self, state: Stored, parameters: Arrays, info: StepInfo) -> Stored:
        def store(found: Stored, network: Evaluator) -> Stored:
            rows = network.batch.indices
            new = (network.batch.weights > 0) & ~state.known[rows]
            rows = jnp.where(new, rows, len(state.known))
            outputs = found.outputs.at[rows].add(network.outputs(), mode="drop")
            return Stored(outputs, found.known.at[rows].set(True, mode="drop"))

        return info.network.fold(store, state)

    def _stored(self, state: Stored, problem: Problem) -> Stored:
        assert problem.final_buffer is not None
        rows = problem.final_buffer[0]
        return Stored(state.outputs[rows], state.known[rows])

    def _stored_shapes(self, fresh: Stored, problem: Problem, stored: dict[str, Array]) -> Stored:
        return jax.tree.map(lambda table: table[: problem.inherited], fresh)

    def _resumed(self, fresh: Stored, stored: Stored, problem: Problem) -> Stored:
        first = len(problem.x) - problem.inherited
        return jax.tree.map(lambda table, old: table.at[first:].set(old), fresh, stored)

    def _strengths(self) -> dict[str, Array]:
        return dict(alpha=self.alpha, beta=self.beta)

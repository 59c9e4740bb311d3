"""The saddle point solved in time order."""

import dataclasses
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from ..equations._saddle_point import SaddlePoint
from ..problem._arrays import frozen, whole
from ..problem._problem import Problem
from ..problem._training import GradientDescent, above_zero
from ._budget import population_bytes
from ._checkpoint import earlier_rank, keeping, origin, was_dense, with_checkpoint
from ._control import corrected, initial_ntk
from ._driver import drive
from ._inputs import draw_ends
from ._model import Run, Solver, State
from ._population import Population
from ._record import Record, Timeline
from ._refine import as_sampling_tolerance
from ._sampling import circulant
from ._sharding import over_replicas

DEFAULT_SAMPLES, DEFAULT_REPLICAS = 2048, 16


class Causal(Solver):
    """The infinite-width limit in one pass: the equations look only backwards in time, so solving
    them in that order needs no iteration. The fastest solver, and the default.

    Args:
        samples: neurons in each layer of each population. Powers of 2 are the most accurate.
        replicas: independent populations, whose scatter gives the error bars.
        tolerance: grow both until the outputs' standard error, and their estimated bias, are under
            this in RMS at every record. `stats` then has that `error` and `bias`.
        rank: at depth, room for so many directions in each layer's learned weights. By default
            it is guessed from the problem's size, and outside `jit` and `vmap` it grows as
            needed. From half of `samples` on, the learned weights are dense matrices.
        rank_tolerance: the remainder of a feature vector, relative to its size, that is left out.
        equations: a `SaddlePoint`, to solve a variant of the equations.
    """

    samples: int = eqx.field(static=True)
    replicas: int = eqx.field(static=True)
    tolerance: float | None = eqx.field(static=True)
    rank: int | None = eqx.field(static=True)
    rank_tolerance: float = eqx.field(static=True)
    equations: SaddlePoint

    def __init__(
        self,
        *,
        samples: int = DEFAULT_SAMPLES,
        replicas: int = DEFAULT_REPLICAS,
        tolerance: float | None = None,
        rank: int | None = None,
        rank_tolerance: float = 0.05,
        equations: SaddlePoint | type[SaddlePoint] = SaddlePoint,
    ):
        self.samples = whole(samples, "samples")
        self.replicas = whole(replicas, "replicas")
        self.tolerance = as_sampling_tolerance(tolerance, self.replicas)
        self.rank = None if rank is None else whole(rank, "rank")
        self.rank_tolerance = above_zero(rank_tolerance, "rank_tolerance")
        self.equations = as_equations(equations)

    def _capacity(self, problem: Problem) -> int | None:
        """The rows of each basis, or None for dense matrices."""
        rank = self.rank
        if rank is None:
            rank = 16 * math.ceil(2 + problem.trained * math.sqrt(problem.num_outputs) / 2)
            if isinstance(problem.training, GradientDescent):
                rank = min(rank, max(1, problem.batch_size * sum(problem.steps)))
        rank += earlier_rank(problem)
        dense = problem.explicit or 2 * rank >= self.samples or was_dense(problem)
        return None if dense else rank

    def _check(self, problem: Problem, record: Record) -> tuple[str, ...]:
        if record.samples > self.samples:
            raise ValueError(f"`Record(samples={record.samples})` exceeds the solver's `samples`")
        notes = super()._check(problem, record)
        if self.equations._overrides("__call__"):
            raise ValueError(
                "Causal does not iterate, so it never calls the equations' `__call__`: override "
                "`signal` or `velocity` instead"
            )
        if self._dense(problem):
            why = f"The learned weights need a rank too near the {self.samples:,} samples"
            why = "A new `velocity` acts on single weights" if problem.explicit else why
            notes += (
                f"{why}, so Causal keeps them as dense matrices: it is an ensemble of networks of "
                "that width, with a bias that more `samples` lower."
                + " `Solution.width_bias` estimates it."
                * (problem.start is None),
            )
        return notes

    def _enlarged(self, problem: Problem) -> "Causal | None":
        rank = self._capacity(problem)
        return (
            None
            if rank is None
            else dataclasses.replace(self, rank=2 * rank - earlier_rank(problem))
        )

    def _bytes(self, problem: Problem, record: Record) -> float:
        rank = self._capacity(problem) or self.samples
        return population_bytes(problem, record, self.samples, self.replicas, rank)

    def _dense(self, problem: Problem) -> bool:
        return problem.network.depth > 1 and self._capacity(problem) is None

    def _run(self, problem: Problem, record: Record, timeline: Timeline, key: PRNGKeyArray) -> Run:
        run = self._populations(problem, record, timeline, key)
        if not self._dense(problem) or self.samples < 2 or problem.start is not None:
            return run
        # The bias falls as 1 / samples, so halving them adds as much again.
        half = dataclasses.replace(self, samples=self.samples // 2, rank=self.samples)
        other = frozen(half)._populations(frozen(problem), Record(), timeline, key)
        bias = other.observations.outputs - frozen(run.observations.outputs)
        # Narrow networks may diverge where these do not: the bias is then unbounded.
        return dataclasses.replace(run, width_bias=jnp.where(jnp.isnan(bias), jnp.inf, bias))

    def _populations(
        self, problem: Problem, record: Record, timeline: Timeline, key: PRNGKeyArray
    ) -> Run:
        key, directions, earlier = origin(problem, key)
        hidden = problem.network.depth - 1

        def replica(key: PRNGKeyArray, earlier: State | None) -> tuple[Run, jax.Array | None]:
            keys = jax.random.split(jax.random.fold_in(key, 1), hidden)
            population = Population(
                problem,
                self.equations,
                draw_ends(problem, directions, self.samples, key),
                tuple(circulant(key, self.samples) for key in keys),
                self._capacity(problem),
                self.rank_tolerance,
                earlier,
            )
            run, state = drive(population, problem, record, timeline)
            run.stats.update(population.stats(state))
            return keeping(run, state, record), initial_ntk(population)

        run, ntks = over_replicas(replica, key, self.replicas, earlier)
        run = with_checkpoint(run, problem, key, directions)
        return corrected(run, ntks, problem, timeline)


def as_equations(equations: SaddlePoint | type[SaddlePoint]) -> SaddlePoint:
    instance = equations() if isinstance(equations, type) else equations
    if not isinstance(instance, SaddlePoint):
        raise TypeError(f"`equations` must be a dmft.SaddlePoint, not {type(instance).__name__}")
    return instance

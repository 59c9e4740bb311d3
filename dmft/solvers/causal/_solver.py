"""The saddle point solved in time order."""

import dataclasses

import equinox as eqx
from jaxtyping import PRNGKeyArray

from ...equations._saddle_point import SaddlePoint
from ...problem._arrays import as_int, flag
from ...problem._networks import Network
from ...problem._problem import Problem
from ...problem._training import above_zero
from ...training._model import Model
from ...training._record import Record
from ...training._state import TrainState
from .._checkpoint import SamplingDesign
from .._refine import as_sampling_tolerance
from .._solver import as_equations
from ..limit._resume import earlier_rank
from ..limit._solver import DEFAULT_REPLICAS, DEFAULT_SAMPLES, SamplingSolver
from ._kinds import OfChannels, OfNeurons, kind_of

# A narrower run adds less noise to the extrapolation, and more bias of second order.
_WIDTH_RATIO = 4


class Causal(SamplingSolver):
    """The infinite-width limit in one pass: the equations look only backwards in time, so solving
    them in that order needs no iteration. The fastest solver, and the default.

    Args:
        samples: neurons in each layer of each population. Powers of 2 are the most accurate. With
            convolutions they are channels, of which 64 to 256 are affordable on a CPU.
        replicas: independent populations, whose scatter gives the error bars.
        tolerance: grow both, and tighten `rank_tolerance`, until the outputs' standard error and
            their estimated bias are under this in RMS at every record. `stats` then has that
            `error` and `bias`.
        extrapolate: remove the outputs' bias of order 1 / `samples`, by training every replica
            with a quarter of the samples too. It widens the error bars by about half.
        rank: at depth, room for so many directions in each layer's learned weights. By default
            it is guessed from the problem's size, and outside `jit` and `vmap` it grows as
            needed. From half of `samples` on, the learned weights are dense matrices.
        rank_tolerance: the remainder of a feature vector, relative to its size, that is left out.
        equations: a `SaddlePoint`, to solve a variant of the equations.
    """

    samples: int = eqx.field(static=True)
    replicas: int = eqx.field(static=True)
    tolerance: float | None = eqx.field(static=True)
    extrapolate: bool = eqx.field(static=True)
    rank: int | None = eqx.field(static=True)
    rank_tolerance: float = eqx.field(static=True)
    equations: SaddlePoint

    def __init__(
        self,
        *,
        samples: int = DEFAULT_SAMPLES,
        replicas: int = DEFAULT_REPLICAS,
        tolerance: float | None = None,
        extrapolate: bool = False,
        rank: int | None = None,
        rank_tolerance: float = 0.05,
        equations: SaddlePoint | type[SaddlePoint] = SaddlePoint,
    ):
        self.samples = as_int(samples, "samples")
        self.replicas = as_int(replicas, "replicas")
        self.tolerance = as_sampling_tolerance(tolerance, self.replicas)
        self.extrapolate = flag(extrapolate, "extrapolate")
        # `tolerance` solves again with a quarter of the samples.
        fewest = _WIDTH_RATIO * (4 if self.tolerance else 1)
        if self.extrapolate and self.samples < fewest:
            raise ValueError(f"`extrapolate` needs at least {fewest} `samples`, not {samples}")
        self.rank = None if rank is None else as_int(rank, "rank")
        self.rank_tolerance = above_zero(rank_tolerance, "rank_tolerance")
        self.equations = as_equations(equations)

    def _sampling(self, problem: Problem) -> OfNeurons | OfChannels:
        kind = kind_of(problem.network)
        return kind(problem, self.samples, self.rank, self.rank_tolerance, self.equations)

    def _check(self, problem: Problem, record: Record) -> tuple[str, ...]:
        notes = super()._check(problem, record)
        if self.extrapolate and (record.checkpoint or problem.start is not None):
            raise ValueError(
                "A checkpoint holds populations of one size, so `extrapolate=True` cannot be used "
                "with `Record(checkpoint=True)` or `start`: train all the tasks in one solve"
            )
        if self._dense(problem) and not self.extrapolate:
            why = self._sampling(problem).why_dense()
            notes += (
                f"{why}, so Causal keeps them as dense matrices: it is an ensemble of networks of "
                "that width, with a bias that more `samples` lower."
                + " `Solution.width_bias` estimates it, and `Causal(extrapolate=True)` removes it."
                * (problem.start is None),
            )
        return notes

    def _enlarged(self, problem: Problem) -> "Causal | None":
        rank = self._sampling(problem).capacity()
        return (
            None
            if rank is None
            else dataclasses.replace(self, rank=2 * rank - earlier_rank(problem))
        )

    def _untimed(self, problem: Problem) -> tuple["Causal", Problem]:
        rank = None
        if problem.network.depth > 1:
            capacity = self._sampling(problem).capacity()
            rank = self.samples if capacity is None else capacity - earlier_rank(problem)
        own = dataclasses.replace(self, replicas=1, tolerance=None, extrapolate=False, rank=rank)
        return own, dataclasses.replace(problem, timed=None)

    def _bytes(self, problem: Problem, record: Record) -> float:
        return self._sampling(problem).bytes(record, self.replicas)

    def _advice(self, problem: Problem, record: Record) -> str:
        return self._sampling(problem).advice or super()._advice(problem, record)

    def _design(self, problem: Problem, record: Record, key: PRNGKeyArray) -> SamplingDesign:
        return self._sampling(problem).design(key)

    def _dense(self, problem: Problem) -> bool:
        return problem.network.depth > 1 and self._sampling(problem).capacity() is None

    def _step_cost(self, problem: Problem, record: Record) -> float:
        return self._sampling(problem).step_cost(record)

    def _narrower(self, problem: Problem) -> "Causal | None":
        if self.extrapolate:
            # The truncation's error is of second order, so it then grows as the width's does.
            return dataclasses.replace(
                self,
                samples=self.samples // _WIDTH_RATIO,
                rank_tolerance=self.rank_tolerance * _WIDTH_RATIO**0.5,
                extrapolate=False,
            )
        if not self._dense(problem) or self.samples < 2 or problem.start is not None:
            return None
        return dataclasses.replace(self, samples=self.samples // 2, rank=self.samples)

    def _model(
        self,
        problem: Problem,
        record: Record,
        design: SamplingDesign,
        key: PRNGKeyArray,
        earlier: TrainState | None,
    ) -> Model:
        return self._sampling(problem).model(design, key, earlier)


def default_samples(network: Network) -> int:
    return kind_of(network).default_samples

"""The saddle point solved in time order."""

import dataclasses
import math

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray

from .._arrays import as_int, flag
from ..equations._saddle_point import SaddlePoint
from ..estimators._basis import Basis
from ..estimators._estimator import Space
from ..interpreters._limit import Limit
from ..interpreters._real import Real
from ..networks._convolutional import ConvNet
from ..networks._network import Network
from ..problem._problem import Problem
from ..problem._training import GradientDescent, above_zero
from ..training._record import Record
from ..training._state import TrainState
from ._budget import (
    dense_bytes,
    dense_cost,
    population_bytes,
    population_cost,
    population_draw_cost,
)
from ._refine import as_sampling_tolerance
from ._solver import DEFAULT_REPLICAS, DEFAULT_SAMPLES, Solver, as_equations, check_limit
from .checkpoints._checkpoint import SamplingDesign
from .population._neurons import conditioning_inputs, draw_neurons, sampling_design
from .population._population import Population
from .population._resume import earlier_rank, was_dense
from .population._weights import dense_estimators, quasi_normals

# A narrower run adds less noise to the extrapolation, and more bias of second order.
_WIDTH_RATIO = 4


_DEFAULT_CHANNELS = 128


class Causal(Solver):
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

    def _capacity(self, problem: Problem) -> int | None:
        """Return the rows of each basis, or None for dense matrices."""
        if not (problem.layout.is_fully_connected and problem.layout.hidden):
            return None
        rank = self.rank
        if rank is None:
            rank = 16 * math.ceil(2 + problem.trained * math.sqrt(problem.num_outputs) / 2)
            if isinstance(problem.training, GradientDescent):
                rank = min(rank, max(1, problem.batch_size * sum(problem.steps)))
        rank += earlier_rank(problem)
        dense = problem.space == Space.EXPLICIT or 2 * rank >= self.samples or was_dense(problem)
        return None if dense else rank

    def _check(self, problem: Problem, record: Record) -> tuple[str, ...]:
        check_limit(problem, record, self.equations, self.samples)
        notes = super()._check(problem, record)
        if self.extrapolate and (record.checkpoint or problem.start is not None):
            raise ValueError(
                "A checkpoint holds populations of one size, so `extrapolate=True` cannot be used "
                "with `Record(checkpoint=True)` or `start`: train all the tasks in one solve"
            )
        if self._dense(problem) and not self.extrapolate:
            why = f"The learned weights need a rank too near the {self.samples:,} samples"
            if not problem.layout.is_fully_connected:
                why = "Weights between layers learn from every position, or differ in size"
            elif problem.space == Space.EXPLICIT:
                why = "The optimiser, a method or a new `velocity` acts on single weights"
            notes += (
                f"{why}, so Causal keeps them as dense matrices: it is an ensemble of networks of "
                "that width, with a bias that more `samples` lower."
                + " `Solution.width_bias` estimates it, and `Causal(extrapolate=True)` removes it."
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

    def _untimed(self, problem: Problem) -> tuple["Causal", Problem]:
        rank = None
        if problem.layout.hidden:
            capacity = self._capacity(problem)
            rank = self.samples if capacity is None else capacity - earlier_rank(problem)
        own = dataclasses.replace(self, replicas=1, tolerance=None, extrapolate=False, rank=rank)
        return own, dataclasses.replace(problem, timed=None)

    def _bytes(self, problem: Problem, record: Record) -> float:
        given = problem, record, self.samples, self.replicas
        if not problem.layout.is_fully_connected:
            return dense_bytes(*given)
        return population_bytes(*given, self._capacity(problem) or self.samples)

    def _step_cost(self, problem: Problem, record: Record) -> float:
        if not problem.layout.is_fully_connected:
            return dense_cost(problem, self.samples)
        return population_cost(problem, self.samples, self._capacity(problem) or self.samples)

    def _draw_cost(self, problem: Problem, record: Record) -> float:
        return population_draw_cost(problem, self.samples)

    def _advice(self, problem: Problem, record: Record) -> str:
        if problem.layout.is_flat:
            return super()._advice(problem, record)
        return "Use fewer `samples`, which are the channels, or a smaller `batch_size`."

    def _design(self, problem: Problem, record: Record, key: PRNGKeyArray) -> SamplingDesign:
        if not problem.layout.is_fully_connected:
            return super()._design(problem, record, key)
        inputs = conditioning_inputs(problem, self.samples)
        return dataclasses.replace(sampling_design(problem, key), conditioning_inputs=inputs)

    def _dense(self, problem: Problem) -> bool:
        return bool(problem.layout.hidden) and self._capacity(problem) is None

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
    ) -> Population:
        if not problem.layout.is_fully_connected:
            normals, noise = quasi_normals(problem, self.samples, key), jax.random.fold_in(key, 3)
            estimators = dense_estimators(problem, self.samples, normals)
            return Population(problem, self.equations, estimators, Real, earlier, noise)
        known = earlier.summary["directions"] if earlier and earlier.summary else None
        rank = self._capacity(problem)
        basis = None if rank is None else Basis.empty(rank, self.samples)
        estimators = draw_neurons(problem, design, self.samples, basis, key, known)
        return Population(
            problem, self.equations, estimators, Limit, earlier, tolerance=self.rank_tolerance
        )


def default_samples(network: Network) -> int:
    return _DEFAULT_CHANNELS if isinstance(network, ConvNet) else DEFAULT_SAMPLES

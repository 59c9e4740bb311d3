"""What `Causal` samples: a dense network's neurons, or a convolutional network's channels."""

import dataclasses
import math
from typing import ClassVar

from jaxtyping import PRNGKeyArray

from ...equations._saddle_point import SaddlePoint
from ...problem._networks import ConvNet, Network
from ...problem._problem import Problem
from ...problem._spaces import Space
from ...problem._training import GradientDescent
from ...training._model import Model
from ...training._record import Record
from ...training._state import TrainState
from .._budget import population_bytes, population_cost
from .._checkpoint import SamplingDesign
from .._solver import plain_design
from ..finite._network import RealNetwork
from ..limit._population import Population
from ..limit._resume import earlier_rank, was_dense
from ..limit._solver import DEFAULT_SAMPLES, sampling_design
from ._channels import SampledChannels
from ._layers import conditioning_inputs, draw_layers


@dataclasses.dataclass(frozen=True)
class _Sampling:
    problem: Problem
    samples: int
    rank: int | None
    rank_tolerance: float
    equations: SaddlePoint


class OfNeurons(_Sampling):
    default_samples: ClassVar[int] = DEFAULT_SAMPLES
    advice: ClassVar[str | None] = None

    def capacity(self) -> int | None:
        """Return the rows of each basis, or None for dense matrices."""
        problem, rank = self.problem, self.rank
        if problem.network.depth == 1:
            return None
        if rank is None:
            rank = 16 * math.ceil(2 + problem.trained * math.sqrt(problem.num_outputs) / 2)
            if isinstance(problem.training, GradientDescent):
                rank = min(rank, max(1, problem.batch_size * sum(problem.steps)))
        rank += earlier_rank(problem)
        dense = problem.space == Space.EXPLICIT or 2 * rank >= self.samples or was_dense(problem)
        return None if dense else rank

    def why_dense(self) -> str:
        if self.problem.space == Space.EXPLICIT:
            return "The optimiser, a method or a new `velocity` acts on single weights"
        return f"The learned weights need a rank too near the {self.samples:,} samples"

    def bytes(self, record: Record, replicas: int) -> float:
        rank = self.capacity() or self.samples
        return population_bytes(self.problem, record, self.samples, replicas, rank)

    def step_cost(self, record: Record) -> float:
        return population_cost(self.problem, self.samples, self.capacity() or self.samples)

    def design(self, key: PRNGKeyArray) -> SamplingDesign:
        inputs = conditioning_inputs(self.problem, self.samples)
        return dataclasses.replace(sampling_design(self.problem, key), conditioning_inputs=inputs)

    def model(self, design: SamplingDesign, key: PRNGKeyArray, earlier: TrainState | None) -> Model:
        known = None if earlier is None else earlier.summary
        layers, rank = draw_layers(self.problem, design, self.samples, key, known), self.capacity()
        return Population(self.problem, self.equations, *layers, rank, self.rank_tolerance, earlier)


class OfChannels(_Sampling):
    default_samples: ClassVar[int] = 128
    advice: ClassVar[str] = (
        "Use fewer `samples`, which are the channels, or a smaller `batch_size`."
    )

    def capacity(self) -> None:
        return None

    def why_dense(self) -> str:
        return "Filters between layers learn from every position of every image"

    def bytes(self, record: Record, replicas: int) -> float:
        return SampledChannels(self.problem).bytes(record, self.samples, replicas)

    def step_cost(self, record: Record) -> float:
        return SampledChannels(self.problem).step_cost(record, self.samples)

    def design(self, key: PRNGKeyArray) -> SamplingDesign:
        return plain_design(self.problem, key)

    def model(self, design: SamplingDesign, key: PRNGKeyArray, earlier: TrainState | None) -> Model:
        channels = SampledChannels(self.problem)
        weights = channels.initialize(self.samples, key)
        return RealNetwork(self.problem, channels, self.equations, weights, earlier)


def kind_of(network: Network) -> type[OfNeurons] | type[OfChannels]:
    return OfChannels if isinstance(network, ConvNet) else OfNeurons

"""What Causal and FixedPoint share: sampled neurons, and their lazy correction."""

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray

from ...problem._problem import Problem
from ...training._record import Record
from .._checkpoint import SamplingDesign
from .._sampling import principal_directions
from .._solver import Solver
from ._inputs import carried_inputs

DEFAULT_SAMPLES, DEFAULT_REPLICAS = 2048, 16


def sampling_design(problem: Problem, key: PRNGKeyArray) -> SamplingDesign:
    if problem.start is None:
        directions = principal_directions(problem.x[: problem.trained])
    else:
        key, directions = problem.start.key, jax.lax.stop_gradient(problem.start.directions)
    return SamplingDesign(key, directions, carried_inputs(problem))


class SamplingSolver(Solver):
    samples: eqx.AbstractVar[int]

    def _check(self, problem: Problem, record: Record) -> tuple[str, ...]:
        if record.samples > self.samples:
            raise ValueError(f"`Record(samples={record.samples})` exceeds the solver's `samples`")
        return ()

    def _design(self, problem: Problem, record: Record, key: PRNGKeyArray) -> SamplingDesign:
        return sampling_design(problem, key)

    def _draw_cost(self, problem: Problem, record: Record) -> float:
        rows = min(problem.x.shape[1], 2 * len(problem.x)) + problem.num_outputs + len(problem.x)
        return 4 * self.samples * rows * problem.network.depth

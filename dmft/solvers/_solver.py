"""What `solve` needs of a solver."""

import abc
import math
from typing import ClassVar

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray

from ..equations._saddle_point import SaddlePoint
from ..problem._networks import Network
from ..problem._problem import Problem
from ..training._model import Model
from ..training._record import Record
from ..training._state import TrainState
from ._budget import group_size, memories
from ._checkpoint import SamplingDesign
from ._second_order import Setting


class Solver(eqx.Module):
    """A way to solve a problem. Its subclasses are Causal, FixedPoint, Exact and FiniteWidth.

    A solver only builds a `Model` for each replica. The driver trains it.
    """

    # Whether replicas estimate one limit, so that a loss is that of their mean outputs.
    _pooled: ClassVar[bool] = True

    @abc.abstractmethod
    def _model(
        self,
        problem: Problem,
        record: Record,
        design: SamplingDesign,
        key: PRNGKeyArray,
        earlier: TrainState | None,
    ) -> Model:
        """Draw one replica from its `key`. `earlier` is where a checkpoint left it."""

    @abc.abstractmethod
    def _bytes(self, problem: Problem, record: Record) -> float:
        """Estimate the memory while one replica trains, records aside, from `problem`'s shapes."""

    @abc.abstractmethod
    def _step_cost(self, problem: Problem, record: Record) -> float:
        """Estimate the multiply-adds in one step of one replica, to within a small factor."""

    @abc.abstractmethod
    def _check(self, problem: Problem, record: Record) -> tuple[str, ...]:
        """Refuse settings of this solver that do not fit, and return what to tell the user."""

    @property
    def _replicas(self) -> int:
        return getattr(self, "replicas", None) or 1

    def _group(self, problem: Problem, record: Record) -> int:
        """Return how many replicas train side by side."""
        return group_size(self._replicas, self._bytes(problem, record))

    def _at_once(self, problem: Problem, record: Record) -> float:
        """Return how many replicas one memory holds at a time."""
        return 1 if self._exact else self._group(problem, record) / memories()

    def _working_bytes(self, problem: Problem, record: Record) -> float:
        return self._at_once(problem, record) * self._bytes(problem, record)

    @property
    def _exact(self) -> bool:
        """Whether nothing is random, so that one run has an error bar of 0."""
        return False

    def _for_own_draws(self) -> "Solver":
        """Return the solver for a training in which each replica draws its own examples."""
        return self

    @property
    def _samples(self) -> int:
        return getattr(self, "samples", 0)

    @property
    def _extrapolates(self) -> bool:
        return getattr(self, "extrapolate", False)

    @property
    def _equations(self) -> SaddlePoint:
        return getattr(self, "equations", SaddlePoint())

    def _network(self, network: Network) -> Network:
        """Return the network that this solver trains, given the user's."""
        return network

    def _column(self, problem: Problem, record: Record) -> str:
        """Return the column of the table of capabilities that applies."""
        return next(k.__name__ for k in type(self).__mro__ if k.__module__.startswith("dmft."))

    def _design(self, problem: Problem, record: Record, key: PRNGKeyArray) -> SamplingDesign:
        """Return what all replicas are drawn from."""
        return plain_design(problem, key)

    def _untimed(self, problem: Problem) -> tuple["Solver", Problem]:
        """Return both without what one replica's programs do not depend on, such as the steps."""
        return self, problem

    def _draw_cost(self, problem: Problem, record: Record) -> float:
        """Estimate the numbers that drawing one replica handles, to within a small factor."""
        return math.inf

    def _trains_as_it_draws(self, problem: Problem, record: Record) -> bool:
        """Whether `_model` does the main work itself."""
        return False

    def _narrower(self, problem: Problem) -> "Solver | None":
        """Return the solver whose answer shows this one's bias from finite width, if it has one."""
        return None

    def _enlarged(self, problem: Problem) -> "Solver | None":
        """Return the solver to try after this one has run out of rank."""
        return None

    def _advice(self, problem: Problem, record: Record) -> str:
        """Say what to change when the working memory does not fit."""
        return "Use fewer `samples` and more `replicas`, or fewer examples in each phase."

    def _first_order_only(self, network: Network, differenced: bool) -> dict[str, Setting]:
        """Return the settings whose second derivative may be wrong, and whether it is."""
        if not differenced:
            return {}
        # At 0, the differences through a kink have no step on one side, or on either.
        scales = {name: x for name, x in vars(network).items() if isinstance(x, jax.Array)}
        return {name: (value, value == 0) for name, value in scales.items()}


def plain_design(problem: Problem, key: PRNGKeyArray) -> SamplingDesign:
    return SamplingDesign(key if problem.start is None else problem.start.key)


def as_equations(equations: SaddlePoint | type[SaddlePoint]) -> SaddlePoint:
    instance = equations() if isinstance(equations, type) else equations
    if not isinstance(instance, SaddlePoint):
        raise TypeError(f"`equations` must be a dmft.SaddlePoint, not {type(instance).__name__}")
    return instance

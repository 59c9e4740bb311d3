"""A number read from a Solution, as a function of the settings that make its problem."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from ..problem._arrays import Scalar, real
from ..problem._networks import Network
from ..problem._tasks import Task
from ..problem._training import GradientFlow, Training
from ..results._estimate import Estimate
from ..results._solution import Solution
from ..solvers._derivatives import Derivative
from ..solvers._solve import solve
from ..solvers._solver import Solver
from ..solvers.causal._solver import Causal
from ..training._record import Record

Quantity = Callable[[Solution], ArrayLike | Estimate]
Setup = Callable[[Any], tuple[Network, Task | Sequence[Task], Training]]

# Gradients average over solves or over steps, so each solve needs few replicas.
_REPLICAS = 4


@dataclasses.dataclass(frozen=True)
class Objective:
    """It takes the settings' arrays; `fixed` is the rest of them, such as a Module's functions.

    Nothing here is jitted but the core of `solve`, so its checks run and its rank can grow.
    """

    quantity: Quantity
    problem: Setup
    fixed: PyTree
    solver: Solver
    record: Record
    derivative: Derivative | None

    def settings(self, arrays: PyTree) -> PyTree:
        return eqx.combine(arrays, self.fixed)

    def solution(self, arrays: PyTree, key: PRNGKeyArray) -> Solution:
        parts = self.problem(self.settings(arrays))
        if not isinstance(parts, tuple | list) or len(parts) != 3:
            raise TypeError("`problem(settings)` must return (network, tasks, training)")
        network, tasks, training = parts
        if isinstance(training, GradientFlow):
            training = dataclasses.replace(training, reverse_only=True)
        options: dict[str, Any] = dict(record=self.record, derivative=self.derivative)
        return solve(network, tasks, training, self.solver, key=key, progress=False, **options)

    def score(self, solution: Solution) -> Scalar:
        found = self.quantity(solution)
        value = jnp.asarray(found.value if isinstance(found, Estimate) else found, float)
        if value.ndim:
            raise ValueError(f"`objective` must return one number, not shape {value.shape}")
        return value

    def __call__(self, arrays: PyTree, key: PRNGKeyArray) -> Scalar:
        return self.score(self.solution(arrays, key))

    def with_gradient(self, arrays: PyTree, key: PRNGKeyArray) -> tuple[Scalar, PyTree]:
        value, gradient = jax.value_and_grad(self)(arrays, key)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((value, gradient))):
            raise FloatingPointError(
                "The solve succeeded, but the objective or its gradient is not finite. Look in "
                "`objective` and `problem` for a root, log or division at 0; or lower "
                "`learning_rate`, since chaotic training overflows its derivatives."
            )
        return value, gradient


def objective_of(
    quantity: Quantity,
    problem: Setup,
    settings: PyTree,
    solver: Solver | None,
    record: Record,
    derivative: Derivative | None,
) -> tuple[Objective, PyTree]:
    """The objective, and the arrays of `settings` at which to start."""
    for name, function in (("objective", quantity), ("problem", problem)):
        if not callable(function):
            raise TypeError(f"`{name}` must be a function, not {type(function).__name__}")

    def as_array(leaf: object) -> Any:
        number = isinstance(leaf, numbers.Real | np.ndarray) and not isinstance(leaf, bool)
        return real(leaf, "settings") if number else leaf

    arrays, fixed = eqx.partition(jax.tree.map(as_array, settings), eqx.is_inexact_array)
    if not jax.tree.leaves(arrays):
        raise ValueError("`settings` holds no real number to differentiate")
    solver = Causal(replicas=_REPLICAS) if solver is None else solver
    return Objective(quantity, problem, fixed, solver, record, derivative), arrays

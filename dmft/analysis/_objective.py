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

from .._arrays import Scalar, real
from ..networks._network import Network
from ..problem._checks import check
from ..problem._tasks import Task
from ..problem._training import GradientFlow, Training
from ..results._estimate import Estimate
from ..results._solution import Solution
from ..solvers._causal import Causal
from ..solvers._once import plan
from ..solvers._solve import solve
from ..solvers._solver import Solver
from ..solvers.derivatives._policy import Derivative, Differences, can_jump
from ..solvers.exact._solver import Exact
from ..training._record import Record

Quantity = Callable[[Solution], ArrayLike | Estimate]
Setup = Callable[[Any], tuple[Network, Task | Sequence[Task], Training]]

# Gradients average over solves or over steps, so each solve needs few replicas.
_REPLICAS = 4


@dataclasses.dataclass(frozen=True)
class Objective:
    """It takes the settings' arrays; `fixed` is the rest of them, such as a Module's functions.

    Nothing here is jitted but the core of `solve`, so its checks run and its rank can grow.
    `is_forward` says that the gradient is cheaper in forward mode.
    """

    quantity: Quantity
    problem: Setup
    fixed: PyTree
    solver: Solver
    record: Record
    derivative: Derivative | None
    is_forward: bool = False

    def settings(self, arrays: PyTree) -> PyTree:
        return eqx.combine(arrays, self.fixed)

    def parts(self, arrays: PyTree) -> tuple[Network, Task | Sequence[Task], Training]:
        parts = self.problem(self.settings(arrays))
        if not isinstance(parts, tuple | list) or len(parts) != 3:
            raise TypeError("`problem(settings)` must return (network, tasks, training)")
        return parts

    def solution(self, arrays: PyTree, key: PRNGKeyArray) -> Solution:
        network, tasks, training = self.parts(arrays)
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
        differentiate = jax.jacfwd if self.is_forward else jax.grad
        gradient, value = differentiate(lambda at: (self(at, key),) * 2, has_aux=True)(arrays)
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
    if solver._exact:
        parts = Objective(quantity, problem, fixed, solver, record, derivative).parts(arrays)
        solver = solver._for_own_draws() if plan(*parts, solver, record)[0].is_random else solver
    objective = Objective(quantity, problem, fixed, solver, record, derivative)
    return dataclasses.replace(objective, is_forward=_fans_out(objective, arrays)), arrays


def count_entries(tree: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def _fans_out(function: Objective, arrays: PyTree) -> bool:
    """Whether the solve is differenced in more entries than the settings have.

    So it is when one number makes a whole schedule: forward mode then takes two solves, where
    reverse mode would take two for each step.
    """
    if isinstance(function.solver, Exact) or not isinstance(
        function.derivative, Differences | None
    ):
        return False

    def probe(arrays: PyTree) -> tuple[None, bool]:
        parts = function.parts(arrays)
        check(*parts)
        moving = eqx.filter(parts, lambda leaf: isinstance(leaf, jax.core.Tracer))
        is_differenced = function.derivative or can_jump(parts[0], parts[2], function.solver)
        return None, bool(is_differenced) and count_entries(moving) > count_entries(arrays)

    return jax.jvp(probe, (arrays,), (arrays,), has_aux=True)[2]

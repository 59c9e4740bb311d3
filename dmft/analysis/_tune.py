"""Settings chosen by gradient descent on a function of the Solution."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from ..problem._arrays import Scalar, as_int
from ..problem._status import SolveError
from ..results._estimate import Estimate
from ..results._solution import Solution
from ..solvers._derivatives import Derivative
from ..solvers._sampling import as_key
from ..solvers._solver import Solver
from ..training._record import Record
from ._bounds import as_bounds
from ._objective import Objective, Quantity, Setup, objective_of

_MOST_RETREATS = 8


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What `dmft.tune` returns. Scores come from draws that the optimiser never saw.

    Attributes:
        settings, solution: the tuned settings, and their Solution on those draws.
        score, initial_score: the objective at the tuned and at the first settings.
        improvement: `initial_score` less `score`, paired on the same draws.
        history: the objective before each step, on that step's draws.
        path: the settings before each step, with a leading step axis.
        retreats: how often a step was halved because the solve at its end failed.
    """

    settings: PyTree
    solution: Solution
    score: Estimate
    initial_score: Estimate
    improvement: Estimate
    history: Float[Array, " step"]
    path: PyTree
    retreats: int

    def __str__(self) -> str:
        return (
            f"{self.initial_score} → {self.score} after {len(self.history)} steps: "
            f"lower by {self.improvement} on fresh draws"
        )


def tune(
    objective: Quantity,
    problem: Setup,
    settings: PyTree,
    *,
    bounds: PyTree = None,
    steps: int = 40,
    optimizer: optax.GradientTransformation | None = None,
    solver: Solver | None = None,
    record: Record = Record(per_phase=1),  # noqa: B008 (it is immutable)
    derivative: Derivative | None = None,
    final_replicas: int = 16,
    progress: bool = True,
    key: PRNGKeyArray | int | None = None,
) -> Tuning:
    """Minimise `objective(solve(*problem(settings)))`, starting from `settings`.

    Every step solves on new draws, so that the settings cannot fit the noise. It warns if the
    slope is still steep at the end.

    Args:
        objective, problem, settings, solver, record, derivative: as for `dmft.gradient`.
        bounds: "positive", (low, high) with None for an open end, or those arranged like the
            settings, such as a dict for some of them. A setting with one bound moves in its
            logarithm, and one with two in its logit.
        steps: how many steps the optimiser takes.
        optimizer: from optax. By default Adam, at a rate that falls from 0.2 to 0.
        final_replicas: for the scores on fresh draws.
        progress: whether to show a bar on standard error.
        key: a JAX key or an integer seed.

    Returns:
        The tuned settings, their score and the starting one on fresh draws, and the history.
    """
    import optax
    from rich.console import Console
    from rich.progress import Progress

    function, start = objective_of(objective, problem, settings, solver, record, derivative)
    steps, judge = as_int(steps, "steps"), _with_replicas(function, final_replicas)
    limits = jax.tree.unflatten(jax.tree.structure(start), as_bounds(bounds, start))
    free = jax.tree.map(lambda leaf, limit: limit.free(leaf), start, limits)

    def bounded(free: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf, limit: limit.bounded(leaf), free, limits)

    def descend(free: PyTree, key: PRNGKeyArray) -> tuple[Scalar, PyTree]:
        arrays, pull_back = jax.vjp(bounded, free)
        value, gradient = function.with_gradient(arrays, key)
        return value, pull_back(gradient)[0]

    def advance(free: PyTree, move: PyTree, attempt: Any) -> tuple[PyTree, Any, int]:
        """The longest of move, move / 2, … at whose end `attempt` succeeds."""
        for halvings in range(_MOST_RETREATS):
            try:
                trial = optax.tree.add_scale(free, 0.5**halvings, move)
                return trial, attempt(trial), halvings
            except (SolveError, FloatingPointError):
                continue
        return free, attempt(free), _MOST_RETREATS

    if optimizer is None:
        optimizer = optax.adam(optax.cosine_decay_schedule(0.2, steps), 0.7, 0.95, eps=1e-15)
    optimizer = optax.with_extra_args_support(optimizer)
    final_key, *keys = jax.random.split(as_key(key), steps + 1)
    state, (value, gradient) = optimizer.init(free), descend(free, keys[0])
    history, path, slopes, retreats = [], [], [], 0
    with Progress(console=Console(stderr=True), disable=not progress) as display:
        bar = display.add_task("Tuning", total=steps)
        for number, now in enumerate(keys):
            history.append(value)
            path.append(bounded(free))
            slopes.append(ravel_pytree(gradient)[0])
            move, state = optimizer.update(
                gradient,
                state,
                free,
                value=value,
                grad=gradient,
                value_fn=lambda free, now=now: function(bounded(free), now),
            )
            if number + 1 < steps:
                then = keys[number + 1]
                free, (value, gradient), back = advance(free, move, lambda f, k=then: descend(f, k))
            else:
                free, tuned, back = advance(
                    free, move, lambda f: judge.solution(bounded(f), final_key)
                )
            retreats += back
            display.update(bar, advance=1, description=f"Tuning: {float(value):.5g}")

    _warn_if_falling(jnp.stack(slopes))
    initial = judge.solution(start, final_key)
    return Tuning(
        settings=function.settings(bounded(free)),
        solution=tuned,
        score=tuned.estimate(function.score),
        initial_score=initial.estimate(function.score),
        improvement=initial.estimate(lambda a, b: function.score(a) - function.score(b), tuned),
        history=jnp.stack(history),
        path=jax.tree.map(lambda *values: jnp.stack(values), *path),
        retreats=retreats,
    )


def _warn_if_falling(slopes: Float[Array, "step setting"]) -> None:
    late = jnp.linalg.norm(slopes[-max(1, len(slopes) // 4) :].mean(axis=0))
    if late > jnp.linalg.norm(slopes, axis=1).max() / 2:
        warnings.warn(
            "The objective was still falling steeply when tuning ended: raise `steps`, or go on "
            "from the settings that it reached.",
            stacklevel=3,
        )


def _with_replicas(function: Objective, replicas: int) -> Objective:
    if function.solver._exact:
        return function
    replicas = as_int(replicas, "final_replicas", minimum=2)
    solver = dataclasses.replace(function.solver, replicas=replicas)  # type: ignore[call-arg]
    return dataclasses.replace(function, solver=solver)

"""Settings chosen by gradient descent on a function of the Solution."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from .._arrays import Scalar, as_int
from ..problem._status import SolveError
from ..results._estimate import Estimate
from ..results._solution import Solution
from ..solvers._solver import Solver
from ..solvers.derivatives._policy import DOZENS, Derivative, OnePass
from ..solvers.population._sampling import as_key
from ..training._record import Record
from ._bounds import as_bounds
from ._objective import Objective, Quantity, Setup, count_entries, objective_of

Result = TypeVar("Result")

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
        retreats: how often a step was halved because it did not lower the objective, or because
            the solve at its end failed.
        refused: how many steps were not taken at all, as no halving of them would do.
    """

    settings: PyTree
    solution: Solution
    score: Estimate
    initial_score: Estimate
    improvement: Estimate
    history: Float[Array, " step"]
    path: PyTree
    retreats: int
    refused: int = 0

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

    Every step solves on new draws, so that the settings cannot fit the noise. Each is verified on
    the true dynamics, and on other draws than gave its gradient: it is halved until it does not
    raise the objective, or else left out. It warns if the slope is still steep at the end.

    Args:
        objective, problem, settings, solver, record: as for `dmft.gradient`.
        derivative: as for `solve`. But by default, more than 32 settings get `Crossings` where it
            serves and `Smoothing` elsewhere, since a verified step needs only a rough direction.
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
    if derivative is None and count_entries(start) > DOZENS:
        function = dataclasses.replace(function, derivative=OnePass(), is_forward=False)
    steps, judge = as_int(steps, "steps"), _with_replicas(function, final_replicas)
    limits = jax.tree.unflatten(jax.tree.structure(start), as_bounds(bounds, start))
    free = jax.tree.map(lambda leaf, limit: limit.free(leaf), start, limits)

    def bounded(free: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf, limit: limit.bounded(leaf), free, limits)

    def descend(free: PyTree, key: PRNGKeyArray) -> tuple[Scalar, PyTree]:
        arrays, pull_back = jax.vjp(bounded, free)
        value, gradient = function.with_gradient(arrays, key)
        return value, pull_back(gradient)[0]

    def advance(
        free: PyTree, move: PyTree, key: PRNGKeyArray, finish: Callable[[PyTree], Result]
    ) -> tuple[PyTree, Result, int]:
        """Take the longest of move, move / 2, … that is no worse, and at whose end all succeeds."""
        here = function(bounded(free), key)
        for halvings in range(_MOST_RETREATS):
            trial = optax.tree.add_scale(free, 0.5**halvings, move)
            with contextlib.suppress(SolveError, FloatingPointError):
                if function(bounded(trial), key) <= here:
                    return trial, finish(trial), halvings
        return free, finish(free), _MOST_RETREATS

    if optimizer is None:
        optimizer = optax.adam(optax.cosine_decay_schedule(0.2, steps), 0.7, 0.95, eps=1e-15)
    optimizer = optax.with_extra_args_support(optimizer)
    final_key, *keys = jax.random.split(as_key(key), steps + 2)
    state, (value, gradient) = optimizer.init(free), descend(free, keys[0])
    history, path, slopes, retreats = [], [], [], []
    with Progress(console=Console(stderr=True), disable=not progress) as display:
        bar = display.add_task("Tuning", total=steps)
        for number, (now, then) in enumerate(itertools.pairwise(keys)):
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
                next_gradient = functools.partial(descend, key=then)
                free, (value, gradient), back = advance(free, move, then, next_gradient)
            else:
                free, tuned, back = advance(
                    free, move, then, lambda f: judge.solution(bounded(f), final_key)
                )
            retreats.append(back)
            display.update(bar, advance=1, description=f"Tuning: {float(value):.5g}")

    is_refused = np.array(retreats) == _MOST_RETREATS
    _warn_if_steep(jnp.stack(slopes), is_refused)
    initial = judge.solution(start, final_key)
    return Tuning(
        settings=function.settings(bounded(free)),
        solution=tuned,
        score=tuned.estimate(function.score),
        initial_score=initial.estimate(function.score),
        improvement=initial.estimate(lambda a, b: function.score(a) - function.score(b), tuned),
        history=jnp.stack(history),
        path=jax.tree.map(lambda *values: jnp.stack(values), *path),
        retreats=sum(retreats),
        refused=int(is_refused.sum()),
    )


def _warn_if_steep(
    slopes: Float[Array, "step setting"], is_refused: Bool[np.ndarray, " step"]
) -> None:
    late = slice(-max(1, len(slopes) // 4), None)
    if jnp.linalg.norm(slopes[late].mean(axis=0)) <= jnp.linalg.norm(slopes, axis=1).max() / 2:
        return
    if is_refused[late].mean() > 0.5:
        text = (
            "Tuning stalled: the gradient is steep, but steps along it do not lower the objective. "
            "Try `derivative=dmft.Differences()`, more `samples`, or `bounds` that keep the "
            "learning rate below the edge of stability."
        )
    else:
        text = (
            "The objective was still falling steeply when tuning ended: raise `steps`, or go on "
            "from the settings that it reached."
        )
    warnings.warn(text, stacklevel=3)


def _with_replicas(function: Objective, replicas: int) -> Objective:
    if function.solver._exact:
        return function
    replicas = as_int(replicas, "final_replicas", minimum=2)
    solver = dataclasses.replace(function.solver, replicas=replicas)  # type: ignore[call-arg]
    return dataclasses.replace(function, solver=solver)

"""Why training diverged, and what to do about it."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp

from .._arrays import Scalar, concrete_or_none, divide, frozen, root
from ..equations._lazy import initial_diagonal
from ..networks._mlp import StandardMLP
from ..networks._network import ScaledNetwork, Stack
from ..problem._problem import Problem
from ..problem._training import GradientDescent, Training
from ..results._solution import Solution
from ..rules._base import UpdateRule

_RUNAWAY_WEIGHT = 1e8


def advice_on(problem: Problem) -> str:
    """Say what to do about divergence, where the stable rate of plain descent is no guide."""
    if problem.methods:
        remedies = "; or ".join(f"{type(m).__name__}: {m._remedy()}" for m in problem.methods)
        return f"If it is stable without its methods, the cause is {remedies}."
    own_rate = isinstance(problem.optimizer, UpdateRule) or not isinstance(
        problem.network, ScaledNetwork
    )
    return "Lower the learning rate." * own_rate


def stable_rate(problem: Problem) -> Scalar:
    """Descent is stable below 2 / λ_max of the weighted NTK, and its trace bounds λ_max.

    To fit targets y, a rich network's kernel grows by about (γ y / √trace)^(2L / (L + 1)).
    """
    problem = frozen(problem)
    network = problem.network
    if not isinstance(network, Stack):
        return jnp.zeros(())
    base, x = network._base_width, problem.x[: problem.trained]
    x = x * (x.shape[1] / base) ** 0.5 if isinstance(network, StandardMLP) else x
    diagonal = base * initial_diagonal(network, x)
    trace = jnp.max(jnp.sum(problem.member_weights * diagonal[problem.members], axis=1))
    reach = divide(network.richness * jnp.max(jnp.abs(problem.y)), root(trace))
    growth = (1 + reach) ** (2 * network.depth / (network.depth + 1))
    hyperparameters, gain = problem.hyperparameters, jnp.ones(())
    if problem.scales is not None:
        gain = jnp.max(problem.scales) ** 2
    if problem.minibatches is not None:
        trace = jnp.max(problem.member_weights.sum(axis=1)) * jnp.max(diagonal)
    if hyperparameters.layer_rates is not None:
        gain *= jnp.max(hyperparameters.layer_rates)
    stiffness = gain * trace * growth
    for term in (hyperparameters.weight_decay, hyperparameters.pull):
        stiffness += 0 if term is None else jnp.max(term)
    return divide(jnp.array(0.5), stiffness)


def note_if_weights_ran_away(solution: Solution, training: Training) -> str | None:
    """A saturating activation can hide from the outputs that a method has blown up some weights."""
    largest = concrete_or_none(solution.stats.get("largest_weight", 0.0))
    if isinstance(training, GradientDescent) and largest is not None:
        size = float(largest.max())
        if size > _RUNAWAY_WEIGHT and concrete_or_none(solution.status.ok):
            causes = "; or ".join(f"{type(m).__name__}: {m._remedy()}" for m in training.method)
            return (
                f"Some weights have run away, to {size:.0e}, although the outputs stay finite. "
                f"The likely cause is {causes}."
            )
    return None


def with_cause(
    solution: Solution, training: Training, solve: Callable[[Training], Solution]
) -> Solution:
    """Return the diverged `solution`, with advice that names the method without which it is not."""
    if not isinstance(training, GradientDescent) or not training.method:
        return solution
    methods, status = training.method, solution.status
    subsets: list[tuple[int, ...]] = [(number,) for number in range(len(methods))]
    subsets += [tuple(range(len(methods)))] * (len(methods) > 1)
    for suspects in subsets:
        others = tuple(method for number, method in enumerate(methods) if number not in suspects)
        without = solve(dataclasses.replace(training, method=others)).status
        if without or without.phase > status.phase:
            names = " with ".join(type(methods[number]).__name__ for number in suspects)
            advice = (
                f"{names} is the cause, since training gets through that phase without it: "
                f"{methods[suspects[0]]._remedy()}."
            )
            break
    else:
        advice = "It diverges without its methods too: lower the learning rate."
    return dataclasses.replace(solution, status=dataclasses.replace(status, _advice=advice))

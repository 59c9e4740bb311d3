"""Which method, if any, made training diverge. The test is to train again without it."""

import dataclasses
from collections.abc import Callable

from ..problem._arrays import concrete_or_none
from ..problem._training import GradientDescent, Training
from ..results._solution import Solution

_RUNAWAY_WEIGHT = 1e8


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
    """Return the diverged `solution`, with advice that names the cause."""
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

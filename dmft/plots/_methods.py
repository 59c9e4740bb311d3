"""Figures that set several Solutions side by side. Bands and bars are 95% intervals."""

import itertools
from collections.abc import Callable, Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..analysis import _metrics
from ..results._estimate import Estimate
from ..results._solution import Solution
from ._style import bars, color, literal, panels, reach, styled


def _named(solutions: Solution | Mapping[str, Solution]) -> Mapping[str, Solution]:
    named = {"": solutions} if isinstance(solutions, Solution) else solutions
    if not (isinstance(named, Mapping) and named) or not all(
        isinstance(one, Solution) for one in named.values()
    ):
        raise TypeError('`solutions` must be a dict of Solutions, such as {"EWC": solution}')
    return named


def _score(named: Mapping[str, Solution], score: str | None) -> str:
    is_tested = all(one.test_accuracy is not None for one in named.values())
    return score or ("test_accuracy" if is_tested else "loss")


def _dots(
    axes: Axes,
    named: Mapping[str, Solution],
    metric: Callable[[Solution], Estimate],
    score: str = "",
) -> None:
    """`score` is given where the metric has that score's range."""
    for number, found in enumerate(map(metric, named.values())):
        value = np.array([float(found)])
        sides = bars(value, reach(found.stderr, found.replicas), score)
        axes.errorbar(value, [number], xerr=sides, fmt="o", color=color(number), capsize=3)
    axes.set_yticks(range(len(named)), [*map(literal, named)])
    axes.set(ylim=(len(named) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.grid(axis="y", color="0.92")


@styled
def methods(
    solutions: Mapping[str, Solution], *, score: str | None = None, title: str = ""
) -> Figure:
    """Compare ways of training by how well they learn a task, how much they forget, and the result.

    Args:
        solutions: one for each method, by its name.
        score: as for `analysis.forgetting`. By default test accuracy, or else the loss.
        title: the figure's title.

    Returns:
        A matplotlib Figure.
    """
    named = _named(solutions)
    score = _score(named, score)
    metrics = {
        "On a task just learned": _metrics.learning,
        "Forgetting": _metrics.forgetting,
        "Average at the end": _metrics.average,
    }
    figure, (row,) = panels(1, len(metrics), title, (3.6, 1.3 + 0.35 * len(named)))
    for axes, (name, metric) in zip(row, metrics.items(), strict=True):
        bounded = score * (metric is not _metrics.forgetting)
        _dots(axes, named, lambda one, metric=metric: metric(one, score), bounded)  # type: ignore[misc]
        axes.set_title(name, fontsize=10)
        axes.set(xlabel=f"{score.replace('_', ' ')} (bars: 95%)")
        axes.tick_params(labelleft=axes is row[0])
    return figure


@styled
def stability_gap(
    solutions: Solution | Mapping[str, Solution], *, score: str | None = None, title: str = ""
) -> Figure:
    """Draw the earlier tasks' score in the steps after a switch, and the depth of its dip.

    The curve is the change since the switch, as a mean over all pairs of a phase and an earlier
    task, at the steps that every such phase has recorded. Solve with `Record(after_switch=)`.

    Args:
        solutions: one Solution, or several by name.
        score: as for `methods`.
        title: the figure's title.

    Returns:
        A matplotlib Figure.
    """
    named = _named(solutions)
    score = _score(named, score)
    words = score.replace("_", " ")
    figure, ((course, depth),) = panels(1, 2, title)
    _dots(depth, named, lambda one: _metrics.stability_gap(one, score))
    depth.set(xlabel=f"worst dip in {words} (bars: 95%)")
    depth.set_title("The stability gap", fontsize=10)
    for number, (name, solution) in enumerate(named.items()):
        offsets, change = _since_switch(solution, score)
        half = reach(change.stderr, change.replicas)
        low, high = change.value - half, change.value + half
        course.fill_between(offsets, low, high, color=color(number), alpha=0.2, lw=0)
        course.plot(offsets, change.value, color=color(number), label=literal(name))
    course.axhline(0, color="0.7", lw=1, zorder=0)
    course.xaxis.set_major_locator(MaxNLocator(integer=True))
    course.set(xlabel="steps since the switch (bands: 95%)", ylabel=f"change in {words}")
    course.set_title("The earlier tasks", fontsize=10)
    if any(named):
        course.legend()
    return figure


def _since_switch(solution: Solution, score: str) -> tuple[np.ndarray, Estimate]:
    steps, ends = np.asarray(solution.steps), np.array(solution.phase_ends)
    is_earlier = np.asarray(_metrics.learned_before(solution.task_weights))[1:]  # at each switch
    recorded = [steps[a : b + 1] - steps[a] for a, b in itertools.pairwise(ends)]
    offsets = np.array(sorted(set.intersection(*map(set, recorded))))
    rows = np.searchsorted(steps, steps[ends[:-1], None] + offsets)
    sign = -1 if score.endswith("error") else 1

    def change(one: Solution) -> np.ndarray:
        values = sign * np.asarray(getattr(one, score.replace("error", "accuracy")))[rows]
        return np.einsum("sot,st->o", values - values[:, :1], is_earlier) / is_earlier.sum()

    return offsets, solution.estimate(change)

"""Figures of the low-dimensional theories."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .._arrays import Numbers
from ..networks._activations import Elementwise
from ..theories import unlearning
from ._style import color, literal, panels, reach, styled


def _canvas(axes: Axes | None, title: str) -> tuple[Any, Axes]:
    axes = axes or panels(1, 1, "")[1][0, 0]
    axes.set_title(literal(title))
    return axes.figure, axes


@styled
def beside(
    theory: Any,
    simulation: Any,
    quantity: str,
    *,
    labels: Sequence[str] = (),
    title: str = "",
    axes: Axes | None = None,
) -> Figure:
    """Draw a theory's result as lines, and its simulation as points with 95% bars.

    Args:
        theory: what a theory's function returned.
        simulation: what its `simulate` returned.
        quantity: the name of the field to draw.
        labels: one for each line.
        title: the figure's title.
        axes: matplotlib axes to draw on. By default a new figure's.

    Returns:
        A matplotlib Figure.
    """
    figure, axes = _canvas(axes, title)
    found = getattr(simulation, quantity)
    lines, points, halves = (
        np.reshape(values, (len(values), -1)).T
        for values in (
            getattr(theory, quantity),
            found.value,
            reach(found.stderr, found.replicas) + 0 * found.value,
        )
    )
    for number, (line, point, half) in enumerate(zip(lines, points, halves, strict=True)):
        label = literal(labels[number]) if labels else None
        axes.plot(theory.times, line, color=color(number), label=label)
        axes.errorbar(simulation.times, point, half, fmt="o", ms=3.5, color=color(number))
    axes.set(xlabel="time (points: real training, 95%)", ylabel=quantity)
    if labels:
        axes.legend()
    return figure


@styled
def phase_portrait(
    student: Numbers | str | Elementwise,
    teacher: Numbers | str | Elementwise,
    initial_scales: Sequence[float] = (1.0, 2.0, 4.0),
    *,
    title: str = "",
    axes: Axes | None = None,
) -> Figure:
    """Draw the flow of `theories.unlearning`, its critical manifold, and some trajectories.

    Args:
        student: the student's Hermite coefficients, or an activation.
        teacher: the teacher's, in the same forms.
        initial_scales: where the trajectories start.
        title: the figure's title.
        axes: matplotlib axes to draw on. By default a new figure's.

    Returns:
        A matplotlib Figure.
    """
    figure, axes = _canvas(axes, title)
    times, top = np.geomspace(1e-3, 1e3, 300), 1.6 * max(initial_scales)
    paths = [unlearning.trajectory(student, teacher, scale, times) for scale in initial_scales]
    side = -1 if paths[0].alignment[0] < 0 else 1
    r, a = np.sort(side * np.linspace(0.005, 1, 200)), np.linspace(0, top, 100)
    across, up = map(np.asarray, unlearning.velocity(student, teacher, *np.meshgrid(r, a)))
    axes.streamplot(r, a, across, up, color="0.8", linewidth=0.7, density=0.9)
    for number, path in enumerate(paths):
        axes.plot(path.alignment, path.scale, color=color(number), lw=2)
    axes.plot(
        r, unlearning.critical_manifold(student, teacher, r), "k--", lw=1, label="critical manifold"
    )
    axes.set(xlabel="alignment R", ylabel="scale a", xlim=sorted((0, side * 1.02)), ylim=(0, top))
    axes.legend(loc="upper right")
    return figure

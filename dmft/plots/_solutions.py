"""Figures of one Solution. Bands and bars are 95% intervals."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..results._solution import Solution
from ._style import color, literal, panels, reach, styled


def _need(value: Any, what: str, option: str) -> np.ndarray:
    if value is None:
        raise ValueError(f"{what} must be recorded to be drawn: solve with `Record({option})`")
    return value


def _band(solution: Solution, name: str) -> tuple[np.ndarray, np.ndarray]:
    values = np.asarray(getattr(solution, name))
    return values, reach(solution._stderr(name), solution.num_replicas) + 0 * values


@styled
def loss_curves(solution: Solution, *, title: str = "") -> Figure:
    """Draw each task's loss over time, and its test loss and accuracy.

    Args:
        solution: what `solve` returned.
        title: the figure's title.

    Returns:
        A matplotlib Figure.
    """
    shown = {"loss": "training loss"}
    if solution.test_loss is not None:
        shown |= {"test_loss": "test loss", "test_accuracy": "test accuracy"}
    figure, (row,) = panels(1, len(shown), title)
    times = np.asarray(solution.times)
    for axes, (name, label) in zip(row, shown.items(), strict=True):
        values, half = _band(solution, name)
        for task, own in enumerate(solution.task_names):
            low, high = values[:, task] - half[:, task], values[:, task] + half[:, task]
            axes.fill_between(times, low, high, color=color(task), alpha=0.25, lw=0)
            axes.plot(times, values[:, task], color=color(task), label=literal(own))
        for end in solution.phase_ends[:-1]:
            axes.axvline(times[end], color="0.7", lw=1, ls=":")
        axes.set(xlabel="time (bands: 95%)", ylabel=label, ylim=(0, None))
    row[0].legend()
    return figure


@styled
def accuracy_matrix(solution: Solution, *, title: str = "") -> Figure:
    """Draw each task's accuracy after each phase: on the test sets, if there are any.

    Args:
        solution: what `solve` returned.
        title: the figure's title.

    Returns:
        A matplotlib Figure.
    """
    name = "accuracy" if solution.test_accuracy is None else "test_accuracy"
    values, half = (100 * part[list(solution.phase_ends)] for part in _band(solution, name))
    phases, tasks = values.shape
    size = min(max(4.6, 0.95 * tasks + 2), 12), min(max(3.4, 0.5 * phases + 1.5), 12)
    figure, ((axes,),) = panels(1, 1, title, size)
    image = axes.imshow(values, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    for (phase, task), value in np.ndenumerate(values) if max(values.shape) <= 12 else ():
        text = f"{value:.1f}" + f" ± {half[phase, task]:.1f}" * (solution.num_replicas > 1)
        ink = "white" if value > 60 else "black"
        axes.text(task, phase, text, ha="center", va="center", color=ink, fontsize=9)
    axes.set_xticks(range(tasks), [*map(literal, solution.task_names)])
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(ylabel="after phase")
    figure.colorbar(image, label=f"{name.replace('_', ' ')} (%, ± 95%)")
    return figure


def _heat(axes: Axes, matrix: np.ndarray, limit: float, edges: Any) -> Any:
    image = axes.imshow(matrix, cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest")
    for edge in edges:
        axes.axhline(edge - 0.5, color="0.2", lw=0.6)
        axes.axvline(edge - 0.5, color="0.2", lw=0.6)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4, integer=True))
    return image


def _moments(solution: Solution) -> dict[int, str]:
    """The start, and the ends of up to three phases."""
    last = len(solution.phase_ends) - 1
    return {0: "start"} | {solution.phase_ends[p]: f"after phase {p}" for p in (0, last // 2, last)}


def _noise(solution: Solution, replicas: np.ndarray) -> str:
    if solution.num_replicas == 1:
        return ""
    stderr = np.sqrt(np.var(replicas, axis=0, ddof=1).mean() / len(replicas))
    return f" (± {reach(stderr, len(replicas)):.1g})"


@styled
def kernels(solution: Solution, *, layer: int = -1, title: str = "") -> Figure:
    """Draw Φ and G of one layer, and the NTK, between all examples. Lines part the tasks.

    Args:
        solution: what `solve` returned.
        layer: the hidden layer's number, from 0; by default the last.
        title: the figure's title.

    Returns:
        A matplotlib Figure.
    """
    _need(solution.feature_kernel, "Kernels", "kernels=True")
    moments, own = _moments(solution), solution.replicas
    found = {"Φ": own.feature_kernel[:, :, layer]}
    if own.gradient_kernel is not None:
        found["G"] = own.gradient_kernel[:, :, layer]
    if own.ntk is not None:
        found["NTK"] = own.ntk
    figure, grid = panels(len(found), len(moments), title, (3.1, 2.7))
    for row, (name, stack) in zip(grid, found.items(), strict=True):
        stack = np.asarray(stack)[:, list(moments)]
        stack = np.einsum("rticjc->rtij", stack) / stack.shape[-1] if stack.ndim == 6 else stack
        mean = stack.mean(axis=0)
        for axes, matrix, label in zip(row, mean, moments.values(), strict=True):
            image = _heat(
                axes, matrix, np.abs(mean).max() or 1, np.cumsum(solution.task_sizes)[:-1]
            )
            axes.set_title(f"{name}, {label}", fontsize=10)
        row[0].set(ylabel="example")
        figure.colorbar(image, ax=row, label=name + _noise(solution, stack))
    return figure


@styled
def two_time(solution: Solution, *, example: int = 0, title: str = "") -> Figure:
    """Draw one example's Φ and G in each layer between any two steps, and the responses A and B.

    Args:
        solution: what `solve` returned.
        example: its number, counted through all tasks.
        title: the figure's title.

    Returns:
        A matplotlib Figure.
    """
    _need(solution.two_time, "Two-time kernels", "two_time=True")
    found, e = solution.replicas.two_time, example
    stacks = {
        "Φ": found.feature_kernel[:, :, :, e, :, e],
        "G": found.gradient_kernel[:, :, :, e, 0, :, e, 0],
        "A": found.forward_response[:, :, :, e, :, e, 0],
        # The equal-time term would hide all the others.
        "B, off-diagonal": np.tril(found.backward_response[:, :, :, e, 0, :, e], -1),
    }
    stacks = {name: np.asarray(stack) for name, stack in stacks.items() if stack.size}
    figure, grid = panels(stacks["Φ"].shape[1], len(stacks), title, (3.5, 2.8))
    ends = np.asarray(solution.steps)[list(solution.phase_ends[:-1])]
    for column, (name, stack) in zip(grid.T, stacks.items(), strict=True):
        for layer, axes in enumerate(column):
            if layer >= stack.shape[1]:
                axes.set_axis_off()
                continue
            mean = stack[:, layer].mean(axis=0)
            image = _heat(axes, mean, np.abs(mean).max() or 1, ends)
            axes.set(xlabel="source step", ylabel="step")
            axes.set_title(f"Layer {layer + 1}: {name}", fontsize=10)
            figure.colorbar(image, label=_noise(solution, stack[:, layer]).strip(" ()"))
    return figure


@styled
def distributions(solution: Solution, *, layer: int = -1, task: int = 0, title: str = "") -> Figure:
    """Draw the densities of h and g over neurons, on one task's examples, as training goes on.

    Args:
        solution: what `solve` returned.
        layer: the hidden layer's number, from 0; by default the last.
        task: the task's number, from 0.
        title: the figure's title.

    Returns:
        A matplotlib Figure.
    """
    _need(solution.preactivations, "Samples", "samples=256")
    moments, own = _moments(solution), solution.replicas
    found = [samples for samples in (own.preactivations, own.gradients) if samples is not None]
    figure, (row,) = panels(1, len(found), title)
    for axes, name, samples in zip(row, "hg", found, strict=False):
        stack = np.asarray(samples)[:, list(moments), layer, solution.examples(task)]
        stack = stack.reshape(*stack.shape[:2], -1)
        limit = np.quantile(np.abs(stack), 0.999) or 1
        edges = np.linspace(-limit, limit, 42)
        centres, width = (edges[1:] + edges[:-1]) / 2, edges[1] - edges[0]
        for number, label in enumerate(moments.values()):
            each = np.array(
                [np.histogram(v, edges)[0] / (len(v) * width) for v in stack[:, number]]
            )
            mean, half = (
                each.mean(axis=0),
                reach(each.std(axis=0) / max(len(each) - 1, 1) ** 0.5, len(each)),
            )
            axes.fill_between(
                centres, mean - half, mean + half, color=color(number), alpha=0.25, lw=0
            )
            axes.plot(centres, np.where(mean > 0, mean, np.nan), color=color(number), label=label)
        axes.set(
            xlabel=f"{name} on {literal(solution.task_names[task])}", ylabel="density", yscale="log"
        )
    row[0].legend()
    return figure

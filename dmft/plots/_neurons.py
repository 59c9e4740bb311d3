"""Figures of what is inside a Solution's network: kernels, and distributions over neurons."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..results._solution import Solution
from ._style import MOST_LINES, color, literal, panels, reach, styled


def _need(value: Any, what: str, option: str) -> np.ndarray:
    if value is None:
        raise ValueError(f"{what} must be recorded to be drawn: solve with `Record({option})`")
    return value


def _heat(axes: Axes, matrix: np.ndarray, peers: np.ndarray, edges: Any) -> Any:
    """The colours span `peers`, and diverge from white only if those have both signs."""
    limit = np.nanmax(np.abs(peers)) or 1
    is_signed = np.nanmin(peers) < -0.01 * limit
    shades = dict(cmap="RdBu_r", vmin=-limit) if is_signed else dict(cmap="viridis", vmin=0)
    image = axes.imshow(matrix, vmax=limit, interpolation="nearest", **shades)  # type: ignore[arg-type]
    for edge in edges if len(edges) <= MOST_LINES else ():
        for line in (axes.axhline, axes.axvline):
            line(edge - 0.5, color="0.2" if is_signed else "white", lw=0.6)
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
    figure, grid = panels(len(found), len(moments), title, (3.2, 2.5))
    for row, (name, stack) in zip(grid, found.items(), strict=True):
        stack = np.asarray(stack)[:, list(moments)]
        stack = np.einsum("rticjc->rtij", stack) / stack.shape[-1] if stack.ndim == 6 else stack
        mean = stack.mean(axis=0)
        for axes, matrix, label in zip(row, mean, moments.values(), strict=True):
            image = _heat(axes, matrix, mean, np.cumsum(solution.task_sizes)[:-1])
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
            image = _heat(axes, mean, mean, ends)
            axes.set(xlabel="source step", ylabel="step")
            axes.set_title(f"Layer {layer}: {name}", fontsize=10)
            figure.colorbar(image, label=_noise(solution, stack[:, layer]).strip(" ()"))
    return figure


@styled
def distributions(solution: Solution, *, layer: int = -1, task: int = 0, title: str = "") -> Figure:
    """Draw the densities of h and g over neurons, on one task's examples, as training goes on.

    Values of exactly 0, such as g behind a closed ReLU, are counted beside the density.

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
    figure, grid = panels(len(found), len(moments), title, (3.1, 2.5))
    names = "preactivation h", "gradient g"
    for row, name, samples in zip(grid, names, found, strict=False):
        stack = np.asarray(samples)[:, list(moments), layer, solution.examples(task)]
        stack = np.moveaxis(stack, 1, 0).reshape(len(moments), -1)
        moving = stack[stack != 0]
        limit = np.quantile(np.abs(moving), 0.995) if moving.size else 1
        edges = np.linspace(-limit, limit, 41)
        densities = [np.histogram(v[v != 0], edges)[0] / (len(v) * limit / 20) for v in stack]
        for axes, values, density, label in zip(
            row, stack, densities, moments.values(), strict=True
        ):
            axes.stairs(density, edges, fill=True, color=color(0), alpha=0.6)
            axes.stairs(densities[0], edges, color="0.25", lw=1, label="at the start")
            zeros = np.mean(values == 0)
            axes.set_title(label + f" ({zeros:.0%} are 0)" * bool(zeros >= 0.005), fontsize=10)
            axes.set(xlabel=name, ylim=(0, 1.25 * np.max(densities) or 1))
        row[0].set(ylabel=f"density on {literal(solution.task_names[task])}")
    grid[0, -1].legend(loc="upper left", borderaxespad=0)
    return figure

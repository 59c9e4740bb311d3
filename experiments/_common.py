"""What the experiments share: their command line, their data and the look of their figures."""

import argparse
import functools
import pathlib
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas
from matplotlib.figure import Figure

import dmft

BLUE, ORANGE, GREEN, GREY = "#0072B2", "#D55E00", "#009E73", "0.45"


def arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--size",
        choices=("quick", "standard", "full"),
        default="standard",
        help="quick is a check on the bundled digits, and full is the paper's size, for a GPU",
    )
    parser.add_argument(
        "--reuse", action="store_true", help="keep the points that a table has already"
    )
    parser.add_argument(
        "--out", type=pathlib.Path, default=pathlib.Path(__file__).parent / "results"
    )
    found = parser.parse_args()
    found.quick = found.size == "quick"
    found.out = found.out if found.size == "standard" else found.out / found.size
    found.out.mkdir(parents=True, exist_ok=True)
    return found


@functools.cache
def images(quick: bool, *, normalize: bool = False) -> dmft.Task:
    return dmft.data.load("digits" if quick else "mnist", normalize=normalize)


def figure(panels: int, rows: int = 1) -> tuple[Figure, Any]:
    matplotlib.rcParams.update(
        {
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.titlelocation": "left",
            "legend.frameon": False,
        }
    )
    made = Figure(figsize=(4.4 * panels, 3.5 * rows), layout="constrained")
    return made, made.subplots(rows, panels)


def bars(estimates: Sequence[dmft.Estimate]) -> tuple[np.ndarray, np.ndarray]:
    """Values, and the half-widths of their 95% intervals."""
    values = np.array([float(estimate) for estimate in estimates])
    return values, np.array([estimate.interval()[1] for estimate in estimates]) - values


def write(options: argparse.Namespace, name: str, rows: Any) -> None:
    frame = pandas.DataFrame(rows).map(lambda cell: cell if isinstance(cell, str) else float(cell))
    frame.to_csv(options.out / f"{name}.csv", index=False, float_format="%.5g", lineterminator="\n")


def save(options: argparse.Namespace, name: str, made: Figure, rows: Any = None) -> None:
    made.savefig(options.out / f"{name}.png", dpi=90)
    if rows is not None:
        write(options, name, rows)
    print(f"Figure: {options.out / name}.png")

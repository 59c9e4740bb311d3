"""What the experiments share: their command line, their data and the look of their figures."""

import argparse
import csv
import pathlib
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

import dmft

BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "0.45"


def arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a small size, on the bundled digits")
    parser.add_argument(
        "--out", type=pathlib.Path, default=pathlib.Path(__file__).parent / "results"
    )
    found = parser.parse_args()
    found.out.mkdir(parents=True, exist_ok=True)
    found.prefix = "quick_" if found.quick else ""
    return found


def images(quick: bool, *, normalize: bool = False) -> dmft.Task:
    return dmft.data.load("digits" if quick else "mnist", normalize=normalize)


def figure(panels: int) -> tuple[Figure, Any]:
    matplotlib.rcParams.update(
        {
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.titlelocation": "left",
            "legend.frameon": False,
        }
    )
    made = Figure(figsize=(4.6 * panels, 3.7), layout="constrained")
    return made, made.subplots(1, panels)


def bars(estimates: Sequence[dmft.Estimate]) -> tuple[np.ndarray, np.ndarray]:
    """Values, and the half-widths of their 95% intervals."""
    values = np.array([float(estimate) for estimate in estimates])
    return values, np.array([estimate.interval()[1] for estimate in estimates]) - values


def save(options: argparse.Namespace, name: str, made: Figure, rows: list[dict[str, Any]]) -> None:
    path = options.out / f"{options.prefix}{name}.png"
    made.savefig(path, dpi=110)
    with path.with_suffix(".csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow({k: v if isinstance(v, str) else f"{v:.5g}" for k, v in row.items()})
    print(f"Figure and table: {path} and .csv")

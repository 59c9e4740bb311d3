"""Tables of measurements over a grid, which are written as they grow."""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import pandas
import xarray
from rich.progress import track

from ._common import write

Options = argparse.Namespace


def sized(options: Options, quick: Any, standard: Any, full: Any = None) -> Any:
    return dict(quick=quick, standard=standard, full=full or standard)[options.size]


def table(options: Options, name: str, point: Callable[..., dict], **axes: Any) -> xarray.Dataset:
    """`point` at every combination. The quick size keeps two values of each axis."""
    if options.quick:
        axes = {axis: [*values][:2] for axis, values in axes.items()}
    path, found = options.out / f"{name}.csv", {}
    if options.reuse and path.exists():
        found = {
            tuple(r[axis] for axis in axes): r for r in pandas.read_csv(path).to_dict("records")
        }
    grid = list(itertools.product(*axes.values()))
    for values in track([values for values in grid if values not in found], name):
        settings = dict(zip(axes, values, strict=True))
        found[values] = settings | point(**settings)
        write(options, name, [found[values] for values in grid if values in found])
    frame = pandas.read_csv(path).set_index([*axes])
    return frame[frame.index.isin(grid)].to_xarray()


def draws(options: Options, standard: int = 16) -> range:
    return range(sized(options, 2, standard, 32))

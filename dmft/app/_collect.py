"""A study's points as one Dataset."""

import json
import math
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray

from ..analysis import (
    average,
    backward_transfer,
    feature_evolution,
    forgetting,
    forgetting_rate,
    forward_transfer,
    learning,
    stability_gap,
)
from ..results._solution import Solution
from ._folder import Damaged, Folder
from ._manifest import FORMAT_VERSION, THIS_CODE
from ._notes import distinct
from ._study import Study

METRICS = {metric.__name__: metric for metric in (learning, average, forgetting, forgetting_rate)}
SCORES = [split + score for split in ("", "test_", "validation_") for score in ("loss", "accuracy")]
SCORED = ["success", "no_limit"]  # the statuses of points that have results
OTHER_VERSION = (
    "Another version of dmft solved these points. For this version's numbers, run the study with "
    "another --out."
)


def summary(solution: Solution) -> tuple[dict[str, tuple[tuple[str, ...], Any]], list[str]]:
    """A point's variables with their axes, and its notes.

    A metric that its phases or records do not allow is left out. One that its values leave
    undefined is NaN, and a note says why.
    """
    notes = [*solution.notes]
    found: dict[str, Any] = dict(
        times=(("record",), solution.times), step=(("record",), solution.steps)
    )
    scores = [score for score in SCORES if getattr(solution, score) is not None]
    for score in scores:
        for suffix, values in (
            ("", getattr(solution, score)),
            ("_stderr", solution._stderr(score)),
        ):
            if values is not None:
                found[score + suffix] = ("record", "task"), values
                found[f"{score}_matrix{suffix}"] = ("phase", "task"), solution._at(values, True)
    measures: dict[str, Any] = {
        f"{name}_{score}": (metric, score) for score in scores for name, metric in METRICS.items()
    }
    measures["feature_evolution"] = [feature_evolution]
    for metric in (backward_transfer, forward_transfer, stability_gap):
        measures |= {f"{metric.__name__}_{score}": (metric, score) for score in scores}
    for name in ("dead_units", "effective_rank"):
        for suffix, values in (("", getattr(solution, name)), ("_stderr", solution._stderr(name))):
            if values is not None:
                found[name + suffix] = ("record", "layer"), values
    for name, (metric, *which) in measures.items():
        try:
            estimate = metric(solution, *which)
        except ValueError as error:
            if metric is forgetting_rate and f"forgetting_{which[0]}" in found:
                found[name] = (), np.nan
                notes += [f"`{name}` is NaN. {error}"] if solution.status else []
            continue
        found[name] = (), estimate.value if solution.status else np.nan
        if estimate.stderr is not None:
            found[f"{name}_stderr"] = (), estimate.stderr if solution.status else np.nan
    return found | dict(replicas=((), solution.num_replicas)), notes


def _coordinate(values: list[Any]) -> list[Any]:
    numbers = [math.inf if value in ("inf", "infinite") else value for value in values]
    if all(isinstance(value, int | float) and not isinstance(value, bool) for value in numbers):
        return numbers
    return [value if isinstance(value, str) else json.dumps(value) for value in values]


def collect(
    study: Study, outcomes: Iterable[Solution | Damaged | None], remarks: tuple[str, ...] = ()
) -> xarray.Dataset:
    """`outcomes` has one entry for each point, and `remarks` are notes on all that are finished.

    Ragged axes are padded with NaN.
    """
    rows, status, messages, notes, names, classifies = [], [], [], [], set(), False
    for found in outcomes:
        if isinstance(found, Solution):
            row, own = summary(found)
            rows.append(row)
            notes.append("\n".join(distinct([*own, *remarks])))
            status.append(found.status.name)
            messages.append("" if found.status.name == "success" else found.status.message)
            names.add(found.task_names)
            classifies = classifies or found._has_classes
        else:
            rows.append({})
            notes.append("")
            status.append("pending" if found is None else "damaged")
            messages.append("" if found is None else f"{found.message} `dmft run` solves it again.")
    axes, grid = study.axes, tuple(map(len, study.sweep.values()))
    sizes: dict[str, int] = {}
    for dims, values in (variable for row in rows for variable in row.values()):
        sizes |= {d: max(sizes.get(d, 0), n) for d, n in zip(dims, np.shape(values), strict=True)}
    variables: dict[str, Any] = {
        "status": (axes, np.reshape(status, grid)),
        "message": (axes, np.reshape(messages, grid)),
        "notes": (axes, np.reshape(notes, grid)),
        "point": (axes, np.arange(len(rows)).reshape(grid)),
    }
    for name, dims in {name: dims for row in rows for name, (dims, _) in row.items()}.items():
        stack = np.full((len(rows), *(sizes[dim] for dim in dims)), np.nan)
        for number, row in enumerate(rows):
            if name in row:
                stack[number, ...][tuple(map(slice, np.shape(row[name][1])))] = row[name][1]
        # A swept setting may have taken the plain name.
        variables[name + "_used" * (name in axes)] = (
            (*axes, *dims),
            stack.reshape(grid + stack.shape[1:]),
        )
    coords: dict[str, Any] = {
        axis: (axis, _coordinate(values), {"setting": key})
        for axis, (key, values) in zip(axes, study.sweep.items(), strict=True)
    }
    longest = max(names, key=len, default=())
    if names and all(longest[: len(others)] == others for others in names):
        coords["task_name"] = "task", list(longest)
    attrs = dict(format="dmft.study", format_version=FORMAT_VERSION, name=study.name)
    attrs |= dict(classification=int(classifies))
    return xarray.Dataset(variables, coords, attrs | dict(settings=json.dumps(study.settings)))


def load(out: str | os.PathLike) -> xarray.Dataset:
    """Read the results that a study's folder holds so far.

    Args:
        out: the study's folder.

    Returns:
        An xarray Dataset with an axis for each swept setting.
    """
    folder = Folder(out)
    owner = folder.owner()
    remarks = (OTHER_VERSION,) * (owner.code != THIS_CODE)
    results = collect(owner.study, map(folder.outcome, range(len(owner.data))), remarks)
    folder.confirm(owner)
    return results


def solution(out: str | os.PathLike, point: int = 0) -> Solution:
    """Read one point of a study.

    Args:
        out: the study's folder.
        point: its number, which the Dataset's variable `point` gives.

    Returns:
        Its whole Solution.
    """
    folder = Folder(out)
    count = len(folder.owner().data)
    found = folder.solution(point) if 0 <= point < count else None
    if found is None:
        raise ValueError(f"{out} has no finished point {point}: its points are 0 to {count - 1}")
    return found

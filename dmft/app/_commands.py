"""The commands for studies. Each imports what it needs, so that `--help` is quick."""

import importlib.resources
import json as json_module
import pathlib
import re
import sys
from typing import Literal

import jax
import numpy as np

from ..results._files import write_atomically
from ..results._summary import printable
from ..solvers._budget import readable
from ._text import as_csv, as_json, show_results, show_table, strict

_STATES = {"Solution": "done", "Damaged": "damaged: to run"}


def init() -> None:
    """Print a commented study file: a small sweep that runs as it is."""
    sys.stdout.write((importlib.resources.files(__package__) / "template.toml").read_text("utf-8"))


def run(
    study: pathlib.Path,
    /,
    *,
    out: pathlib.Path | None = None,
    dry_run: bool = False,
    shard: str = "0/1",
) -> None:
    """Run a study. After an interruption, the same command resumes.

    Args:
        study: A study file; `dmft init` prints one.
        out: The folder for the results. By default the study's name with -results after it.
        dry_run: Check the study and show each point's size and memory, but solve nothing.
        shard: I/N runs the Ith of N shares, counted from 0, so that N jobs can fill one folder.
    """
    from . import _sweep
    from ._folder import Folder
    from ._study import read_study

    out = out or study.with_name(f"{study.stem}-results")
    share = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not share:
        raise ValueError(f"--shard must be I/N, such as 0/4, not {shard!r}")
    if not dry_run:
        show_results(_sweep.run(study, out, shard=(int(share[1]), int(share[2]))))
        print(printable(f"Results: {out}"))
        return
    parsed, folder = read_study(study), Folder(out)
    sizes = _sweep.sizes(parsed)
    folder.check(parsed, [size.data for size in sizes])
    rows = [
        [
            *point.values(),
            f"{size.examples:,}",
            size.phases,
            "flow" if size.steps is None else f"{size.steps:,}",
            readable(size.memory),
            _STATES.get(type(folder.outcome(number)).__name__, "to run"),
        ]
        for number, (point, size) in enumerate(zip(parsed.points, sizes, strict=True))
    ]
    header = [*parsed.axes, "examples", "phases", "steps", "memory", "state"]
    show_table(f"{parsed.name}: {len(rows)} points", header, rows)


def show(folder: pathlib.Path, /, *, json: bool = False, csv: bool = False) -> None:
    """Show a study's results so far.

    Args:
        folder: The --out of `dmft run`.
        json: Every metric and matrix, as JSON.
        csv: Every metric, as CSV.
    """
    from ._collect import load

    if json and csv:
        raise ValueError("Choose --json or --csv, not both")
    results = load(folder)
    if json or csv:
        sys.stdout.write(as_json(results) + "\n" if json else as_csv(results))
    else:
        show_results(results)


def plot(
    folder: pathlib.Path,
    /,
    *,
    out: pathlib.Path | None = None,
    point: int | None = None,
    format: Literal["png", "pdf", "svg"] = "png",
) -> None:
    """Draw every figure that a study's results allow, and write report.html, which holds them all.

    Args:
        folder: The --out of `dmft run`.
        out: Where to put the figures. By default in FOLDER/figures.
        point: The point whose curves and kernels to draw. By default the last that succeeded.
        format: Of the files.
    """
    from ..plots._style import encoded
    from ._collect import load
    from ._figures import figures_of
    from ._report import report

    results = load(folder)
    made, out = figures_of(results, folder, point), (out or folder / "figures").expanduser()
    out.mkdir(parents=True, exist_ok=True)
    for name, figure in made.items():
        write_atomically(out / f"{name}.{format}", encoded(figure, format, dpi=130))
        print(printable(str(out / f"{name}.{format}")))
    pictures = {name: encoded(figure, dpi=90) for name, figure in made.items()}
    write_atomically(out / "report.html", report(results, pictures).encode())
    print(printable(str(out / "report.html")))


def tune(study: pathlib.Path, /, *, json: bool = False) -> None:
    """Optimise the settings in a study's [tune] table, by gradient.

    Args:
        study: A study file.
        json: Print the result as JSON, with the history.
    """
    from ._tuning import tune as tune_study

    found = tune_study(study)
    if json:
        parts = ("settings", "score", "initial_score", "improvement", "history", "path")
        plain = jax.tree.map(
            lambda x: np.asarray(x).tolist(), {p: getattr(found, p) for p in parts}
        )
        for name in parts[1:4]:
            plain[name] = dict(value=plain[name].value, stderr=plain[name].stderr)
        print(json_module.dumps(strict(plain), indent=1))
        return
    rows = [
        [name, *(np.array2string(np.asarray(v), precision=4) for v in (found.path[name][0], value))]
        for name, value in found.settings.items()
    ]
    show_table("Tuned settings", ["setting", "start", "tuned"], rows)
    print(f"Objective: {found}")

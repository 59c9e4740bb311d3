"""Running a study, one point at a time, so that an interruption loses about a minute."""

import dataclasses
import os
from collections.abc import Iterator

import xarray
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from ..results._files import write
from ..results._solution import Solution
from ..results._summary import printable
from ..solvers._segments import Monitor
from ..solvers._solve import plan, solve_under
from ._build import fingerprint
from ._collect import collect
from ._folder import Damaged, Folder
from ._study import Source, Study, read_study


@dataclasses.dataclass(frozen=True)
class Size:
    """One point's problem. `memory` is an estimate in bytes."""

    examples: int
    phases: int
    steps: int | None
    memory: float
    data: str


def sizes(study: Study) -> list[Size]:
    """Check every point, before any of them runs."""
    build, found, last = study.builder(), [], (None, "")
    for point in study.points:
        try:
            job = build(study.at(point))
            shapes, marks, memory = plan(
                job.network, job.tasks, job.training, job.solver, job.record
            )
        except (ValueError, MemoryError) as error:
            raise type(error)(f"{error} (at {label(point)})" if point else error) from None
        last = last if last[0] is job.tasks else (job.tasks, fingerprint(job.tasks))  # type: ignore[assignment]
        steps = None if marks.flow else int(marks.steps[-1])
        found.append(Size(len(shapes.x), shapes.num_phases, steps, memory, last[1]))
    return found


def label(point: dict) -> str:
    return ", ".join(f"{key.split('.')[1]} = {value}" for key, value in point.items()) or "one run"


def run(
    study: Source,
    out: str | os.PathLike | None = None,
    *,
    shard: tuple[int, int] = (0, 1),
    progress: bool = True,
) -> xarray.Dataset:
    """Solve every point of a study.

    A point that fails is marked in `status`, and the rest go on.

    Args:
        study: a study file, or a dict with the same tables.
        out: a folder that keeps each point as it finishes. The same call then resumes.
        shard: (i, n) solves only the points whose number leaves i when divided by n, so that n
            processes can share one folder.
        progress: whether to report on standard error.

    Returns:
        An xarray Dataset with an axis for each swept setting.
    """
    parsed = read_study(study)
    if not 0 <= shard[0] < shard[1]:
        raise ValueError(f"A shard I/N needs 0 ≤ I < N, not {shard[0]}/{shard[1]}")
    data, folder = [size.data for size in sizes(parsed)], None if out is None else Folder(out)
    if folder is not None:
        folder.claim(parsed, data)
    console = Console(stderr=True, quiet=not progress, markup=False, emoji=False, highlight=False)
    solved = _solve_points(parsed, folder, range(shard[0], len(data), shard[1]), console)
    if folder is None:
        kept = dict(solved)
        return collect(parsed, map(kept.get, range(len(data))))
    for number, solution in solved:
        solution.save(folder.point(number))
        folder.tidy(number)
    results = collect(parsed, map(folder.outcome, range(len(data))))
    if not results["status"].isin(["pending", "damaged"]).any():
        write(results, folder.results)
    return results


def _is_done(folder: Folder | None, number: int, console: Console) -> bool:
    found = None if folder is None else folder.outcome(number)
    if isinstance(found, Damaged):
        console.print(printable(f"Solving point {number} again: {found.message}"))
    return isinstance(found, Solution)


def _solve_points(
    study: Study, folder: Folder | None, numbers: range, console: Console
) -> Iterator[tuple[int, Solution]]:
    left = [number for number in numbers if not _is_done(folder, number, console)]
    if len(left) < len(numbers):
        console.print(f"Resuming: {len(numbers) - len(left)} of {len(numbers)} points are done.")
    build, points = study.builder(), study.points
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    clocks = TimeElapsedColumn(), TimeRemainingColumn()
    with Progress(
        *columns, *clocks, console=console, transient=True, speed_estimate_period=1e9
    ) as bar:
        task = bar.add_task("", total=len(left))
        for done, number in enumerate(left, 1):
            name = printable(label(points[number]))
            bar.update(task, description=name)
            job = build(study.at(points[number]))
            problem = job.network, job.tasks, job.training, job.solver
            monitor = Monitor(
                not console.quiet, None if folder is None else folder.snapshots(number)
            )
            solution = solve_under(monitor, *problem, job.record, job.seed, throw=False)
            yield number, solution
            bar.advance(task)
            if not solution.status:
                console.print(f"{name}: {solution.status.message}")
            if not console.is_terminal:
                seconds = bar.tasks[0].time_remaining
                ahead = f", about {seconds:.0f} s left" if seconds else ""
                console.print(f"[{done}/{len(left)}] {name}{ahead}", soft_wrap=True)

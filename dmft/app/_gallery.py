"""A study's figures and report as files, which replace only that study's own."""

import contextlib
import hashlib
import json
import pathlib

import filelock

from ..plots._style import encoded
from ..results._files import write_atomically
from ._collect import load
from ._figures import figures_of
from ._folder import Folder
from ._report import report, settings_of

_MARK = "dmft study "


def save_figures(
    folder: pathlib.Path, out: pathlib.Path, point: int | None, format: str
) -> list[pathlib.Path]:
    results, owner = load(folder), Folder(folder).owner()
    identity = json.dumps([owner.study.settings, owner.study.sweep, owner.data])
    mark = _MARK + hashlib.sha256(identity.encode()).hexdigest()[:16]
    made, page = figures_of(results, folder, point), out / "report.html"
    files = {out / f"{name}.{format}": encoded(f, format, 130, mark) for name, f in made.items()}
    pictures = {name: encoded(figure, dpi=90) for name, figure in made.items()}
    files[page] = report(results, pictures, mark).encode()
    out.mkdir(parents=True, exist_ok=True)
    lock = out / ".dmft.lock"
    try:
        with filelock.FileLock(lock):
            # Files from before the marks are known by their report.
            text = page.read_text("utf-8", "replace") if page.is_file() else ""
            if _MARK in text or settings_of(results) not in text:
                _refuse_others([*files], mark)
            for path, data in files.items():
                write_atomically(path, data)
    finally:
        with contextlib.suppress(OSError):  # from now on the marks keep other studies out
            lock.unlink()
    return [*files]


def _refuse_others(paths: list[pathlib.Path], mark: str) -> None:
    others = [path for path in paths if path.exists() and mark.encode() not in path.read_bytes()]
    if others:
        raise ValueError(
            f"{paths[0].parent} holds {', '.join(path.name for path in others)}, which this study "
            "did not draw, so nothing is written. Remove those files, or choose another --out."
        )

"""Where the named data sets live, and how they get there."""

import os
import pathlib
from collections.abc import Sequence


def data_folder() -> pathlib.Path:
    import pooch

    return pathlib.Path(os.environ.get("DMFT_DATA") or pooch.os_cache("dmft")).expanduser()


def fetch(folder: str, name: str, sha256: str, mirrors: Sequence[str]) -> pathlib.Path:
    """The file's path, after a checked download if it is missing.

    A file that is already there is trusted to its reader: gzip it again and its hash changes.
    """
    import pooch

    path = data_folder() / folder / name
    for candidate in (path, path.with_suffix("")):
        if candidate.is_file():
            return candidate
    failures = []
    for mirror in mirrors:
        try:
            download = pooch.HTTPDownloader(progressbar=_Bar(name), timeout=30)
            pooch.retrieve(mirror + name, f"sha256:{sha256}", name, path.parent, None, download)
            return path
        except (OSError, ValueError) as error:
            failures.append(f"{mirror + name} ({type(error).__name__})")
    raise FileNotFoundError(
        f"{name} is missing, and could not be downloaded from {' or '.join(failures)}. "
        f"Put it at {path}, or set DMFT_DATA to a folder that holds {folder}/{name}."
    )


class _Bar:
    """The progress bar that pooch expects, drawn by rich."""

    def __init__(self, name: str):
        self.name, self.total, self.done = name, 0, 0

    def update(self, size: int) -> None:
        from rich.console import Console

        console, self.done = Console(stderr=True), self.done + size
        if console.is_terminal and self.total and self.done % (1 << 17) < size:
            share = min(self.done / self.total, 1)
            console.print(f"{self.name} {'━' * round(30 * share):<30} {share:.0%}", end="\r")

    def reset(self) -> None:
        self.done = 0

    def close(self) -> None:
        pass

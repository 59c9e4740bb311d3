"""The examples in files that are read together."""

import gzip
import pathlib
import zlib
from collections.abc import Sequence

import numpy as np

from ._columns import check_present, decimal_marks, holds_words, is_category, is_identifier, numbers
from ._examples import Examples, Request
from ._headers import folded
from ._numbers import is_number
from ._numpy_files import read_arrays
from ._tables import Table, decode, read_table


def read_examples(paths: Sequence[pathlib.Path], request: Request) -> list[Examples]:
    files = [_open(path, request) for path in paths]
    tables = [(file.table, file.numeric) for file in files if isinstance(file, _Roles)]
    marks = iter([request.decimal] * len(tables) if request.decimal else decimal_marks(tables))
    return [file.examples(next(marks)) if isinstance(file, _Roles) else file for file in files]


def _open(path: pathlib.Path, request: Request) -> "Examples | _Roles":
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error})") from None
    if data.startswith(b"\xd0\xcf\x11\xe0") or b"[Content_Types].xml" in data[:4096] + data[-4096:]:
        raise ValueError(f"{path} is a workbook: save the sheet as CSV")
    if data.startswith((b"PK", b"\x93NUMPY")) and (b"\0" in data[:64] or path.suffix == ".npz"):
        return read_arrays(path, data, request)
    if path.suffix.lower() in (".npy", ".npz", ".pkl", ".pickle", ".pt"):
        raise ValueError(f"{path} is not a whole .npy or .npz file, and a pickle is never loaded")
    text = decode(path, data, request.encoding)
    if "\0" in text:
        line = text[: text.index("\0")].count("\n") + 1
        raise ValueError(f"{path}: row {line} holds a NUL character, so the file is not text")
    wanted = [name for name in (*request.targets, request.task) if isinstance(name, str)]
    return _Roles(read_table(path, text, wanted, request.delimiter, request.header), request)


class _Roles:
    """Which columns of a table are the inputs, the targets and the task."""

    def __init__(self, table: Table, request: Request):
        self.table = table
        self.targets = [_find(table, name) for name in request.targets]
        self.categories = [_find(table, name) for name in request.categories]
        self.task = [] if request.task is None else [_find(table, request.task)]
        taken = self.targets + self.task + self.categories
        if request.features is None:
            others = [n for n in range(len(table.names)) if n not in taken]
            self.features = [n for n in others if not is_identifier(table, n)]
        else:
            chosen = [_find(table, name) for name in request.features]
            self.features = [n for n in chosen if n not in self.categories]
        if not self.features + self.categories:
            raise ValueError(f"{table.path} has no columns left for the inputs")
        for column in taken:
            check_present(table, column, request.classes or ())
        worded = [n for n in self.features if is_category(table.columns[n])]
        if worded:
            names = [table.names[n] or n for n in sorted(self.categories + worded)]
            why = (
                f"holds {table.columns[worded[0]][0]!r}, which is not a number. For one input per "
                f"word, pass `categories={names}`; or list the other inputs in `features=`"
            )
            raise table.complaint(0, worded[0], why)
        cells = table.columns[self.targets[0]]
        labels = request.classes is not None and not all(map(is_number, cells))
        self.words = len(self.targets) == 1 and (labels or holds_words(cells))
        self.numeric = self.features + self.targets * (not self.words)

    def examples(self, mark: str) -> Examples:
        table, inputs = self.table, len(self.features)
        values = numbers(table, self.numeric, mark)
        return Examples(
            table.path,
            values[:, :inputs],
            [table.columns[n] for n in self.categories],
            np.array(table.columns[self.targets[0]]) if self.words else values[:, inputs:],
            table.columns[self.task[0]] if self.task else None,
            [folded(table.names[n]) for n in self.features] if any(table.names) else None,
            table.lines,
        )


def _find(table: Table, name: str | int) -> int:
    found = table.find(name)
    if isinstance(name, int) and str(name) in table.names and table.names[found] != str(name):
        raise ValueError(
            f"{table.path}: column number {name} is not the one named '{name}'. "
            f"Give it by name: '{name}' or {table.names[found]!r}."
        )
    return found

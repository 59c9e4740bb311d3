"""A user's own files as tasks."""

import os
import pathlib
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..problem._tasks import Task
from ._sources import Column, Examples, Request, read_examples
from ._tables import folded

Path = str | os.PathLike


def read(
    path: Path | Sequence[Path],
    target: Column | Sequence[Column],
    *,
    task: Column | None = None,
    features: Column | Sequence[Column] | None = None,
    classes: int | Sequence[Hashable] | None = None,
    test: Path | Sequence[Path] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Any:
    """A .csv, .tsv, .npz or .npy file as a Task; with `task` or several files, a list of them.

    The delimiter, the decimal mark and the encoding are found from the file. A title, empty rows
    and a saved index are passed over. What stays ambiguous is an error that names its cell.

    Args:
        path: a file, or one for each task. Files that are read together share their classes.
        target: a column's name, in any letter case, or its number; or several. In a .npz, an
            array's name. Numbers become targets, and words become labels.
        task: a column whose values split the rows into tasks, in the order that they appear.
        features: the inputs' columns. By default all the others.
        classes: makes the target labels: how many classes, or their names in the outputs' order.
        test: held-out examples, in files laid out like `path`.
        decimal: "." or ",", where the file does not show which.
        encoding: where it is none of UTF-8, UTF-16 and Windows-1252.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"`decimal` must be '.' or ',', not {decimal!r}")
    chosen = None if features is None else _several(features)
    request = Request(_several(target), chosen, task, classes is not None, decimal, encoding)
    if not request.targets or not all(isinstance(name, str | int) for name in request.targets):
        raise ValueError(f"`target` must be a column's name or number, or several, not {target!r}")
    paths, held = _several(path), () if test is None else _several(test)
    if not paths or len(held) not in (0, len(paths)):
        raise ValueError(
            f"Give at least one `path`, and a `test` file for each or none, not {test}"
        )
    files = [read_examples(pathlib.Path(one).expanduser(), request) for one in (*paths, *held)]
    for other in files[1:]:
        _align(other, files[0])
    classes = _vocabulary(files, classes)

    def build(file: Examples, owner: str, **extra: Any) -> Task:
        rows = slice(None) if file.tasks is None else np.array(file.tasks) == owner
        x, y = file.x[rows], file.y[rows]
        if not len(x):
            raise ValueError(f"{file.path} has no rows of task {owner!r}")
        if classes is None:
            return Task(x, y, **extra)
        return Task(x, labels=y.ravel(), classes=classes, **extra)

    tasks, many = [], task is not None or not isinstance(path, str | os.PathLike)
    for number, file in enumerate(files[: len(paths)]):
        tested = files[len(paths) + number] if held else None
        if file.tasks is not None:
            _one_spelling([(f, f.tasks or []) for f in (file, tested) if f], "task")
        for stray in set((tested and tested.tasks) or ()) - set(file.tasks or ()):
            raise ValueError(f"{held[number]} has rows of task {stray!r}, and {file.path} has none")
        for name in dict.fromkeys(file.tasks or [file.path.stem]):
            test_set = None if tested is None else build(tested, name)
            tasks.append(build(file, name, test=test_set, name=name if many else None))
    return tasks if many else tasks[0]


def _several(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple | range) else (value,)


def _align(file: Examples, first: Examples) -> None:
    """Put a file's columns in the order of the first file's."""
    if file.names is None or first.names is None or file.names == first.names:
        return
    if sorted(file.names) != sorted(first.names) or len(set(first.names)) < len(first.names):
        apart = sorted(set(file.names) ^ set(first.names)) or "repeated names"
        raise ValueError(f"{file.path} and {first.path} differ in their columns: {apart}")
    file.x = file.x[:, [file.names.index(name) for name in first.names]]


def _one_spelling(columns: list[tuple[Examples, list[str]]], what: str) -> None:
    spellings: dict[str, str] = {}
    for file, words in columns:
        for line, word in zip(file.lines, words, strict=True):
            plain = folded(word).rstrip(".,;:")
            if spellings.setdefault(plain, word) != word:
                raise ValueError(
                    f"{file.path}: row {line}, the {what} column has {word!r}, and an earlier row "
                    f"has {spellings[plain]!r}: spell one name one way"
                )


def _vocabulary(files: list[Examples], classes: Any) -> Any:
    worded = [file for file in files if file.y.dtype.kind == "U"]
    if worded and len(worded) < len(files):
        other = next(file for file in files if file.y.dtype.kind != "U")
        raise ValueError(f"The target holds words in {worded[0].path}, and numbers in {other.path}")
    if classes is None:
        _one_spelling([(file, file.y.tolist()) for file in worded], "target")
        return sorted({word for file in worded for word in file.y.tolist()}) or None
    allowed = set(range(classes) if isinstance(classes, int) else classes)
    for file in files:
        if file.y.size != len(file.y):
            raise ValueError("`classes` needs a single `target` column")
        for line, label in zip(file.lines, file.y.ravel().tolist(), strict=True):
            if label not in allowed:
                raise ValueError(
                    f"{file.path}: row {line}, the target column has {label!r}, which is outside "
                    "`classes`"
                )
    return classes

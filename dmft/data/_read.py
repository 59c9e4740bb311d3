"""A user's own files as tasks."""

import decimal as decimals
import os
import pathlib
import re
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..problem._arrays import flag
from ..problem._labels import class_names, in_order
from ..problem._tasks import Task
from ._examples import Column, Examples, Request
from ._headers import folded
from ._sources import read_examples

Path = str | os.PathLike

_MOST_CATEGORIES = 10_000


def read(
    path: Path | Sequence[Path],
    target: Column | Sequence[Column],
    *,
    task: Column | None = None,
    features: Column | Sequence[Column] | None = None,
    categories: Column | Sequence[Column] = (),
    classes: int | Sequence[Hashable] | None = None,
    test: Path | Sequence[Path] | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
) -> Any:
    """Read a .csv, .tsv, .npz or .npy file of examples.

    The delimiter, the decimal mark and the encoding are found from the file. A title, empty rows
    and a column of identifiers are passed over. What stays ambiguous is an error that names its
    cell.

    Args:
        path: a file, or one for each task. Files that are read together share their classes,
            categories and decimal mark.
        target: a column's name, in any letter case, or its number; or several. In a .npz, an
            array's name. Numbers become targets, and words become labels.
        task: a column whose values split the rows into tasks, in the order that they appear.
        features: the inputs' columns. By default all the others.
        categories: columns of words or codes. Each becomes an input of 0 or 1 for every value that
            it has in training, in sorted order, after the other inputs.
        classes: makes the target labels: how many classes, or their names in the outputs' order.
        test: held-out examples, in files laid out like `path`.
        header: whether a first row that holds numbers names the columns, where that is unclear.
        decimal: "." or ",", where the files do not show which.
        delimiter: the character between cells, where it is not found rightly.
        encoding: where it is none of UTF-8, UTF-16 and Windows-1252.

    Returns:
        A Task; or with `task` or a list of files, a list of them.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"`decimal` must be '.' or ',', not {decimal!r}")
    if delimiter is not None and not (isinstance(delimiter, str) and len(delimiter) == 1):
        raise ValueError(f"`delimiter` must be one character, not {delimiter!r}")
    request = Request(
        _several(target),
        None if features is None else _several(features),
        _several(categories),
        task,
        None if classes is None else class_names(classes),
        decimal,
        delimiter,
        encoding,
        None if header is None else flag(header, "header"),
    )
    if not request.targets or not all(isinstance(name, str | int) for name in request.targets):
        raise ValueError(f"`target` must be a column's name or number, or several, not {target!r}")
    paths, held = _several(path), () if test is None else _several(test)
    if not paths or len(held) not in (0, len(paths)):
        raise ValueError(
            f"Give at least one `path`, and a `test` file for each or none, not {test}"
        )
    files = read_examples([pathlib.Path(one).expanduser() for one in (*paths, *held)], request)
    for other in files[1:]:
        _align(other, files[0])
    for number, name in enumerate(request.categories):
        _append_one_hot(files, len(paths), number, name)
    vocabulary = _vocabulary(files, request.classes)

    def build(file: Examples, owner: str, test: Task | None, name: str | None) -> Task:
        rows = slice(None) if file.tasks is None else np.array(file.tasks) == owner
        x, y = file.x[rows], file.y[rows]
        if not len(x):
            raise ValueError(f"{file.path} has no rows of task {owner!r}")
        if vocabulary is None:
            return Task(x, y, test=test, name=name)
        return Task(x, labels=y.ravel(), classes=vocabulary, test=test, name=name)

    tasks, many = [], task is not None or not isinstance(path, str | os.PathLike)
    for number, file in enumerate(files[: len(paths)]):
        tested = files[len(paths) + number] if held else None
        _one_spelling([(f, f.tasks) for f in (file, tested) if f and f.tasks], "task")
        for stray in set((tested and tested.tasks) or ()) - set(file.tasks or ()):
            raise ValueError(f"{held[number]} has rows of task {stray!r}, and {file.path} has none")
        for name in dict.fromkeys(file.tasks or [file.path.stem]):
            test_set = None if tested is None else build(tested, name, None, None)
            tasks.append(build(file, name, test_set, name if many else None))
    return tasks if many else tasks[0]


def _several(value: object) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple | range) else (value,)


def _align(file: Examples, first: Examples) -> None:
    """Put a file's columns in the order of the first file's."""
    if file.names is None or first.names is None or file.names == first.names:
        return
    if sorted(file.names) != sorted(first.names) or len(set(first.names)) < len(first.names):
        apart = sorted(set(file.names) ^ set(first.names)) or "repeated names"
        raise ValueError(
            f"{file.path} and {first.path} differ in their columns: {apart}. "
            "List those to use in `features=`."
        )
    file.x = file.x[:, [file.names.index(name) for name in first.names]]


def _append_one_hot(files: list[Examples], trained: int, number: int, name: Column) -> None:
    """Add a category's inputs to every file. The first `trained` files decide which there are."""
    _one_spelling([(file, file.categories[number]) for file in files], repr(name))
    words = in_order({word for file in files[:trained] for word in file.categories[number]})
    if len(words) > _MOST_CATEGORIES:
        raise ValueError(
            f"Column {name!r} has {len(words):,} values, and a category may have "
            f"{_MOST_CATEGORIES:,}: leave it out with `features=`"
        )
    for file in files:
        cells = file.categories[number]
        for word in sorted(set(cells) - set(words))[:1]:
            message = f"{file.path}: {name!r} is never {word!r} in training, so its inputs are 0"
            warnings.warn(message, stacklevel=3)
        file.x = np.hstack([file.x, np.array(cells)[:, None] == np.array(words)])


def _one_spelling(columns: list[tuple[Examples, list[str]]], what: str) -> None:
    """Make 1 and 1.0 one name, in place. Raise at other names that differ only in spelling."""
    spellings: dict[Hashable, str] = {}
    for file, words in columns:
        for row, word in enumerate(words):
            plain: Hashable = folded(word).rstrip(".,;:") or word
            whole = False
            if re.fullmatch(r"[+-]?[0-9]+([.,][0-9]*)?([eE][+-]?[0-9]{1,3})?", word):
                plain = number = decimals.Decimal(word.replace(",", "."))
                # 1.000 may be a thousand, and 1.10 may be the tenth session of the first day.
                whole = number == number.to_integral() and not re.search(r"[.,]000$", word)
            first = spellings.setdefault(plain, word)
            if first != word and not (whole and not re.search(r"[.,]000$", first)):
                raise ValueError(
                    f"{file.path}: row {file.lines[row]}, the {what} column has {word!r}, and an "
                    f"earlier row has {first!r}: spell one name one way"
                )
            words[row] = first


def _vocabulary(
    files: list[Examples], classes: Sequence[Hashable] | None
) -> Sequence[Hashable] | None:
    worded = [file for file in files if file.y.dtype.kind == "U"]
    if worded and len(worded) < len(files):
        other = next(file for file in files if file.y.dtype.kind != "U")
        raise ValueError(f"The target holds words in {worded[0].path}, and numbers in {other.path}")
    if classes is None:
        labels = [(file, file.y.tolist()) for file in worded]
        _one_spelling(labels, "target")
        for file, words in labels:
            file.y = np.array(words)
        return in_order({word for _, words in labels for word in words}) or None
    allowed = set(classes)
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

"""Which of a table's first rows names its columns, so that it never becomes an example."""

import pathlib
import statistics
from collections.abc import Sequence

import numpy as np

from .._arrays import unknown_name
from ..problem._axes import folded
from ._numbers import as_number, is_number

_TARGET_NAMES = {"label", "labels", "class", "target", "y", "category", "outcome", "type", "name"}


def filled(cells: list[str]) -> int:
    """The length of a row without its trailing empty cells."""
    return max((n + 1 for n, cell in enumerate(cells) if cell), default=0)


def find_header(
    path: pathlib.Path, rows: list[list[str]], wanted: Sequence[str], header: bool | None
) -> tuple[int, bool]:
    """The row with which the table begins, and whether that is a header."""
    start = _first_numbers(rows)
    if wanted:
        if header is False:
            raise ValueError("With `header=False`, give columns by number")
        return _naming(path, rows, wanted, start), True
    if start is None:
        raise ValueError(f"{path} has no numbers in its first rows")
    if header is False:
        return start, False
    if start and filled(rows[start - 1]) >= filled(rows[start]) - 1 > 0:
        return start - 1, True
    body = [row for row in rows[start + 1 :] if len(row) >= filled(rows[start])]
    return start, header or _is_numeric_header(path, rows[start], body)


def _first_numbers(rows: list[list[str]]) -> int | None:
    """The first row that holds a number, and is as long as most rows after it."""
    for number, cells in enumerate(rows):
        usual = statistics.median_high(map(filled, rows[number : number + 20]))
        if filled(cells) >= max(2, usual) and any(map(is_number, cells)):
            return number
    return None


def _missing(cells: list[str], wanted: Sequence[str]) -> list[str]:
    names = {folded(name) for cell in cells for name in (cell, cell.lstrip("# "))}
    return [name for name in wanted if folded(name) not in names]


def naming_rows(rows: list[list[str]], wanted: Sequence[str]) -> list[int]:
    return [n for n, cells in enumerate(rows) if filled(cells) >= 2 and not _missing(cells, wanted)]


def _naming(
    path: pathlib.Path, rows: list[list[str]], wanted: Sequence[str], start: int | None
) -> int:
    """The row that names the `wanted` columns. A title just above it may name them too."""
    naming = naming_rows(rows, wanted)
    for name in _missing(rows[start - 1], wanted) if start and not naming else ():
        raise unknown_name(f"column of {path}:", name, rows[(start or 0) - 1][:40])
    if not naming:
        raise ValueError(
            f"{path} has no header that names {' and '.join(map(repr, wanted))} in its first rows. "
            "Without a header, give columns by number."
        )
    found = naming[0]
    while found + 1 in naming and (
        filled(rows[found + 1]) > filled(rows[found]) or not any(map(is_number, rows[found + 1]))
    ):
        found += 1
    return found


def _is_numeric_header(path: pathlib.Path, first: list[str], body: list[list[str]]) -> bool:
    """Whether a first row with numbers in it names the columns, as 0,1,2 or 400,410,label do."""
    if not body:
        return False
    headings, values, odd_word = [], [], False
    for number, cell in enumerate(first[: filled(first)]):
        column = [row[number] for row in body]
        numeric = all(map(is_number, column))
        if not is_number(cell):
            named = numeric or folded(cell) in _TARGET_NAMES
            if named and cell not in column and (number == 0 or any(map(str.isalpha, cell))):
                return _sure_header(path, first, cell, numeric)
            odd_word |= cell not in column
        elif numeric:
            headings.append(as_number(cell))
            values.append([*map(as_number, column)])
    if len(headings) < 2:
        return False
    top, below = np.array(headings), np.array(values)
    counts = [cell for cell in first if cell] == [str(n) for n in range(sum(map(bool, first)))]
    # The last column may well hold integer labels.
    unlike = (top % 1 == 0).all() and (below[: max(1, len(first) - 1)] % 1 != 0).any(axis=1).all()
    if counts and (
        (unlike and not any("." in cell for cell in first)) or len(headings) < len(first)
    ):
        return True
    spacing, spread = np.diff(top), np.ptp(below, axis=1)
    ordered = (spacing > 0).all() or (spacing < 0).all()
    far = np.abs(top - np.median(below, axis=1)) > 5 * spread
    even = len(top) > 2 and np.allclose(spacing, spacing[0])
    outlying = far.all() and (len(body) > 2 or (len(body) > 1 and (even or odd_word)))
    if counts or (ordered and (outlying or (unlike and (even or odd_word)))):
        raise _unclear(path, first)
    return False


def _sure_header(path: pathlib.Path, first: list[str], word: str, above_numbers: bool) -> bool:
    """A word above numbers may also be a damaged cell, so numbers beside it must be in order."""
    spacing = np.diff([as_number(cell) for cell in first if is_number(cell)])
    ordered = (spacing > 0).all() or (spacing < 0).all()
    if folded(word) in _TARGET_NAMES - {"y"} or (ordered and (len(spacing) > 1 or not word)):
        return True
    if ordered and above_numbers and folded(word) in _TARGET_NAMES:
        return True
    raise _unclear(path, first)


def _unclear(path: pathlib.Path, first: list[str]) -> ValueError:
    return ValueError(
        f"{path}: the first row ({', '.join(first[:6])}) may be a header or an example: "
        "pass `header=True` or `header=False`"
    )

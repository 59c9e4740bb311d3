"""Numbers as people write them. One table has one decimal mark, and its cells must show which."""

import re
from collections.abc import Callable, Sequence

import numpy as np

_PLAIN = {
    mark: re.compile(rf"[+-]?([0-9]+{escaped}?[0-9]*|{escaped}[0-9]+)([eE][+-]?[0-9]+)?")
    for mark, escaped in ((".", r"\."), (",", ","))
}
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9][0-9]{{0,2}}([{other} '’][0-9]{{3}})+({escaped}[0-9]*)?")
    for mark, escaped, other in ((".", r"\.", ","), (",", ",", "."))
}
_TRUTHS = {"true": 1.0, "false": 0.0}
_SPELLINGS = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " "})

Complaint = Callable[[int, int, str], ValueError]


def value(cell: str, mark: str) -> float | None:
    """The number in `cell` under this decimal mark, if it is one."""
    cell = cell.translate(_SPELLINGS)
    if _PLAIN[mark].fullmatch(cell):
        return float(cell.replace(",", "."))
    if _GROUPED[mark].fullmatch(cell):
        return float(re.sub(f"[^0-9+{mark}-]", "", cell).replace(",", "."))
    return None


def is_number(cell: str) -> bool:
    return value(cell, ".") is not None or value(cell, ",") is not None


def parse(
    columns: Sequence[Sequence[str]], delimiter: str, decimal: str | None, complain: Complaint
) -> np.ndarray:
    """[row, column]. `complain(row, column, why)` makes the error for a cell."""
    mark = decimal or _decimal_mark(columns, delimiter, complain)
    numbers = np.empty((len(columns[0]), len(columns)))
    for column, cells in enumerate(columns):
        read = {cell: _TRUTHS.get(cell.lower(), value(cell, mark)) for cell in set(cells)}
        for row, cell in enumerate(cells):
            number = read[cell]
            if number is None or abs(number) > 3e38:
                why = "is empty" if not cell else f"holds {cell!r}, which is not a finite number"
                raise complain(row, column, why + f" with {mark!r} for decimals" * is_number(cell))
            numbers[row, column] = number
    return numbers


def _decimal_mark(columns: Sequence[Sequence[str]], delimiter: str, complain: Complaint) -> str:
    """A cell such as 1,234 reads both ways, so the others decide."""
    shown: dict[str, tuple[int, int]] = {}
    twofold: dict[str, tuple[int, int]] = {}
    grouping = beside_integers = False
    for column, cells in enumerate(columns):
        doubtful = integers = False
        for cell, row in {cell: row for row, cell in reversed(list(enumerate(cells)))}.items():
            point, comma = value(cell, "."), value(cell, ",")
            if (point is None) != (comma is None):
                mark = "," if point is None else "."
                shown.setdefault(mark, (row, column))
                grouping |= ("." if mark == "," else ",") in cell
            elif point != comma:
                twofold.setdefault("," if "," in cell else ".", (row, column))
                doubtful = True
            else:
                integers = True
        beside_integers |= doubtful and integers

    def unclear(place: tuple[int, int], why: str) -> ValueError:
        cell = columns[place[1]][place[0]]
        return complain(*place, f"holds {cell!r}, {why}: fix it, or pass `decimal=`")

    if len(shown) == 2:
        raise unclear(max(shown.values()), "but other cells have the other decimal mark")
    if shown:
        (mark,) = shown
        other = "." if mark == "," else ","
        if other in twofold and not grouping:
            raise unclear(twofold[other], "which may have decimals or thousands")
        return mark
    if not twofold or (set(twofold) == {"."} and (delimiter != ";" or not beside_integers)):
        return "."
    if set(twofold) == {","} and delimiter == ";" and not beside_integers:
        return ","
    raise unclear(min(twofold.values()), "which may have decimals or thousands")

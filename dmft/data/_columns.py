"""What a table's columns can be to a task: numbers, labels, or no input at all."""

import itertools
import re
import warnings
from collections.abc import Collection, Hashable, Sequence

import numpy as np
from jaxtyping import Float

from ._headers import folded
from ._numbers import Evidence, is_number, value
from ._tables import Table

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "<na>", "?", "-"}
_TRUTHS = {"true": 1.0, "false": 0.0}
_INDEX_NAMES = {"index", "idx", "id", "row", "#", "level_0", "no", "no.", "nr"}
_IDENTIFIER = re.compile(
    r"(.* )?(id|uid|uuid|mrn)|id .*|.+ (no|nr|#)"
    r"|(patient|subject|participant|sample|record|case|customer|serial|row)"
    r"( ?(id|no|nr|num|number|code))?"
)
_QUANTITY = re.compile(
    r"[-+−(]?\s*(?P<sign>(?:[A-Z]{0,2}[$€£¥₹]|USD|EUR|GBP|CHF)\s*)?"
    r"(?P<number>[-+−]?[.,]?\d[\d.,'’\s]*?)\s*(?P<unit>[%‰$€£¥₹)-]|[^\W\d][^\d]{0,7}|°\w?)?"
)


def is_identifier(table: Table, column: int) -> bool:
    """Whether a column only numbers or names the rows. If it merely may, this warns or raises."""
    name, cells = table.names[column], table.columns[column]
    plain = folded(name)
    unnamed = any(table.names) and re.fullmatch(r"(unnamed: ?\d+(\.\d+)?|\.\.\.\d+)?", plain)
    if unnamed and not any(cells):
        return True
    labels = all(re.fullmatch(r"\d+(\.0)?", cell) or not is_number(cell) for cell in cells)
    if labels and unnamed and column == 0:
        return True
    words = " ".join(re.findall(r"[^\W_]+|#", folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))))
    index = unnamed or plain in _INDEX_NAMES
    named = labels and (index or _IDENTIFIER.fullmatch(words))
    if named and len(set(cells)) == len(cells):
        if not unnamed:
            _warn(table, column, "is left out, since it only numbers the rows. To keep it")
        return True
    if unnamed or (index and labels):
        why = "may be an index or an input: remove it, or list the inputs in `features=`"
        raise table.complaint(0, column, why)
    counts = len(cells) >= 10 and all(map(str.isdecimal, cells))
    counts = counts and all(int(b) - int(a) == 1 for a, b in itertools.pairwise(cells))
    if counts or (named and all(map(is_number, cells))):
        _warn(table, column, "looks like an identifier, and is read as an input. To leave it out")
    return False


def _warn(table: Table, column: int, what: str) -> None:
    name = repr(table.names[column]) if table.names[column] else column + 1
    message = f"{table.path}: column {name} {what}, list the inputs in `features=`."
    warnings.warn(message, stacklevel=2)


def check_present(table: Table, column: int, allowed: Collection[Hashable] = ()) -> None:
    """Raise at a missing value. A dash is a label where there is a plus too, or if `allowed`."""
    cells = table.columns[column]
    signs = {"-"} if any(set(cell) == {"+"} for cell in set(cells)) else set()
    for row, cell in enumerate(cells):
        if folded(cell) in _MISSING - signs and cell not in allowed:
            raise table.complaint(row, column, f"holds {cell!r}, a missing value")


def holds_words(cells: list[str]) -> bool:
    """Whether most cells are neither numbers nor amounts such as 5.1%, $5.50 or 2.5 kg."""
    if 2 * sum(map(is_number, cells)) >= len(cells):
        return False
    amounts = [match for match in map(_QUANTITY.fullmatch, cells) if match]
    units = {match["unit"] for match in amounts} - {None}
    marked = any(match["sign"] for match in amounts) or bool(units & set("%‰$€£¥₹"))
    fractional = any(re.search(r"[.,]\d", match["number"]) for match in amounts)
    varied = len(units) == 1 and len(set(cells)) > max(2, len(cells) / 2)
    return 2 * len(amounts) <= len(cells) or not (marked or fractional or varied)


def is_category(cells: list[str]) -> bool:
    """Whether an input's cells are words, other than true and false."""
    return holds_words(cells) and not any(cell.lower() in _TRUTHS for cell in set(cells))


def decimal_marks(tables: Sequence[tuple[Table, list[int]]]) -> list[str]:
    """The decimal mark of these columns in each table. One that shows none follows the others."""
    evidence = [Evidence((n, table.columns[n]) for n in columns) for table, columns in tables]
    shown = {mark for found in evidence for mark in found.shown}
    grouped = any(found.grouped for found in evidence)
    beside_integers = any(found.beside_integers for found in evidence)
    doubtful = {mark for found in evidence for mark in found.doubtful}

    def mark_of(table: Table, found: Evidence) -> str:
        def unclear(place: tuple[int, int], why: str) -> ValueError:
            cell = table.columns[place[1]][place[0]]
            return table.complaint(*place, f"holds {cell!r}, {why}: fix it, or pass `decimal=`")

        if len(found.shown) == 2:
            raise unclear(max(found.shown.values()), "but other cells have the other decimal mark")
        marks, semicolons = set(found.shown) or shown, table.delimiter == ";"
        if len(marks) == 1 and (grouped or set(found.doubtful) <= marks):
            return marks.pop()
        if not found.doubtful:
            return "."
        if not marks and doubtful == {"."} and not (semicolons and beside_integers):
            return "."
        if not marks and doubtful == {","} and semicolons and not beside_integers:
            return ","
        places = [place for mark, place in found.doubtful.items() if {mark} != marks]
        raise unclear(min(places), "which may have decimals or thousands")

    return [mark_of(table, found) for (table, _), found in zip(tables, evidence, strict=True)]


def numbers(table: Table, columns: list[int], mark: str) -> Float[np.ndarray, "row column"]:
    found = np.empty((len(table.lines), len(columns)))
    for place, column in enumerate(columns):
        cells = table.columns[column]
        read = {cell: _TRUTHS.get(cell.lower(), value(cell, mark)) for cell in set(cells)}
        for row, cell in enumerate(cells):
            number = read[cell]
            if number is None or abs(number) > 3e38:
                raise table.complaint(row, column, _not_a_number(cell, mark))
            found[row, place] = number
    return found


def _not_a_number(cell: str, mark: str) -> str:
    why = f"holds {cell!r}, which is not a finite number"
    if is_number(cell):
        return f"{why} with {mark!r} for decimals"
    if _QUANTITY.fullmatch(cell):
        return (
            f"{why}: remove its unit. If it names a class, pass `classes=` for a target, or "
            "`categories=` for an input"
        )
    return why if cell else "is empty"

"""What a table's columns can be to a task: numbers, labels, or no input at all."""

import re
import warnings
from collections.abc import Collection, Hashable, Sequence

import numpy as np
from jaxtyping import Float

from ..problem._axes import folded
from ._numbers import is_number
from ._tables import Table

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "<na>", "?", "-"}
_TRUTHS = {"true": 1.0, "false": 0.0}
_THINGS = "patient|subject|participant|sample|record|case|customer|serial|row"
_IDENTIFIER = re.compile(
    rf"(.* )?(id|uid|uuid|mrn)|id .*|level 0|({_THINGS}) ?(id|no|nr|num|number|code|#)"
)
# These may also name a quantity: a refractive index, an atomic number.
_PERHAPS_IDENTIFIER = re.compile(rf"index|idx|(.* )?(no|nr|#)|{_THINGS}")
_QUANTITY = re.compile(
    r"[-+−(]?\s*(?P<sign>(?:[A-Z]{0,2}[$€£¥₹]|USD|EUR|GBP|CHF)\s*)?"
    r"(?P<number>[-+−]?[.,]?\d[\d.,'’\s]*?)\s*(?P<unit>[%‰$€£¥₹)-]|[^\W\d][^\d]{0,7}|°\w?)?"
)


def is_identifier(table: Table, column: int) -> bool:
    """Whether a column only numbers or names the rows. If it merely may, this raises."""
    name, cells, numbers = table.names[column], table.cells[:, column], table.values["."][:, column]
    unnamed = any(table.names) and re.fullmatch(r"(unnamed: ?\d+(\.\d+)?|\.{3}\d+)?", folded(name))
    labels = (~table.is_number(column) | ((numbers >= 0) & (np.floor(numbers) == numbers))).all()
    if unnamed and (not cells.any() or (labels and column == 0)):
        return True
    words = " ".join(re.findall(r"[^\W_]+|#", folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))))
    surely = labels and _IDENTIFIER.fullmatch(words)
    perhaps = labels and _PERHAPS_IDENTIFIER.fullmatch(words)
    counts = labels and len(cells) > 1 and (np.diff(np.sort(numbers)) == 1).all()
    worded = not table.is_number(column).any()
    gas = not surely and re.search(r"(?<![A-Za-z])NO(?![A-Za-z.])", name)  # nitric oxide
    if gas and not counts and not worded:
        return False
    if (surely or (perhaps and (worded or (counts and not gas)))) and len(set(cells)) == len(cells):
        _warn(table, column, "is left out, since it only numbers the rows. To keep it")
        return True
    if unnamed or ((surely or perhaps) and not worded):
        raise table.complaint(
            0,
            column,
            "may be an identifier or an input: list the inputs in `features=`, or name it in "
            "`categories=`",
        )
    if counts and len(cells) >= 10 and (np.diff(numbers) == 1).all():
        _warn(table, column, "counts the rows, and is read as an input. To leave it out")
    return False


def _warn(table: Table, column: int, what: str) -> None:
    name = repr(table.names[column]) if table.names[column] else column + 1
    message = f"{table.path}: column {name} {what}, list the inputs in `features=`."
    warnings.warn(message, stacklevel=2)


def first_missing(cells: Sequence[str], allowed: Collection[Hashable]) -> int | None:
    """The row of a missing value. A dash is a label where there is a plus too, or if `allowed`."""
    words = dict.fromkeys(cells)
    missing = _MISSING - ({"-"} if any(set(word) == {"+"} for word in words) else set())
    found = (word for word in words if folded(word) in missing and word not in allowed)
    return next(map(list(cells).index, found), None)


def holds_words(table: Table, column: int) -> bool:
    """Whether most cells are neither numbers nor amounts such as 5.1%, $5.50 or 2.5 kg."""
    cells = table.cells[:, column]
    if 2 * (table.is_number(column) | (cells == "")).sum() >= len(cells):
        return False
    amounts = [match for match in map(_QUANTITY.fullmatch, cells) if match]
    units = {match["unit"] for match in amounts} - {None}
    marked = any(match["sign"] for match in amounts) or bool(units & set("%‰$€£¥₹"))
    fractional = any(re.search(r"[.,]\d", match["number"]) for match in amounts)
    varied = len(units) == 1 and len(set(cells)) > max(2, len(cells) / 2)
    return 2 * len(amounts) <= len(cells) or not (marked or fractional or varied)


def is_category(table: Table, column: int) -> bool:
    """Whether an input's cells are words, other than true and false."""
    cells = table.cells[:, column]
    return holds_words(table, column) and not any(cell.lower() in _TRUTHS for cell in set(cells))


class _Evidence:
    """What some columns say of their decimal mark. 1.5 shows it, and 1.234 reads both ways.

    Attributes:
        shown: for each mark, the first (row, column) that can have no other.
        doubtful: for each mark, the first (row, column) where it may also group thousands.
        grouped: whether a cell such as 1.234,5 has both.
        beside_integers: whether a column holds both doubtful cells and plain integers.
    """

    def __init__(self, table: Table, columns: list[int]):
        def firsts(masks: list[np.ndarray]) -> dict[str, tuple[int, int]]:
            return {
                mark: (place[0], columns[place[1]])
                for mark, mask in zip(".,", masks, strict=True)
                if mask.any() and (place := divmod(int(mask.argmax()), len(columns)))
            }

        point, comma = (np.abs(table.values[mark][:, columns]) for mark in ".,")
        shows = [
            np.isnan(other) & ~np.isnan(own) for own, other in ((point, comma), (comma, point))
        ]
        doubts = [point < comma, comma < point]
        self.shown, self.doubtful = firsts(shows), firsts(doubts)
        cells = table.cells[:, columns][shows[0] | shows[1]]
        self.grouped = any("." in cell and "," in cell for cell in cells)
        self.beside_integers = ((doubts[0] | doubts[1]).any(0) & (point == comma).any(0)).any()


def decimal_marks(tables: Sequence[tuple[Table, list[int]]]) -> list[str]:
    """The decimal mark of these columns in each table. One that shows none follows the others."""
    evidence = [_Evidence(table, columns) for table, columns in tables]
    texts = [found for found, (table, _) in zip(evidence, tables, strict=True) if table.delimiter]
    shown = {mark for found in texts for mark in found.shown}
    doubtful = {mark for found in texts for mark in found.doubtful}
    grouped = any(found.grouped for found in texts)
    beside_integers = any(found.beside_integers for found in texts)

    def mark_of(table: Table, found: _Evidence) -> str:
        def unclear(place: tuple[int, int], why: str) -> ValueError:
            why = f"holds {table.cells[place]!r}, {why}: fix it, or pass `decimal=`"
            return table.complaint(*place, why)

        if table.delimiter is None:
            if place := found.shown.get(",") or found.doubtful.get(","):
                raise unclear(place, "which is text with a comma")
            return "."
        if len(found.shown) == 2:
            raise unclear(max(found.shown.values()), "but other cells have the other decimal mark")
        marks, semicolons = set(found.shown) or set(shown), table.delimiter == ";"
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
    found = table.values[mark][:, columns]
    words = np.isnan(found)
    found[words] = [_TRUTHS.get(cell.lower(), np.nan) for cell in table.cells[:, columns][words]]
    for row, place in np.argwhere(~(np.abs(found) < 3e38)):
        column = columns[place]
        raise table.complaint(row, column, _not_a_number(table.cells[row, column], mark))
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

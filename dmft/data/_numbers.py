"""Numbers as people write them, and the check that a table's decimal mark is beyond doubt."""

import re
from collections.abc import Iterable

_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(([0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+)([eE][+-]?[0-9]+)?"
        rf"|[1-9][0-9]{{0,2}}([{other} '’][0-9]{{3}})+([{mark}][0-9]*)?)"
    )
    for mark, other in (".,", ",.")
}
_SPELLINGS = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " "})


def value(cell: str, mark: str) -> float | None:
    """The number in `cell` under this decimal mark, if it is one."""
    cell = cell.translate(_SPELLINGS)
    if not _PATTERNS[mark].fullmatch(cell):
        return None
    return float(re.sub(f"[^0-9eE+{mark}-]", "", cell).replace(",", "."))


def is_number(cell: str) -> bool:
    return value(cell, ".") is not None or value(cell, ",") is not None


def as_number(cell: str) -> float:
    """The value of a cell that is a number, where its exact size does not matter."""
    return value(cell, ".") or value(cell, ",") or 0.0


class Evidence:
    """What cells say of their decimal mark. 1.5 shows it, and 1.234 reads both ways.

    Attributes:
        shown: for each mark, the first (row, column) that can have no other.
        doubtful: for each mark, the first (row, column) where it may also group thousands.
        grouped: whether a cell such as 1.234,5 has both.
        beside_integers: whether a column holds both doubtful cells and plain integers.
    """

    def __init__(self, columns: Iterable[tuple[int, list[str]]]):
        self.shown: dict[str, tuple[int, int]] = {}
        self.doubtful: dict[str, tuple[int, int]] = {}
        self.grouped = self.beside_integers = False
        for column, cells in columns:
            doubts = integers = False
            for cell, row in {cell: row for row, cell in [*enumerate(cells)][::-1]}.items():
                point, comma = value(cell, "."), value(cell, ",")
                if point == comma:
                    integers = True
                elif point is None or comma is None:
                    self.shown.setdefault("," if point is None else ".", (row, column))
                    self.grouped |= ("." if point is None else ",") in cell
                else:
                    self.doubtful.setdefault("," if "," in cell else ".", (row, column))
                    doubts = True
            self.beside_integers |= doubts and integers

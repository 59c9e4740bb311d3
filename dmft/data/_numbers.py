"""Numbers as people write them. pandas would take 1,2,3 for 123, so the forms are spelt out."""

import re

import numpy as np

MARKS = ".,"

_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(([0-9]+([{mark}][0-9]*)?|[{mark}][0-9]+)([eE][+-]?[0-9]+)?"
        rf"|[1-9][0-9]{{0,2}}([{other} '’][0-9]{{3}})+([{mark}][0-9]*)?)"
    )
    for mark, other in (".,", ",.")
}
_SPELLINGS = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " "})
_PLAIN = {".": str.maketrans("", "", ", '’"), ",": str.maketrans(",", ".", ". '’")}


def value(cell: str, mark: str) -> float:
    """The number in `cell` under this decimal mark, or NaN if it is none."""
    cell = cell if cell.isascii() else cell.translate(_SPELLINGS)
    return float(cell.translate(_PLAIN[mark])) if _PATTERNS[mark].fullmatch(cell) else np.nan


def as_number(cell: str) -> float:
    """The value of a cell under either mark, where its exact size does not matter."""
    return np.fmin(value(cell, "."), value(cell, ","))


def is_number(cell: str) -> bool:
    return not np.isnan(as_number(cell))

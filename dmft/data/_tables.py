"""A table's examples as cells, under the header that names the task's columns."""

import dataclasses
import pathlib
import unicodedata

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from .._arrays import unknown_name
from ..problem._axes import folded
from ._cells import Cells
from ._headers import filled
from ._numbers import MARKS, is_number, value


@dataclasses.dataclass
class Table:
    """Rows of text.

    Attributes:
        values: for each decimal mark, the cells' numbers, with NaN where there is none.
        lines: the rows' numbers in the file, for messages.
        lengths: how many cells each row has there, where that is not one for each name.
        delimiter: None where the file has typed cells.
    """

    path: pathlib.Path
    names: list[str]
    cells: Shaped[np.ndarray, "row column"]
    values: dict[str, Float[np.ndarray, "row column"]]
    lines: Int[np.ndarray, " row"]
    lengths: Int[np.ndarray, " row"]
    delimiter: str | None

    def is_number(self, column: int | slice) -> Bool[np.ndarray, "row ..."]:
        return ~np.isnan(np.fmin(*(values[:, column] for values in self.values.values())))

    def only(self, rows: Bool[np.ndarray, " row"]) -> "Table":
        values = {mark: values[rows] for mark, values in self.values.items()}
        kept = self.cells[rows], values, self.lines[rows], self.lengths[rows]
        return Table(self.path, self.names, *kept, self.delimiter)

    def complaint(self, row: int, column: int, why: str) -> ValueError:
        name = repr(self.names[column]) if self.names[column] else column + 1
        return ValueError(f"{self.path}: row {self.lines[row]}, column {name} {why}")

    def check_lengths(self) -> None:
        width = len(self.names)
        for row in np.flatnonzero(self.lengths != width):
            count = self.lengths[row]
            raise ValueError(
                f"{self.path}: row {self.lines[row]} has {count} cells where {width} are expected, "
                f"so column {min(count, width) + 1} is {'missing' if count < width else 'unnamed'}"
            )


def find_column(path: pathlib.Path, names: list[str], name: str | int) -> int:
    if isinstance(name, int):
        if not -len(names) <= name < len(names):
            raise ValueError(f"{path} has {len(names)} columns, and no column {name}")
        return name % len(names)
    found = [n for n, own in enumerate(names) if own == name] or [
        n for n, own in enumerate(names) if folded(own) == folded(name)
    ]
    if len(found) > 1:
        raise ValueError(f"{path} has {len(found)} columns named {name!r}: rename one")
    if not found:
        raise unknown_name(f"column of {path}:", name, names[:40])
    return found[0]


def as_table(path: pathlib.Path, found: Cells) -> Table:
    import pandas

    frame, headed, delimiter = found
    # Each distinct text is tidied and parsed once. An absent cell gets the code -1.
    codes, texts = pandas.factorize(frame.to_numpy().ravel())
    codes = codes.reshape(frame.shape)
    texts = np.array([*(unicodedata.normalize("NFC", text).strip() for text in texts), ""], object)
    cells = texts[codes]
    first = cells[0].tolist()
    names = first[: filled(first)] if headed else [""] * filled(first)
    used = ((cells != "") * np.arange(1, cells.shape[1] + 1)).max(axis=1)
    rows = used > 0
    rows[0] = not headed
    if headed and not all(map(is_number, filter(None, names))):
        rows &= (cells != cells[0]).any(axis=1)  # joined files repeat their header
    if not rows.any():
        raise ValueError(f"{path} has a header, but no rows")
    counted = cells[rows, 0].tolist() == [str(n + 1) for n in range(rows.sum())]
    if headed and counted and (used[rows] == (codes[0] >= 0).sum() + 1).all():
        names = ["", *names]  # R writes row names under no heading
    lengths = np.maximum(used, np.minimum((codes >= 0).sum(axis=1), len(names)))
    codes = codes[rows, : len(names)]
    values = {mark: np.array([value(text, mark) for text in texts])[codes] for mark in MARKS}
    lines = frame.index.to_numpy()[rows]
    return Table(path, names, texts[codes], values, lines, lengths[rows], delimiter)

"""A delimited text file as columns of text, under the header that names the task's columns."""

import csv
import dataclasses
import io
import pathlib
import re
import unicodedata
from collections.abc import Sequence

from ..problem._arrays import unknown_name
from ._headers import filled, find_header, folded, naming_rows

_ENCODINGS = ("utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_DELIMITERS = ("\t", ";", "|", ",", " ")


@dataclasses.dataclass
class Table:
    """`lines` are the rows' numbers in the file, for messages."""

    path: pathlib.Path
    names: list[str]
    columns: list[list[str]]
    lines: list[int]
    delimiter: str = ","

    def find(self, name: str | int) -> int:
        if isinstance(name, int):
            if not -len(self.names) <= name < len(self.names):
                raise ValueError(f"{self.path} has {len(self.names)} columns, and no column {name}")
            return name % len(self.names)
        found = [n for n, own in enumerate(self.names) if own == name] or [
            n for n, own in enumerate(self.names) if folded(own) == folded(name)
        ]
        if len(found) > 1:
            raise ValueError(f"{self.path} has {len(found)} columns named {name!r}: rename one")
        if not found:
            raise unknown_name(f"column of {self.path}:", name, self.names[:40])
        return found[0]

    def complaint(self, row: int, column: int, why: str) -> ValueError:
        name = repr(self.names[column]) if self.names[column] else column + 1
        return ValueError(f"{self.path}: row {self.lines[row]}, column {name} {why}")


def decode(path: pathlib.Path, data: bytes, encoding: str | None = None) -> str:
    """The text of a file, with Unix line ends."""
    import chardet

    name = (
        encoding
        or chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)["encoding"]
    )
    try:
        return io.TextIOWrapper(io.BytesIO(data), name or "binary").read().strip("\ufeff\x1a")
    except (UnicodeError, LookupError):
        kind = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise ValueError(f"{path} is not text in {kind}: save it as UTF-8") from None


def read_table(
    path: pathlib.Path, text: str, wanted: Sequence[str], delimiter: str | None, header: bool | None
) -> Table:
    """`wanted` are names that the header must hold. With none, there need be no header."""
    import pandas

    lines = unicodedata.normalize("NFC", text).split("\n")
    if hint := re.fullmatch(r'"?sep=(.)"?', lines[0], re.IGNORECASE):  # Excel's
        lines[0], delimiter = "", delimiter or hint[1]
    used = [number for number, line in enumerate(lines) if line.strip("".join(_DELIMITERS))]
    head = [lines[number] for number in used[:100]]
    try:
        delimiter = delimiter or _delimiter(head, wanted)
        first, headed = find_header(path, _cells(head, delimiter), wanted, header)
        body = [re.sub(r"^# +(?=\w)", "", lines[used[first]]), *lines[used[first] + 1 :]]
        frame = pandas.read_csv(
            io.StringIO("\n".join(body)),
            sep=delimiter,
            names=range(max(line.count(delimiter) for line in body) + 2),
            dtype=object,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            engine="python",
        )
    except (pandas.errors.ParserError, csv.Error) as error:
        raise ValueError(f"{path} has broken quotes ({error})") from None
    cells = ([cell.strip() for cell in row if isinstance(cell, str)] for row in frame.values)
    rows = {line: row for line, row in enumerate(cells, used[first] + 1) if any(row)}
    return _table(path, rows, headed, delimiter)


def _delimiter(head: list[str], wanted: Sequence[str]) -> str:
    """Among the marks that set the `wanted` names apart, by the rows that lie below any title."""
    import clevercsv

    later = [line.strip(" ") for line in head[len(head) // 2 :][-20:]]
    marks = [mark for mark in _DELIMITERS if wanted and naming_rows(_cells(head, mark), wanted)]
    marks = marks or [m for m in _DELIMITERS if 2 * sum(m in line for line in later) > len(later)]
    dialect = clevercsv.Detector().detect("\n".join(later), marks, method="consistency")
    return (dialect and dialect.delimiter) or (marks or ",")[0]


def _cells(lines: list[str], delimiter: str) -> list[list[str]]:
    """A line at a time: a title is free text, and its quotes need not close."""
    rows = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in lines)
    return [[cell.strip() for cell in row] for row in rows]


def _table(path: pathlib.Path, rows: dict[int, list[str]], headed: bool, delimiter: str) -> Table:
    first = rows.pop(min(rows)) if headed else rows[min(rows)]
    names = first if headed else [""] * len(first)
    rows = {line: row for line, row in rows.items() if row != names}  # joined files repeat it
    if not rows:
        raise ValueError(f"{path} has a header, but no rows")
    counted = [cells[0] for cells in rows.values()] == [str(n + 1) for n in range(len(rows))]
    width = filled(first)
    if headed and counted and all(filled(cells) == len(names) + 1 for cells in rows.values()):
        names, width = ["", *names], width + 1  # R writes row names under no heading
    for line, cells in rows.items():
        if len(cells) < width or filled(cells) > width:
            count = len(cells) if len(cells) < width else filled(cells)
            raise ValueError(
                f"{path}: row {line} has {count} cells where {width} are expected, so column "
                f"{min(count, width) + 1} is {'missing' if count < width else 'unnamed'}"
            )
    columns = [[cells[column] for cells in rows.values()] for column in range(width)]
    return Table(path, names[:width], columns, list(rows), delimiter)

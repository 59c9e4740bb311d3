"""A delimited text file as named columns of text, however it was saved."""

import codecs
import contextlib
import csv
import dataclasses
import io
import itertools
import pathlib
import re
import unicodedata
from collections.abc import Sequence

from ..problem._arrays import unknown_name
from ._numbers import is_number

Row = tuple[int, list[str]]  # its line in the file, and its cells

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def folded(name: str) -> str:
    """A name as it is compared: without regard to case or spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


@dataclasses.dataclass
class Table:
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


def decode(path: pathlib.Path, data: bytes, encoding: str | None) -> str:
    encoding = encoding or next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and data[:200].count(0) > len(data[:200]) / 4:
        encoding = "utf-16-le" if data[1:200:2].count(0) > data[:200:2].count(0) else "utf-16-be"
    for name in [encoding] if encoding else ["utf-8", "cp1252"]:
        try:
            text = data.decode(name).lstrip("\ufeff").rstrip("\x1a")
        except (UnicodeError, LookupError):
            continue
        if "\0" not in text:
            return text
    raise ValueError(
        f"{path} is not text in a known encoding: save it as UTF-8, or pass `encoding=`"
    )


def _cleaned(cells: list[str]) -> list[str]:
    return [unicodedata.normalize("NFC", cell).strip() for cell in cells]


def _sample(lines: list[str], delimiter: str) -> list[Row]:
    """The first rows, a line at a time: a title is free text, and its quotes need not close."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip(",;|\t \n"))
    rows = []
    for number, line in itertools.islice(numbered, 100):
        with contextlib.suppress(csv.Error):
            (cells,) = csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True)
            rows.append((number, _cleaned(cells)))
    return rows


def _rows(lines: list[str], first: int, delimiter: str, path: pathlib.Path) -> list[Row]:
    """The rows that hold anything, from line `first` on."""
    reader = csv.reader(lines[first - 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = [(first - 1 + reader.line_num, _cleaned(cells)) for cells in reader]
    except csv.Error as error:
        line = first - 1 + reader.line_num
        raise ValueError(f"{path}: row {line} has broken quotes ({error})") from None
    return [row for row in rows if any(row[1])]


def _filled(cells: list[str]) -> int:
    return max((n + 1 for n, cell in enumerate(cells) if cell), default=0)


def _start(rows: list[Row]) -> int | None:
    """The first row of data: it holds a number, and is as long as most rows after it."""
    for number, (_, cells) in enumerate(rows):
        later = [_filled(others) for _, others in rows[number : number + 20]]
        full = _filled(cells) >= max(2, sorted(later)[len(later) // 2])
        if full and any(map(is_number, cells)):
            return number
    return None


def _header(rows: list[Row], wanted: Sequence[str]) -> int | None:
    """The last of the first rows that name all the `wanted` columns: a title may name them too."""
    found = None
    for number, (_, cells) in enumerate(rows):
        names = {folded(cell.lstrip("# ")) for cell in cells} | set(map(folded, cells))
        if _filled(cells) >= 2 and names >= set(map(folded, wanted)):
            found = number
        elif found is not None:
            break
    return found


def read_table(
    path: pathlib.Path, data: bytes, wanted: Sequence[str], encoding: str | None
) -> Table:
    """`wanted` are names that the header must hold. With none, there need be no header."""
    text = decode(path, data, encoding)
    hint = re.match(r'"?sep=(.)"?[\r\n]', text, re.IGNORECASE)
    lines = io.StringIO(text, newline=None).readlines()
    samples = {mark: _sample(lines, mark) for mark in ([hint[1]] if hint else "\t;|, ")}
    if hint:
        samples = {mark: rows[1:] for mark, rows in samples.items()}
    for delimiter, rows in samples.items():
        header = _header(rows, wanted) if wanted else None
        start = _start(rows) if not wanted else None if header is None else header + 1
        if start is not None:
            if (
                not wanted
                and start
                and _filled(rows[start - 1][1]) >= _filled(rows[start][1]) - 1 > 0
            ):
                header = start - 1
            first = rows[start if header is None else header][0]
            lines[first - 1] = re.sub(r"^# +(?=\w)", "", lines[first - 1])  # as NumPy writes it
            body = _rows(lines, first, delimiter, path)
            return _table(path, body, header is not None, delimiter)
    for rows in samples.values():
        start = _start(rows)
        if start and wanted:
            Table(path, rows[start - 1][1], [], []).find(wanted[0])
            Table(path, rows[start - 1][1], [], []).find(wanted[-1])
    missing = f"no header that names {' and '.join(map(repr, wanted))}" if wanted else "no numbers"
    raise ValueError(
        f"{path} has {missing} in its first rows. Without a header, give columns by number."
    )


def _table(path: pathlib.Path, rows: list[Row], headed: bool, delimiter: str) -> Table:
    names = rows[0][1] if headed else [""] * len(rows[0][1])
    if headed:
        rows = [row for row in rows if row[1] != names]  # joined files repeat their header
    if not rows:
        raise ValueError(f"{path} has a header, but no rows")
    counted = [cells[0] for _, cells in rows] == [str(n + 1) for n in range(len(rows))]
    if headed and counted and all(_filled(cells) == len(names) + 1 for _, cells in rows):
        names = ["", *names]  # R writes row names under no heading
    width = _filled(names) if headed else _filled(rows[0][1])
    for line, cells in rows:
        if len(cells) < width or _filled(cells) > width:
            count = len(cells) if len(cells) < width else _filled(cells)
            raise ValueError(
                f"{path}: row {line} has {count} cells where {width} are expected, so column "
                f"{min(count, width) + 1} is {'missing' if count < width else 'unnamed'}"
            )
    columns = [[cells[column] for _, cells in rows] for column in range(width)]
    return Table(path, names[:width], columns, [line for line, _ in rows], delimiter)

"""A table's cells as text, from its header on. pandas reads every format."""

import csv
import io
import pathlib
import re
import statistics
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ._examples import Request
from ._headers import filled, find_header, naming_rows

if TYPE_CHECKING:
    from pandas import DataFrame

# The rows by their numbers in the file, whether the first is a header, and a text's delimiter.
Cells = tuple["DataFrame", bool, str | None]

_DELIMITERS = "\t;|, "  # the later ones also turn up inside cells
_HEAD = 100  # the rows among which a header is sought


def text_cells(path: pathlib.Path, data: bytes, request: Request) -> Cells:
    import pandas

    lines = _text(path, data, request.encoding or "utf-8").split("\n")
    delimiter = request.delimiter
    if hint := re.fullmatch(r'"?sep=(.)"?', lines[0], re.IGNORECASE):  # Excel's
        lines[0], delimiter = "", delimiter or hint[1]
    delimiter = delimiter or _delimiter(lines, request.names)
    head = _head(lines, delimiter)
    first, headed = find_header(path, [*head.values()], request.names, request.header)
    start = [*head][first]
    body = [re.sub(r"^# +(?=\w)", "", lines[start]), *lines[start + 1 :]]
    try:
        frame = pandas.read_csv(
            io.StringIO("\n".join(body)),
            sep=delimiter,
            names=range(max(line.count(delimiter) for line in body) + len(head[start]) + 1),
            dtype=object,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            engine="python",  # the other forgives broken quotes, and pads short rows unseen
        )
    except (pandas.errors.ParserError, csv.Error) as error:
        odd = [n for n, line in enumerate(body, start + 1) if line.count('"') % 2]
        where = f": row {odd[0]}" if odd else ""
        raise ValueError(f"{path}{where} has broken quotes ({error})") from None
    frame.index = _row_numbers(path, frame, start + 1, delimiter)
    return frame, headed, delimiter


def _text(path: pathlib.Path, data: bytes, encoding: str) -> str:
    advice = 'Save it as UTF-8, or name its encoding, such as `encoding="cp1252"` or "utf-16"'
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"{path} is not text in {encoding} ({error}). {advice}.") from None
    if "\0" in text:
        row = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path} is not text in {encoding}: row {row} holds a NUL. {advice}.")
    return text.replace("\ufeff", "").rstrip("\x1a")


def _head(lines: list[str], delimiter: str) -> dict[int, list[str]]:
    """The first rows that hold anything, by the line on which each begins.

    They are split leniently, since a title is free text.
    """
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter)
    rows: dict[int, list[str]] = {}
    try:
        while len(rows) < _HEAD:
            line, cells = reader.line_num, next(reader)
            cells = [cell.strip(' "\t\n') for cell in cells if cell or delimiter != " "]
            if any(cells):
                rows[line] = cells
    except (StopIteration, csv.Error):  # pandas will say what is broken
        pass
    return rows


def _delimiter(lines: list[str], wanted: list[str]) -> str:
    """The first mark that sets the `wanted` names apart, and splits the rows below any title."""

    def merit(mark: str) -> tuple[bool, bool]:
        rows = [*_head(lines, mark).values()]
        widths = [*map(filled, rows[len(rows) // 2 :])] or [0]
        return bool(wanted and naming_rows(rows, wanted)), statistics.median_low(widths) > 1

    merits = {mark: merit(mark) for mark in _DELIMITERS}
    return max(merits, key=lambda mark: (merits[mark][1], merits[mark][0]))


def _row_numbers(path: pathlib.Path, frame: "DataFrame", line: int, delimiter: str) -> list[int]:
    """The line on which each row begins. Raise if a cell's quotes enclose other rows.

    A pair of stray quotes in one column is valid CSV. It shows in that the cell starts with the
    rest of its row, and ends with the beginning of another.
    """
    numbers, width = [], int(frame.iloc[0].count())
    for row in frame.to_numpy():
        numbers.append(line)
        for column, cell in enumerate(row):
            if isinstance(cell, str) and "\n" in cell:
                marks = [piece.count(delimiter) for piece in cell.split("\n")]
                if marks[0] >= width - 1 - column and marks[-1] >= column:
                    raise ValueError(
                        f"{path}: row {line} has broken quotes: one opens in column {column + 1}, "
                        f"and encloses the rows down to {line + len(marks) - 1}. Remove it, or "
                        "take the line breaks out of that cell."
                    )
                line += len(marks) - 1
        line += 1
    return numbers


def workbook_cells(path: pathlib.Path, data: bytes, request: Request) -> Cells:
    import pandas

    options = dict(sheet_name=None, header=None, dtype=object, keep_default_na=False)
    sheets = _load(path, data, "xlsx", pandas.read_excel, engine="openpyxl", **options)
    chosen = [
        name for name, sheet in sheets.items() if request.sheet in (None, name) and sheet.size
    ]
    if len(chosen) != 1:
        raise ValueError(f"{path} has the sheets {[*sheets]}: name one that has rows in `sheet=`")
    frame = _as_text(sheets[chosen[0]], request)
    frame = frame.loc[(frame != "").any(axis=1), (frame != "").any(axis=0)]
    frame.index += 1
    head = [[cell.strip() for cell in row] for row in frame[:_HEAD].to_numpy()]
    first, headed = find_header(path, head, request.names, request.header)
    return frame.iloc[first:], headed, None


def parquet_cells(path: pathlib.Path, data: bytes, request: Request) -> Cells:
    import pandas

    frame = _load(path, data, "parquet", pandas.read_parquet, engine="pyarrow")
    # An index with a name is a column like any other, as it would be in a CSV file.
    named = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(named) if named else frame
    rows = [[*map(str, frame.columns)], *_as_text(frame, request).to_numpy()]
    return pandas.DataFrame(rows, dtype=object), True, None


def _load(
    path: pathlib.Path, data: bytes, extra: str, reader: Callable[..., Any], **options: Any
) -> Any:
    try:
        return reader(io.BytesIO(data), **options)
    except ImportError:
        raise ImportError(
            f"Reading {path} needs {options['engine']}: pip install 'dmft-jax[{extra}]'"
        ) from None
    except Exception as error:  # the engines fail in many ways
        raise ValueError(f"{path} is not a whole .{extra} file ({error})") from None


def _as_text(frame: "DataFrame", request: Request) -> "DataFrame":
    """Typed cells as a text file would hold them. A float's text keeps every bit."""
    text = frame.astype(str).astype(object).where(frame.notna(), "")
    if request.decimal == ",":
        floats = frame.map(lambda cell: isinstance(cell, float))
        text = text.mask(floats, text.map(lambda cell: cell.replace(".", ",")))
    return text

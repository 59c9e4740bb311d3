"""Rows that sum up other rows, such as a spreadsheet's total, and so are no examples."""

import re
import warnings
from collections.abc import Collection, Hashable

import numpy as np
from jaxtyping import Bool, Float

from ..problem._axes import folded
from ._tables import Table

Rows = Bool[np.ndarray, " row"]

_TOTAL = re.compile(
    r"(.*\W)?((sub)?totals?|totale|totaal|totalt|sum|suma|soma|summa|summe|gesamt\w*|итого|всего"
    r"|合计|总计|合計|Σ)(\W.*)?",
    re.IGNORECASE,
)
_STATISTIC = re.compile(
    r"(.*\W)?(mean|average|avg|mittelwert|moyenne)s?(\W.*)?"
    r"|(median|std|sd|sem|stdev|std\.? dev|standard deviation|variance|min|minimum|max|maximum"
    r"|count|all|overall)\W*"
)


def without_summaries(table: Table, choice: bool | None, classes: Collection[Hashable]) -> Table:
    """A row that is called a total and adds up goes. Any other that may be a summary is an error.

    `choice` settles the doubt: true leaves such rows out too, and false keeps every row.
    """
    if choice is False or len(table.lines) < 2:
        return table
    totals, statistics = (_named(table, pattern, classes) for pattern in (_TOTAL, _STATISTIC))
    named = (totals | statistics).any(axis=1)
    sure, doubtful = np.zeros_like(named), _sums_the_rest(table)
    for column in np.flatnonzero((totals | statistics).any(axis=0)):
        for rows, mean in ((totals[:, column], False), (statistics[:, column], True)):
            agreeing = _agreeing(table, rows, named, mean)
            # A class may be called "total" or "average", but then its rows do not add up.
            if 2 * agreeing.sum() > rows.sum():
                sure |= agreeing & (not mean)
                doubtful |= rows
        # Nor is a class's only example likely to be the first row or the last.
        cells = table.cells[:, column]
        edge = np.logical_and.accumulate(named) | np.logical_and.accumulate(named[::-1])[::-1]
        words, counts = np.unique(cells, return_counts=True)
        rows = totals[:, column] | statistics[:, column]
        doubtful |= rows & edge & (counts[np.searchsorted(words, cells)] == 1)
    for row in np.flatnonzero(doubtful & ~sure & (not choice)):
        raise ValueError(
            f"{table.path}: row {table.lines[row]} ({', '.join(table.cells[row, :6])}) may be a "
            "total or another summary: pass `summaries=True` to leave such rows out, or "
            "`summaries=False` if it is an example"
        )
    if (sure | doubtful).all():
        raise ValueError(f"{table.path} has only summaries, and no examples")
    if sure.any() and not choice:
        shown = ", ".join(map(str, table.lines[sure][:10])) + ", …" * bool(sure.sum() > 10)
        message = f"{table.path}: row {shown} is a total of other rows, and is left out"
        warnings.warn(message, stacklevel=2)
    return table.only(~(sure | doubtful))


def _named(
    table: Table, pattern: re.Pattern, classes: Collection[Hashable]
) -> Bool[np.ndarray, "row column"]:
    worded = ~table.is_number(slice(None))
    words = table.cells[worded]
    matching = {w for w in set(words) if w not in classes and pattern.fullmatch(folded(w))}
    found = np.zeros_like(worded)
    found[worded] = [word in matching for word in words]
    return found


def _agreeing(table: Table, rows: Rows, named: Rows, mean: bool) -> Rows:
    """Which of `rows` hold the sums or the means of all examples, or of those just above them."""
    found, places = np.zeros_like(rows), np.flatnonzero(rows)
    starts = np.maximum.accumulate(np.where(named, np.arange(len(named)), 0))
    for values in _readings(table) if len(places) else ():
        sums = np.cumsum(np.where(named[:, None], 0, np.nan_to_num(values)), axis=0)
        counts = np.cumsum(~named)[:, None]
        sums, counts = (np.insert(running, 0, 0, axis=0) for running in (sums, counts))
        for low, high in ((0, -1), (np.insert(starts, 0, 0)[places], places)):
            count = counts[high] - counts[low]
            expected = (sums[high] - sums[low]) / (np.maximum(count, 1) if mean else 1)
            close = _close(values[places], expected, 5e-3) & (count > 1)
            found[places] |= 2 * close.sum(axis=1) >= np.isfinite(values[places]).sum(1).clip(1)
    return found


def _sums_the_rest(table: Table) -> Rows:
    """The last row, if it holds the sums of the others beyond chance, whatever it is called."""
    found = np.zeros(len(table.lines), bool)
    for values in _readings(table):
        last, rest = values[-1], np.nan_to_num(values[:-1])
        close = _close(last, rest.sum(axis=0), 1e-4)
        # Among few small integers, a sum is often met by chance.
        telling = (close & (np.abs(last) > np.abs(rest).max(axis=0))).sum()
        found[-1] |= (
            2 * close.sum() > np.isfinite(last).sum() and len(rest) > 2 and telling * len(rest) > 4
        )
    return found


def _readings(table: Table) -> list[Float[np.ndarray, "row column"]]:
    """The cells' numbers under the decimal mark that reads more of them, or under both."""
    most = max(np.isfinite(values).sum() for values in table.values.values())
    return [values for values in table.values.values() if np.isfinite(values).sum() == most]


def _close(
    values: Float[np.ndarray, "..."], expected: Float[np.ndarray, "..."], rounding: float
) -> Bool[np.ndarray, "..."]:
    return np.isclose(values, expected, rtol=rounding, atol=0) & (values != 0)

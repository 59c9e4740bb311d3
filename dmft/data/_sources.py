"""One file's examples: inputs, the target column, and the task column."""

import dataclasses
import gzip
import io
import pathlib
import re
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..problem._arrays import check_finite
from ._numbers import is_number, parse
from ._tables import Table, folded, read_table

Column = str | int

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "<na>", "?", "-"}
_INDEX_NAMES = {"index", "idx", "id", "row", "#", "level_0", "no", "no.", "nr"}
_INPUT_NAMES = ("x", "inputs", "features", "data", "images")


@dataclasses.dataclass(frozen=True)
class Request:
    targets: tuple[Column, ...]
    features: tuple[Column, ...] | None
    task: Column | None
    as_labels: bool
    decimal: str | None
    encoding: str | None


@dataclasses.dataclass
class Examples:
    """`y` holds numbers [example, output], or words [example]. `names` are those of x's columns."""

    path: pathlib.Path
    x: np.ndarray
    y: np.ndarray
    tasks: list[str] | None
    names: list[str] | None
    lines: Sequence[int]


def read_examples(path: pathlib.Path, request: Request) -> Examples:
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error})") from None
    if data.startswith(b"\xd0\xcf\x11\xe0") or b"[Content_Types].xml" in data[:4096] + data[-4096:]:
        raise ValueError(f"{path} is a workbook: save the sheet as CSV")
    if data.startswith((b"PK", b"\x93NUMPY")) and (b"\0" in data[:64] or path.suffix == ".npz"):
        return _from_arrays(path, _load_arrays(path, data), request)
    if path.suffix.lower() in (".npy", ".npz", ".pkl", ".pickle", ".pt"):
        raise ValueError(f"{path} is not a whole .npy or .npz file, and a pickle is never loaded")
    wanted = [name for name in (*request.targets, request.task) if isinstance(name, str)]
    return _from_table(read_table(path, data, wanted, request.encoding), request)


def _is_index(table: Table, column: int) -> bool:
    """Whether a column only numbers or names the rows."""
    name, cells = folded(table.names[column]), table.columns[column]
    unnamed = any(table.names) and re.fullmatch(r"(unnamed: ?\d+(\.\d+)?|\.\.\.\d+)?", name)
    if unnamed and not any(cells):
        return True
    if not unnamed and name not in _INDEX_NAMES:
        return False
    labels = all(re.fullmatch(r"\d+", cell) or not is_number(cell) for cell in cells)
    if labels and unnamed and column == 0:
        return True
    if labels and len(set(cells)) == len(cells):
        if not unnamed:
            warnings.warn(
                f"{table.path}: column {table.names[column]!r} is left out, since it only numbers "
                "the rows. To keep it, list the inputs in `features=`.",
                stacklevel=2,
            )
        return True
    if unnamed or labels:
        why = "may be an index or an input: remove it, or list the inputs in `features=`"
        raise table.complaint(0, column, why)
    return False


def _from_table(table: Table, request: Request) -> Examples:
    targets = [table.find(name) for name in request.targets]
    task = None if request.task is None else table.find(request.task)
    if request.features is None:
        others = [n for n in range(len(table.names)) if n not in (*targets, task)]
        features = [n for n in others if not _is_index(table, n)]
    else:
        features = [table.find(name) for name in request.features]
    if not features:
        raise ValueError(f"{table.path} has no columns left for the inputs")
    for column in targets + [task] * (task is not None):
        for row, cell in enumerate(table.columns[column]):  # type: ignore[index]
            if folded(cell) in _MISSING:
                raise table.complaint(row, column, f"holds {cell!r}, a missing value")  # type: ignore[arg-type]
    cells = table.columns[targets[0]]
    numeric = sum(map(is_number, cells))
    words = (
        len(targets) == 1
        and numeric < len(cells)
        and (request.as_labels or 2 * numeric < len(cells))
    )
    chosen = features + targets * (not words)
    numbers = parse(
        [table.columns[n] for n in chosen],
        table.delimiter,
        request.decimal,
        lambda row, column, why: table.complaint(row, chosen[column], why),
    )
    return Examples(
        table.path,
        numbers[:, : len(features)],
        np.array(cells) if words else numbers[:, len(features) :],
        None if task is None else table.columns[task],
        [folded(table.names[n]) for n in features] if any(table.names) else None,
        table.lines,
    )


def _load_arrays(path: pathlib.Path, data: bytes) -> dict[str, np.ndarray] | np.ndarray:
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else {k: loaded[k] for k in loaded.files}
    except Exception as error:  # NumPy's header parser and zipfile fail in many ways
        if "pickle" in str(error) and not isinstance(error, zipfile.BadZipFile):
            why = "holds Python objects, and a pickle is never loaded: save plain numbers or text"
            raise ValueError(f"{path} {why}") from None
        raise ValueError(f"{path} is not a whole .npy or .npz file ({error})") from None


def _from_arrays(path: pathlib.Path, loaded: Any, request: Request) -> Examples:
    whole_table = isinstance(loaded, np.ndarray)
    if whole_table and loaded.dtype.names:
        loaded = {name: loaded[name] for name in loaded.dtype.names}
    elif whole_table:
        if loaded.ndim != 2 or any(isinstance(name, str) for name in request.targets):
            raise ValueError(
                f"{path} is one array of shape {loaded.shape}, with no names: it must be "
                "[example, column], and `target` a column's number, such as -1"
            )
        loaded = {f"{number}": column for number, column in enumerate(loaded.T)}
    arrays = [np.asarray(array) for array in loaded.values()]
    index = Table(path, list(loaded), [], [])
    targets = [index.find(name) for name in request.targets]
    task = None if request.task is None else index.find(request.task)
    features = [n for n in range(len(arrays)) if n not in (*targets, task)]
    if request.features is not None:
        features = [index.find(name) for name in request.features]
    elif not whole_table and any(arrays[n].ndim != 1 for n in features) and len(features) > 1:
        twin = "x" + folded(index.names[targets[0]])[1:]
        named = [n for n in features if folded(index.names[n]) in (*_INPUT_NAMES, twin)]
        if len(named) != 1:
            raise ValueError(f"{path} holds {index.names}: name the inputs with `features=`")
        features = named
    if not features:
        raise ValueError(f"{path} has no arrays left for the inputs")
    used = features + targets + ([] if task is None else [task])
    for n in used:
        what, array = f"{path}: {index.names[n]!r}", arrays[n]
        if array.ndim == 0 or len(array) != len(arrays[features[0]]) or not array.size:
            raise ValueError(
                f"{what} has shape {array.shape}, but there must be a row for each example"
            )
        if array.dtype.kind in "US" and (n == task or [n] == targets):
            arrays[n] = np.char.decode(array) if array.dtype.kind == "S" else array
        elif array.dtype.kind not in "biuf":
            raise ValueError(f"{what} holds {array.dtype}, not real numbers")
        else:
            check_finite(array, what)

    def joined(chosen: list[int]) -> np.ndarray:
        return np.hstack([arrays[n].reshape(len(arrays[n]), -1).astype(float) for n in chosen])

    x = (
        arrays[features[0]]
        if len(features) == 1 and arrays[features[0]].ndim > 1
        else joined(features)
    )
    y = arrays[targets[0]].ravel() if arrays[targets[0]].dtype.kind == "U" else joined(targets)
    tasks = (
        None
        if task is None
        else [f"{v:g}" if isinstance(v, float) else str(v) for v in arrays[task].tolist()]
    )
    names = [folded(index.names[n]) for n in features] if x.shape[1:] == (len(features),) else None
    return Examples(path, x, y, tasks, names, range(len(x)))

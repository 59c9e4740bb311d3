"""The examples in a .npy or .npz file."""

import functools
import io
import pathlib

import numpy as np

from .._arrays import check_finite
from ..problem._axes import folded
from ._columns import first_missing
from ._examples import Examples, Request
from ._tables import find_column

_INPUT_NAMES = ("x", "inputs", "features", "data", "images")


def _load(path: pathlib.Path, data: bytes) -> dict[str, np.ndarray] | np.ndarray:
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else {k: loaded[k] for k in loaded.files}
    except Exception as error:  # NumPy's header parser and zipfile fail in many ways
        if "Object arrays" in str(error):
            why = "holds Python objects, and a pickle is never loaded: save plain numbers or text"
            raise ValueError(f"{path} {why}") from None
        why = "a pickle is never loaded" if "pickle" in str(error) else str(error)
        raise ValueError(f"{path} is not a whole .npy or .npz file ({why})") from None


def _columns(path: pathlib.Path, array: np.ndarray, request: Request) -> dict[str, np.ndarray]:
    if array.dtype.names:
        return {name: array[name] for name in array.dtype.names}
    if array.ndim != 2 or any(isinstance(name, str) for name in request.targets):
        raise ValueError(
            f"{path} is one array of shape {array.shape}, with no names: it must be "
            "[example, column], and `target` a column's number, such as -1"
        )
    return {f"{number}": column for number, column in enumerate(array.T)}


def _as_words(array: np.ndarray) -> list[str]:
    """Numbers keep every digit, so that two different ones never share a name."""
    if array.dtype.kind == "f":
        return [f"{v:g}" if type(v)(f"{v:g}") == v else str(v).removesuffix(".0") for v in array]
    return [str(v) for v in (np.char.decode(array) if array.dtype.kind == "S" else array).tolist()]


def read_arrays(path: pathlib.Path, data: bytes, request: Request) -> Examples:
    loaded = _load(path, data)
    named = _columns(path, loaded, request) if isinstance(loaded, np.ndarray) else loaded
    arrays = [np.asarray(array) for array in named.values()]
    names = list(named)
    find = functools.partial(find_column, path, names)
    offsets = {find(name): offset for name, offset in request.offsets.items()}
    targets = [find(name) for name in request.targets]
    categories = [find(name) for name in request.categories]
    task = [] if request.task is None else [find(request.task)]
    features = [n for n in range(len(arrays)) if n not in targets + task + categories]
    if request.features is not None:
        features = [n for n in map(find, request.features) if n not in categories]
    elif named is loaded and any(arrays[n].ndim != 1 for n in features) and len(features) > 1:
        twin = "x" + folded(names[targets[0]])[1:]
        features = [n for n in features if folded(names[n]) in (*_INPUT_NAMES, twin)]
        if len(features) != 1:
            raise ValueError(f"{path} holds {names}: name the inputs with `features=`")
    if not features + categories:
        raise ValueError(f"{path} has no arrays left for the inputs")
    rows = len(np.atleast_1d(arrays[(features + categories)[0]]))
    for n in features + targets + task + categories:
        what, array = f"{path}: {names[n]!r}", arrays[n]
        single = n in task + categories or (array.dtype.kind in "US" and [n] == targets)
        if array.ndim == 0 or len(array) != rows or not rows or (single and array.size != rows):
            raise ValueError(
                f"{what} has shape {array.shape}, but there must be a row for each example"
            )
        if array.dtype.kind in "biuf":
            check_finite(array, what)
        elif array.dtype.kind not in "US" or not single:
            hint = ": name it in `categories=`" * (array.dtype.kind in "US" and n in features)
            raise ValueError(f"{what} holds {array.dtype}, not real numbers{hint}")

    def joined(chosen: list[int]) -> np.ndarray:
        columns = (arrays[n].reshape(rows, -1) - np.float64(offsets.get(n, 0)) for n in chosen)
        return np.hstack([np.zeros((rows, 0)), *columns])

    def words(n: int) -> list[str]:
        cells = _as_words(arrays[n].ravel())
        if (row := first_missing(cells, request.classes or ())) is not None:
            why = f"holds {cells[row]!r}, a missing value"
            raise ValueError(f"{path}: row {row}, column {names[n]!r} {why}")
        return cells

    shaped = len(features) == 1 and arrays[features[0]].ndim > 1 and not categories
    x = arrays[features[0]] if shaped else joined(features)
    x = x - np.float64(offsets[features[0]]) if shaped and features[0] in offsets else x
    return Examples(
        path,
        x,
        [names[n] for n in features] if x.shape[1:] == (len(features),) else None,
        [names[n] for n in targets],
        not isinstance(loaded, np.ndarray) or bool(loaded.dtype.names),
        [(names[n], words(n)) for n in categories],
        np.array(words(targets[0])) if arrays[targets[0]].dtype.kind in "US" else joined(targets),
        words(task[0]) if task else None,
        range(rows),
    )

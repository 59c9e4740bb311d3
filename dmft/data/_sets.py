"""The named data sets."""

from collections.abc import Callable

import numpy as np

from ..problem._arrays import unknown_name
from ..problem._tasks import Task
from . import _sequences
from ._files import fetch
from ._formats import read_idx

Part = tuple[np.ndarray, np.ndarray]

MNIST_MIRRORS = (
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
)
IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
MNIST_HASHES = (
    "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
)


def _digits() -> tuple[Part, Part]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, labels = digits.images / 16, digits.target
    return (x[:-360], labels[:-360]), (x[-360:], labels[-360:])


def _idx(folder: str, hashes: tuple[str, ...], mirrors: tuple[str, ...]) -> tuple[Part, Part]:
    paths = [fetch(folder, *file, mirrors) for file in zip(IDX_FILES, hashes, strict=True)]
    train, test = (
        (read_idx(images, 3) / np.float32(255), read_idx(labels, 1))
        for images, labels in (paths[:2], paths[2:])
    )
    return train, test


_SETS: dict[str, Callable[[], tuple[Part, Part]]] = {
    "digits": _digits,
    "mnist": lambda: _idx("mnist", MNIST_HASHES, MNIST_MIRRORS),
}


def load(name: str, *, normalize: bool = False) -> Task:
    """A named data set, as a Task with labels and a test set. Pixels are scaled to [0, 1].

    - "digits": 8 × 8 images, 1,437 for training and 360 for testing. It needs no download.
    - "mnist": 28 × 28 images, 60,000 and 10,000.

    Files are kept in the folder that `DMFT_DATA` names, or else in the user's cache.

    Args:
        normalize: whether to pass the data through `dmft.data.normalize`.
    """
    if name not in _SETS:
        raise unknown_name("data set", name, _SETS)
    (x, labels), test = _SETS[name]()
    task = Task(x, labels=labels, classes=10, test=test)
    return _sequences.normalize(task) if normalize else task

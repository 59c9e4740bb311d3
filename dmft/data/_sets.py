"""The named data sets."""

import pathlib
from collections.abc import Callable

import numpy as np

from .._arrays import flag, unknown_name
from ..problem._tasks import Task
from . import _normalize
from ._files import data_folder, fetch
from ._formats import CIFAR_BATCHES, read_cifar_archive, read_cifar_batch, read_idx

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
FASHION_MIRRORS = ("https://storage.googleapis.com/tensorflow/tf-keras-datasets/",)
FASHION_HASHES = (
    "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
)
CIFAR_MIRRORS = ("https://www.cs.toronto.edu/~kriz/", "https://cave.cs.toronto.edu/kriz/")
CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"
CIFAR_HASH = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"


def _digits() -> tuple[Part, Part]:
    """UCI's Optical Recognition of Handwritten Digits, by Alpaydin and Kaynak (CC BY 4.0)."""
    with np.load(pathlib.Path(__file__).with_name("digits.npz")) as digits:
        x, labels = digits["images"] / 16, digits["labels"].astype(int)
    return (x[:-360], labels[:-360]), (x[-360:], labels[-360:])


def _idx(folder: str, hashes: tuple[str, ...], mirrors: tuple[str, ...]) -> tuple[Part, Part]:
    paths = [fetch(folder, *file, mirrors) for file in zip(IDX_FILES, hashes, strict=True)]
    train, test = (
        (read_idx(images, 3) / np.float32(255), read_idx(labels, 1))
        for images, labels in (paths[:2], paths[2:])
    )
    return train, test


def _cifar() -> tuple[Part, Part]:
    folder = data_folder() / "cifar10" / "cifar-10-batches-bin"
    paths = [folder / name for name in CIFAR_BATCHES if (folder / name).is_file()]
    unpacked = len(paths) > 1 and paths[-1].name == CIFAR_BATCHES[-1]
    batches = [read_cifar_batch(path.read_bytes(), path) for path in paths if unpacked]
    partial = sum(len(labels) for _, labels in batches) < 60_000
    if not unpacked or (partial and (folder.parent / CIFAR_ARCHIVE).is_file()):
        batches = read_cifar_archive(fetch("cifar10", CIFAR_ARCHIVE, CIFAR_HASH, CIFAR_MIRRORS))
    x, labels = (np.concatenate(parts) for parts in zip(*batches[:-1], strict=True))
    return (x / np.float32(255), labels), (batches[-1][0] / np.float32(255), batches[-1][1])


# Each set's reader, and how many training and test images the whole of it has.
_SETS: dict[str, tuple[Callable[[], tuple[Part, Part]], tuple[int, int]]] = {
    "digits": (_digits, (1437, 360)),
    "mnist": (lambda: _idx("mnist", MNIST_HASHES, MNIST_MIRRORS), (60_000, 10_000)),
    "fashion_mnist": (
        lambda: _idx("fashion_mnist", FASHION_HASHES, FASHION_MIRRORS),
        (60_000, 10_000),
    ),
    "cifar10": (_cifar, (50_000, 10_000)),
}


def load(name: str, *, normalize: bool = False, subset: bool = False) -> Task:
    """Load a named data set. Pixels are scaled to [0, 1].

    - "digits": 8 × 8 images, 1,437 for training and 360 for testing. It needs no download.
    - "mnist" and "fashion_mnist": 28 × 28 images, 60,000 and 10,000.
    - "cifar10": 32 × 32 × 3 images, 50,000 and 10,000.

    Files are kept in the folder that `DMFT_DATA` names, or else in the user's cache.

    Args:
        name: one of those above.
        normalize: whether to pass the data through `dmft.data.normalize`.
        subset: whether to accept files that hold only a part of the set.

    Returns:
        A Task with labels and a test set.
    """
    spellings = {known.replace("_", ""): known for known in _SETS}
    known = spellings.get(str(name).lower().replace("-", "").replace("_", ""))
    if known is None:
        raise unknown_name("data set", name, _SETS)
    reader, whole = _SETS[known]
    (x, labels), test = reader()
    if not flag(subset, "subset") and (len(x), len(test[0])) != whole:
        raise ValueError(
            f"{data_folder() / known} holds {len(x):,} training and {len(test[0]):,} test images, "
            f"and the whole set has {whole[0]:,} and {whole[1]:,}. Pass `subset=True` to use "
            "these, or move them away so that the whole set is downloaded."
        )
    task = Task(x, labels=labels, classes=10, test=test)
    return _normalize.normalize(task) if normalize else task

"""The binary formats of the named data sets. A damaged file gets an error, never a guess."""

import gzip
import math
import pathlib
import tarfile
import zlib

import numpy as np
from jaxtyping import UInt8

CIFAR_BATCHES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
Batch = tuple[UInt8[np.ndarray, "example 32 32 3"], UInt8[np.ndarray, " example"]]


def read_idx(path: pathlib.Path, dimensions: int) -> UInt8[np.ndarray, "..."]:
    """Bytes 0 0 8 n, then n big-endian sizes, then the data; gzipped or not."""

    def damaged(why: str) -> ValueError:
        return ValueError(f"{path} is not a whole IDX file: {why}. Delete or replace it.")

    with path.open("rb") as raw:
        zipped = raw.read(2) == b"\x1f\x8b"
    try:
        with gzip.open(path) if zipped else path.open("rb") as file:
            header = file.read(4 + 4 * dimensions)
            if header[:4] != bytes([0, 0, 8, dimensions]) or len(header) < 4 + 4 * dimensions:
                raise damaged(f"it does not start as {dimensions}-dimensional bytes")
            shape = np.frombuffer(header[4:], ">u4").tolist()
            # In pieces, so that a corrupt header cannot ask for a huge allocation.
            size, data = math.prod(shape), bytearray()
            while len(data) <= size and (piece := file.read(1 << 22)):
                data += piece
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise damaged(str(error)) from None
    if len(data) != size or not size:
        raise damaged(f"its header promises {size:,} values, and {len(data):,} were found")
    return np.frombuffer(data, np.uint8).reshape(shape)


def read_cifar_batch(data: bytes, name: object) -> Batch:
    """Records of 3,073 bytes: the label, then the red, the green and the blue plane."""
    if not data or len(data) % 3073 or max(data[::3073]) > 9:
        raise ValueError(f"{name} is not a whole batch of CIFAR-10. Delete or replace it.")
    records = np.frombuffer(data, np.uint8).reshape(-1, 3073)
    return records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0]


def read_cifar_archive(path: pathlib.Path) -> list[Batch]:
    """The batches in order, read in memory: nothing is unpacked to disk."""
    found = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = pathlib.PurePosixPath(member.name).name
                if name in CIFAR_BATCHES and member.isfile() and member.size <= 3073 * 10_000:
                    found[name] = archive.extractfile(member).read()  # type: ignore[union-attr]
            while archive.fileobj.read(1 << 22):  # gzip checks its sum only at the very end
                pass
    except (EOFError, gzip.BadGzipFile, tarfile.TarError, zlib.error) as error:
        raise ValueError(
            f"{path} is not a whole archive ({error}). Delete or replace it."
        ) from None
    return [read_cifar_batch(found.get(name, b""), f"{name} in {path}") for name in CIFAR_BATCHES]

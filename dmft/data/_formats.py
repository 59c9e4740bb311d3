"""The binary formats of the named data sets. A damaged file gets an error, never a guess."""

import gzip
import math
import pathlib
import zlib

import numpy as np
from jaxtyping import UInt8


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

"""Writing a file whole or not at all, and finding damage when it is read."""

import hashlib
import io
import os
import pathlib
import uuid
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 2  # which adds the checkpoint; a file without one stays at version 1
_SEAL = b"dmft sha256:"  # and the digest of all that comes before it


class NewerFormatError(ValueError):
    """The file may well be whole, so it must not be replaced."""


def write_atomically(path: pathlib.Path, data: bytes | memoryview) -> None:
    """The file is afterwards either whole or as it was, whatever interrupts the write."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}")
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write(dataset: "xarray.Dataset", path: str | os.PathLike) -> None:
    # Built in memory, since HDF5 does not survive a full disk. Checksums make damage show.
    arrays = [name for name, found in dataset.variables.items() if found.ndim and found.size]
    encoding = {name: {"fletcher32": True} for name in arrays if dataset[name].dtype.kind in "fi"}
    buffer = io.BytesIO()
    dataset.to_netcdf(buffer, engine="h5netcdf", encoding=encoding)
    buffer.seek(0, io.SEEK_END)
    buffer.write(_SEAL + hashlib.sha256(buffer.getbuffer()).digest())
    write_atomically(pathlib.Path(path).expanduser(), buffer.getbuffer())


def read(path: str | os.PathLike) -> "xarray.Dataset":
    import xarray

    data = pathlib.Path(path).expanduser().read_bytes()
    # HDF5 does not check all of a file, and can hang or crash on what it misses.
    body, seal, digest = data[: -32 - len(_SEAL)], data[-32 - len(_SEAL) : -32], data[-32:]
    if seal == _SEAL and hashlib.sha256(body).digest() != digest:
        raise ValueError(f"{path} is not a whole netCDF file (it has changed since it was saved)")
    try:
        dataset = xarray.load_dataset(io.BytesIO(data), engine="h5netcdf")
    except Exception as error:  # HDF5 reports damage in many ways
        raise ValueError(f"{path} is not a whole netCDF file ({error})") from None
    if dataset.attrs.get("format") != "dmft.Solution":
        raise ValueError(f"{path} is a netCDF file, but not a saved Solution")
    if dataset.attrs["format_version"] > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {dataset.attrs['format_version']}, and this dmft reads up "
            f"to {FORMAT_VERSION}: upgrade dmft"
        )
    return dataset

"""A Solution as an xarray Dataset, and as a netCDF file. docs/files.md describes the format."""

import dataclasses
import hashlib
import importlib.metadata
import io
import json
import os
import pathlib
import uuid
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..problem._status import Status
from ._settings import Description

FORMAT_VERSION = 1
_SEAL = b"dmft sha256:"  # and the digest of all that comes before it

_SPLITS = ("", "test_", "validation_")
_PAIR, _TWO = ("example", "example_2"), ("step", "example")
_TWO_2 = ("step_2", "example_2")
_AXES = {
    **{f"{split}outputs": ("time", f"{split}example", "output") for split in _SPLITS},
    **{split + score: ("time", "task") for split in _SPLITS for score in ("loss", "accuracy")},
    "width_bias": ("time", "example", "output"),
    "feature_kernel": ("time", "layer", *_PAIR),
    "gradient_kernel": ("time", "layer", *_PAIR),
    "ntk": ("time", *_PAIR),
    "preactivations": ("time", "layer", "example", "sample"),
    "gradients": ("time", "layer", "example", "output", "sample"),
    "two_time_feature_kernel": ("layer", *_TWO, *_TWO_2),
    "two_time_gradient_kernel": ("layer", *_TWO, "output", *_TWO_2, "output_2"),
    "two_time_forward_response": ("coupling", *_TWO, *_TWO_2, "output_2"),
    "two_time_backward_response": ("coupling", *_TWO, "output", *_TWO_2),
}
_CONTEXT = {
    "targets": ("example", "output"),
    "heads": ("example", "output"),
    "example_weights": ("phase", "example"),
    "head_scales": ("output",),
}
_STATS = {
    "residuals": "iteration",
    "rank": "coupling",
    "truncated": "coupling",
    "steps_taken": "phase",
}
_GROUPS = {"_values": "", "_replicas": "replica_", "_left_out": "left_out_"}


def _flat(values: dict[str, Any]) -> dict[str, Any]:
    flat = dict(values)
    if (two_time := flat.pop("two_time", None)) is not None:
        flat |= {f"two_time_{name}": array for name, array in vars(two_time).items()}
    return flat


def to_dataset(solution: Any) -> Any:
    import xarray

    if solution.steps.ndim > 1:
        raise ValueError("This is a batch of solutions: pick one with `jax.tree.map` first")
    found: dict[str, Any] = {}
    for group, prefix in _GROUPS.items():
        for name, array in _flat(getattr(solution, group)).items():
            axes = ("replica",) * bool(prefix) + _AXES[name]
            if array.ndim > len(axes):
                axes = (*axes[:-1], "output", axes[-1], "output_2")
            found[prefix + name] = axes, array
    # For readers with plain xarray; `load` derives these again.
    for name in solution._values:
        if name.endswith(("outputs", "loss", "accuracy")):
            for suffix, array in (
                ("", solution._values[name]),
                ("_stderr", solution._stderr(name)),
            ):
                if array is not None and suffix:
                    found[name + suffix] = _AXES[name], array
                if array is not None and not name.endswith("outputs"):
                    found[f"{name}_matrix{suffix}"] = ("phase", "task"), solution._at(array, True)
    for name, array in solution.stats.items():
        found[f"stats_{name}"] = ("replica", _STATS.get(name))[: array.ndim], array
    found |= {name: (axes, solution._context[name]) for name, axes in _CONTEXT.items()}
    found |= {f"status_{name}": ((), array) for name, array in vars(solution.status).items()}
    found |= dict(
        task_weights=(("phase", "task"), solution.task_weights),
        phase_ends=("phase", solution.phase_ends),
        task_sizes=("task", solution.task_sizes),
    )
    packages = ("dmft-jax", "jax", "jaxlib", "equinox", "diffrax", "optax", "numpy")
    return xarray.Dataset(
        {name: (axes, np.asarray(array)) for name, (axes, array) in found.items()},
        coords=dict(
            time=np.asarray(solution.times),
            steps=("time", np.asarray(solution.steps)),
            task_name=("task", list(solution.task_names)),
        ),
        attrs=dict(
            format="dmft.Solution",
            format_version=FORMAT_VERSION,
            settings=json.dumps(solution.settings),
            versions=json.dumps({name: _version(name) for name in packages}),
            notes=json.dumps(solution.notes),
            status=solution.status.name,
            exact=int(solution._exact),
        ),
    )


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def fields_of(dataset: Any, two_time: Any) -> dict[str, Any]:
    """A Solution's fields. `two_time` is the class that holds two-time kernels."""

    def array(name: str) -> Any:
        values = dataset[name].values
        # float64 stays in NumPy where JAX would round it.
        rounds = values.dtype != jax.dtypes.canonicalize_dtype(values.dtype)
        return values if rounds and values.dtype.kind == "f" else jnp.asarray(values)

    groups = {}
    for group, prefix in _GROUPS.items():
        values = {name: array(prefix + name) for name in _AXES if prefix + name in dataset}
        kernels = {name[9:]: values.pop(name) for name in [*values] if name.startswith("two_time_")}
        groups[group] = values | ({"two_time": two_time(**kernels)} if kernels else {})
    return dict(
        **groups,
        steps=array("steps"),
        times=array("time"),
        task_weights=array("task_weights"),
        status=Status(*(array(f"status_{field.name}") for field in dataclasses.fields(Status))),
        stats={name[6:]: array(name) for name in dataset if name.startswith("stats_")},
        _context={name: array(name) for name in _CONTEXT},
        _description=Description(dataset.attrs["settings"]),
        _checkpoint=None,
        phase_ends=tuple(dataset["phase_ends"].values.tolist()),
        task_sizes=tuple(dataset["task_sizes"].values.tolist()),
        task_names=tuple(dataset["task_name"].values.tolist()),
        num_replicas=dataset["replica_outputs"].shape[0],
        notes=tuple(json.loads(dataset.attrs["notes"])),
        _exact=bool(dataset.attrs["exact"]),
    )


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


def write(dataset: Any, path: str | os.PathLike) -> None:
    # Built in memory, since HDF5 does not survive a full disk. Checksums make damage show.
    arrays = [name for name, found in dataset.variables.items() if found.ndim and found.size]
    encoding = {name: {"fletcher32": True} for name in arrays if dataset[name].dtype.kind in "fi"}
    buffer = io.BytesIO()
    dataset.to_netcdf(buffer, engine="h5netcdf", encoding=encoding)
    buffer.seek(0, io.SEEK_END)
    buffer.write(_SEAL + hashlib.sha256(buffer.getbuffer()).digest())
    write_atomically(pathlib.Path(path), buffer.getbuffer())


def read(path: str | os.PathLike) -> Any:
    import xarray

    data = pathlib.Path(path).read_bytes()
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
        raise ValueError(
            f"{path} has format version {dataset.attrs['format_version']}, and this dmft reads up "
            f"to {FORMAT_VERSION}: upgrade dmft"
        )
    return dataset

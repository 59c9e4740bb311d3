"""A checkpoint as JSON and arrays, with nothing pickled. docs/files.md describes the form."""

import dataclasses
import json
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from ..problem._activations import Activation
from ..problem._sealed import Sealed

# Where a checkpoint of format 2 has examples, which it does not mark as `Private`.
_DATA: dict[str | None, tuple[str, ...]] = {
    "Checkpoint": ("carried", "even_inputs"),
    "KeptExamples": ("x",),
    "ImageBatch": ("images",),
    "UnrolledSchedule": ("x",),
}


class Encoded(eqx.Module):
    """JSON in which {"array": n} stands for the nth of `arrays`."""

    text: str = eqx.field(static=True)
    arrays: tuple[Array | np.ndarray, ...]


class Private(eqx.Module):
    """Inputs or targets, which a file holds only if it is asked to.

    Attributes:
        values: they are empty once they have been left out.
        places: for each row, the task, the split and the row in which it can be found again.
    """

    values: Array | np.ndarray
    places: Int[np.ndarray, "row 3"] | None
    shape: tuple[int, ...] = eqx.field(static=True)


class NotStorableError(Exception):
    """The checkpoint needs something that the file is not to hold."""


def without_data(checkpoint: Encoded) -> Encoded:
    arrays = list(checkpoint.arrays)

    def withhold(node: dict[str, Any]) -> dict[str, Any]:
        kind, fields = node.get("kind"), node.get("fields", {})
        unmarked = any("array" in (fields.get(name) or ()) for name in _DATA.get(kind, ()))
        unmarked &= "history" not in fields  # beside which `carried` is a basis
        if unmarked or (kind == "Private" and fields["places"] is None):
            raise NotStorableError("your examples: pass `data=True` to save them too")
        if kind == "Private":
            arrays[fields["values"]["array"]] = np.zeros(0, np.float32)
        return node

    json.loads(checkpoint.text, object_hook=withhold)
    return Encoded(checkpoint.text, tuple(arrays))


def encoded(checkpoint: PyTree) -> Encoded:
    arrays: list[Array | np.ndarray] = []

    def walk(value: object) -> object:
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return dict(key=walk(jax.random.key_data(value)), impl=str(jax.random.key_impl(value)))
        if isinstance(value, jax.Array | np.ndarray):
            arrays.append(value)
            return dict(array=len(arrays) - 1)
        if isinstance(value, Sealed):
            return dict(sealed=walk(value.opened()))
        if isinstance(value, Activation) and value.name != "custom":
            return value.name
        if type(value).__module__.startswith("dmft.") and dataclasses.is_dataclass(value):
            fields = {f.name: walk(getattr(value, f.name)) for f in dataclasses.fields(value)}
            return dict(kind=type(value).__name__.lstrip("_"), fields=fields)
        if isinstance(value, dict):
            return dict(items=[[name, walk(part)] for name, part in value.items()])
        if isinstance(value, tuple | list):
            return [walk(part) for part in value]
        if value is None or isinstance(value, str | int | float):
            return value
        name = getattr(value, "__name__", type(value).__name__)
        raise NotStorableError(f"your own `{name}`: a file holds no code")

    if isinstance(checkpoint, Encoded):
        return checkpoint
    return Encoded(json.dumps(walk(checkpoint.for_file())), tuple(arrays))

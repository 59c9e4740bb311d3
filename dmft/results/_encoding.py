"""A checkpoint as JSON and arrays, with nothing pickled. docs/files.md describes the form."""

import dataclasses
import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..problem._activations import Activation
from ..problem._sealed import Sealed


class Encoded(eqx.Module):
    """JSON in which {"array": n} stands for the nth of `arrays`."""

    text: str = eqx.field(static=True)
    arrays: tuple[Array | np.ndarray, ...]


class NotStorableError(Exception):
    """The tree holds a user's own code."""


def encoded(tree: PyTree) -> Encoded:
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
        raise NotStorableError(getattr(value, "__name__", type(value).__name__))

    return tree if isinstance(tree, Encoded) else Encoded(json.dumps(walk(tree)), tuple(arrays))

"""The settings of a solve as plain data, which can cross `jit` and be written as JSON."""

import dataclasses
import json
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..problem._activations import Activation
from ..problem._losses import Loss
from ..problem._training import Phase
from ..rules._mup import MuP


class Description(eqx.Module):
    """JSON in which {"array": n} stands for the nth of `arrays`."""

    text: str = eqx.field(static=True)
    arrays: tuple[Array, ...] = ()

    def plain(self) -> dict[str, Any]:
        def fill(found: dict[str, Any]) -> Any:
            if set(found) != {"array"}:
                return found
            # Through the shortest decimal form, so that a float32 0.3 reads as 0.3.
            values = np.asarray(self.arrays[found["array"]])
            return (
                values.astype(str).astype(float) if values.dtype.kind == "f" else values
            ).tolist()

        return json.loads(self.text, object_hook=fill)


def describe(**parts: Any) -> Description:
    arrays: list[Array] = []

    def walk(value: object) -> Any:
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        if isinstance(value, jax.Array | np.ndarray):
            arrays.append(jnp.asarray(value))
            return {"array": len(arrays) - 1}
        if isinstance(value, Activation | Loss) and value.name != "custom":
            return value.name
        if isinstance(value, Activation | Loss):
            return walk(value.function)
        if isinstance(value, MuP):
            return walk(value._described())
        if dataclasses.is_dataclass(value):
            fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
            if isinstance(value, Phase):
                return walk({name: fields[name] for name in ("tasks", "weights", "limits")})
            return {"kind": type(value).__name__} | walk(fields)
        if isinstance(value, dict):
            return {name: walk(part) for name, part in value.items()}
        if isinstance(value, tuple | list):
            return [walk(part) for part in value]
        if value is None or isinstance(value, str | int | float):
            return value
        return f"<{getattr(value, '__qualname__', type(value).__name__)}>"

    text = json.dumps(walk(parts))
    return Description(text, tuple(arrays))

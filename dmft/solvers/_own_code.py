"""A file holds no code. So a checkpoint keeps a mark of the user's own, and asks for it again."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from ..equations._saddle_point import SaddlePoint
from ..problem._arrays import concrete_or_none
from ..problem._networks import Network

_STAND_INS: dict[str, Any] = dict(activation="linear", layer=None, equations=SaddlePoint())


def _marks(owner: PyTree) -> dict[str, tuple[str, Array]]:
    """For each field that holds a user's code: its class, and numbers that tell it from others."""
    found = {}
    if isinstance(owner, Network) and owner.activation.name == "custom":
        found["activation"] = "", owner.activation(jnp.linspace(-8, 8, 66))
    for name in ("layer", "equations"):
        part = getattr(owner, name, None)
        if part is not None and not type(part).__module__.startswith("dmft."):
            leaves = [jnp.ravel(x) for x in jax.tree.leaves(part) if eqx.is_array_like(x)]
            found[name] = type(part).__name__, jnp.concatenate([jnp.zeros(1), *leaves])
    return found


def without_own_code(checkpoint: PyTree) -> PyTree:
    owners = checkpoint.network, checkpoint.solver
    marks = [*map(_marks, owners)]
    plain = (
        dataclasses.replace(owner, **{name: _STAND_INS[name] for name in own})
        for owner, own in zip(owners, marks, strict=True)
    )
    return dataclasses.replace(checkpoint.with_network(*plain), own_code=marks[0] | marks[1])


def with_own_code(checkpoint: PyTree, network: Network, solver: eqx.Module | None) -> PyTree:
    """Return the checkpoint with the code that its file left out, from these two."""
    if not checkpoint.own_code:
        return checkpoint
    given, owners = _marks(network) | _marks(solver), [checkpoint.network, checkpoint.solver]
    for name, (kind, numbers) in checkpoint.own_code.items():
        in_solver = name == "equations"
        if in_solver and solver is not None and checkpoint.schedule is None:
            continue  # they may change from one training to the next
        is_same = name in given and (given[name][0], given[name][1].shape) == (kind, numbers.shape)
        seen = concrete_or_none(given[name][1]) if is_same else None
        if not is_same or (seen is not None and not np.allclose(seen, numbers, 1e-5, 1e-6)):
            raise ValueError(
                f"This checkpoint was trained with your own `{name}`, and a file holds no code: "
                f"pass the `{'solver' if in_solver else 'network'}` that has it"
            )
        part = getattr(solver if in_solver else network, name)
        owners[in_solver] = dataclasses.replace(owners[in_solver], **{name: part})
    return dataclasses.replace(checkpoint.with_network(*owners), own_code=None)

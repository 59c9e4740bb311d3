"""Replicas and samples over the devices of the mesh that `jax.set_mesh` has made current."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, PartitionSpec
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

Tree = TypeVar("Tree")

# Bytes at work on an accelerator. Moving so many takes far longer than launching a step's kernels,
# and it leaves room for a gradient, and for an estimate that is too low.
_BUSY = 2e9
_CACHE = 5e5  # bytes
_MANY = 64  # replicas. Fewer are not worth a program that depends on their number.


def check_mesh(solver: object) -> None:
    mesh = jax.sharding.get_abstract_mesh()
    if AxisType.Explicit in mesh.axis_types:
        raise ValueError(
            "The mesh must have Auto axes, and `jax.make_mesh` gives Explicit ones: build it with "
            "`jax.sharding.Mesh(devices, names)`"
        )
    for axis, name in (("replicas", "replicas"), ("samples", "samples"), ("samples", "width")):
        if (getattr(solver, name, None) or 0) % _devices(axis):
            raise ValueError(
                f"`{name}` is {getattr(solver, name)}, which does not divide among the "
                f"{_devices(axis)} devices on the mesh's {axis!r} axis"
            )


def _devices(axis: str) -> int:
    return jax.sharding.get_abstract_mesh().shape.get(axis, 1)


def is_spread() -> bool:
    return _devices("replicas") * _devices("samples") > 1


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def group_size(replicas: int, size: float) -> int:
    """Return how many replicas of `size` bytes train side by side, on all devices together.

    An accelerator takes as many as keep it busy. A CPU is fastest with one in its cache at a time,
    unless they are many and tiny. The groups are equal, so that one program serves them all.
    """
    devices = _devices("replicas")
    room = _CACHE * (replicas >= _MANY) if on_cpu() else _BUSY * _devices("samples")
    most = max(1, min(int(room / size), replicas // devices))
    return devices * max(n for n in range(1, most + 1) if replicas // devices % n == 0)


def memories() -> int:
    """Return how many memories a solve is divided among. A CPU's devices share one."""
    return 1 if on_cpu() else _devices("replicas") * _devices("samples")


def _placed(tree: Tree, spec: Callable[[Array], PartitionSpec]) -> Tree:
    return jax.tree.map(lambda x: jax.lax.with_sharding_constraint(x, spec(x)), tree)


def over_samples(tree: Tree) -> Tree:
    """Spread arrays whose last axis runs over neurons across the mesh's samples axis."""
    if _devices("samples") == 1:
        return tree
    return _placed(tree, lambda x: PartitionSpec(*[None] * (x.ndim - 1), "samples"))


def everywhere(tree: Tree) -> Tree:
    """Put a whole copy on each device, so that every process can read it."""
    if not is_spread():
        return tree
    return _placed(tree, lambda _: PartitionSpec())


def replica_key(key: PRNGKeyArray, number: Int[Array, ""]) -> PRNGKeyArray:
    return jax.random.fold_in(key, number)


def replica_keys(key: PRNGKeyArray, replicas: int) -> PRNGKeyArray:
    return jax.vmap(replica_key, (None, 0))(key, jnp.arange(replicas))


def over_replicas(
    run: Callable[[PRNGKeyArray, PyTree], Tree],
    key: PRNGKeyArray,
    replicas: int,
    group: int,
    each: PyTree = None,
) -> Tree:
    """`run(key, its part of each)` for every replica, a `group` of them at a time."""
    pairs = replica_keys(key, replicas), each
    if group == 1:
        return everywhere(jax.lax.map(lambda pair: run(*pair), pairs))

    def together(pairs: PyTree) -> Tree:
        if _devices("replicas") == 1:
            return jax.vmap(run)(*pairs)
        pairs = _placed(pairs, lambda _: PartitionSpec("replicas"))
        return jax.vmap(run, spmd_axis_name="replicas")(*pairs)

    rounds = jax.tree.map(lambda x: x.reshape(replicas // group, group, *x.shape[1:]), pairs)
    found = everywhere(jax.lax.map(together, rounds))
    return jax.tree.map(lambda x: x.reshape(replicas, *x.shape[2:]), found)

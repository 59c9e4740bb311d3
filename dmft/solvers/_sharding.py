"""Replicas and samples over the devices of the mesh that `jax.set_mesh` has made current."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, PartitionSpec
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

Tree = TypeVar("Tree")


def check_mesh(solver: object) -> None:
    mesh = jax.sharding.get_abstract_mesh()
    if AxisType.Explicit in mesh.axis_types:
        raise ValueError(
            "The mesh must have Auto axes, and `jax.make_mesh` gives Explicit ones: build it with "
            "`jax.sharding.Mesh(devices, names)`"
        )
    for axis, name in (("replicas", "replicas"), ("samples", "samples"), ("samples", "width")):
        if (getattr(solver, name, None) or 0) % devices_on(axis):
            raise ValueError(
                f"`{name}` is {getattr(solver, name)}, which does not divide among the "
                f"{devices_on(axis)} devices on the mesh's {axis!r} axis"
            )


def devices_on(axis: str) -> int:
    return jax.sharding.get_abstract_mesh().shape.get(axis, 1)


def is_spread() -> bool:
    return devices_on("replicas") * devices_on("samples") > 1


def _placed(tree: Tree, spec: Callable[[Array], PartitionSpec]) -> Tree:
    return jax.tree.map(lambda x: jax.lax.with_sharding_constraint(x, spec(x)), tree)


def over_samples(tree: Tree) -> Tree:
    """Spread arrays whose last axis runs over neurons across the mesh's samples axis."""
    if devices_on("samples") == 1:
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
        if devices_on("replicas") == 1:
            return jax.vmap(run)(*pairs)
        pairs = _placed(pairs, lambda _: PartitionSpec("replicas"))
        return jax.vmap(run, spmd_axis_name="replicas")(*pairs)

    rounds = jax.tree.map(lambda x: x.reshape(replicas // group, group, *x.shape[1:]), pairs)
    found = everywhere(jax.lax.map(together, rounds))
    return jax.tree.map(lambda x: x.reshape(replicas, *x.shape[2:]), found)

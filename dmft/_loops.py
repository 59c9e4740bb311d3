"""Loops and branches that work under `vmap` and in both modes of autodiff, in little memory."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, Bool, Int, PyTree

from ._arrays import is_eager

Carry = TypeVar("Carry")
Tree = TypeVar("Tree")


def zeros(shapes: Tree, lead: tuple[int, ...] = ()) -> Tree:
    return jax.tree.map(lambda leaf: jnp.zeros(lead + leaf.shape, leaf.dtype), shapes)


@jax.custom_batching.custom_vmap
def any_in_batch(flag: Array) -> Array:
    """Return `flag`; or under `vmap`, one flag that says whether any in the batch is set."""
    return flag


@any_in_batch.def_vmap
def _(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_in_batch(flags.any()), False


def is_batched(tree: PyTree) -> PyTree[bool]:
    """Return, for each leaf, whether it varies along the axis of the `vmap` that is running."""
    leaves, structure = jax.tree.flatten(tree)
    arrays, found = {n: x for n, x in enumerate(leaves) if eqx.is_array(x)}, {}
    probe = jax.custom_batching.custom_vmap(lambda arrays: ())

    @probe.def_vmap
    def _(size: int, batched: list[dict[int, bool]], arrays: PyTree) -> tuple[tuple, tuple]:
        found.update(batched[0])  # only a batching rule is told
        return (), ()

    probe(arrays)
    return jax.tree.unflatten(structure, [found.get(n, False) for n in range(len(leaves))])


def batched_with(given: PyTree, tree: Tree) -> Tree:
    """Return `tree`, whose real numbers have the axis of any `vmap` over `given`.

    A derivative rule needs this where a tangent depends on more than its value does: JAX settles
    the axes of a compiled batch from the values alone, before it has seen the rule.
    """
    if is_eager(given):
        return tree
    floats, rest = eqx.partition(tree, eqx.is_inexact_array)
    floats, structure = jax.tree.flatten(floats)
    floats = _depending_on(jax.tree.leaves(eqx.filter(given, eqx.is_array)), floats)
    return eqx.combine(jax.tree.unflatten(structure, floats), rest)


@jax.jit
def _depending_on(arrays: list[Array], values: list[Array]) -> list[Array]:
    either = jnp.stack([jnp.all(x == x) for x in arrays]).all()
    return [jnp.where(either, x, x) for x in values]  # XLA removes all of this


def when(is_needed: Bool[Array, ""], compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """`compute()` if it is needed, and `otherwise` if not.

    Under `vmap`, `lax.cond` always computes. This does so only if one of the batch needs it.
    """
    return jax.lax.cond(
        any_in_batch(is_needed),
        lambda: optax.tree.where(is_needed, compute(), otherwise),
        lambda: otherwise,
    )


def repeat(
    step: Callable[[Carry, Array], Carry], carry: Carry, count: Int[Array, ""], bound: int | None
) -> Carry:
    """Apply `step(carry, index)` `count` times, where `count` may be traced.

    Reverse mode needs a `bound` on it. Without one, the loop compiles sooner.
    """
    if bound is None:
        return jax.lax.fori_loop(0, count, lambda index, carry: step(carry, index), carry)

    def body(carry: Carry, index: Array) -> tuple[Carry, None]:
        return jax.lax.cond(index < count, lean, lambda carry, _: carry, carry, index), None

    lean = jax.checkpoint(step, prevent_cse=False)
    return jax.lax.scan(body, carry, jnp.arange(bound))[0]


def lean_scan(
    body: Callable[[Carry, Any], tuple[Carry, Any]], carry: Carry, items: PyTree, group: int = 0
) -> tuple[Carry, Any]:
    """`lax.scan` whose reverse mode keeps one carry for each `group` of items (by default √n).

    The last item is repeated to fill the last group: the caller must make that harmless.
    """
    count = len(jax.tree.leaves(items)[0])
    group = group or math.isqrt(count)
    order = jnp.minimum(jnp.arange(-(-count // group) * group), count - 1).reshape(-1, group)

    def run(carry: Carry, indices: Array) -> tuple[Carry, Any]:
        return jax.lax.scan(body, carry, jax.tree.map(lambda x: jnp.asarray(x)[indices], items))

    carry, results = jax.lax.scan(jax.checkpoint(run, prevent_cse=False), carry, order)
    return carry, jax.tree.map(lambda x: x.reshape(order.size, *x.shape[2:])[:count], results)


def without_dead_code(function: Callable[[PyTree], PyTree], arrays: PyTree) -> PyTree:
    """Return `function(arrays)`, less the work whose results are unused.

    JAX removes that by itself, but not within a `while_loop`; and XLA leaves it in an inner loop.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(arrays)
    needed, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    results = jax.core.eval_jaxpr(needed, traced.consts, *jax.tree.leaves(arrays))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)

"""Compiled programs, of which a process can hold only so many."""

import functools
import pathlib
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

import jax

from ..problem._sealed import Sealed

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_KEPT = 16  # a compiled solve holds about 20 MB and 500 memory mappings


def bounded_jit(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`eqx.filter_jit` that keeps only the programs for the most recently used shapes."""

    @functools.lru_cache(maxsize=_KEPT)
    def program(signature: Hashable) -> Callable[[Sealed], Sealed]:
        # JAX frees a function's programs with it, so each signature gets a function of its own.
        def run(sealed: Sealed) -> Sealed:
            arguments, keywords = sealed.opened()
            return Sealed.of(function(*arguments, **keywords))

        run.__name__ = run.__qualname__ = function.__name__
        return jax.jit(run)

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        sealed = Sealed.of((arguments, keywords))
        leaves, structure = jax.tree.flatten(sealed)
        return program((structure, *((x.shape, x.dtype) for x in leaves)))(sealed).opened()

    return call


def make_room_to_compile() -> None:
    """Drop all of JAX's programs once half of the memory mappings that Linux allows are in use.

    XLA crashes when they run out, and the caller's own `jit`s hold mappings too.
    """
    try:
        allowed = int(pathlib.Path("/proc/sys/vm/max_map_count").read_text())
        used = pathlib.Path("/proc/self/maps").read_bytes().count(b"\n")
    except OSError:
        return
    if 2 * used > allowed:
        jax.clear_caches()

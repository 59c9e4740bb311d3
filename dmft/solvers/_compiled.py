"""Compiled programs, of which a process can hold only so many."""

import functools
import os
import pathlib
import threading
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

import jax

from ..problem._sealed import Sealed

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_KEPT = 16  # a compiled solve holds about 20 MB and 500 memory mappings
_ONCE = threading.Lock()


def bounded_jit(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`eqx.filter_jit` that keeps only the programs for the most recently used shapes."""

    @functools.lru_cache(maxsize=_KEPT)
    def program(signature: Hashable) -> Callable[[Sealed], Sealed]:
        # JAX frees a function's programs with it, so each signature gets a function of its own.
        def run(sealed: Sealed) -> Sealed:
            arguments, keywords = sealed.opened()
            return Sealed.of(function(*arguments, **keywords))

        _quieten_the_cache()
        run.__name__ = run.__qualname__ = function.__name__
        return jax.jit(run)

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        sealed = Sealed.of((arguments, keywords))
        leaves, structure = jax.tree.flatten(sealed)
        return program((structure, *((x.shape, x.dtype) for x in leaves)))(sealed).opened()

    return call


def _quieten_the_cache() -> None:
    """XLA logs a false error about CPU features for each program that it loads from the disk.

    Real failures are exceptions. A user who has chosen a level of logging keeps it.
    """
    settings = jax.config.values
    is_chosen = (
        settings["jax_logging_level"] != "NOTSET" or os.getenv("TF_CPP_MIN_LOG_LEVEL") == "0"
    )
    if settings["jax_compilation_cache_dir"] and not is_chosen and _ONCE.acquire(blocking=False):
        # Going back restores Python's loggers, and leaves XLA's at the level that it was given.
        for level in ("CRITICAL", "NOTSET"):
            jax.config.update("jax_logging_level", level)


_quieten_the_cache()  # for a cache that the environment names; `bounded_jit` sees a later one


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

"""Compiled programs, of which a process can hold only so many."""

import contextlib
import dataclasses
import enum
import functools
import itertools
import os
import pathlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
from jaxtyping import PyTree

from .._arrays import product_precision

Result = TypeVar("Result")

_KEPT = 128  # a program holds up to 20 MB and 500 memory mappings, and most a tenth of that
_LARGE = 2**20  # numbers
_ONCE = threading.Lock()


_ARRAY = object()  # stands for one among the static leaves


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sealed:
    """A tree whose functions are static, as `eqx.partition` would make them.

    It is also flat. A replica passes from one program to the next without being rebuilt, which
    for a small one would take longer than its training.
    """

    arrays: tuple[Any, ...]
    rest: tuple[tuple[Hashable, ...], Any] = dataclasses.field(metadata=dict(static=True))

    @staticmethod
    def of(tree: PyTree) -> "Sealed":
        leaves, structure = jax.tree.flatten(tree)
        moves = [eqx.is_array(x) or isinstance(x, jax.ShapeDtypeStruct) for x in leaves]
        pairs = list(zip(leaves, moves, strict=True))
        static = tuple(_ARRAY if is_array else x for x, is_array in pairs)
        return Sealed(tuple(x for x, is_array in pairs if is_array), (static, structure))

    def opened(self) -> PyTree:
        (leaves, structure), arrays = self.rest, iter(self.arrays)
        return jax.tree.unflatten(structure, [next(arrays) if x is _ARRAY else x for x in leaves])


class Effort(enum.Enum):
    """How hard XLA works on a program for the CPU. The value is LLVM's level of optimisation."""

    LEAST = 0  # it compiles seven times as fast as in full, and runs about ten times slower
    SOME = 1  # twice as fast; products keep their speed, and functions such as tanh lose 4 times
    FULL = None

    @property
    def options(self) -> dict[str, int | bool] | None:
        if self is Effort.FULL or jax.default_backend() != "cpu":
            return None
        options = dict(xla_backend_optimization_level=self.value)
        # The older code generator is the quicker one. Stages compile side by side, so splitting
        # each over the cores only adds work. An unknown option is an error.
        quicker = dict(xla_cpu_use_fusion_emitters=False, xla_cpu_parallel_codegen_split_count=1)
        return options | quicker if jax.__version__.startswith("0.10.") else options


class Program:
    """A function compiled for one signature. It takes its arguments in sealed tuples."""

    def __init__(self, function: Callable[..., object], effort: Effort):
        # JAX frees a function's programs with it, so each signature gets a function of its own.
        def run(*parts: Sealed) -> Sealed:
            if effort is Effort.FULL:  # a solve makes room for its small programs itself
                make_room_to_compile()
            found = function(*(one for part in parts for one in part.opened()))
            # XLA would copy an argument that is returned, such as the data in every replica.
            large = {id(x): _Given(n) for n, x in enumerate(_arrays(parts)) if x.size > _LARGE}
            return Sealed.of(jax.tree.map(lambda x: large.get(id(x), x), found) if large else found)

        _quieten_the_cache()
        run.__name__ = run.__qualname__ = function.__name__.lstrip("_")
        self.jitted = jax.jit(run, compiler_options=effort.options)
        self.effort = effort
        self._shapes: Sealed | None = None
        self.compiling: threading.Thread | None = None

    def __call__(self, *parts: Sealed) -> Sealed:
        while self.compiling is not None and self.compiling.is_alive():
            self.compiling.join(0.01)  # so that Ctrl-C is felt
        return _with_given(self.jitted(*parts), parts)

    def compile_ahead(self, *parts: Sealed) -> Sealed:
        """Start compiling into JAX's cache on another thread, and return the result's shapes."""
        if self.compiling is None:
            lowered, is_double = self.jitted.lower(*parts), is_double_precision()

            def compile_quietly() -> None:
                # Precision is set for each thread. After an error, the call compiles and raises.
                with jax.enable_x64(is_double), contextlib.suppress(Exception):
                    lowered.compile()

            self._shapes = lowered.out_info
            self.compiling = threading.Thread(target=compile_quietly)
            self.compiling.start()
        return self.shapes(*parts)

    def for_threads(self, *parts: Sealed) -> Callable[..., Sealed]:
        """Return it as compiled under this thread's settings of JAX, which others do not share."""
        compiled, is_double = self.jitted.lower(*parts).compile(), is_double_precision()

        def call(*parts: Sealed) -> Sealed:
            with jax.enable_x64(is_double):
                return _with_given(jax.block_until_ready(compiled(*parts)), parts)

        return call

    def shapes(self, *parts: Sealed) -> Sealed:
        if self._shapes is None:
            self._shapes = self.jitted.eval_shape(*parts)
        return _with_given(self._shapes, parts)


@dataclasses.dataclass(frozen=True)
class _Given:
    """Stands in a program's result for this one of its arguments' arrays."""

    number: int


def _arrays(parts: Sequence[Sealed]) -> list[Any]:
    return [array for part in parts for array in part.arrays]


def _with_given(found: Sealed, parts: Sequence[Sealed]) -> Sealed:
    if not any(isinstance(leaf, _Given) for leaf in found.rest[0]):
        return found
    given = _arrays(parts)
    return Sealed.of(
        jax.tree.map(lambda x: given[x.number] if isinstance(x, _Given) else x, found.opened())
    )


def is_double_precision() -> bool:
    return jax.dtypes.canonicalize_dtype(float).itemsize == 8


def signature_of(*parts: Sealed) -> Hashable:
    canonical = functools.partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)
    return (
        is_double_precision(),
        product_precision(),
        *((p.rest, *((x.shape, canonical(x.dtype)) for x in p.arrays)) for p in parts),
    )


def program_of(function: Callable[..., object], effort: Effort, *parts: Sealed) -> Program:
    """Only the programs that were used most recently are kept."""
    return _program(function, effort, signature_of(*parts))


@functools.lru_cache(maxsize=_KEPT)
def _program(function: Callable[..., object], effort: Effort, signature: Hashable) -> Program:
    return Program(function, effort)


def is_new(signature: Hashable) -> bool:
    """Whether this has not been asked lately."""
    return next(_calls(signature)) == 0


@functools.lru_cache(maxsize=_KEPT)
def _calls(signature: Hashable) -> Iterator[int]:
    return itertools.count()


def bounded_jit(function: Callable[..., Result]) -> Callable[..., Result]:
    """`eqx.filter_jit`, with a bound on the programs that are kept."""

    @functools.wraps(function)
    def call(*arguments: object) -> Result:
        sealed = Sealed.of(arguments)
        return program_of(function, Effort.FULL, sealed)(sealed).opened()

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

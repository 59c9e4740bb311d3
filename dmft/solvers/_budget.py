"""Memory estimates, so that a problem that cannot fit is refused before any work."""

import os
import pathlib

import jax
import jax.numpy as jnp

from ..problem._problem import Problem
from ._inputs import carried_examples
from ._record import Record, Timeline
from ._sharding import at_once


def float_bytes() -> int:
    return jnp.result_type(float).itemsize


def inspected_fields(problem: Problem, record: Record) -> int:
    """Arrays over neurons that recording kernels or samples needs."""
    inspects = record.kernels or record.samples
    return problem.network.depth * problem.trained * (2 + problem.num_outputs) if inspects else 0


def population_bytes(
    problem: Problem, record: Record, samples: int, replicas: int, rank: int
) -> float:
    depth, inputs = problem.network.depth, problem.x.shape[1]
    batch = max(problem.batch_size, min(len(problem.x), 256))
    carried = carried_examples(problem) or inputs
    rows = 2 * inputs + 3 * carried + 5 * depth * batch + 4 * (depth - 1) * rank
    rows += inspected_fields(problem, record)
    state = carried + 2 * (depth - 1) * rank
    rows += state * (len(jax.tree.leaves(problem.terms)) + 2 * replicas * record.checkpoint)
    return float_bytes() * (at_once(replicas) * samples * rows + 3 * problem.x.size)


def record_bytes(problem: Problem, record: Record, timeline: Timeline, replicas: int) -> float:
    depth, trained, outputs = problem.network.layers, problem.trained, problem.num_outputs
    values = 3 * problem.y.size + depth * trained * (1 + outputs) * record.samples
    if record.kernels:
        values += trained**2 * (depth + (depth + 1) * (outputs**2 if record.per_output else 1))
    return float_bytes() * values * timeline.size * (replicas + 1)


def available_bytes() -> float:
    limits = [(jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")]
    if limits[0] is None:
        if hasattr(os, "sysconf"):
            limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        container = pathlib.Path("/sys/fs/cgroup/memory.max")
        if container.exists() and container.read_text().strip().isdigit():
            limits.append(int(container.read_text()))
    return min((limit for limit in limits if limit), default=float("inf"))


def make_room_to_compile() -> None:
    """A compiled solve takes some 600 memory mappings on a CPU, and Linux allows a process about
    65,000. XLA crashes when they run out, so past half of them JAX's compiled programs are dropped.
    """
    try:
        allowed = int(pathlib.Path("/proc/sys/vm/max_map_count").read_text())
        used = pathlib.Path("/proc/self/maps").read_bytes().count(b"\n")
    except OSError:
        return
    if 2 * used > allowed:
        jax.clear_caches()


def readable(size: float) -> str:
    for unit, step in (("TB", 1e12), ("GB", 1e9)):
        if size >= step:
            return f"{size / step:,.1f} {unit}"
    return f"{size / 1e6:.0f} MB"


def refuse_if_too_large(working: float, records: float, advice: str) -> None:
    available = available_bytes()
    if working + records <= available:
        return
    if records > working:
        advice = "Record less: fewer times with `Record(per_phase=1)`, or no kernels or samples."
    raise MemoryError(
        f"This solve needs about {readable(working + records)} of memory, and the device has "
        f"{readable(available)}. {advice}"
    )

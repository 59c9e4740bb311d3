import gc
import os

import jax
import pytest

from dmft.solvers import _once
from dmft.solvers._compiled import Effort, make_room_to_compile
from dmft.solvers._eager import Eager
from dmft.solvers.population._control import corrected

# Most of the tests' time is compiling. With XLA's older code generator and no optimisation, it is
# about 7 times as fast. `--default-compiler` tests the code that users get.
QUICK_CODEGEN = (
    "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=1 "
    "--xla_cpu_parallel_codegen_split_count=1"
)
IS_KNOWN = jax.__version__.startswith("0.10.")  # an unknown flag aborts XLA
WORTH_OPTIMIZING = 2e9  # multiply-adds


class Vectorized:
    """An effort for a program that runs many times: the newer code generator's tanh is faster."""

    value = Effort.FULL.value
    options = dict(xla_cpu_use_fusion_emitters=True) if IS_KNOWN else None


def pytest_addoption(parser):
    parser.addoption("--default-compiler", action="store_true", help="leave XLA's settings alone")


def pytest_configure(config):
    flags = os.environ.get("XLA_FLAGS", "")
    if not config.option.default_compiler and IS_KNOWN:
        os.environ["XLA_FLAGS"] = flags if QUICK_CODEGEN in flags else f"{flags} {QUICK_CODEGEN}"
    # Tracing makes millions of small objects, and a traceback for each operation.
    gc.set_threshold(200_000, 50, 50)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # Each worker gets its own cores: XLA's threads would otherwise wait on each other's.
    worker = getattr(config, "workerinput", None)
    if worker and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        own = cores[int(worker["workerid"].removeprefix("gw")) :: worker["workercount"]]
        os.sched_setaffinity(0, own or cores)


@pytest.fixture(autouse=True, scope="session")
def _shared_compilations(tmp_path_factory):
    """Modules and workers compile many of the same programs. `DMFT_TEST_CACHE` lets runs share."""
    base = tmp_path_factory.getbasetemp()
    folder = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = os.environ.get("DMFT_TEST_CACHE") or folder / "compiled"
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def _room_to_compile():
    """Tests compile much that is not a solve."""
    make_room_to_compile()


@pytest.fixture(autouse=True)
def _optimize_only_long_solves(request, monkeypatch):
    if request.config.option.default_compiler:
        return
    always = bool(request.node.get_closest_marker("optimized"))
    work_of, run, is_short = _once.work_of, Eager._run, not always

    def noted(*problem):
        nonlocal is_short
        work = work_of(*problem)
        is_short = not always and work < WORTH_OPTIMIZING
        jax.config.update("jax_disable_most_optimizations", is_short)
        return work

    def with_little_effort(self, stage, effort, *arguments):
        # Unoptimised, a kernel's product with a vector is 40 times slower.
        has_kernels = stage is corrected and arguments[0].arrays[1].size > 20_000
        if is_short and not has_kernels:
            effort = Effort.LEAST
        elif always and effort is Effort.FULL:
            effort = Vectorized
        return run(self, stage, effort, *arguments)

    jax.config.update("jax_disable_most_optimizations", not always)
    monkeypatch.setattr(_once, "work_of", noted)
    monkeypatch.setattr(Eager, "_run", with_little_effort)
    if not always:  # a worker has one core, so compiling ahead on threads would gain nothing
        monkeypatch.setattr(_once, "is_new", lambda signature: False)

import os

import jax
import pytest

from dmft.solvers._compiled import make_room_to_compile

# XLA's older code generator compiles in about half the time. `make test` keeps the default one.
QUICK_CODEGEN = "--xla_cpu_use_fusion_emitters=false"


def pytest_configure(config):
    flags = os.environ.get("XLA_FLAGS", "")
    # An unknown flag aborts XLA, so it is set only where it is known.
    if config.option.markexpr == "slow" and jax.__version__.startswith("0.10."):
        os.environ["XLA_FLAGS"] = flags if QUICK_CODEGEN in flags else f"{flags} {QUICK_CODEGEN}"
    # Each worker gets its own cores: XLA's threads would otherwise wait on each other's.
    worker = getattr(config, "workerinput", None)
    if worker and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        own = cores[int(worker["workerid"].removeprefix("gw")) :: worker["workercount"]]
        os.sched_setaffinity(0, own or cores)


@pytest.fixture(autouse=True, scope="session")
def _shared_compilations(tmp_path_factory):
    """Modules and workers compile many of the same programs, and every run starts without any."""
    base = tmp_path_factory.getbasetemp()
    folder = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    """Hundreds of them would otherwise add up to gigabytes."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _room_to_compile():
    """Tests compile much that is not a solve."""
    make_room_to_compile()


@pytest.fixture(scope="module")
def quick_compile():
    """For modules of many small programs, which take far longer to optimise than to run."""
    worthwhile = QUICK_CODEGEN not in os.environ.get("XLA_FLAGS", "")
    jax.config.update("jax_disable_most_optimizations", worthwhile)
    yield
    jax.config.update("jax_disable_most_optimizations", False)

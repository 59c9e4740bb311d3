import jax
import pytest

from dmft.solvers._budget import make_room_to_compile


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
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)

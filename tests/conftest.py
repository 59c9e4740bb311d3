import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    """Hundreds of them would otherwise add up to gigabytes."""
    yield
    jax.clear_caches()

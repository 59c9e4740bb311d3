import pytest


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield torch


@pytest.fixture
def zoo(torch):
    import zoo

    return zoo

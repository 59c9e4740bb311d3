import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest
from cases import approx, needs_mnist

import dmft
from dmft.data import _sets
from dmft.data._formats import read_idx

IMAGES = np.arange(24, dtype=np.uint8).reshape(6, 2, 2)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A tiny MNIST on a loopback server, whose first mirror has nothing."""
    served, hashes = tmp_path / "served", []
    served.mkdir()
    for name in _sets.IDX_FILES:
        data = gzip.compress(idx(IMAGES if "images" in name else np.arange(6, dtype=np.uint8)))
        (served / name).write_bytes(data)
        hashes.append(hashlib.sha256(data).hexdigest())
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setattr(_sets, "MNIST_MIRRORS", (address + "empty/", address))
        monkeypatch.setattr(_sets, "MNIST_HASHES", tuple(hashes))
        monkeypatch.setenv("DMFT_DATA", str(tmp_path / "data"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield served
        server.shutdown()


def test_a_download_falls_back_to_a_mirror_and_is_kept(mirror):
    np.testing.assert_allclose(dmft.data.load("mnist").x, IMAGES / 255)
    for path in mirror.iterdir():
        path.unlink()
    assert dmft.data.load("mnist").test.labels.tolist() == list(range(6))


def test_a_corrupt_download_is_dropped_and_the_error_says_what_to_put_where(mirror, tmp_path):
    (mirror / _sets.IDX_FILES[0]).write_bytes(b"not it")
    with pytest.raises(FileNotFoundError, match=r"Put it at .*mnist.train-images-idx3-ubyte\.gz"):
        dmft.data.load("mnist")
    assert not list((tmp_path / "data" / "mnist").iterdir())


@pytest.mark.parametrize("wrap", [bytes, gzip.compress])
def test_every_truncation_and_a_huge_header_are_refused(tmp_path, wrap):
    path, whole = tmp_path / "images", wrap(idx(IMAGES))
    path.write_bytes(whole)
    np.testing.assert_array_equal(read_idx(path, 3), IMAGES)
    huge = wrap(idx(IMAGES)[:4] + b"\xff" * 12 + b"abc")
    for damaged in [whole[:length] for length in range(len(whole))] + [huge]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="not a whole IDX file"):
            read_idx(path, 3)


@needs_mnist
def test_real_mnist():
    mnist = dmft.data.load("mnist")
    assert (mnist.x.shape, mnist.test.x.shape) == ((60000, 28, 28), (10000, 28, 28))
    assert mnist.labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert float(mnist.x.mean()) == approx(0.1307, abs=1e-4)

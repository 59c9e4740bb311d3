import functools
import gzip
import hashlib
import http.server
import tarfile
import threading

import numpy as np
import pytest
from cases import approx, needs_mnist

import dmft
from dmft.data import _sets
from dmft.data._files import data_folder
from dmft.data._formats import CIFAR_BATCHES, read_idx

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
    np.testing.assert_allclose(dmft.data.load("mnist", subset=True).x, IMAGES / 255)
    for path in mirror.iterdir():
        path.unlink()
    assert dmft.data.load("mnist", subset=True).test.labels.tolist() == list(range(6))
    with pytest.raises(ValueError, match=r"holds 6 training .* has 60,000 .*`subset=True`"):
        dmft.data.load("mnist")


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


def test_cifar_from_its_archive(mirror, monkeypatch):
    record = bytes([7] + [10] * 1024 + [20] * 1024 + [30] * 1023 + [255])
    with tarfile.open(mirror / "cifar-10-binary.tar.gz", "w:gz") as archive:
        for name in CIFAR_BATCHES:
            (mirror / name).write_bytes(record)
            archive.add(mirror / name, f"cifar-10-batches-bin/{name}")
    whole = (mirror / "cifar-10-binary.tar.gz").read_bytes()
    monkeypatch.setattr(_sets, "CIFAR_MIRRORS", _sets.MNIST_MIRRORS)
    monkeypatch.setattr(_sets, "CIFAR_HASH", hashlib.sha256(whole).hexdigest())
    with pytest.raises(ValueError, match="`subset=True`"):
        dmft.data.load("CIFAR-10")
    cifar = dmft.data.load("CIFAR-10", subset=True)
    assert cifar.labels.tolist() == [7] * 5
    np.testing.assert_allclose(cifar.test.x[0, [0, -1], -1] * 255, [[10, 20, 30], [10, 20, 255]])

    (data_folder() / "cifar10" / "cifar-10-binary.tar.gz").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(ValueError, match="not a whole"):
        dmft.data.load("cifar10")


@pytest.mark.skipif(not (data_folder() / "cifar10").is_dir(), reason="CIFAR-10 is not on disk")
def test_real_cifar():
    cifar = dmft.data.load("cifar10", subset=True)
    assert cifar.labels[:5].tolist() == [6, 9, 9, 4, 1]
    np.testing.assert_allclose(cifar.x[0, 0, 0] * 255, [59, 62, 63], rtol=1e-6)


def test_fashion_mnist_has_its_own_folder(mirror, monkeypatch):
    monkeypatch.setattr(_sets, "FASHION_MIRRORS", _sets.MNIST_MIRRORS)
    monkeypatch.setattr(_sets, "FASHION_HASHES", _sets.MNIST_HASHES)
    assert dmft.data.load("fashion-mnist", subset=True).x.shape == IMAGES.shape
    assert [path.name for path in data_folder().iterdir()] == ["fashion_mnist"]

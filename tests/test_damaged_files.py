"""A damaged file is read as it was, or refused by a ValueError that names it.

Text, and raw IDX and CIFAR files, have no checksum, so there a changed value cannot show.
"""

import gzip
import io
import pathlib
import tarfile

import jax
import numpy as np
import pandas
import pytest
import xarray
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dmft
from dmft.data._formats import CIFAR_BATCHES, read_cifar_archive, read_idx
from dmft.solvers import _snapshot

STORED = pathlib.Path(__file__).parent / "stored" / "solution_v1.nc"
IMAGES = np.random.default_rng(0).integers(0, 10, (3, 5, 5), np.uint8)


def idx(path):
    header = bytes([0, 0, 8, 3]) + np.array(IMAGES.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(header + IMAGES.tobytes()))
    return lambda: read_idx(path, 3)


def cifar(path):
    with tarfile.open(path, "w:gz") as archive:
        for name in CIFAR_BATCHES:
            member = tarfile.TarInfo(name)
            member.size = 3073
            archive.addfile(member, io.BytesIO(np.resize(IMAGES, 3073).tobytes()))
    return lambda: np.array([images for images, _ in read_cifar_archive(path)])


def arrays(path):
    with path.open("wb") as file:
        np.savez(file, x=IMAGES, y=np.arange(3.0))
    return lambda: dmft.data.read(path, target="y").x


def workbook(path):
    pytest.importorskip("openpyxl")
    pandas.DataFrame(IMAGES[0] / 4, columns=list("abcdy")).to_excel(path)
    return lambda: dmft.data.read(path, target="y").x


def results(path):
    dmft.Solution.load(STORED).save(path, data=True)
    return lambda: dmft.Solution.load(path).replicas.ntk


@pytest.mark.parametrize("write", [idx, cifar, arrays, workbook, results])
def test_truncated_and_corrupt_files(write, tmp_path):
    path = tmp_path / ("damaged.xlsx" if write is workbook else "damaged.npz")
    read = write(path)
    whole, expected = path.read_bytes(), read()
    places = st.integers(0, len(whole) - 1)

    @settings(max_examples=150, deadline=None, derandomize=True, database=None)
    @given(place=places, patch=st.binary(max_size=8))
    def check(place, patch):
        path.write_bytes(whole[:place] + patch + whole[place + len(patch) :] * bool(patch))
        try:
            found = read()
        except ValueError as error:
            assert path.name in str(error)
        else:
            np.testing.assert_array_equal(found, expected)

    check()


def test_a_snapshot_with_any_byte_changed_or_cut_off_gives_a_fresh_start(tmp_path, monkeypatch):
    monkeypatch.setattr(_snapshot, "_SECONDS", 0)
    snapshot, blank = _snapshot.Snapshot(tmp_path / "point", ""), np.zeros(2, np.float32)
    snapshot.write([blank + 1], blank + 2, 3, is_last=False)
    np.testing.assert_array_equal(
        np.hstack(jax.tree.leaves(snapshot.read(blank, blank))), [1, 1, 2, 2, 3]
    )
    whole = snapshot.path.read_bytes()
    for place, byte in enumerate(whole):
        for rest in (b"", bytes([byte ^ 0x41]) + whole[place + 1 :]):
            snapshot.path.write_bytes(whole[:place] + rest)
            assert snapshot.read(blank, blank) == ([], blank, 0)


def test_damage_to_a_table_changes_no_other_row_and_loses_none(tmp_path):
    """Whatever is read must be what splitting each line at its commas gives."""
    path, outcomes = tmp_path / "damaged.csv", set()
    rows = [f"{n}.5,-{3 * n % 7},{'cat' if n % 2 else 'dog'}" for n in range(6)]
    junk = st.text('",;.-7e x\t#\0ä', max_size=2)
    edits = st.tuples(st.integers(0, 5), st.integers(0, 10), st.integers(0, 2), junk)

    @settings(max_examples=300, deadline=None, derandomize=True, database=None)
    @given(edits=st.lists(edits, min_size=1, max_size=2))
    @example(edits=[(1, 7, 0, '"'), (4, 10, 0, '"')])
    def check(edits):
        lines = list(rows)
        for row, place, cut, patch in edits:
            lines[row] = lines[row][:place] + patch + lines[row][place + cut :]
        path.write_text("\n".join(["a,b,label", *lines]), "utf-8")
        try:
            task = dmft.data.read(path, target="label")
        except ValueError as error:
            assert path.name in str(error) and lines != rows
            outcomes.add("refused")
            return
        cells = [[cell.strip().strip('"') for cell in line.split(",")] for line in lines]
        expected = np.array([[float(a), float(b)] for a, b, *_ in cells], task.x.dtype)
        np.testing.assert_array_equal(task.x, expected)
        assert [task.classes[label].strip('"') for label in task.labels] == [c[2] for c in cells]
        outcomes.add("changed" if lines != rows else "whole")

    check()
    assert outcomes >= {"refused", "changed"}


def test_a_header_that_promises_terabytes_is_refused(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, dict(descr="<f8", fortran_order=False, shape=(10**6,) * 2)
        )
    with pytest.raises(ValueError, match=r"a\.npy"):
        dmft.data.read(tmp_path / "a.npy", target=0)


@pytest.mark.optimized  # as the stored file's writer was, so that both round alike
def test_a_saved_file_opens_in_plain_xarray(tmp_path):
    results(tmp_path / "a.nc")
    saved, stored = xarray.load_dataset(tmp_path / "a.nc"), xarray.load_dataset(STORED)
    bars = [name for name in stored if name.endswith("_stderr")]  # computed again on saving
    xarray.testing.assert_equal(saved.drop_vars(bars), stored.drop_vars(bars))
    xarray.testing.assert_allclose(saved[bars], stored[bars], rtol=1e-6, atol=1e-10)

import dataclasses
import json
import pathlib

import equinox as eqx
import numpy as np
import pytest
import xarray
from cases import random_tasks

import dmft

pytestmark = pytest.mark.usefixtures("quick_compile")
STORED = pathlib.Path(__file__).parents[1] / "stored"


def rich_solution():
    tasks = random_tasks((2, 1), inputs=3, outputs=2, test=1)
    tasks[0] = dmft.Task(tasks[0].x, tasks[0].y, test=tasks[0].test, name="première $x$")
    training = dmft.GradientDescent(learning_rate=0.3, steps=2)
    record = dmft.Record(per_phase=1, per_output=True, samples=2, two_time=True)
    solver = dmft.FixedPoint(samples=64, replicas=2, max_iterations=8)
    return dmft.solve(dmft.MLP(activation="tanh"), tasks, training, solver, record=record)


def test_a_solution_survives_saving_and_opens_in_xarray(tmp_path):
    solution = rich_solution()
    for _ in range(2):  # the second time over a file that was read
        solution.save(tmp_path / "a.nc")
        loaded = dmft.Solution.load(tmp_path / "a.nc")
    assert loaded.settings == solution.settings
    assert eqx.tree_equal(dataclasses.replace(loaded, _description=solution._description), solution)
    plain = xarray.load_dataset(tmp_path / "a.nc")
    assert plain["outputs"].dims == ("time", "example", "output")
    np.testing.assert_array_equal(plain["loss_matrix_stderr"], solution.loss_matrix_stderr)
    assert json.loads(plain.attrs["settings"])["training"]["learning_rate"] == 0.3
    assert "jax" in json.loads(plain.attrs["versions"])
    assert [path.name for path in tmp_path.iterdir()] == ["a.nc"]


def test_format_version_1_opens_whole():
    """The file is `rich_solution()` as first released. It must never be written again."""
    solution = dmft.Solution.load(STORED / "solution_v1.nc")
    plain = xarray.load_dataset(STORED / "solution_v1.nc")
    again = solution.to_xarray()
    for name in plain.variables:
        if plain[name].dtype.kind == "f":
            np.testing.assert_allclose(again[name], plain[name], atol=1e-6, err_msg=name)
        else:
            np.testing.assert_array_equal(again[name], plain[name], err_msg=name)
    assert solution.task_names == ("première $x$", "task 1")
    assert solution.settings["solver"]["kind"] == "FixedPoint"
    assert dmft.analysis.forgetting(solution).stderr > 0


def test_damaged_foreign_and_newer_files_are_refused(tmp_path):
    whole, path = (STORED / "solution_v1.nc").read_bytes(), tmp_path / "a.nc"
    plain = xarray.load_dataset(STORED / "solution_v1.nc")
    place = whole.index(plain["replica_ntk"].values.tobytes())
    flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
    for damaged in (b"", whole[:100], whole[:-1], flipped):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="not a whole netCDF file"):
            dmft.Solution.load(path)
    for attrs, message in (
        (dict(format_version=2), "upgrade dmft"),
        (dict(format="x"), "not a saved"),
    ):
        plain.assign_attrs(attrs).to_netcdf(path)
        with pytest.raises(ValueError, match=message):
            dmft.Solution.load(path)

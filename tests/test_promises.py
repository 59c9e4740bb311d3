"""What a release promises: its names stay, its programs run, and its stored results open.

`python tests/test_promises.py` adds new public names to the list. None may ever leave it.
"""

import dataclasses
import inspect
import json
import pathlib
import runpy
import shutil

import numpy as np
import pytest

import dmft
from dmft.app import _commands, _demo, _schema

STORED = pathlib.Path(__file__).parent / "stored"
RELEASE = STORED / "release_0.1.0"
LISTED = STORED / "public_names.txt"


def names_in(thing, path):
    """Its path, with its arguments and its attributes; and so on through a module."""
    if inspect.ismodule(thing):
        return {
            key: found
            for name in thing.__all__
            for key, found in names_in(getattr(thing, name), f"{path}.{name}").items()
        }
    builtin = inspect.isclass(thing) and issubclass(thing, Exception)
    found = set() if builtin else {f"{name}=" for name in inspect.signature(thing).parameters}
    if inspect.isclass(thing):
        fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
        found |= {f".{name}" for name in (*vars(thing), *(field.name for field in fields))}
    return {path: {name for name in found if not name.lstrip(".").startswith("_")}}


def public_names():
    found = names_in(dmft, "dmft")
    for module in (dmft.plots, dmft.studies):
        found |= names_in(module, module.__name__)
    for name in ("init", "run", "show", "plot", "tune", "demo"):
        found |= names_in(getattr(_demo if name == "demo" else _commands, name), f"command:{name}")
    tables = _schema.KEYS | dict(tune=_schema.TUNE_KEYS)
    return found | {f"[{table}]": keys for table, keys in tables.items()}


def listed_names():
    return {path: set(rest) for path, *rest in map(str.split, LISTED.read_text().splitlines())}


def test_no_public_name_has_gone_and_each_is_listed():
    assert public_names() == listed_names()


def test_a_stored_study_of_version_1_opens():
    expected = dmft.theories.similarity.forgetting(similarity=0.5, richness=np.array([0.0, 1.0]))
    results = dmft.studies.load(STORED / "study_v1")
    np.testing.assert_allclose(results["forgetting_loss"].sel(richness=[0, 1]), expected, rtol=1e-3)
    assert dmft.studies.solution(STORED / "study_v1", 1).settings["network"]["richness"] == 1


def released(name):
    return np.array(json.loads((RELEASE / "numbers.json").read_text())[name])


def test_a_solution_and_a_study_of_the_release_open_whole():
    solution = dmft.Solution.load(RELEASE / "solution.nc")
    np.testing.assert_array_equal(solution.outputs, released("outputs"))
    np.testing.assert_array_equal(solution.test_accuracy_matrix, released("test_accuracy"))
    np.testing.assert_array_equal(solution.ntk[-1], released("ntk"))
    interval = dmft.analysis.forgetting(solution).interval()
    np.testing.assert_allclose(interval, released("forgetting"), rtol=1e-4)
    assert solution.preactivations.shape == (5, 1, 12, 12)
    found = dmft.studies.load(RELEASE / "study")
    np.testing.assert_allclose(found["forgetting_loss"], released("study"), rtol=1e-5)


@pytest.mark.slow
def test_a_program_of_the_release_gives_its_numbers(tmp_path):
    """Its study's folder is there already, with a point missing, so that is resumed too."""
    shutil.copytree(RELEASE / "study", tmp_path / "study")
    (tmp_path / "study/points/00001.nc").unlink()
    for name, found in runpy.run_path(RELEASE / "program.py")["run"](tmp_path).items():
        np.testing.assert_allclose(found, released(name), atol=2e-4, err_msg=name)


if __name__ == "__main__":
    old, new = listed_names(), public_names()
    rows = [
        [path, *sorted(old.get(path, set()) | new.get(path, set()))] for path in sorted(old | new)
    ]
    LISTED.write_text("".join(" ".join(row) + "\n" for row in rows))

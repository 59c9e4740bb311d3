"""What a release promises: its names stay, and its stored studies open.

`python tests/test_promises.py` adds new public names to the list. None may ever leave it.
"""

import dataclasses
import inspect
import pathlib

import numpy as np

import dmft
from dmft.app import _commands, _demo, _schema

STORED = pathlib.Path(__file__).parent / "stored"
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


if __name__ == "__main__":
    old, new = listed_names(), public_names()
    rows = [
        [path, *sorted(old.get(path, set()) | new.get(path, set()))] for path in sorted(old | new)
    ]
    LISTED.write_text("".join(" ".join(row) + "\n" for row in rows))

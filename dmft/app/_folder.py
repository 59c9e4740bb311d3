"""A study's folder of results: which study it belongs to, and which points are done."""

import json
import os
import pathlib
from typing import Any, NamedTuple

from ..results._files import NewerFormatError, write_atomically
from ..results._solution import Solution
from ._study import Study

FORMAT_VERSION = 1


class Damaged(NamedTuple):
    message: str


class Folder:
    def __init__(self, path: str | os.PathLike):
        self.path = pathlib.Path(path).expanduser()
        self.manifest, self.results = self.path / "study.json", self.path / "results.nc"

    def point(self, number: int) -> pathlib.Path:
        return self.path / "points" / f"{number:05}.nc"

    def snapshots(self, number: int) -> pathlib.Path:
        """Return the start of the names of the files in which an unfinished point is kept."""
        return self.point(number).with_suffix("")

    def solution(self, number: int) -> Solution | None:
        return Solution.load(self.point(number)) if self.point(number).exists() else None

    def outcome(self, number: int) -> Solution | Damaged | None:
        """A point's Solution; or why its file cannot be read; or None if it has not run."""
        try:
            return self.solution(number)
        except NewerFormatError:
            raise
        except (ValueError, OSError) as error:
            return Damaged(str(error))

    def read(self) -> dict[str, Any]:
        if not self.manifest.is_file():
            raise FileNotFoundError(f"{self.path} holds no study: it has no {self.manifest.name}")
        try:
            found = json.loads(self.manifest.read_text("utf-8"))
            version = int(found["format_version"])
            found["sweep"] = {key: json.loads(values) for key, values in found["sweep"]}
            found["settings"], _ = json.loads(found["settings"]), (found["name"], found["data"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{self.manifest} is damaged, or not a study's ({error})") from None
        if version > FORMAT_VERSION:
            raise ValueError(f"{self.manifest} has format version {version}: upgrade dmft")
        return found

    def study(self) -> Study:
        found = self.read()
        return Study(found["name"], found["settings"], found["sweep"])

    def check(self, study: Study, data: list[str]) -> None:
        """Raise unless this folder is free, or holds this very study."""
        if self.manifest.exists():
            changes = _changes(self.read(), study, data)
            if changes:
                raise ValueError(
                    f"{self.path} holds the results of a different study, which are kept. Changed: "
                    f"{'; '.join(changes)}. Choose another --out."
                )
        elif self.results.exists() or any(self.path.glob("points/*")):
            raise ValueError(f"{self.path} holds results of no known study: choose another --out")

    def claim(self, study: Study, data: list[str]) -> None:
        self.check(study, data)
        self.point(0).parent.mkdir(parents=True, exist_ok=True)
        if not self.manifest.exists() or self.read()["name"] != study.name:
            # Settings are nested as text, since strict JSON has no infinity.
            manifest = dict(
                format_version=FORMAT_VERSION,
                name=study.name,
                settings=json.dumps(study.settings),
                sweep=[(key, json.dumps(values)) for key, values in study.sweep.items()],
                data=data,
            )
            write_atomically(self.manifest, json.dumps(manifest, indent=1).encode())

    def tidy(self, number: int) -> None:
        """Remove what a finished point no longer needs, and what a killed process left of it."""
        folder, stem = self.point(number).parent, self.point(number).stem
        for path in (*folder.glob(f".{stem}.*.partial"), *folder.glob(f"{stem}.*.snapshot")):
            path.unlink(missing_ok=True)


def _changes(old: dict[str, Any], study: Study, data: list[str]) -> list[str]:
    def flat(settings: dict[str, dict[str, Any]], sweep: dict[str, Any]) -> dict[str, Any]:
        fixed = {f"{name}.{k}": v for name, table in settings.items() for k, v in table.items()}
        return {k: v for k, v in fixed.items() if k not in sweep} | {
            f"sweep.{k}": v for k, v in sweep.items()
        }

    before, now = flat(old["settings"], old["sweep"]), flat(study.settings, study.sweep)
    changes = [
        f"{key} was {before.get(key, 'unset')!r} and is {now.get(key, 'unset')!r}"
        for key in before | now
        if before.get(key) != now.get(key)
    ]
    if not changes and [*old["sweep"]] != [*study.sweep]:
        return ["the order of the keys in [sweep]"]
    return changes or ["the data's values, or the float precision"] * (old["data"] != data)

"""The keys of a study file. Most are the arguments of the functions that they go to."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import pydantic

from .. import data
from ..problem._arrays import unknown_name
from ..problem._networks import CNN, MLP, ResNet
from ..problem._training import GradientDescent, GradientFlow
from ..solvers.causal._solver import Causal
from ..solvers.exact._solver import Exact
from ..solvers.finite._solver import FiniteWidth
from ..solvers.fixed_point._solver import FixedPoint
from ..training._record import Record

Settings = dict[str, dict[str, Any]]  # by section, then by key

SEQUENCES: dict[str, Callable[..., Any]] = {
    "permuted": data.permuted,
    "split": data.split,
    "rotated": data.rotated,
    "similar": data.similar,
    "teacher_student": data.teacher_student,
}
ARCHITECTURES: dict[str, Any] = {"mlp": MLP, "cnn": CNN, "resnet": ResNet}
METHODS: dict[str, Any] = {"causal": Causal, "fixed_point": FixedPoint, "exact": Exact}


def arguments(*functions: Callable[..., Any]) -> set[str]:
    found = (inspect.signature(function).parameters.values() for function in functions)
    return {one.name for group in found for one in group if one.kind == one.KEYWORD_ONLY}


KEYS = {
    "data": arguments(data.read, data.read_images, *SEQUENCES.values())
    | {"name", "path", "target", "folder", "sequence", "normalize"},
    "network": arguments(*ARCHITECTURES.values()) - {"layer"} | {"architecture"},
    "training": arguments(GradientDescent, GradientFlow) - {"optimizer", "method", "reverse_only"}
    | {"schedule", "protocol", "rounds", "replay_weight", "replay_buffer"},
    "solver": arguments(FiniteWidth, *METHODS.values()) - {"equations"} | {"method", "seed"},
    "record": arguments(Record) - {"checkpoint"},
}
# The settings that take only integers.
COUNTS = {
    f"{section}.{key}"
    for section, keys in {
        "data": "num_tasks per_class test_per_class seed size examples test_examples dimension "
        "hidden classes",
        "network": "depth",
        "training": "steps epochs batch_size seed max_steps rounds replay_buffer",
        "solver": "width base_width samples replicas rank window max_iterations seed",
        "record": "per_phase every samples",
    }.items()
    for key in keys.split()
}
TUNE_KEYS = {"objective", "settings", "steps", "learning_rate", "replicas"}


_STRICT = pydantic.ConfigDict(extra="forbid", strict=True)


def _table(name: str, keys: set[str]) -> tuple[type[pydantic.BaseModel], None]:
    """A table's values are checked by the functions that they go to, as they are in Python."""
    fields: dict[str, Any] = dict.fromkeys(keys, (pydantic.JsonValue, None))
    return pydantic.create_model(name, __config__=_STRICT, **fields), None


_TABLES = KEYS | dict(tune=TUNE_KEYS)
_StudyFile = pydantic.create_model(
    "StudyFile",
    __config__=_STRICT,
    name=(str, "study"),
    sweep=(dict[str, pydantic.JsonValue], {}),
    **{name: _table(name, keys) for name, keys in _TABLES.items()},  # type: ignore[call-overload]
)


class Range(pydantic.BaseModel):
    """A sweep's values, evenly spaced."""

    model_config = _STRICT
    start: pydantic.FiniteFloat = pydantic.Field(alias="from")
    to: pydantic.FiniteFloat
    points: pydantic.PositiveInt
    log: bool | Literal[0, 1] = False


def check_keys(study: Mapping[str, pydantic.JsonValue]) -> None:
    try:
        _StudyFile.model_validate(study)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
        section, *key = map(str, error["loc"])
        if error["type"] != "extra_forbidden":
            form = "text in quotes" if section == "name" else f"a table, written [{section}]"
            raise ValueError(f"`{section}` must be {form}, not {error['input']!r}") from None
        if key:
            wrong = unknown_name(f"key in [{section}]:", key[0], _TABLES[section])
        else:
            wrong = unknown_name("section", section, _StudyFile.model_fields)
        raise _misplaced(key[0] if key else section) or wrong from None


def _misplaced(key: str) -> ValueError | None:
    homes = [f"[{section}]" for section, keys in KEYS.items() if key in keys]
    return ValueError(f"The key {key!r} belongs under {' or '.join(homes)}.") if homes else None


def dotted(table: Mapping[str, Any], where: str) -> dict[str, Any]:
    """A table of settings by their full names. A short name will do where it is unique."""
    full, found = [f"{section}.{key}" for section, keys in KEYS.items() for key in keys], {}
    for name, value in _leaves(table):
        matches = sorted(known for known in full if name in (known, known.split(".")[1]))
        if len(matches) > 1:
            raise ValueError(f"In {where}, {name!r} may mean {' or '.join(matches)}: write which")
        if not matches:
            raise unknown_name(f"setting in {where}:", name, full)
        if matches[0] in found:
            raise ValueError(f"{where} has {matches[0]} twice")
        found[matches[0]] = value
    return found


def _leaves(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, Mapping) and not prefix and name in KEYS:
            yield from _leaves(value, f"{name}.")
        else:
            yield prefix + name, value


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    copy = {section: dict(table) for section, table in settings.items()}
    for name, value in changes.items():
        section, key = name.split(".")
        copy[section][key] = value
    return copy

"""A checkpoint of format 2 or 3, which named dmft's classes of that time, as today's named data."""

import functools
import math
import re
from typing import Any

import numpy as np

from ._encoding import Encoded, Private, encoded

Data = dict[str, Any]


def migrated(stored: Encoded) -> Encoded:
    old = _as_plain(stored.opened(np.asarray))
    network, solver, schedule = old.pop("settings")
    width = solver.get("width") or solver["samples"]
    base = width if solver.get("parameterization") == "standard" else network.get("width", 1)
    # A StandardMLP was solved as an MLP on scaled inputs, whose outputs were scaled too.
    is_standard = network["kind"] == "StandardMLP"
    factor = (base / math.prod(old["example_shape"])) ** 0.5 if is_standard else 1.0

    def private(examples: Any, factor: float = 1.0) -> Any:
        """Format 2 did not mark its examples, or say where they are found."""
        if isinstance(examples, np.ndarray):
            examples = Private(examples, None, examples.shape)._asdict()
        return examples and examples | dict(values=factor * examples["values"])

    if "history" not in old:  # format 2, whose `carried` are the examples themselves
        old["history"] = dict(tasks=[], stream=[max(old.get("phases", 0), 1) - 1, 0])
        old["carried"] = private(old["carried"])
    if kept := old.get("kept"):
        kept |= dict(x=private(kept["x"], factor), y=private(kept["y"]))
    if schedule:
        schedule["x"] = private(schedule["x"])
    if states := old["states"]:
        memory, summary = states["model_state"] or [], states.get("summary")
        own: Data = dict(bases={})
        if isinstance(memory, dict):
            own |= dict(recent=private(memory["images"]), counted=memory["counted"])
            means = ([mean for pair in side for mean in pair] for side in summary or ())
            summary = dict(zip(("means", "initial_means"), means, strict=False)) or None
        else:
            own["bases"] = {f"weight_{n}": basis for n, basis in enumerate(memory, 2) if basis}
            summary = None if summary is None else dict(directions=summary)
        constant = base**-0.5 if is_standard else network["output_bias_scale"]
        units = functools.partial(
            _in_units, base, width, constant, own["bases"], old["carried"] is None
        )
        rule, methods = (states["optimizer_state"][name] for name in ("rule", "methods"))
        rule = units(rule) if rule and "readout" in rule else _by_new_paths(rule)
        old["states"] = dict(
            parameters=units(states["parameters"]),
            model_state=own,
            optimizer_state=dict(rule=rule, methods=[*map(_by_new_paths, methods)]),
            summary=summary,
        )
    old |= dict(network=network, solver=solver, schedule=schedule)
    old["scales"] = None if is_standard else old["scales"]
    old["conditioning_inputs"] = private(old.get("even_inputs"), factor)
    gone = "phases", "uninterrupted", "even_inputs", "junction"
    return encoded({name: part for name, part in old.items() if name not in gone})


_PUBLIC = "MLP StandardMLP CNN ResNet Causal FixedPoint FiniteWidth SaddlePoint"


def _as_plain(value: Any) -> Any:
    match value:
        case list():
            return [*map(_as_plain, value)]
        case {"sealed": tree}:
            return _as_plain(tree)
        case {"items": items}:
            return {name: _as_plain(part) for name, part in items}
        case {"kind": kind, "fields": fields}:
            named = {name: _as_plain(part) for name, part in fields.items() if name[0] != "_"}
            return dict(kind=kind) | named if kind in _PUBLIC.split() else named
    return value


def _in_units(
    base: int, width: int, constant: Any, bases: Data, has_weights: bool, old: Data
) -> Data:
    """Return a real network's or the limit's (θ − θ₀) / γ by name, in unit coordinates."""
    if "matrices" in old:
        found = _by_name(old)
        found["output_bias"] = old["output_bias"] * width**-0.5
    else:
        first = old["input"]
        found = (
            dict(weight_1=first[:, :-1], bias_1=first[:, -1])
            if has_weights
            else dict(weight_1=first)
        )
        for number, (matrix, bias) in enumerate(zip(old["hidden"], old["biases"], strict=True), 2):
            found |= {f"weight_{number}": matrix, f"bias_{number}": bias}
        found["readout"] = old["readout"].swapaxes(1, 2)
        found["output_bias"] = old["output_bias"] / (float(constant) or 1)

    def factor(name: str) -> float:
        if name.startswith("weight_") and name != "weight_1":
            return (1 if name in bases else width**0.5) / base
        return 1 if name == "output_bias" else base**-0.5

    found = {name: factor(name) * array for name, array in found.items()}
    return found if old.get("retained") is None else found | dict(retained=old["retained"])


def _by_name(old: Data) -> Data:
    """Split what a real network held in stacks. Any of its arrays may be missing."""
    found = {f"weight_{n}": matrix for n, matrix in enumerate(old.get("matrices", ()), 1)}
    if "biases" in old:
        found |= {f"bias_{n}": b for n, b in enumerate(np.moveaxis(old["biases"], -2, 0), 1)}
    if old.get("norms") is not None:
        for number, (gain, shift) in enumerate(np.moveaxis(old["norms"], (-3, -2), (0, 1)), 1):
            found |= {f"gain_{number}": gain, f"shift_{number}": shift}
    if "readout" in old:
        found["readout"] = old["readout"].swapaxes(-1, -2)
    return found | {name: old[name] for name in ("output_bias",) if name in old}


def _by_new_paths(state: Data | None) -> Data | None:
    """Rename the arrays of an optimiser's or a method's state, which go by their paths."""
    found = {}
    for path, array in (state or {}).items():
        parts = re.fullmatch(
            r"(.*)(?:\.matrices\[(\d+)\]|\.(biases|readout|output_bias|norms)|\['(norms)'\])", path
        )
        if parts is None or (array.ndim < 3 and parts[3] != "output_bias"):
            found[path] = array
            continue
        named = (
            {f"weight_{int(parts[2]) + 1}": array}
            if parts[2]
            else _by_name({parts[3] or parts[4]: array})
        )
        found |= {f"{parts[1]}['{name}']": part for name, part in named.items()}
    return None if state is None else found

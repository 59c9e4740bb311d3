"""A checkpoint from its form in a file. Only the classes that are listed here can be built."""

import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from ..equations._basis import Basis
from ..equations._dynamics import Parameters
from ..equations._saddle_point import SaddlePoint
from ..problem._batch import Batch
from ..problem._kept import KeptExamples
from ..problem._losses import Loss
from ..problem._networks import CNN, MLP, ResNet
from ..problem._protocol import Hyperparameters, StepInfo
from ..problem._sealed import Sealed
from ..problem._standard import StandardMLP
from ..results._encoding import Encoded, Private
from ..rules._optimizer import OptState
from ..training._state import TrainState
from ._checkpoint import Checkpoint
from ._history import History, Known
from .causal._solver import Causal
from .finite._architecture import Weights
from .finite._convolutional_forward import ImageBatch
from .finite._solver import FiniteWidth
from .fixed_point._solver import FixedPoint
from .fixed_point._unrolled import TwoLosses, UnrolledSchedule


def _checkpoint(*, phases: int = 0, uninterrupted: bool = False, **fields: Any) -> Checkpoint:
    """Format 2 has no history, but it counts the orders of minibatches that it has used."""
    fields.setdefault("history", History(stream=(max(phases, 1) - 1, 0)))
    return Checkpoint(**fields)


# The names are part of the file format, so a class that is renamed keeps its old entry.
_KINDS: dict[str, Callable[..., object]] = {
    "Checkpoint": _checkpoint,
    "History": History,
    "Known": Known,
    "Private": Private,
    "TrainState": TrainState,
    "OptState": OptState,
    "Parameters": Parameters,
    "Basis": Basis,
    "Weights": Weights,
    "ImageBatch": ImageBatch,
    "MLP": MLP,
    "StandardMLP": StandardMLP,
    "KeptExamples": KeptExamples,
    "CNN": CNN,
    "ResNet": ResNet,
    "Causal": Causal,
    "FixedPoint": FixedPoint,
    "FiniteWidth": FiniteWidth,
    "SaddlePoint": SaddlePoint,
    "UnrolledSchedule": UnrolledSchedule,
    "Batch": Batch,
    "Loss": Loss,
    "TwoLosses": TwoLosses,
    "StepInfo": StepInfo,
    "Hyperparameters": Hyperparameters,
}


def decoded(stored: Encoded) -> Checkpoint:
    def walk(value: PyTree) -> PyTree:
        match value:
            case list():
                return tuple(map(walk, value))
            case {"array": number}:
                with jax.ensure_compile_time_eval():  # the host reads the places of examples
                    return jnp.asarray(stored.arrays[number])
            case {"key": data, "impl": impl}:
                return jax.random.wrap_key_data(walk(data), impl=impl)
            case {"sealed": tree}:
                return Sealed.of(walk(tree))
            case {"items": items}:
                return {name: walk(part) for name, part in items}
            case {"kind": kind, "fields": fields}:
                return _KINDS[kind](**{name: walk(part) for name, part in fields.items()})
        return value

    try:
        return walk(json.loads(stored.text))
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"The saved checkpoint is damaged ({error!r})") from None

"""Dynamical mean field theory of neural networks: how infinitely wide ones learn, and forget."""

import importlib
from types import ModuleType

from . import analysis, data, protocols, theories
from .analysis._compare import compare
from .analysis._gradient import gradient
from .analysis._predict import predict
from .analysis._tune import tune
from .equations._lazy import lazy_kernels
from .equations._order_parameters import OrderParameters
from .equations._saddle_point import SaddlePoint
from .problem._networks import CNN, MLP, ResNet
from .problem._status import SolveError
from .problem._tasks import Task
from .problem._training import GradientDescent, GradientFlow
from .solvers._causal import Causal
from .solvers._estimate import Estimate
from .solvers._exact import Exact
from .solvers._finite_width import FiniteWidth
from .solvers._fixed_point import FixedPoint
from .solvers._raw import raw_parameters
from .solvers._record import Record
from .solvers._solution import Solution
from .solvers._solve import solve

__version__ = "0.1.0"

__all__ = [
    "CNN",
    "MLP",
    "Causal",
    "Estimate",
    "Exact",
    "FiniteWidth",
    "FixedPoint",
    "GradientDescent",
    "GradientFlow",
    "OrderParameters",
    "Record",
    "ResNet",
    "SaddlePoint",
    "Solution",
    "SolveError",
    "Task",
    "analysis",
    "compare",
    "data",
    "gradient",
    "lazy_kernels",
    "predict",
    "protocols",
    "raw_parameters",
    "solve",
    "theories",
    "tune",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("plots", "studies"):  # they are slow to import
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

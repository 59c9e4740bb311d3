"""Methods change training through hooks on its step. Each has a file of its own."""

from ..estimators._estimator import Space
from ..problem._batch import Batch
from ..problem._protocol import StepInfo
from ._agem import AGEM
from ._base import Method
from ._der import DER
from ._evaluator import Evaluator
from ._ewc import EWC
from ._kernel_anchor import KernelAnchor
from ._lwf import LwF
from ._mas import MAS
from ._si import SI

__all__ = [
    "AGEM",
    "DER",
    "EWC",
    "MAS",
    "SI",
    "Batch",
    "Evaluator",
    "KernelAnchor",
    "LwF",
    "Method",
    "Space",
    "StepInfo",
]

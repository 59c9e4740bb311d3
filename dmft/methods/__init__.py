"""Methods change training through hooks on its step. Each has a file of its own."""

from ..problem._batch import Batch
from ..problem._protocol import StepInfo
from ..problem._spaces import Space
from ._base import Method

__all__ = ["Batch", "Method", "Space", "StepInfo"]

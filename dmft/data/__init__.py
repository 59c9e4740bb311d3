"""Data sets, users' files and task sequences."""

from ._sequences import normalize, permuted, similar, split
from ._sets import load

__all__ = ["load", "normalize", "permuted", "similar", "split"]

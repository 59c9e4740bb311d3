"""Data sets, users' files and task sequences."""

from ._images import read_images
from ._models import from_gram, similar, teacher_student
from ._normalize import normalize
from ._read import read
from ._sequences import pad, permuted, rotated, split
from ._sets import load

__all__ = [
    "from_gram",
    "load",
    "normalize",
    "pad",
    "permuted",
    "read",
    "read_images",
    "rotated",
    "similar",
    "split",
    "teacher_student",
]

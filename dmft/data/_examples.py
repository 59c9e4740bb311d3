"""What is asked of a user's file, and the examples that it gives."""

import dataclasses
import pathlib
from collections.abc import Hashable, Sequence

import numpy as np

Column = str | int


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `read`."""

    targets: tuple[Column, ...]
    features: tuple[Column, ...] | None
    categories: tuple[Column, ...]
    task: Column | None
    classes: tuple[Hashable, ...] | None
    decimal: str | None
    delimiter: str | None
    encoding: str | None
    header: bool | None


@dataclasses.dataclass
class Examples:
    """One file's rows.

    Attributes:
        x: the inputs that are numbers, whose columns are called `names`.
        categories: the words in each of the request's `categories`.
        y: numbers [example, output], or words [example].
        tasks: each row's task, as it is written.
        lines: each row's number in the file.
    """

    path: pathlib.Path
    x: np.ndarray
    categories: list[list[str]]
    y: np.ndarray
    tasks: list[str] | None
    names: list[str] | None
    lines: Sequence[int]

"""Warnings as text, so that they can be stored with a result, and said once."""

import contextlib
import contextvars
import re
import threading
import warnings
from collections.abc import Iterable, Iterator

# JAX's complaints about its cache on disk, which cost time and say nothing of a result.
CACHE_TROUBLE = "Error (reading|writing) persistent compilation cache|Cache value for key"

_notes: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("notes", default=None)
_lock, _diversion, _listeners = threading.Lock(), contextlib.ExitStack(), 0


@contextlib.contextmanager
def noted() -> Iterator[list[str]]:
    """Gather this thread's UserWarnings in a list, in place of showing them."""
    global _listeners
    # Python has one set of filters for all threads: the first in changes it, the last restores it.
    with _lock:
        if not _listeners:
            _divert()
        _listeners += 1
    notes: list[str] = []
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)
        with _lock:
            _listeners -= 1
            if not _listeners:
                _diversion.close()


def _divert() -> None:
    def show(message: Warning | str, category: type[Warning], *where: object) -> None:
        notes = _notes.get()
        if notes is None or not issubclass(category, UserWarning):
            usual(message, category, *where)  # type: ignore[arg-type]
        elif not re.match(CACHE_TROUBLE, str(message)):
            notes.append(str(message))

    _diversion.enter_context(warnings.catch_warnings())
    warnings.simplefilter("always", UserWarning)  # what is stored must not depend on the filters
    usual, warnings.showwarning = warnings.showwarning, show  # type: ignore[assignment]


def distinct(notes: Iterable[str]) -> tuple[str, ...]:
    """Each note once, and on one line."""
    return tuple(dict.fromkeys(" ".join(note.splitlines()) for note in notes))


class Voice:
    """Warns of each note once, however many points share it."""

    def __init__(self) -> None:
        self.said: set[str] = set()

    def say(self, notes: Iterable[str]) -> None:
        for note in distinct(notes):
            if note not in self.said:
                self.said.add(note)
                warnings.warn(note, stacklevel=2)

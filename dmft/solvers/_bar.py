"""The progress bar of a long solve."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


@contextlib.contextmanager
def progress_bar(name: str, display: "bool | Progress") -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the share done. A caller's own `display` gets one more row."""
    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    if display is False or (display is True and not is_watched):
        yield lambda share: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with contextlib.ExitStack() as stack:
        if not isinstance(display, Progress):
            # A notebook redraws a line as a terminal does, and so needs no widgets.
            console = Console(stderr=True, force_terminal=True, force_jupyter=False)
            display = stack.enter_context(
                Progress(console=console, transient=True, redirect_stdout=False)
            )
        rows, row = display, display.add_task(f"{name}:", total=100)
        stack.callback(rows.remove_task, row)
        yield lambda share: rows.update(row, completed=100 * share)

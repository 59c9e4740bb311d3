"""The `dmft` command."""

import sys
from collections.abc import Sequence

import cyclopts

from .. import __version__
from ..problem._status import SolveError
from ._demo import demo


def main(arguments: Sequence[str] | None = None) -> None:
    app = cyclopts.App(
        name="dmft",
        help="How infinitely wide neural networks learn, and forget.",
        version=__version__,
        result_action="return_value",
    )
    app.command(demo)
    try:
        app(arguments)
    except (ValueError, OSError, MemoryError, SolveError) as error:
        sys.exit(f"dmft: {error}")

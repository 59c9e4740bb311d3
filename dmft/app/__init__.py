"""The command line, study files and sweeps."""

from ._cli import main

__all__ = ["main"]

"""Studies from Python: what `dmft run`, `show`, `plot` and `tune` do."""

from .app._collect import load, solution
from .app._figures import figures
from .app._sweep import run
from .app._tuning import tune

__all__ = ["figures", "load", "run", "solution", "tune"]

"""The look that all figures share."""

import functools
import io
from collections.abc import Callable
from typing import Any, ParamSpec

import matplotlib
import numpy as np
from matplotlib.figure import Figure

Arguments = ParamSpec("Arguments")

COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7F7F7F", "#000000")
MOST_LINES = 24  # between tasks or phases: more would hide the picture
_STYLE: Any = {
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "legend.frameon": False,
    "legend.fontsize": 9.5,
}


class _NotebookFigure(Figure):
    """Jupyter draws a plain Figure only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        return encoded(self)


def encoded(figure: Figure, format: str = "png", dpi: int = 80, creator: str = "dmft") -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=format, dpi=dpi, metadata={"Creator": creator})
    return image.getvalue()


def styled(draw: Callable[Arguments, Figure]) -> Callable[Arguments, Figure]:
    @functools.wraps(draw)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Figure:
        with matplotlib.rc_context(_STYLE):
            return draw(*args, **kwargs)

    return wrapper


def color(number: int) -> str:
    return COLORS[number % len(COLORS)]


def literal(text: object) -> str:
    """A user's text, which matplotlib must neither parse as mathematics nor hide from a legend."""
    shown = "".join(c if c.isprintable() else " " for c in str(text)).replace("$", r"\$")
    return f" {shown}" if shown.startswith("_") else shown


def panels(
    rows: int, columns: int, title: str, size: tuple[float, float] = (4.6, 3.7)
) -> tuple[Figure, Any]:
    width = max(size[0] * columns, 0.09 * len(title))
    figure = _NotebookFigure(figsize=(width, size[1] * rows + 0.3), layout="constrained")
    figure.suptitle(literal(title), fontsize=11, fontweight="bold")
    return figure, figure.subplots(rows, columns, squeeze=False)


def reach(stderr: Any, replicas: Any) -> np.ndarray:
    """The half-width of a 95% interval; 0 where there is no error bar."""
    from scipy.special import stdtrit

    factor = stdtrit(np.maximum(np.nan_to_num(np.asarray(replicas, float)) - 1, 1), 0.975)
    return np.nan_to_num(factor * np.asarray(0 if stderr is None else stderr, float))


def ends(values: np.ndarray, half: np.ndarray, score: str) -> tuple[np.ndarray, np.ndarray]:
    """An interval's ends, within the range of the score whose name ends `score`."""
    is_share = score.endswith(("accuracy", "error"))
    # A loss of the user's own may be negative.
    least = np.where(values < 0, -np.inf, 0) if is_share or score.endswith("loss") else -np.inf
    return np.maximum(values - half, least), np.minimum(values + half, 1 if is_share else np.inf)


def bars(values: np.ndarray, half: np.ndarray, score: str) -> np.ndarray:
    """The same interval as `errorbar` takes it: how far it reaches down, and how far up."""
    low, high = ends(values, half, score)
    return np.maximum([values - low, high - values], 0)

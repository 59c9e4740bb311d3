"""Whether a module's weights are a fresh draw from one of `StandardMLP`'s initialisations.

Each test refuses a true draw, of any size, with a chance of at most `_CHANCE`. A law that a
library draws in 16 bits is coarse, so each also allows for rounding.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..networks._mlp import INITS
from ..networks._operations import TRUNCATED_STD

_CHANCE = 5e-7
_MOST_ROWS = 256  # of a matrix's shorter side, in the tests that sort or diagonalise


class Linear(NamedTuple):
    name: str
    weight: np.ndarray  # [fan in, fan out]
    bias: np.ndarray


def law_of(layers: Sequence[Linear], usual: str) -> str:
    """Name the initialisation. Where there are too few weights to tell, it is the `usual` one."""
    rounding = max(_rounding(layers), float(np.finfo(np.float32).eps))
    flaws = {usual: _flaws(layers, usual, rounding)}
    if flaws[usual]:
        flaws |= {init: _flaws(layers, init, rounding) for init in INITS if init != usual}
    fitting = [init for init, found in flaws.items() if not found]
    if len(fitting) == 1:
        _check_independent(layers)
        return fitting[0]
    if fitting:
        raise ValueError(f"The module has too few weights to tell {fitting} apart: pass `init=`")
    nearest = min(flaws, key=lambda init: len(flaws[init]))
    raise not_fresh(
        f"The {flaws[nearest][0][0]} do not look like a fresh draw from any of the initialisations "
        f'{", ".join(INITS)}: for "{nearest}", which is the nearest, {flaws[nearest][0][1]}'
    )


def not_fresh(finding: str) -> ValueError:
    return ValueError(
        f"{finding}. dmft draws its own weights, so it would solve another network than one that "
        "is trained, pruned or initialised otherwise. To take the architecture alone, pass `init=`."
    )


def _rounding(layers: Sequence[Linear]) -> float:
    """The precision of a type of 16 bits, if the weights were ever held in one."""
    for dtype in (jnp.bfloat16, jnp.float16):
        with np.errstate(over="ignore"):
            if all((layer.weight.astype(dtype) == layer.weight).all() for layer in layers):
                return float(jnp.finfo(dtype).eps)
    return 0.0


def _flaws(layers: Sequence[Linear], init: str, rounding: float) -> list[tuple[str, str]]:
    found = []
    for layer in layers:
        arrays = dict(weights=layer.weight, biases=layer.bias[None])
        for (role, array), size in zip(arrays.items(), INITS[init][:2], strict=True):
            if size:
                flaw = _flaw(array, size / len(layer.weight) ** 0.5, init, rounding)
            else:
                flaw = "they should be 0" if array.any() else None
            found += [(f"{role} of `{layer.name}`", flaw)] if flaw else []
    return found


def _flaw(array: np.ndarray, deviation: float, init: str, rounding: float) -> str | None:
    from scipy import stats

    law = dict(
        pytorch=stats.uniform(-(3**0.5) * deviation, 2 * 3**0.5 * deviation),
        flax=stats.truncnorm(-2, 2, scale=deviation / TRUNCATED_STD),
        he=stats.norm(scale=deviation),
    )[init]
    largest, slack = float(abs(array).max()), 4 * rounding
    if not array.size * 2 * law.sf(largest * (1 - slack)) > _CHANCE:
        return f"{largest:.4g} is too large for an entry"
    # No single value is likelier than the rounding.
    zeros = array.size - np.count_nonzero(array)
    if stats.binom.sf(zeros - 1, array.size, 2 * rounding) < _CHANCE:
        return f"{zeros:,} of the {array.size:,} are 0"
    if (1 - 2 * law.sf(largest + slack * (largest + deviation))) ** array.size < _CHANCE:
        return f"the largest entry, {largest:.4g}, is too small"

    rows = (array if len(array) <= array.shape[1] else array.T)[:_MOST_ROWS].astype(float)
    count = rows.size
    repeats = count - len(np.unique(abs(rows)))
    if stats.poisson.sf(repeats - 1, 2 * rounding * count * (count - 1)) < _CHANCE:
        return "too many are equal"
    uniform = law.cdf(rows)
    distance = stats.ks_1samp(uniform.ravel(), stats.uniform.cdf, method="asymp").statistic
    # The Dvoretzky–Kiefer–Wolfowitz bound holds at every count.
    if distance > slack + np.sqrt(np.log(2 / _CHANCE) / (2 * count)):
        return "their distribution differs"
    squares = np.sum((rows / deviation) ** 2)
    # The bounded laws have lighter tails than the normal one, so its bounds serve all three.
    low, high = stats.chi2.ppf([_CHANCE / 2, 1 - _CHANCE / 2], count)
    if not low**0.5 - slack * count**0.5 <= squares**0.5 <= high**0.5 * (1 + slack):
        return f"their size is {np.sqrt(squares / count):.3g} times what it should be"

    # Training adds a few directions to a matrix. A normal one's largest singular value exceeds
    # √rows + √columns + t with a chance below exp(−t²/2).
    normal = stats.norm.ppf(np.clip(uniform, rounding, 1 - rounding))
    spectrum = np.sqrt(abs(np.linalg.eigvalsh(normal @ normal.T)))
    if spectrum[-1] > np.sqrt(rows.shape).sum() + np.sqrt(-2 * np.log(_CHANCE)):
        return "their entries are correlated"
    if len(rows) > 2 and np.ptp(spectrum) < 1e-4 * spectrum[-1]:
        return "they are orthogonal"
    return None


def _check_independent(layers: Sequence[Linear]) -> None:
    """Raise if two matrices are copies, or came from one key."""
    from scipy import stats

    pairs = list(itertools.combinations(layers, 2))
    for first, second in pairs:
        alike = first.weight.shape == second.weight.shape
        for other in (second.weight.T, second.weight)[: 1 + alike]:
            rows, columns = np.minimum(np.minimum(first.weight.shape, other.shape), 64)
            a, b = (array[:rows, :columns].ravel().astype(float) for array in (first.weight, other))
            cosine = a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-300)
            if len(a) > 7 and stats.beta.sf(cosine**2, 0.5, (len(a) - 1) / 2) < _CHANCE / len(
                pairs
            ):
                raise not_fresh(
                    f"The weights of `{first.name}` and `{second.name}` are alike, as if one were "
                    "copied from the other or both were drawn with one key"
                )

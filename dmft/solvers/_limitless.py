"""Training that oscillates amplifies the draw of the weights, and so has no limit to report.

In calm training a replica's deviation falls as 1/√samples. Where it does not, the mean of the
replicas' outputs is an ensemble's, which scores better than any one network does.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._arrays import Scalar, concrete_or_none, divide, root
from ..problem._status import Code, code_if
from ..results._estimate import leave_one_out
from ..results._solution import Solution

# Bounds on `relative_scatter`, from the cases in benchmarks/width.py.
_CLOSE = 0.1  # under which a replica is close to the limit in any case
_FAR = 0.25  # over which it saturates, so that it can fall with the samples by chance
_USUAL, _CALM = 2.0, 3.0  # over √samples: what most calm training stays under, and what all does
_FALLS = 2**0.5  # with four times the samples; halfway to the 2 of calm training
_FEWEST_SAMPLES = 128  # in a quarter of fewer, even calm training scatters as far as it can


def relative_scatter(
    outputs: Float[Array, "replica time example output"], targets: Float[Array, "example output"]
) -> Scalar:
    """Return a replica's largest RMS deviation at any record, over the outputs' or targets' RMS."""
    outputs, targets = jax.lax.stop_gradient((outputs, targets))
    size = jnp.maximum(jnp.mean(outputs**2, axis=(0, 2, 3)).max(), jnp.mean(targets**2))
    return root(divide(jnp.var(outputs, axis=0, ddof=1).mean(axis=(1, 2)).max(), size))


def _is_doubtful(
    scatter: Scalar | np.ndarray, samples: Array | int
) -> Bool[Array, ""] | np.ndarray:
    return (scatter > _CLOSE) & (scatter * samples**0.5 > _USUAL) & (samples >= _FEWEST_SAMPLES)


def _is_unusual(
    scatter: Scalar | np.ndarray, samples: Array | int, above: float
) -> Bool[Array, ""]:
    return jnp.asarray((scatter > above) & (scatter * samples**0.5 > _CALM))


def is_limitless(
    scatter: Scalar, samples: Array | int, at_quarter: Scalar | None
) -> Bool[Array, ""]:
    """`at_quarter` is the scatter with a quarter of the samples, where that is known.

    It is NaN if that run diverged, which is one more sign of the edge of stability.
    """
    if at_quarter is None or samples < _FEWEST_SAMPLES:
        return _is_unusual(scatter, samples, _CLOSE)
    stays = _is_doubtful(scatter, samples) & ~(at_quarter > _FALLS * scatter)
    return stays | _is_unusual(scatter, samples, _FAR)


def _scatter(solution: Solution) -> np.ndarray | None:
    return concrete_or_none(solution.stats["scatter"]) if "scatter" in solution.stats else None


def tested(solution: Solution, samples: int, solve: Callable[[int], Solution]) -> Solution:
    """Where the scatter raises a doubt, settle the status by a `solve` with fewer samples."""
    own = _scatter(solution)
    if own is None or not concrete_or_none(solution.status.ok) or not _is_doubtful(own[0], samples):
        return solution
    if _is_unusual(own[0], samples, _FAR):  # the status says so already, whatever fewer would show
        return solution
    limitless = is_limitless(own[0], samples, solve(samples // 4).stats["scatter"][0])
    status = dataclasses.replace(solution.status, code=code_if(limitless, Code.NO_LIMIT))
    return dataclasses.replace(solution, status=status)


def with_single_networks(solution: Solution) -> Solution:
    """Where there is no limit, return the solution with the means of the replicas' own scores."""
    code = concrete_or_none(solution.status.code)
    if "scatter" not in solution.stats or (code is not None and code != Code.NO_LIMIT):
        return solution
    own = {name: solution._replicas[name] for name in solution._left_out}
    values = {name: solution._values[name] for name in own}
    values, left_out = _chosen(solution.status.code, own, (values, solution._left_out))
    found = dataclasses.replace(solution, _values=solution._values | values, _left_out=left_out)
    # With no limit, there is no bias from it.
    is_limitless = solution.status.code == Code.NO_LIMIT
    narrow = {
        n: jnp.where(is_limitless, found._without_each(n), x) for n, x in found._narrow.items()
    }
    return dataclasses.replace(found, _narrow=narrow)


@jax.jit
def _chosen(
    code: Array, own: dict[str, Array], pooled: tuple[dict[str, Array], dict[str, Array]]
) -> tuple[dict[str, Array], dict[str, Array]]:
    single = {name: x.mean(axis=0) for name, x in own.items()}, jax.tree.map(leave_one_out, own)
    return jax.tree.map(lambda a, b: jnp.where(code == Code.NO_LIMIT, a, b), single, pooled)


def note_on_scatter(solution: Solution, samples: int) -> str | None:
    code, scatter = concrete_or_none(solution.status.code), _scatter(solution)
    if code == Code.NO_LIMIT:
        return solution.status.message
    bias = None if solution.width_bias is None else concrete_or_none(solution.width_bias)
    if code == Code.SUCCESS and bias is not None and np.isinf(bias).any():
        return (
            "The narrower populations that measure the bias have diverged, so the "
            "error bars are infinite from there on. Raise `samples`, or lower the learning rate."
        )
    if samples >= _FEWEST_SAMPLES or scatter is None or not scatter[0] > _CLOSE:
        return None
    return (
        f"The replicas differ by {scatter[0]:.0%} of the outputs' size, so their mean may be "
        "further from infinite width than its error bar says. More `replicas` do not help: raise "
        "`samples`."
    )

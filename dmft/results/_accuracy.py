"""Accuracy, and what gives it an honest error bar although it moves in jumps.

Leaving one replica out seldom flips a prediction, so a plain jackknife mostly says ± 0. The margin
by which an example is right is smooth, and its scatter shows which examples could have flipped.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Array, Float, Int

from .._arrays import divide, root
from ..problem._problem import Problem

Outputs = Float[Array, "*lead example output"]
PerExample = Float[Array, "*lead example"]

# The standard error of an example that may be right or wrong: 95% intervals then span both.
_UNDECIDED = 0.51


def judged(
    problem: Problem, rows: Int[Array, " example"], outputs: Outputs, typical: Outputs
) -> tuple[PerExample, PerExample]:
    """1 where a prediction is right, and its margin over what `typical` outputs nearly predict.

    With several outputs in its head, the prediction is the largest. With one, it is the nearest of
    that head's targets: the sign for targets ±1, and rounding for a digit.
    """
    outputs, typical, y = jax.lax.stop_gradient((outputs, typical, problem.y[rows]))
    heads, sizes = problem.heads[rows], {len(head) for head in problem.task_heads}
    positions = problem.training.loss.positions  # each is judged as an example
    outputs, typical, y, heads = (
        x.reshape(*x.shape[:-2], len(rows) * positions, -1) for x in (outputs, typical, y, heads)
    )
    value, usual = (jnp.sum(jnp.where(heads, v, 0), axis=-1) for v in (outputs, typical))
    found = []
    if min(sizes) == 1:
        low, high = (ends[rows] for ends in _boundaries(problem))
        margin = jnp.where(usual - low < high - usual, value - low, high - value)
        found.append(((low < value) & (value <= high), jnp.where(jnp.isinf(margin), 1, margin)))
    if max(sizes) > 1:

        def largest(values: Array, among: Array) -> Array:
            return jnp.argmax(jnp.where(among, values, -jnp.inf), axis=-1, keepdims=True)

        own, columns = largest(y, heads), jnp.arange(y.shape[1])
        rival = largest(typical, heads & (columns != own))
        signs = (columns == own).astype(outputs.dtype) - (columns == rival)
        found.append(((largest(outputs, heads) == own)[..., 0], jnp.sum(signs * outputs, axis=-1)))
    single = heads.sum(axis=-1) == 1
    right, margin = jax.tree.map(lambda a, b: jnp.where(single, a, b), found[0], found[-1])
    return jnp.where(jnp.isfinite(value), right, jnp.nan).astype(outputs.dtype), margin


def _boundaries(problem: Problem) -> tuple[PerExample, PerExample]:
    """Halfway from each target to the next lower and the next higher one on the same output."""
    target = jnp.sum(jnp.where(problem.heads, jax.lax.stop_gradient(problem.y), 0), axis=-1)
    outputs = np.unique([head for head in problem.task_heads if len(head) == 1])
    members = (problem.heads & (problem.heads.sum(axis=1, keepdims=True) == 1)).T[outputs]

    def neighbours(member: Array) -> Array:
        levels = jnp.sort(jnp.where(member, target, jnp.inf))
        levels = jnp.pad(levels, 1, constant_values=(-np.inf, np.inf))
        below = levels[jnp.searchsorted(levels, target, "left") - 1]
        above = levels[jnp.searchsorted(levels, target, "right")]
        return jnp.where(member, jnp.stack([below, above]), 0)

    low, high = (jax.vmap(neighbours)(members).sum(axis=0) + target) / 2
    return low, high


def _standardized(margins: Float[Array, "replica *rest"]) -> tuple[Array, Array]:
    """Each replica's deviation, and the size of the mean, in standard deviations."""
    mean, spread = margins.mean(axis=0), root(margins.var(axis=0, ddof=1))
    return divide(margins - mean, spread), divide(jnp.abs(mean), spread)


def doubt_in_the_limit(margins: Float[Array, "replica *rest"]) -> Float[Array, "2 replica *rest"]:
    """Deviations of mean 0, whose mean's standard error is that of each example's accuracy.

    An example is undecided unless a one-sided test at 95% settles the sign of its margin. The
    deviations follow the margins, so they are correlated as those are, across examples and times.
    The second part has the examples that are undecided only because the replicas are few.
    """
    from scipy.special import ndtri, stdtrit

    count = len(margins)
    deviation, distance = _standardized(margins)
    near, far = (distance * count**0.5 < float(z) for z in (ndtri(0.95), stdtrit(count - 1, 0.95)))
    return jnp.stack([near, far & ~near])[:, None] * deviation * (_UNDECIDED * count**0.5)


def doubt_in_networks(
    margins: Float[Array, "replica *rest"], right: Float[Array, "replica *rest"]
) -> Float[Array, "replica *rest"]:
    """The scatter that more networks would show, on the examples where these all agree."""
    deviation, distance = _standardized(margins)
    # Widened for the uncertainty of the margin's own mean and spread.
    chance = ndtr(-distance * (1 + 3 / (len(margins) - 1)) ** -0.5)
    unseen = (right.min(axis=0) == right.max(axis=0)) & (chance > 1e-4)
    return unseen * deviation * root(chance * (1 - chance))


def at_most(
    doubts: Float[Array, "replica *time task"], spread: Float[np.ndarray, " task"]
) -> Float[Array, "replica *time task"]:
    """Scale down the doubts whose standard deviation over replicas exceeds `spread`."""
    return doubts / jnp.maximum(root(doubts.var(axis=0, ddof=1)) / spread, 1)

"""Finite differences of a solve: along a direction, or entry by entry against a cotangent."""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from ..._arrays import Scalar, contract, divide, frozen
from ..._loops import when
from ...problem._status import Code, SolveError, Status, code_if, guarded, note
from ...results._solution import Solution
from .._compiled import bounded_jit
from .._stages import Settings
from ._policy import is_data

Vector = Float[Array, " entry"]
Vectors = Float[Array, "direction entry"]

# Settings of a running mean, whose time scale is 1 / (1 − value).
_DECAYS = (".momentum", "['momentum']", "['decay']", "['b1']", "['b2']")

# A small entry may be on its natural scale, as Adam's rate is, or far below it, as a weight that
# is nearly off. Only its effect can tell. So its step widens, at most to that of an entry of 1,
# until the outputs move by so much of their size.
_SMALL = 0.25
_CLEAR_MOVE = 3e-3
_LEAST_WIDENED = 1e-5
_WIDENINGS = 4
_STRAIGHT = 0.2  # a second difference over the first, beyond which it is noise or saturation

# One step's rate, or one pixel, is a small part of what acts on a neuron. Moved by the usual share,
# its effect would drown in the noise of single neurons, so by itself it moves so many times as far.
_MOST_BOOST = 5.0


class _Estimate(NamedTuple):
    slopes: list[Array]
    ok: Bool[Array, ""]
    is_straight: Bool[Array, ""]


class Neighbours(eqx.Module):
    """The solves around one whose `solution` is known, all on its draws.

    Attributes:
        varied, rest: the settings that move, and the others. Vectors run over `varied`'s entries.
        share: the step, relative to an entry.
        is_boosted: whether one step's rate or one pixel may move further than that.
        phases: how many there are, which tells a rate for each step from one for each phase.
        at_once: how many differences run together, or None for one after another.
        refuse: raises if so many differences cost too much.
    """

    solve: Callable[[Settings, PRNGKeyArray], Solution]
    varied: PyTree
    rest: PyTree
    key: PRNGKeyArray
    solution: Solution
    share: float
    is_boosted: bool
    phases: int
    at_once: int | None
    throw: bool
    refuse: Callable[[int], None]

    @property
    def values(self) -> list[Array]:
        return _floats(self.solution)

    def push(self, directions: Vectors) -> list[Array]:
        """Return the slope of each of `values` along each direction."""
        self.refuse(len(directions))
        return self._checked(*_push(self, directions))

    def pull(self, cotangents: list[Array | None], entries: int) -> Vectors:
        """Return the transpose of `push`. Only the solves at work are held in memory."""
        self.refuse(entries)
        return self._checked(*_pull(self, cotangents))

    def _checked(self, result: PyTree, ok: Bool[Array, ""]) -> PyTree:
        result = jax.tree.map(lambda x: x * jnp.where(ok, 1, jnp.nan).astype(x.dtype), result)
        if not self.throw:
            return result
        # A failure of the solve itself is for `solve` to report, or to mend with a larger rank.
        status = note(self.solution.status, code_if(~ok, Code.NO_DERIVATIVE))
        return guarded(result, status.code != Code.NO_DERIVATIVE, _raise, status)


def _raise(status: Status) -> None:
    if np.any(np.asarray(status.code) == Code.NO_DERIVATIVE):
        raise SolveError(status.message)


def _floats(solution: Solution) -> list[Array]:
    return jax.tree.leaves(eqx.filter(solution, eqx.is_inexact_array))


@bounded_jit
def _push(around: Neighbours, directions: Vectors) -> tuple[list[Array], Bool[Array, ""]]:
    entries = _Entries.of(around)

    def slope(direction: Vector) -> tuple[list[Array], Bool[Array, ""]]:
        # Small entries move by themselves, as they would hold the others to a tiny step; and only
        # away from 0, so those that the direction takes towards it move backwards.
        outwards = direction * entries.outwards > 0
        groups = ~entries.is_small, entries.is_small & outwards, entries.is_small & ~outwards
        signs = jnp.array([1, 1, -1], direction.dtype)
        parts = signs[:, None] * jnp.stack(groups) * direction
        slopes, ok = jax.lax.map(lambda part: _slope(around, entries, part), parts)
        return [contract("g,g...->...", signs.astype(x.dtype), x) for x in slopes], ok.all()

    slopes, ok = _map(slope, directions, around.at_once)
    return slopes, ok.all()


@bounded_jit
def _pull(around: Neighbours, cotangents: list[Array | None]) -> tuple[Vectors, Bool[Array, ""]]:
    entries = _Entries.of(around)
    numbers = jnp.arange(len(entries.size))

    def against(cotangent: Array, slope: Array) -> Array:
        # What is NaN and was not asked for, such as one replica's error bar, must not spread.
        slope = jnp.where((cotangent == 0) & ~jnp.isfinite(slope), 0, slope)
        return jnp.sum(cotangent * slope, axis=tuple(range(1, cotangent.ndim)))

    def entry(number: Array) -> tuple[Array, Bool[Array, ""]]:
        slopes, ok = _slope(around, entries, (numbers == number) * entries.outwards)
        pairs = zip(cotangents, slopes, strict=True)
        return jnp.stack([against(c, s) for c, s in pairs if c is not None]).sum(axis=0), ok

    found, ok = _map(entry, numbers, around.at_once)
    return (found.T * entries.outwards).astype(entries.size.dtype), ok.all()


def _map(function: Callable[[Array], PyTree], items: Array, at_once: int | None) -> PyTree:
    """`lax.map` in batches of one size, since a shorter last one would be compiled again."""
    if at_once is None:
        return jax.lax.map(function, items)
    count = len(items)
    batches = math.ceil(count / at_once)
    size = math.ceil(count / batches)
    filled = items[jnp.minimum(jnp.arange(batches * size), count - 1)]
    return jax.tree.map(lambda x: x[:count], jax.lax.map(function, filled, batch_size=size))


class _Entries(NamedTuple):
    """For each entry: what its step is relative to, and how it may move."""

    size: Vector
    is_small: Bool[Array, " entry"]
    is_flat: Bool[Array, " entry"]
    outwards: Vector
    boost: Vector

    @staticmethod
    def of(around: Neighbours) -> "_Entries":
        leaves = [
            _Entries._of_leaf(path, leaf, _boost(around, path, leaf))
            for path, leaf in jax.tree.leaves_with_path(frozen(around.varied))
        ]
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *leaves)

    @staticmethod
    def _of_leaf(path: tuple, leaf: Array, boost: float) -> "_Entries":
        value = leaf.ravel()
        outwards, typical = jnp.where(value < 0, -1, 1).astype(value.dtype), _rms(value)
        never, boosts = jnp.zeros(len(value), bool), jnp.full_like(value, boost)
        if is_data(path, ".x", ".y"):  # a step in proportion to a faint pixel would move nothing
            size = jnp.full_like(value, jnp.where(typical == 0, 1, typical))
            return _Entries(size, never, never, outwards, boosts)
        # Where an array has both signs, as weights have, 0 is no special point.
        size = jnp.where((value.min() < 0) & (value.max() > 0), typical, jnp.abs(value))
        is_decay = jax.tree_util.keystr(path).endswith(_DECAYS) & (value > 0.5) & (value < 1)
        # A scale enters by its square, so at 0 its derivative is 0. The richness enters by its
        # size, since neurons stick at a kink whichever way they move.
        is_scale = path[0].idx == 0 and len(path) == 2 and path[1].name != "richness"
        is_flat = is_scale & (value == 0)
        size, is_small = jnp.where(is_decay, 1 - value, size), size < _SMALL
        return _Entries(size, is_small, is_flat, outwards, boosts)


def _boost(around: Neighbours, path: tuple, leaf: Array) -> float:
    """Return as much as keeps the move of a whole example, or phase, within the usual share."""
    parts = 1.0
    if is_data(path, ".x"):
        parts = math.sqrt(leaf.size / len(leaf))
    elif path[0].idx == 2 and jax.tree_util.keystr(path[1:2]) == ".learning_rate":
        parts = leaf.size / around.phases
    return min(max(parts, 1.0), _MOST_BOOST) if around.is_boosted else 1.0


def _rms(values: Array) -> Scalar:
    return jnp.sqrt(jnp.mean(values**2))


def _outputs(solution: Solution) -> Array:
    found = solution.outputs, solution.test_outputs, solution.validation_outputs
    return jnp.nan_to_num(ravel_pytree(frozen(found))[0])


def _slope(
    around: Neighbours, entries: _Entries, direction: Vector
) -> tuple[list[Array], Bool[Array, ""]]:
    """Difference along a direction whose entries are all small and move outwards, or none small."""
    point, unravel = ravel_pytree(around.varied)
    direction = jnp.where(entries.is_flat, 0, direction)
    length, moves = jnp.abs(direction).max(), direction != 0
    unit = divide(direction, length)
    is_small, base = jnp.any(moves & entries.is_small), _outputs(around.solution)
    # At this step, the first of the entries has moved by its whole size.
    whole = jnp.where(moves, divide(entries.size, jnp.abs(unit)), jnp.inf).min()
    load = jnp.sum(divide(whole * jnp.abs(unit), entries.size * entries.boost), where=moves)

    def moved(step: Scalar) -> tuple[list[Array], Array, Bool[Array, ""]]:
        found = around.solve(eqx.combine(unravel(point + step * unit), around.rest), around.key)
        return _floats(found), _outputs(found), found.status.ok

    def estimate(step: Scalar) -> tuple[_Estimate, Scalar]:
        # Both formulas are of second order. The one-sided one keeps a weight or a rate above 0.
        is_central = ~is_small | (step <= max(around.share, 0.5) * whole)
        values, outputs, ok = jax.lax.map(
            moved, step * jnp.array([1, jnp.where(is_central, -1, 2)])
        )

        def slope(at: Array, pair: Array) -> Array:
            near, far = pair - at
            return (jnp.where(is_central, near - far, 4 * near - far) / (2 * step)).astype(at.dtype)

        near, far = outputs - base
        span = _rms(jnp.where(is_central, near - far, far))
        bend = _rms(jnp.where(is_central, near + far, far - 2 * near))
        slopes = [*map(slope, around.values, values)]
        return _Estimate(slopes, ok.all(), bend < _STRAIGHT * span), divide(span, _rms(base))

    def widen(carry: tuple[_Estimate, Scalar, Array], is_first: Array) -> PyTree:
        best, step, _ = carry
        new, move = estimate(step)
        is_better = is_first | (new.ok & (new.is_straight | ~best.is_straight))
        # A move that is not straight may be the noise of single neurons, unless it is large.
        is_clear = move >= jnp.where(new.is_straight, 1, 10) * _CLEAR_MOVE
        goes_on = is_small & new.ok & ~is_clear & (2 * step <= around.share)
        wider = step * jnp.clip(2 * _CLEAR_MOVE / move, 4, 100)
        wider = jnp.clip(wider, _LEAST_WIDENED, around.share).astype(step.dtype)
        return optax.tree.where(is_better, new, best), wider, goes_on

    def attempt(carry: tuple[_Estimate, Scalar, Array], is_first: Array) -> PyTree:
        return when(carry[2], lambda: widen(carry, is_first), carry), None

    step = around.share * jnp.where(moves.any(), whole / jnp.minimum(load, 1), 1)
    # Below the smallest normal number, a step would be flushed to 0.
    step = jnp.where(step > jnp.finfo(step.dtype).tiny, step, _LEAST_WIDENED)
    blank = _Estimate([*map(jnp.zeros_like, around.values)], jnp.array(True), jnp.array(False))
    tries = jnp.arange(1 + _WIDENINGS) == 0
    best = jax.lax.scan(attempt, (blank, step, moves.any()), tries)[0][0]
    return [(length * slope).astype(slope.dtype) for slope in best.slopes], best.ok

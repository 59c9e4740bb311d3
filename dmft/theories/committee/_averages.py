"""Averages over jointly Gaussian fields of covariance C, for each activation."""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._arrays import divide, root
from ...equations._gaussian import moments
from ...networks._activations import as_activation

Square = Float[Array, "field field"]

# The committee's erf is erf(x/√2), so its fields enter the package's erf at this share of C.
SCALES = {"erf": 0.5, "relu": 1.0, "linear": 1.0}


class Pairs(NamedTuple):
    """E[g₁ g₂], E[g′₁ g′₂] and E[g″₁ g₂].

    By Stein's lemma, E[g′₁ x₂ g₃] = C₁₂ `bent`₁₃ + C₂₃ `slopes`₁₃.
    """

    values: Square
    slopes: Square
    bent: Square


def activate(name: str, x: Array) -> Array:
    return as_activation(name)(SCALES[name] ** 0.5 * x)


def pairs(name: str, c: Square) -> Pairs:
    a, b, scale = jnp.diag(c)[:, None], jnp.diag(c)[None, :], SCALES[name]
    values, slopes = moments(as_activation(name), scale * a, scale * b, scale * c)
    slopes *= scale
    if name == "erf":
        return Pairs(values, slopes, -c / (1 + a) * slopes)
    apart = jnp.where(jnp.eye(len(c), dtype=bool), 0, a * b - c * c)
    return Pairs(values, slopes, (name == "relu") * divide(root(apart), 2 * np.pi * a))


def quadruples(name: str, c: Square, students: int) -> Float[Array, "student student field field"]:
    """E[g′₁ g′₂ g₃ g₄], with the first two among the first `students` fields."""
    index = np.indices((students, students, len(c), len(c)), sparse=True)
    grid = {(m, n): c[index[m], index[n]] for m, n in itertools.product(range(4), repeat=2)}
    found = {"erf": _erf, "relu": _relu, "linear": lambda grid: grid[2, 3]}[name](grid)
    return jnp.broadcast_to(found, (students, students, len(c), len(c)))


Grid = dict[tuple[int, int], Array]


def _given(c: Grid, field: int, variance: Array) -> Grid:
    """The covariance of the other fields, once `field` is observed with this total variance."""
    return {
        (m, n): c[m, n] - c[m, field] * c[field, n] / variance for m, n in c if field not in (m, n)
    }


def _erf(c: Grid) -> Array:
    """g′ is a Gaussian bump, so it acts as an observation of its field at 0, under unit noise."""
    first = _given(c, 0, 1 + c[0, 0])
    both = _given(first, 1, 1 + first[1, 1])
    angle = jnp.arcsin(both[2, 3] / jnp.sqrt((1 + both[2, 2]) * (1 + both[3, 3])))
    return 4 / np.pi**2 * angle / jnp.sqrt((1 + c[0, 0]) * (1 + first[1, 1]))


def _relu(c: Grid) -> Array:
    """Price's theorem along the correlations t r, from independent fields at t = 0.

    Each derivative is a closed form. The nodes stop short of t = 1, where fields may coincide.
    """
    nodes, weights = np.polynomial.legendre.leggauss(24)
    s, shares = (jnp.asarray(x).reshape(-1, 1, 1, 1, 1) for x in ((nodes + 1) / 2, weights))
    t = 1 - s**2
    r = {(m, n): divide(value, root(c[m, m] * c[n, n])) for (m, n), value in c.items()}
    path = {(m, n): jnp.ones(()) if m == n else t * r[m, n] for m, n in r}
    given = [_given(path, field, jnp.ones(())) for field in range(4)]

    # With two fields at 0: their density, the others' covariance, and the chance that both are > 0.
    density, rest, positive = {}, {}, {}
    for m, n in itertools.combinations(range(4), 2):
        a, b = (other for other in range(4) if other not in (m, n))
        rest[m, n] = left = _given(given[m], n, given[m][n, n])
        angle = jnp.arctan2(left[a, b], root(left[a, a] * left[b, b] - left[a, b] ** 2) + 1e-12)
        density[m, n] = density[n, m] = 1 / (2 * np.pi * jnp.sqrt(given[m][n, n]))
        positive[m, n] = positive[n, m] = 1 / 4 + angle / (2 * np.pi)

    ramps = moments(as_activation("relu"), rest[0, 1][2, 2], rest[0, 1][3, 3], rest[0, 1][2, 3])[0]
    slope = r[0, 1] * density[0, 1] * ramps
    for step, (ramp, other) in itertools.product((0, 1), ((2, 3), (3, 2))):
        terms = (
            given[step][other, m] * density[step, m] * positive[step, m]
            for m in range(4)
            if m != step
        )
        slope += r[step, ramp] * sum(terms)
    # The last term is r₃₄ times the chance that all four are positive, integrated by parts.
    orthant = sum(r[pair] * density[pair] * positive[pair] for pair in rest)
    slope += r[2, 3] * (1 / 16 + (1 - t) * orthant)
    alive = c[0, 0] * c[1, 1] > 0
    return alive * root(c[2, 2] * c[3, 3]) * (1 / (8 * np.pi) + jnp.sum(shares * s * slope, axis=0))

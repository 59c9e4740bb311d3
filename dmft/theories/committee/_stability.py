"""The two fixed points of an erf student with as many units as its teacher, and unit heads."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ..._arrays import Numbers, Scalar, as_int, concrete_or_none, contract, covariance, scalar
from ._equations import Gaussian, errors
from ._setting import Machine, Setting, joint, machine


class Plateau(eqx.Module):
    """Where all of the student's units are alike, and the rate at which they then part."""

    Q: Float[Array, "K K"]
    R: Float[Array, "K K"]
    error: Scalar
    escape_rate: Scalar

    def length(self, dimension: ArrayLike) -> Array:
        """ln N / 2λ, the time to escape from a random start, to within a constant."""
        return jnp.log(dimension) / (2 * self.escape_rate)


def plateau(units: int, learning_rate: ArrayLike) -> Plateau:
    """Find the plateau for T = I, to first order in the rate. An exactly symmetric start stays.

    Args:
        units: K, which is also M.
        learning_rate: η.

    Returns:
        Where it lies, and how fast the units then part.
    """
    k, rate = as_int(units, "units", minimum=2), scalar(learning_rate, "learning_rate")
    Q, R = (
        jnp.full((k, k), 1 / (2 * k - 1), float),
        jnp.full((k, k), (k * (2 * k - 1)) ** -0.5, float),
    )
    found = machine(Q, R, jnp.eye(k), rate, {})
    error = errors(found, joint(Q, R, found.T), found.heads)[0, 0]
    return Plateau(Q, R, error, 2 * k * rate / (np.pi * (2 * k - 1) ** 0.5 * (2 * k + 1) ** 1.5))


def largest_stable_rate(T: Numbers) -> Scalar:
    """Find the rate above which the student no longer settles on its teacher.

    Args:
        T: the teacher's overlaps with itself, [M, M].

    Returns:
        The learning rate.
    """
    T = covariance(jnp.atleast_2d(jnp.asarray(T)), "T")
    seen = concrete_or_none(T)
    if seen is not None and np.linalg.matrix_rank(seen) < len(T):
        raise ValueError("`T` is singular: the teacher's units must be linearly independent")
    return stable_rate(T)


@jax.jit
def stable_rate(T: Float[Array, "M M"]) -> Scalar:
    """The Jacobian at the solution is η J₁ + η² J₂, and it is singular where 1/η is an eigenvalue
    of −J₁⁻¹ J₂."""
    ones, upper = jnp.ones((1, len(T))), np.triu_indices(len(T))

    def velocity(point: Array, rate: float) -> Array:
        half, R = jnp.zeros_like(T).at[upper].set(point[T.size :]), point[: T.size].reshape(T.shape)
        state = Gaussian(T + half + jnp.triu(half, 1).T, T + R, ones)
        found = state.velocity(Machine(T, T, T, ones, ones, jnp.asarray(rate), Setting()), 0)
        return jnp.concatenate([found.R.ravel(), found.Q[upper]])

    rest = jnp.zeros(T.size + len(upper[0]))
    plus, minus = jax.vmap(jax.jacfwd(velocity), (None, 0))(rest, jnp.array([1.0, -1.0]))
    growth = -jnp.linalg.solve(plus - minus, plus + minus)
    # Noise feeds noise, so the largest eigenvalue is real and the power method finds it.
    power = jax.lax.fori_loop(0, 12, lambda _, m: _unit(contract("ij,jk->ik", m, m)), _unit(growth))
    return jnp.trace(power) / contract("ij,ji->", power, growth)


def _unit(matrix: Array) -> Array:
    return matrix / jnp.linalg.norm(matrix)

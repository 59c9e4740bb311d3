"""Saad and Solla's equations, for Gaussian inputs and for those on a hidden manifold."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ..._arrays import contract
from ...equations._gaussian import normal_quadrature
from ._averages import pairs, quadruples
from ._setting import Machine, joint

_MODES = 48


def _mismatch(machine: Machine, heads: Array, teacher: Array) -> Float[Array, "worker field"]:
    """e = (−v, u), so that a worker's error on an example is Δ = Σ_c e_c g(field c)."""
    own = machine.members
    return jnp.concatenate([-own * heads, jnp.broadcast_to(teacher, (len(own), len(teacher)))], 1)


def errors(machine: Machine, c: Array, heads: Array) -> Float[Array, "task worker"]:
    """½ E[Δ²]."""
    e = jax.vmap(_mismatch, (None, 0, 0))(machine, heads, machine.teacher_heads)
    return contract("twb,bc,twc->tw", e, pairs(machine.setting.activation, c).values, e) / 2


class Drift(NamedTuple):
    """For any Gaussian x, E[v_i Δ g′_i x] = Σ_c `gain`_ic Cov(field c, x).

    `diffusion` is E[v_i v_k Δ² g′_i g′_k], and `heads` is dv/dα.
    """

    gain: Float[Array, "student field"]
    diffusion: Float[Array, "student student"]
    heads: Float[Array, "task student"]


def drift(machine: Machine, c: Array, heads: Array, task: ArrayLike) -> Drift:
    setting, units, v = machine.setting, len(machine.Q), heads[task]
    e = contract("wi,wc->ic", machine.members, _mismatch(machine, v, machine.teacher_heads[task]))
    values, slopes, bent = (x[:units] for x in pairs(setting.activation, c))
    gain = e * slopes + jnp.sum(e * bent, axis=1, keepdims=True) * jnp.eye(units, len(c))
    squares = contract("ib,ic,ikbc->ik", e, e, quadruples(setting.activation, c, units))
    squares += setting.noise**2 * slopes[:, :units]
    together = contract("wi,wk->ik", machine.members * v, machine.members * v)
    learned = jnp.zeros_like(heads).at[task].set(setting.head_rate * jnp.sum(e * values, axis=1))
    return Drift(
        v[:, None] * gain, together * squares, learned - contract("ik,tk->ti", machine.leak, heads)
    )


def _times(left: Array, right: Array) -> Array:
    return contract("...ik,...kn->...in", left, right)


def _both_ways(half: Array) -> Array:
    return half + half.swapaxes(-1, -2)


def _shrinking(machine: Machine) -> Array:
    return machine.leak + machine.setting.weight_decay * jnp.eye(len(machine.Q))


class Gaussian(NamedTuple):
    """With A = gain · C: dR = η A_teacher, and dQ = η (A_student + transpose) + η² diffusion."""

    Q: Array
    R: Array
    heads: Array

    @staticmethod
    def start(machine: Machine) -> "Gaussian":
        return Gaussian(machine.Q, machine.R, machine.heads)

    def overlaps(self, machine: Machine) -> tuple[Array, Array]:
        return self.Q, self.R

    def velocity(self, machine: Machine, task: ArrayLike) -> "Gaussian":
        c, units = joint(self.Q, self.R, machine.T), len(self.Q)
        found = drift(machine, c, self.heads, task)
        pull = machine.rate * _times(found.gain, c) - _times(_shrinking(machine), c[:units])
        noise = machine.rate**2 * found.diffusion
        return Gaussian(_both_ways(pull[:, :units]) + noise, pull[:, units:], found.heads)


class Folding(NamedTuple):
    """Inputs act as b F z/√D plus independent noise of variance ζ.

    ρ are Gauss-Chebyshev nodes of the Marchenko-Pastur law of FᵀF/N.
    """

    b: Array
    zeta: Array
    delta: Array
    rho: Float[Array, "mode 1 1"]
    shares: Float[Array, "mode 1 1"]

    @staticmethod
    def of(machine: Machine) -> "Folding":
        (u, weights), delta = normal_quadrature(), machine.setting.latent_ratio
        assert delta is not None
        folded = machine.setting.fold(jnp.asarray(u))
        b = jnp.sum(weights * u * folded)
        angles = np.pi * np.arange(1, _MODES + 1)[:, None, None] / (_MODES + 1)
        rho = 1 + delta + 2 * jnp.sqrt(delta) * np.cos(angles)
        shares = 2 / (_MODES + 1) * np.sin(angles) ** 2 / rho
        return Folding(b, jnp.sum(weights * folded**2) - b**2, delta, rho, shares)

    def split(self, machine: Machine) -> tuple[Array, Array]:
        """w = (a part of overlap W⊥, independent of F and B) + a B Fᵀ/√D. Returns W⊥ and a."""
        a = jnp.sqrt(self.delta) / self.b * _times(machine.R, jnp.linalg.pinv(machine.T))
        aligned = _times(_times(a, machine.T), a.T)
        seen = self.zeta + self.b**2 * (1 + 1 / self.delta)
        return (machine.Q - seen * aligned) / (self.zeta + self.b**2), a


class Manifold(NamedTuple):
    """W = w wᵀ/N, and in each mode of F the overlaps r and s of w F/√N with B and with itself."""

    W: Array
    r: Array
    s: Array
    heads: Array

    @staticmethod
    def start(machine: Machine) -> "Manifold":
        fold = Folding.of(machine)
        free, a = fold.split(machine)
        aligned = _times(_times(a, machine.T), a.T)
        s = fold.rho * free + fold.rho**2 / fold.delta * aligned
        return Manifold(free + aligned, fold.rho * machine.R / fold.b, s, machine.heads)

    def overlaps(self, machine: Machine) -> tuple[Array, Array]:
        b, zeta, _, _, shares = Folding.of(machine)
        return zeta * self.W + b**2 * jnp.sum(shares * self.s, 0), b * jnp.sum(shares * self.r, 0)

    def velocity(self, machine: Machine, task: ArrayLike) -> "Manifold":
        b, zeta, delta, rho, _ = Folding.of(machine)
        c, units, shrink = (
            joint(*self.overlaps(machine), machine.T),
            len(self.W),
            _shrinking(machine),
        )
        found = drift(machine, c, self.heads, task)
        gain, noise = machine.rate * found.gain, machine.rate**2 * found.diffusion
        speed = zeta + b**2 * rho / delta
        own, taught = speed * gain[:, :units] - shrink, b * rho / delta * gain[:, units:]
        return Manifold(
            _both_ways(_times(gain, c[:, :units]) - _times(shrink, self.W)) + (zeta + b**2) * noise,
            _times(own, self.r) + _times(taught, machine.T[None]),
            _both_ways(_times(own, self.s) + _times(taught, self.r.swapaxes(1, 2)))
            + rho * speed * noise,
            found.heads,
        )

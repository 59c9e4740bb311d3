"""Feature learning and unlearning in f = mean_i a_i σ(u_i·x), with unit u_i and teacher σ⋆(u⋆·x).

After Imai, Nishiyama and Imaizumi (arXiv 2602.07378). The alignment R = u·u⋆ and the scale a obey

    dR/dτ = ½ a (1 − R²) (2S′ − a T′)        da/dτ = S − a T

with S = Σ k! c*_k c_k R^k and T = Σ k! c_k² R^2k. A `student` or a `teacher` is its coefficients c
in the probabilists' Hermite polynomials, from He₁ on; or an activation, as a name or a function.
"""

import math
import warnings
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from .._arrays import (
    Numbers,
    Scalar,
    as_int,
    concrete_or_none,
    contract,
    divide,
    precision,
    real,
    scalar,
)
from ..equations._gaussian import normal_quadrature
from ..networks._activations import Elementwise, as_activation
from ..solvers.population._sampling import normal
from ._time import Times, as_times, integrate, replicated, required, stepped

__all__ = [
    "Asymptote",
    "Trajectory",
    "asymptote",
    "critical_manifold",
    "hermite",
    "simulate",
    "slow_flow",
    "trajectory",
    "unlearns",
    "velocity",
]

Coefficients = Float[Array, " order"]

_HIGHEST = 24  # k! c_k² stays within float32
_FAILED = "The equations could not be integrated this far: use shorter `times`, or float64."


Hermite = Numbers | str | Elementwise  # coefficients, or an activation to expand


def _polynomials(x: Any, order: int) -> list[Any]:
    """He₀ to He_order."""
    found = [1 + 0 * x, x]
    for k in range(1, order):
        found.append(x * found[k] - k * found[k - 1])
    return found


def _factorials(order: int) -> np.ndarray:
    return np.array([float(math.factorial(k)) for k in range(1, order + 1)])


def hermite(
    activation: str | Elementwise, *, order: int = 16, center: bool = False
) -> Coefficients:
    """Expand an activation. This warns if it misses more than a thousandth of the variance.

    Args:
        activation: a name or a function.
        order: how many terms to keep.
        center: subtract the activation's mean. Without it, a constant term is an error.

    Returns:
        The coefficients c₁ to c_order.
    """
    if as_int(order, "order") > _HIGHEST:
        raise ValueError(f"`order` must be at most {_HIGHEST}, not {order}")
    (x, weights), roots = normal_quadrature(), np.sqrt(_factorials(order))
    values = as_activation(activation)(jnp.asarray(x))
    mean = jnp.sum(weights * values)
    variance = jnp.sum(weights * (values - mean) ** 2)
    if not center and concrete_or_none(mean**2 > 1e-10 * variance):
        raise ValueError(
            f"The activation has a constant Hermite term, "
            f"its mean of {concrete_or_none(mean):.3g}, and the "
            "equations have none: pass `hermite(activation, center=True)` in its place"
        )
    basis = weights * np.stack(_polynomials(x, order)[1:]) / roots[:, None]
    found = contract("kx,x->k", jnp.asarray(basis), values - mean)
    missed = concrete_or_none(1 - divide(jnp.sum(found**2), variance))
    if missed is not None and missed > 1e-3:
        warnings.warn(f"{order} Hermite terms miss {missed:.2%} of the variance", stacklevel=2)
    # Rounding must not pass for a term: the first one that is not 0 decides the exponent.
    noise = jnp.where(found**2 < (50 * max(precision(), 1e-12)) ** 2 * variance, found, 0)
    return (found - jax.lax.stop_gradient(noise)) / roots


def _coefficients(value: Numbers, name: str) -> Coefficients:
    if callable(value) or isinstance(value, str):
        return hermite(value)
    found = jnp.atleast_1d(real(value, name))
    if found.ndim > 1 or not 0 < len(found) <= _HIGHEST:
        raise ValueError(f"`{name}` must list 1 to {_HIGHEST} Hermite coefficients, from He₁ on")
    return found


def _series(coefficients: Array, x: Array) -> Array:
    return jnp.polyval(coefficients[::-1], x)


class _Pair(NamedTuple):
    """s_k = k! c*_k c_k and t_k = k! c_k², from k = 1."""

    s: Coefficients
    t: Coefficients

    @staticmethod
    def of(student: Any, teacher: Any) -> "_Pair":
        own, other = _coefficients(student, "student"), _coefficients(teacher, "teacher")
        weighted = _factorials(len(own)) * own
        return _Pair(weighted * jnp.pad(other, (0, len(own)))[: len(own)], weighted * own)

    def sums(self, r: Array) -> tuple[Array, Array, Array, Array]:
        """S, S′, T and T′."""
        k = jnp.arange(1, len(self.s) + 1)
        slopes = _series(k * self.s, r), 2 * r * _series(k * self.t, r * r)
        return r * _series(self.s, r), slopes[0], r * r * _series(self.t, r * r), slopes[1]

    def velocity(self, state: tuple[Array, Array]) -> tuple[Array, Array]:
        r, a = state
        s, s_slope, t, t_slope = self.sums(r)
        return a * (1 - r * r) * (2 * s_slope - a * t_slope) / 2, s - a * t

    def numerator(self) -> Array:
        """S T′ − 2S′ T by powers of R from 0, with its leading terms cancelled exactly."""
        k, j = np.indices((len(self.s),) * 2) + 1
        return (
            jnp.zeros(3 * len(self.s))
            .at[k + 2 * j - 1]
            .add(2 * (j - k) * jnp.outer(self.s, self.t))
        )

    def slow_flow(self, r: Array) -> Array:
        return divide(_series(self.numerator(), r), self.sums(r)[3])

    def mirrored(self) -> "_Pair":
        """With s₁ > 0, so that the alignment grows upwards."""
        if concrete_or_none(self.s[0] == 0):
            raise ValueError(
                "The student and the teacher must both have a He₁ term: without it the alignment "
                "never leaves 0"
            )
        return _Pair(self.s * jnp.sign(self.s[0]) ** np.arange(1, len(self.s) + 1), self.t)


class Trajectory(eqx.Module):
    """R and a over time. From `simulate` they are Estimates of the means over neurons.

    `loss` is −a S + a² T / 2: the squared loss less that of the output 0.
    """

    times: Times
    alignment: Any
    scale: Any
    loss: Any

    def exponent(self) -> Scalar:
        """The fitted power in a ∝ τ^power, over the last decade of `times`."""
        late = self.times >= self.times[-1] / 10
        if concrete_or_none(late.sum() < 2):
            raise ValueError("The fit needs at least two `times` in the last decade")
        x = jnp.log(jnp.where(late, self.times, 1))
        x = late * (x - x.sum() / late.sum())
        scale = jnp.abs(getattr(self.scale, "value", self.scale))
        return jnp.sum(x * jnp.log(jnp.where(late, scale, 1))) / jnp.sum(x * x)


def trajectory(
    student: Hermite, teacher: Hermite, initial_scale: ArrayLike, times: Numbers
) -> Trajectory:
    """Solve the equations from R = 0 and a = `initial_scale`.

    Args:
        student: the student's Hermite coefficients, or an activation.
        teacher: the teacher's, in the same forms.
        initial_scale: a at time 0.
        times: when to record.

    Returns:
        The alignment, the scale and the loss at each time.
    """
    start = scalar(initial_scale, "initial_scale", minimum=None)
    path, ok = _solve(_Pair.of(student, teacher), start, as_times(times))
    return required(path, ok, _FAILED)


def _solve(pair: _Pair, scale: Scalar, times: Times) -> tuple[Trajectory, Bool[Array, ""]]:
    """float32 cannot hold so stiff a state on its manifold past τ ≈ 10⁵, so it is used only where
    a transformation, or a TPU, leaves no choice."""
    try:
        doubles = jax.tree.map(lambda x: np.asarray(x, float), (pair, scale, times))
        np.asarray(jnp.negative(scale))  # fails inside `jit`, even on constants
    except jax.errors.TracerArrayConversionError:
        return _follow(pair, scale, times)
    with jax.enable_x64(jax.default_backend() != "tpu"):
        found = jax.device_get(_follow(*doubles))
    return jax.tree.map(jnp.asarray, found)


@jax.jit
def _follow(pair: _Pair, scale: Scalar, times: Times) -> tuple[Trajectory, Bool[Array, ""]]:
    (r, a), ok = integrate(pair.velocity, (jnp.zeros(()), scale), times, stiff=True)
    s, _, t, _ = pair.sums(r)
    return Trajectory(times, r, a, a * a * t / 2 - a * s), ok


def velocity(
    student: Hermite, teacher: Hermite, alignment: Numbers, scale: Numbers
) -> tuple[Array, Array]:
    """Evaluate the equations. The alignment and the scale broadcast.

    Args:
        student: the student's Hermite coefficients, or an activation.
        teacher: the teacher's, in the same forms.
        alignment: R, the cosine between a neuron's weights and the teacher's.
        scale: a.

    Returns:
        The pair dR/dτ and da/dτ.
    """
    return _Pair.of(student, teacher).velocity((real(alignment, "alignment"), real(scale, "scale")))


def critical_manifold(student: Hermite, teacher: Hermite, alignment: Numbers) -> Array:
    """Find the scale at which the fast alignment rests.

    Args:
        student: the student's Hermite coefficients, or an activation.
        teacher: the teacher's, in the same forms.
        alignment: R, the cosine between a neuron's weights and the teacher's.

    Returns:
        a = 2S′/T′.
    """
    _, s_slope, _, t_slope = _Pair.of(student, teacher).sums(real(alignment, "alignment"))
    return 2 * s_slope / t_slope


def slow_flow(student: Hermite, teacher: Hermite, alignment: Numbers) -> Array:
    """Compute the flow on the critical manifold. Above 0, a grows and the alignment falls.

    Args:
        student: the student's Hermite coefficients, or an activation.
        teacher: the teacher's, in the same forms.
        alignment: R, the cosine between a neuron's weights and the teacher's.

    Returns:
        da/dτ = S − 2S′ T/T′.
    """
    return _Pair.of(student, teacher).slow_flow(real(alignment, "alignment"))


class Asymptote(eqx.Module):
    """The slow flow is `coefficient` × |R|^`order` at small R. Unlearning needs that above 0, and
    then a → `prefactor` × τ^`exponent`. Otherwise those two are 0."""

    coefficient: Scalar
    order: Array
    exponent: Scalar
    prefactor: Scalar


def asymptote(student: Hermite, teacher: Hermite) -> Asymptote:
    """Expand the slow flow at small alignment.

    Args:
        student: the student's Hermite coefficients, or an activation.
        teacher: the teacher's, in the same forms.

    Returns:
        Its leading term, and the power law that the scale then follows.
    """
    return _asymptote(_Pair.of(student, teacher).mirrored())


def _asymptote(pair: _Pair) -> Asymptote:
    terms = pair.numerator()
    sizes = _Pair(abs(pair.s), pair.t).numerator()
    real_terms = abs(terms) > 16 * precision() * abs(sizes)
    first = jnp.argmax(real_terms)
    coefficient, order = terms[first] / (2 * pair.t[0]), jnp.maximum(first - 1, 0)
    grows = coefficient > 0
    power = (order + 1) * jnp.where(grows, coefficient, 1) * (pair.s[0] / pair.t[0]) ** order
    return Asymptote(coefficient, order, grows / (order + 1), grows * power ** (1 / (order + 1)))


def unlearns(student: Hermite, teacher: Hermite, initial_scale: ArrayLike) -> Bool[Array, ""]:
    """Decide whether the alignment returns to 0 while the scale grows for ever.

    It follows the fast stage, and then reads the sign of the slow flow all the way down to R = 0,
    so it does not depend on a horizon.

    Args:
        student: the student's Hermite coefficients, or an activation.
        teacher: the teacher's, in the same forms.
        initial_scale: a at time 0.

    Returns:
        True if it does.
    """
    pair = _Pair.of(student, teacher).mirrored()
    start = scalar(initial_scale, "initial_scale", minimum=1e-12)
    horizon = 1e3 / jnp.minimum(pair.s[:1], pair.t[:1])
    path, ok = _solve(pair, start, horizon)
    below = required(path.alignment, ok, _FAILED) * jnp.linspace(0.01, 1, 200)
    return (_asymptote(pair).coefficient > 0) & jnp.all(~(pair.slow_flow(below) < 0))


def simulate(
    student: Any,
    teacher: Any,
    initial_scale: ArrayLike,
    times: Any,
    *,
    width: int = 400,
    dimension: int = 400,
    batch_size: int = 800,
    step: float = 0.025,
    replicas: int = 4,
    key: PRNGKeyArray | int | None = None,
) -> Trajectory:
    """Run real SGD on fresh batches, with each u_i normalised after its step.

    Args:
        student: the student's Hermite coefficients, or an activation.
        teacher: the teacher's, in the same forms.
        initial_scale: a at time 0.
        times: when to record.
        width: the number of hidden neurons.
        dimension: the number of inputs.
        batch_size: the examples in a step.
        step: the learning rate, so that τ = `step` × steps.
        replicas: independent runs, whose scatter gives the error bars.
        key: a JAX key or an integer seed.

    Returns:
        The alignment, the scale and the loss at each time, as Estimates.
    """
    sizes = as_int(width, "width"), as_int(dimension, "dimension"), as_int(batch_size, "batch_size")
    both = _coefficients(student, "student"), _coefficients(teacher, "teacher")
    rate, times = scalar(step, "step", minimum=1e-12), as_times(times)
    start = scalar(initial_scale, "initial_scale", minimum=None)
    run = eqx.Partial(_train, both, start, times, rate, sizes)
    message = "SGD diverged: the `step` is unstable at this scale. Lower it."
    return Trajectory(times, *replicated(run, replicas, key, message))


@eqx.filter_jit
def _train(
    both: Any, scale: Scalar, times: Times, rate: Scalar, sizes: Any, key: PRNGKeyArray
) -> Any:
    (width, dimension, batch), keys = sizes, jax.random.split(key, 3)

    def activate(c: Coefficients, h: Array) -> Array:
        return sum(c[k] * one for k, one in enumerate(_polynomials(h, len(c))[1:]))  # type: ignore[return-value]

    def loss(state: tuple[Array, Array], x: Array) -> Scalar:
        """The teacher's direction is the first axis."""
        outputs = jnp.mean(state[1] * activate(both[0], contract("ed,id->ei", x, state[0])), axis=1)
        y = activate(both[1], x[:, 0])
        return jnp.mean((y - outputs) ** 2 - y**2) / 2

    def unit(u: Array) -> Array:
        return u / jnp.linalg.norm(u, axis=1, keepdims=True)

    def step(state: tuple[Array, Array], number: Array) -> tuple[Array, Array]:
        slopes = jax.grad(loss)(
            state, normal(jax.random.fold_in(keys[0], number), batch, dimension)
        )
        return unit(state[0] - rate * width * slopes[0]), state[1] - rate * width * slopes[1]

    def observe(state: tuple[Array, Array]) -> Any:
        return (
            state[0][:, 0].mean(),
            state[1].mean(),
            loss(state, normal(keys[1], batch, dimension)),
        )

    start = unit(normal(keys[2], width, dimension)), jnp.full(width, scale)
    return stepped(step, observe, start, times / rate)

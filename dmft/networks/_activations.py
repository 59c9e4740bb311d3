"""Activations, with the slopes and difference quotients that the limit needs."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erf
from jaxtyping import Array, PyTree

from .._arrays import Scalar, divide, precision, unknown_name

Elementwise = Callable[[Array], Array]


def _normal_cdf(h: Array) -> Array:
    return 0.5 + 0.5 * erf(h * 0.5**0.5)


def _slope(function: Elementwise, h: Array) -> Array:
    return jax.jvp(function, (h,), (jnp.ones_like(h),))[1]


class Activation(eqx.Module):
    """An elementwise function φ. `kinked` says that its slope jumps somewhere."""

    function: Elementwise
    name: str = eqx.field(static=True)
    kinked: bool = eqx.field(static=True, default=False)

    def __call__(self, h: Array) -> Array:
        return self.function(h)

    def slope(self, h: Array) -> Array:
        return _slope(self.function, h)

    def change(self, initial: Array, shift: Array, richness: Scalar) -> Array:
        """q = (φ(h₀ + γ d) − φ(h₀)) / γ, free of cancellation down to γ = 0."""
        return _change(shift, (self, initial, richness))

    def smoothed(self, width: Scalar, *, matched: bool = True) -> "Activation":
        """φ averaged over a shift of standard deviation `width`, which gives a kink a φ″."""
        return Activation(_BoxAverage(self.function, width * 3**0.5), f"smoothed {self.name}")


def _change_value(shift: Array, rest: tuple[Activation, Array, Scalar]) -> Array:
    """Over a short move, q is d times Simpson's mean of φ′."""
    activation, initial, richness = rest
    move, slope = richness * shift, activation.slope
    h = initial + move
    mean = (slope(initial) + 4 * slope(initial + move / 2) + slope(h)) / 6
    quotient = (activation(h) - activation(initial)) * divide(jnp.ones(()), richness)
    return jnp.where(jnp.abs(move) < precision() ** 0.25, shift * mean, quotient)


_change = eqx.filter_custom_jvp(_change_value)


@_change.def_jvp
def _change_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    # ∂q/∂d is just φ′(h), at a fraction of the cost of differentiating both branches.
    (shift, rest), (shift_dot, rest_dot) = primals, tangents
    activation, initial, richness = rest
    tangent = jnp.zeros_like(shift)
    if shift_dot is not None:
        tangent = _slope(activation.function, initial + richness * shift) * shift_dot
    if jax.tree.leaves(rest_dot):
        tangent += eqx.filter_jvp(lambda r: _change_value(shift, r), (rest,), (rest_dot,))[1]
    return _change(shift, rest), tangent


class _BoxAverage(eqx.Module):
    function: Elementwise
    reach: Scalar

    def __call__(self, h: Array) -> Array:
        return _box_average(h, self)


def _box_value(h: Array, box: _BoxAverage) -> Array:
    a, b, c, d = (box.function(h + box.reach * u) for u in (-0.75, -0.25, 0.25, 0.75))
    return (a + b + c + d) / 4


_box_average = eqx.filter_custom_jvp(_box_value)


@_box_average.def_jvp
def _box_average_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    # A finite sum of kinks is still kinked, but the exact average has this exact slope.
    (h, box), (h_dot, box_dot) = primals, tangents
    slope = (box.function(h + box.reach) - box.function(h - box.reach)) / (2 * box.reach)
    tangent = jnp.zeros_like(h) if h_dot is None else slope * h_dot
    if jax.tree.leaves(box_dot):
        tangent += eqx.filter_jvp(lambda b: _box_value(h, b), (box,), (box_dot,))[1]
    return _box_average(h, box), tangent


class _Blunted(Activation):
    wide: Activation | None = None

    def slope(self, h: Array) -> Array:
        assert self.wide is not None
        wide = self.wide.slope(h)
        return wide + jax.lax.stop_gradient(_slope(self.function, h) - wide)


def blunted(activation: Activation, width: Scalar, bending: Scalar) -> Activation:
    """Smoothed over `width`, but with the φ″ of a wider smoothing.

    A φ″ narrower than a neuron's move in one step makes its tangents blow up, and a φ′ as wide as
    that biases the kernels.
    """
    narrow = activation.smoothed(width, matched=False)
    return _Blunted(
        narrow.function, narrow.name, False, activation.smoothed(bending, matched=False)
    )


class Rectifier(Activation):
    """φ(h) = h above 0 and `leak` × h below."""

    leak: float = eqx.field(static=True, default=0.0)

    def slope(self, h: Array) -> Array:
        return jnp.where(h > 0, 1.0, self.leak).astype(h.dtype)

    def change(self, initial: Array, shift: Array, richness: Scalar) -> Array:
        """q = φ′(h) d + (φ′(h) − φ′(h₀)) h₀ / γ, exactly."""
        slope = self.slope(initial + richness * shift)
        flipped = (slope - self.slope(initial)) * initial
        return slope * shift + flipped * divide(jnp.ones(()), richness)

    def smoothed(self, width: Scalar, *, matched: bool = True) -> Activation:
        return Activation(
            _SoftRectifier(self.leak, _OVERSHOOT * matched, width), f"smoothed {self.name}"
        )


class _SoftRectifier(eqx.Module):
    """For ReLU, the slope is Φ(u) + a u pdf(u) with u = h / ε.

    With a = 0 that is E[φ′(h + ε n)], whose square integrates to less than the step's: every
    kernel G is then too small by O(ε). The overshoot a = 2√2 − 2 makes the two integrals equal.
    """

    leak: float = eqx.field(static=True)
    overshoot: float = eqx.field(static=True)
    width: Scalar

    def __call__(self, h: Array) -> Array:
        ramp = self.width * _soft_ramp(self.overshoot, h / self.width)
        return self.leak * h + (1 - self.leak) * ramp


_OVERSHOOT = 2 * 2**0.5 - 2


def _normal_pdf(u: Array) -> Array:
    return jnp.exp(-u * u / 2) * (2 * np.pi) ** -0.5


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _soft_ramp(overshoot: float, u: Array) -> Array:
    return u * _normal_cdf(u) + (1 - overshoot) * _normal_pdf(u)


@_soft_ramp.defjvp
def _soft_ramp_jvp(overshoot: float, primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    (u,), (dot,) = primals, tangents
    return _soft_ramp(overshoot, u), dot * (_normal_cdf(u) + overshoot * u * _normal_pdf(u))


class _Named(eqx.Module):
    """A named activation's function. Unlike a lambda, it pickles and then equals its original."""

    name: str = eqx.field(static=True)

    def __call__(self, h: Array) -> Array:
        if self.name not in _LEAKS:
            return (_SMOOTH | _KINKED)[self.name](h)
        return jnp.where(h > 0, h, _LEAKS[self.name] * h if _LEAKS[self.name] else 0)


_LEAKS = dict(relu=0.0, leaky_relu=0.01, linear=1.0)
_SMOOTH: dict[str, Elementwise] = dict(
    tanh=jnp.tanh,
    erf=erf,
    gelu=lambda h: h * _normal_cdf(h),
    softplus=jax.nn.softplus,
    sigmoid=jax.nn.sigmoid,
    silu=jax.nn.silu,
    elu=jax.nn.elu,
    gelu_tanh=jax.nn.gelu,  # JAX's default is the approximation
    mish=jax.nn.mish,
    soft_sign=jax.nn.soft_sign,
    log_sigmoid=jax.nn.log_sigmoid,
)
_KINKED: dict[str, Elementwise] = dict(
    selu=jax.nn.selu,
    relu6=jax.nn.relu6,
    hard_tanh=jax.nn.hard_tanh,
    hard_sigmoid=jax.nn.hard_sigmoid,
    hard_silu=jax.nn.hard_silu,
)
ACTIVATIONS: dict[str, Activation] = {
    **{name: Rectifier(_Named(name), name, leak != 1, leak) for name, leak in _LEAKS.items()},
    **{name: Activation(_Named(name), name, name in _KINKED) for name in _SMOOTH | _KINKED},
}
_CHUNK = 4096
_GRID = 16_000  # the points at which a user's function is examined


@jax.jit
def _chunk_of_named(number: int, h: Array) -> tuple[Array, Array]:
    return jax.jvp(
        lambda h: jax.lax.switch(number, [one.function for one in ACTIVATIONS.values()], h),
        (h,),
        (jnp.ones_like(h),),
    )


def values_and_slopes(name: str, h: np.ndarray) -> np.ndarray:
    """Stack φ(h) and φ′(h). Chunks of one size let one compilation serve all names and shapes."""
    chunks = np.resize(h, (-(-h.size // _CHUNK), _CHUNK)).astype(jnp.result_type(float))
    with jax.ensure_compile_time_eval():
        found = [_chunk_of_named(list(ACTIVATIONS).index(name), chunk) for chunk in chunks]
    return np.concatenate(found, axis=1)[:, : h.size].reshape(2, *h.shape)


class _Closure(eqx.Module):
    """A function whose captured arrays have become leaves, so that it can cross `jit`."""

    converted: Callable[..., Array]
    captured: list[Array]

    def __call__(self, h: Array) -> Array:
        return jnp.vectorize(lambda point: self.converted(point, *self.captured))(h)


def as_activation(activation: str | Elementwise) -> Activation:
    if isinstance(activation, Activation):
        return activation
    if isinstance(activation, str) and activation in ACTIVATIONS:
        return ACTIVATIONS[activation]
    if not callable(activation):
        raise unknown_name("activation", activation, ACTIVATIONS, ", or pass a JAX function")
    function: Elementwise = activation
    try:
        kinked = _has_kink(function)
    except (jax.errors.TracerArrayConversionError, jax.errors.UnexpectedTracerError):
        if not isinstance(function, eqx.Module | jax.tree_util.Partial):
            function = _Closure(*jax.closure_convert(function, jnp.zeros(())))
        # Its parameters are traced, and whether there is a kink must not depend on them.
        leaves, rest = eqx.partition(function, eqx.is_inexact_array)
        typical = jax.tree.map(lambda leaf: np.full(leaf.shape, 0.37, leaf.dtype), leaves)
        kinked = _has_kink(eqx.combine(typical, rest))
    else:
        # One with parameters of its own must keep them, to be differentiated.
        fixed = not any(map(eqx.is_array_like, jax.tree.leaves(function)))
        if fixed and (name := _name_of(function)):
            return ACTIVATIONS[name]
    if isinstance(function, eqx.Module | jax.tree_util.Partial) and not kinked:
        kinked = _has_kink_nearby(function)
    return Activation(function, "custom", kinked)


def _name_of(function: Elementwise) -> str | None:
    """The named activation that has this one's values and slopes, to within rounding.

    Only a name can be saved, and libraries spell each function in many ways. The grid reaches far
    enough to meet any cap, and misses the kinks, where the slope is a matter of convention.
    """
    grid = np.sinh(np.linspace(-16, 16, _GRID)).astype(jnp.result_type(float))
    with jax.ensure_compile_time_eval():
        h = jnp.asarray(grid)
        found = np.array([function(h), _slope(function, h)], float)
    # Slopes round more: in GELU's tail, fusing the operations moves them by 70 units.
    rounding = np.array([[32], [256]]) * np.finfo(grid.dtype).eps
    for name in ACTIVATIONS:
        if np.allclose(found, values_and_slopes(name, grid), rounding, rounding):
            return name
    return None


def _has_kink_nearby(function: Elementwise) -> bool:
    """A leak of exactly 1 hides a kink that its own derivative would meet."""
    leaves, rest = eqx.partition(function, eqx.is_inexact_array)
    try:
        nearby = jax.tree.map(lambda leaf: np.asarray(leaf) * 0.9 + 0.03, leaves)
    except jax.errors.TracerArrayConversionError:
        return False
    return bool(jax.tree.leaves(leaves)) and _has_kink(eqx.combine(nearby, rest))


def _has_kink(function: Elementwise) -> bool:
    """Whether φ′ changes, somewhere on a fine grid, by more than φ″ accounts for."""
    grid = np.sinh(np.linspace(-4, 4, _GRID)).astype(jnp.result_type(float))
    slope = functools.partial(_slope, function)
    with jax.ensure_compile_time_eval():
        h = jnp.asarray(grid)
        try:
            results = function(h), function(h[::2]), slope(h), _slope(slope, h)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"`activation` must be a JAX function of one array: {error}"
            ) from error
    values, halved, first, second = (np.asarray(result) for result in results)
    if values.shape != grid.shape or not np.allclose(values[::2], halved, 1e-4, 1e-6, True):
        raise ValueError("`activation` must act on each element by itself, and keep the shape")
    if not np.isfinite([values, first])[:, np.abs(grid) < 5].all():
        raise ValueError("`activation` and its slope must be finite between -5 and 5")
    with np.errstate(invalid="ignore", over="ignore"):
        allowed = 2 * np.diff(grid) * np.maximum(np.abs(second[1:]), np.abs(second[:-1]))
        return bool((np.abs(np.diff(first)) > allowed + 1e-3 * (1 + np.abs(first[1:]))).any())

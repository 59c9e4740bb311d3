"""E[φ(u) φ(v)] and E[φ′(u) φ′(v)] for centred Gaussians of variances a, b and covariance c."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import divide, precision, root
from ..networks._activations import Activation, Rectifier
from ..networks._network import Stack

Moments = tuple[Float[Array, "*pair"], Float[Array, "*pair"]]


def first_covariance(network: Stack, inputs: Array) -> Array:
    """Return the covariance of the first layer's h, given the inputs' kernel."""
    weight, bias = (
        network.weight_scale * network.weight_init,
        network.bias_scale * network.bias_init,
    )
    return weight**2 * inputs + bias**2


def moments(activation: Activation, a: Array, b: Array, c: Array) -> Moments:
    a, b, c = jnp.broadcast_arrays(a, b, c)
    if isinstance(activation, Rectifier):
        return _rectifier(activation.leak, a, b, c)
    if activation.name in _CLOSED_FORMS:
        # Price's theorem: the slopes' moment is the derivative of the values' moment in c.
        form = _CLOSED_FORMS[activation.name]
        return jax.jvp(lambda c: form(a, b, c), (c,), (jnp.ones_like(c),))
    pairs = jnp.stack([a, b, c], axis=-1).reshape(-1, 3)
    integrate = jax.checkpoint(lambda pair: _quadrature(activation, *pair))
    values, slopes = jax.lax.map(integrate, pairs, batch_size=min(len(pairs), 64))
    return values.reshape(c.shape), slopes.reshape(c.shape)


def _angle(a: Array, b: Array, c: Array) -> Array:
    """The angle between u and v. Within rounding of 0 or π it is exactly that, with slope 0."""
    cosine = divide(c, root(a * b))
    aligned = jnp.abs(cosine) > 1 - 16 * precision()
    return jnp.where(aligned, jnp.where(c > 0, 0, np.pi), jnp.arccos(jnp.where(aligned, 0, cosine)))


def _rectifier(leak: float, a: Array, b: Array, c: Array) -> Moments:
    """Use ReLU's arc-cosine kernel, since φ(h) = leak × h + (1 − leak) relu(h)."""
    angle = _angle(a, b, c)
    both = jnp.where(a * b > 0, (np.pi - angle) / (2 * np.pi), 0)  # P(u > 0 and v > 0)
    either = (a > 0) / 2 + (b > 0) / 2
    values = root(a * b) * jnp.sin(angle) / (2 * np.pi) + c * both
    return (
        leak * c + (1 - leak) ** 2 * values,
        leak**2 + leak * (1 - leak) * either + (1 - leak) ** 2 * both,
    )


def _erf(a: Array, b: Array, c: Array) -> Array:
    gap = 1 + 2 * (a + b) + 4 * (a * b - c * c)
    return 2 / np.pi * jnp.arctan2(2 * c, jnp.sqrt(gap))


def _gelu(a: Array, b: Array, c: Array) -> Array:
    gap = 1 + a + b + (a * b - c * c)
    curved = (c * c + a * b * gap) / ((1 + a) * (1 + b) * jnp.sqrt(gap))
    return c / 4 + (curved + c * jnp.arctan2(c, jnp.sqrt(gap))) / (2 * np.pi)


_CLOSED_FORMS = {"erf": _erf, "gelu": _gelu}


def _quadrature(activation: Activation, a: Array, b: Array, c: Array) -> Moments:
    """Gauss-Legendre in polar coordinates, cut along u = 0 and v = 0.

    A kink at 0 then costs no accuracy, and the nodes crowd where a saturating φ bends.
    """
    nodes, weights = np.polynomial.legendre.leggauss(32)
    nodes, weights = (nodes + 1) / 2, weights / 2
    radius = 7.5 * nodes**1.5
    radial = weights * nodes**0.5 * radius * np.exp(-(radius**2) / 2)
    radial = np.concatenate([radial, radial]) / (2 * radial.sum())
    radius = np.concatenate([radius, -radius])

    angle = _angle(a, b, c)
    turn = jnp.concatenate([angle * nodes, angle + (np.pi - angle) * nodes])
    share = jnp.concatenate([angle * weights, (np.pi - angle) * weights]) / np.pi
    u = root(a) * jnp.sin(turn)[:, None] * radius
    v = root(b) * jnp.sin(turn - angle)[:, None] * radius
    mass = share[:, None] * radial
    values = jnp.sum(mass * activation(u) * activation(v))
    return values, jnp.sum(mass * activation.slope(u) * activation.slope(v))


def normal_quadrature() -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for a standard normal. They are cut at 0, for a kink or a jump."""
    nodes, weights = np.polynomial.legendre.leggauss(96)
    x = 6 * np.concatenate([-1 - nodes, 1 + nodes])
    return x, 6 * np.tile(weights, 2) * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)

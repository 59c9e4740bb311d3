"""The points at which a solver's first derivative is right and its second would not be."""

import functools
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from ..._arrays import Scalar
from ..._loops import batched_with
from ...problem._status import guarded

Tree = TypeVar("Tree")
Setting = tuple[Scalar, Bool[Array, ""]]  # its value, and whether it has no second derivative there


def first_order_only(result: Tree, settings: dict[str, Setting]) -> Tree:
    """`result`, whose second derivative in one of these settings raises where it would be wrong."""
    return _identity(result, settings) if settings else result


@eqx.filter_custom_jvp
def _identity(result: Tree, settings: dict[str, Setting]) -> Tree:
    return batched_with(settings, result)


@_identity.def_jvp
def _identity_jvp(primals: tuple, tangents: tuple) -> tuple:
    (result, settings), (tangent, moves) = primals, tangents
    for name, (move, _) in moves.items():
        if move is not None:
            zero = _zero_slope(*settings[name], name=name) * move
            tangent = jax.tree.map(functools.partial(_plus, zero), result, tangent)
    return batched_with(settings, result), tangent


def _plus(zero: Scalar, value: Array, tangent: Array | None) -> Array | None:
    if not eqx.is_inexact_array(value):
        return tangent
    return zero + (jnp.zeros_like(value) if tangent is None else tangent)


@eqx.filter_custom_jvp
def _zero_slope(value: Scalar, refused: Bool[Array, ""], *, name: str) -> Scalar:
    return jnp.zeros_like(value)


@_zero_slope.def_jvp
def _zero_slope_jvp(primals: Setting, tangents: tuple, *, name: str) -> tuple[Scalar, Scalar]:
    def check(refused: Array) -> None:
        if np.any(refused):
            raise ValueError(
                f"This solve has no second derivative in `{name}` at 0. `Causal` has one for a "
                "smooth activation, and `Exact` for the linear one."
            )

    value, refused = primals
    zero = jnp.zeros_like(value)
    return zero, guarded(zero, ~refused, check, refused) * tangents[0]

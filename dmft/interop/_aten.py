"""PyTorch's core operators in JAX, each with the arguments that PyTorch gives it."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._arrays import root


def dtype_of(dtype: object, default: Any = None) -> Any:
    """Every float is JAX's own, whatever precision the module has."""
    name = str(dtype)
    kind = bool if "bool" in name else jnp.int32 if "int" in name else jnp.result_type(float)
    return default if dtype is None else kind


def _full(shape: Sequence[int], value: Any = 0.0, dtype: object = None, **_: Any) -> Array:
    return jnp.full(tuple(shape), value, dtype_of(dtype, jnp.result_type(value)))


def _full_like(x: Array, value: Any = 0, dtype: object = None, **_: Any) -> Array:
    return jnp.full(x.shape, value, dtype_of(dtype, x.dtype))


def _arange(*ends: Any, dtype: object = None, **_: Any) -> Array:
    values = np.arange(*ends)
    return jnp.asarray(values, dtype_of(dtype, dtype_of(values.dtype)))


def _divided(a: Any, b: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return jnp.true_divide(a, b)
    whole = jnp.floor_divide(a, b) if rounding_mode == "floor" else jnp.trunc(a / b)
    return whole.astype(jnp.result_type(a, b))


def _clamped(x: Array, low: Any = None, high: Any = None, *, is_open: bool = False) -> Array:
    """At a bound the gradient passes, unless the interval `is_open`."""
    beyond = operator.le if is_open else operator.lt
    x = x if low is None else jnp.where(beyond(x, low), low, x)
    return x if high is None else jnp.where(beyond(high, x), high, x)


def _reduced(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(x: Array, dim: Any = None, keepdim: bool = False, **_: Any) -> Array:
        axes = dim if isinstance(dim, int) else tuple(dim or ()) or None
        return function(x, axis=axes if x.ndim else None, keepdims=keepdim)

    return reduce


def _variance(x: Array, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Array:
    ddof = 1 if correction is None else correction
    return _reduced(functools.partial(jnp.var, ddof=ddof))(x, dim, keepdim)


def _extreme(value: Callable[..., Array], place: Callable[..., Array]) -> Callable[..., Any]:
    def extreme(x: Array, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None:
            return value(x)
        # The first of equal entries gets the whole gradient.
        places = place(x, axis=dim, keepdims=True)
        chosen = places == jax.lax.broadcasted_iota(places.dtype, x.shape, dim % x.ndim)
        found = jnp.where(chosen, x, 0).sum(dim, keepdims=keepdim)
        return found, places.reshape(found.shape)

    return extreme


def _sliced(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    first, last, step = slice(start, end, step).indices(x.shape[dim])
    return jax.lax.slice_in_dim(x, first, max(first, last), step, dim)


def _written(
    x: Array, new: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    first, last, step = slice(start, end, step).indices(x.shape[dim])
    if step > 1:
        return x.at[(*[slice(None)] * (dim % x.ndim), slice(first, last, step))].set(new)
    parts = _sliced(x, dim, 0, first), new.astype(x.dtype), _sliced(x, dim, last)
    return jnp.concatenate([part for part in parts if part.size], dim)


def _unfolded(x: Array, dim: int, size: int, step: int) -> Array:
    room = x.shape[dim] - size + 1
    return jnp.stack([_sliced(x, dim, first, first + room, step) for first in range(size)], -1)


def _squeezed(x: Array, dim: Any = None) -> Array:
    axes = range(x.ndim) if dim is None else np.atleast_1d(dim).tolist()
    return x.squeeze([axis for axis in axes if x.ndim and x.shape[axis] == 1])


def _expanded(x: Array, size: Sequence[int], **_: Any) -> Array:
    own = (1,) * (len(size) - x.ndim) + x.shape
    return jnp.broadcast_to(
        x, [old if new < 0 else new for old, new in zip(own, size, strict=True)]
    )


def _padded(x: Array, pad: Sequence[int], value: float = 0) -> Array:
    widths = [(low, high, 0) for low, high in np.reshape(pad, (-1, 2)).tolist()[::-1]]
    return jax.lax.pad(
        x, jnp.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(widths)) + widths
    )


def _embedded(table: Array, tokens: Array, padding_idx: int = -1, *_: Any) -> Array:
    rows = jnp.take(table, tokens, axis=0, mode="clip")
    if padding_idx < 0:
        return rows
    return jnp.where((tokens == padding_idx)[..., None], jax.lax.stop_gradient(rows), rows)


def _convolved(
    x: Array,
    filters: Array,
    bias: Array | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    is_transposed: bool,
    extra: Any,
    groups: int,
) -> Array:
    count = x.ndim - 2
    stride, padding, dilation, extra = (
        np.broadcast_to(one, count) for one in (stride, padding, dilation, extra)
    )
    ends, spacing = np.stack([padding, padding], axis=1), np.ones(count, int)
    if is_transposed:
        filters = filters.reshape(groups, -1, *filters.shape[1:]).swapaxes(1, 2)
        filters = jnp.flip(filters.reshape(-1, *filters.shape[2:]), range(2, x.ndim))
        ends = (
            (dilation * (np.array(filters.shape[2:]) - 1))[:, None] - ends + np.outer(extra, [0, 1])
        )
        stride, spacing = spacing, stride
    shape = [one.tolist() for one in (stride, ends, spacing, dilation)]
    convolve = functools.partial(jax.lax.conv_general_dilated, feature_group_count=groups)
    found = convolve(x, filters, *shape)
    return found if bias is None else found + bias.reshape(-1, *[1] * count)


def _windows(
    shape: Sequence[int],
    count: int,
    size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil: bool,
) -> tuple[Any, ...]:
    """Return a pooling's window, strides, padding and dilation, over all the axes."""
    size, stride, padding, dilation = (
        np.broadcast_to(one, count) for one in (size, stride or size, padding, dilation)
    )
    lengths = np.array(shape[-count:])
    spare = -(lengths + 2 * padding - dilation * (size - 1) - 1) % stride * ceil
    # A window that would begin in the padding is left out.
    spare *= lengths + 2 * padding + spare - dilation * (size - 1) - 1 < lengths + padding
    rest = len(shape) - count
    ends = [(0, 0)] * rest + [*zip(padding.tolist(), (padding + spare).tolist(), strict=True)]
    window, strides, gaps = ([1] * rest + one.tolist() for one in (size, stride, dilation))
    return window, strides, ends, None, gaps


def _max_pooled(
    count: int,
    x: Array,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil: bool = False,
) -> tuple[Array, None]:
    shape = _windows(x.shape, count, size, stride, padding, dilation, ceil)
    return jax.lax.reduce_window(x, -np.inf, jax.lax.max, *shape), None


def _mean_pooled(
    count: int,
    x: Array,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Array:
    window, strides, ends, *_ = _windows(x.shape, count, size, stride, padding, 1, ceil)
    total = jax.lax.reduce_window(x, 0.0, jax.lax.add, window, strides, ends)
    if divisor:
        return total / divisor
    inside = []
    for axis in range(-count, 0):
        margin, starts = (
            ends[axis][0] * counts_padding,
            strides[axis] * np.arange(total.shape[axis]) - ends[axis][0],
        )
        inside.append(
            np.minimum(starts + window[axis], x.shape[axis] + margin) - np.maximum(starts, -margin)
        )
    return total / functools.reduce(np.multiply.outer, inside).astype(x.dtype)


def _adaptive(reduce: Callable[..., Array], x: Array, sizes: Sequence[int]) -> Array:
    for axis, size in zip(range(-len(sizes), 0), sizes, strict=True):
        length = x.shape[axis]
        ends = [(n * length // size, math.ceil((n + 1) * length / size)) for n in range(size)]
        parts = [reduce(_sliced(x, axis, *pair), axis, True) for pair in ends]
        x = x if length == size else jnp.concatenate(parts, axis)
    return x


def _gelu(x: Array, approximate: str = "none") -> Array:
    return jax.nn.gelu(x, approximate == "tanh")


def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(beta * x > threshold, x, jax.nn.softplus(beta * x) / beta)


def _elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(input_scale * jnp.where(x > 0, 0, x)))


def _power(x: Any, exponent: Any) -> Array:
    is_whole = isinstance(exponent, int | float) and exponent % 1 == 0
    return x ** int(exponent) if is_whole else jnp.power(x, exponent)


def _norm(x: Array, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Array:
    if math.isinf(order):
        return _reduced(jnp.max if order > 0 else jnp.min)(abs(x), dim, keepdim)
    total = _reduced(jnp.sum)(_power(abs(x), order), dim, keepdim)
    return root(total) if order == 2 else total ** (1 / order)


def _same(x: Array, *_: Any, **__: Any) -> Array:
    return x


def _times(x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else alpha * x


_maximum = _extreme(jnp.max, jnp.argmax)
_ALIKE = (
    "abs acos acosh asin asinh atan atan2 atanh ceil cos cosh exp exp2 expm1 floor isinf isnan log "
    "log10 log1p log2 logical_and logical_not logical_or logical_xor bitwise_and bitwise_not "
    "bitwise_or bitwise_xor maximum minimum reciprocal remainder round sign sin sinh sqrt tan tanh "
    "trunc where fmod"
)
OPERATORS: dict[str, Callable[..., Any]] = {name: getattr(jnp, name) for name in _ALIKE.split()}
OPERATORS |= {
    name: getattr(operator, name)
    for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "mul", "getitem")
}
OPERATORS |= {
    name: _reduced(getattr(jnp, name))
    for name in ("sum", "mean", "prod", "any", "all", "amax", "amin", "argmax", "argmin")
}
OPERATORS |= dict.fromkeys(("alias", "clone", "detach", "lift_fresh_copy", "contiguous"), _same)
OPERATORS |= dict(
    add=lambda a, b, alpha=1: a + _times(b, alpha),
    sub=lambda a, b, alpha=1: a - _times(b, alpha),
    div=_divided,
    pow=_power,
    rsqrt=lambda x: jax.lax.rsqrt(x.astype(float)),
    erf=jax.lax.erf,
    erfc=jax.lax.erfc,
    sigmoid=jax.nn.sigmoid,
    relu=jax.nn.relu,
    leaky_relu=lambda x, slope=0.01: jnp.where(x > 0, x, slope * x),
    hardtanh=lambda x, low=-1, high=1: _clamped(x, low, high, is_open=True),
    clamp=lambda x, min=None, max=None: _clamped(x, min, max),
    gelu=_gelu,
    elu=_elu,
    softplus=_softplus,
    _softmax=lambda x, dim, _: jax.nn.softmax(x, dim),
    _log_softmax=lambda x, dim, _: jax.nn.log_softmax(x, dim),
    linalg_vector_norm=_norm,
    var=_variance,
    var_mean=lambda x, dim=None, *, correction=None, keepdim=False: (
        _variance(x, dim, correction=correction, keepdim=keepdim),
        _reduced(jnp.mean)(x, dim, keepdim),
    ),
    max=_maximum,
    min=_extreme(jnp.min, jnp.argmin),
    cumsum=lambda x, dim, **_: jnp.cumsum(x, dim),
    mm=jnp.matmul,
    bmm=jnp.matmul,
    addmm=lambda c, a, b, beta=1, alpha=1: _times(a @ b, alpha) + _times(c, beta),
    embedding=_embedded,
    convolution=_convolved,
    max_pool2d_with_indices=functools.partial(_max_pooled, 2),
    max_pool3d_with_indices=functools.partial(_max_pooled, 3),
    avg_pool2d=functools.partial(_mean_pooled, 2),
    avg_pool3d=functools.partial(_mean_pooled, 3),
    _adaptive_avg_pool2d=functools.partial(_adaptive, _reduced(jnp.mean)),
    _adaptive_avg_pool3d=functools.partial(_adaptive, _reduced(jnp.mean)),
    adaptive_max_pool2d=lambda x, sizes: (
        _adaptive(lambda *given: _maximum(*given)[0], x, sizes),
        None,
    ),
    view=jnp.reshape,
    _unsafe_view=jnp.reshape,
    permute=jnp.transpose,
    transpose=jnp.swapaxes,
    unsqueeze=jnp.expand_dims,
    squeeze=_squeezed,
    expand=_expanded,
    repeat=jnp.tile,
    flip=jnp.flip,
    slice=_sliced,
    unfold=_unfolded,
    select=lambda x, dim, index: jax.lax.index_in_dim(x, index, dim % x.ndim, keepdims=False),
    slice_scatter=_written,
    select_scatter=lambda x, new, dim, index: _written(
        x, jnp.expand_dims(new, dim), dim, index, index + 1 or None
    ),
    split_with_sizes=lambda x, sizes, dim=0: jax.lax.split(x, sizes, dim % x.ndim),
    cat=lambda xs, dim=0: jnp.concatenate([x for x in xs if x.size] or xs, dim),
    constant_pad_nd=_padded,
    index=lambda x, places: x[tuple(slice(None) if own is None else own for own in places)],
    index_select=lambda x, dim, places: jnp.take(x, places, dim, mode="clip"),
    gather=lambda x, dim, places, **_: jnp.take_along_axis(x, places, dim),
    copy=lambda x, new, *_: jnp.broadcast_to(new, x.shape).astype(x.dtype),
    fill=lambda x, value: jnp.full_like(x, value),
    _to_copy=lambda x, dtype=None, **_: x.astype(dtype_of(dtype, x.dtype)),
    full=_full,
    full_like=_full_like,
    empty=lambda shape, **options: _full(shape, **options),
    empty_strided=lambda shape, _, **options: _full(shape, **options),
    empty_permuted=lambda shape, _, **options: _full(shape, **options),
    scalar_tensor=lambda value, dtype=None, **_: jnp.asarray(value, dtype_of(dtype, float)),
    arange=_arange,
)

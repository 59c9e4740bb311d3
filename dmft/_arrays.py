"""Users' values as checked arrays, and the few numerical helpers that everything shares."""

import contextlib
import difflib
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing
from jaxtyping import Array, Float, PyTree

from ._limits import LIMITS

Scalar = Float[Array, ""]
Outputs = Float[Array, "*batch output"]
# A network's parameters, or their gradient, by the names that its `forward` gives them.
Arrays = dict[str, Float[Array, "..."]]
# What users may give for an array: numbers, nested lists, or an array of any library.
Numbers: TypeAlias = np.typing.ArrayLike


def contract(subscripts: str, *operands: Array) -> Array:
    """`einsum` at full precision: by default GPUs and TPUs round float32 products."""
    return jnp.einsum(subscripts, *operands, precision=jax.lax.Precision.HIGHEST)


_PRODUCTS = jax.make_user_context(default_value="highest")


def matmul_precision(name: str) -> contextlib.AbstractContextManager:
    """Set the precision of the products with a network's weights, within a `with` block.

    Kernels, draws and scores stay at full precision. Rounding in the products acts as noise on the
    weights, so check a result against "highest", above all at a small richness.

    Args:
        name: "highest", which is the default; "high", which is TF32 on an NVIDIA GPU; or
            "default", which is bfloat16 on a TPU. A CPU ignores it.

    Returns:
        The context.
    """
    if name not in ("highest", "high", "default"):
        raise unknown_name("precision", name, ("highest", "high", "default"))
    return _PRODUCTS(name)


def product_precision() -> jax.lax.Precision:
    return jax.lax.Precision(_PRODUCTS.value)


def product(subscripts: str, *operands: Array) -> Array:
    """`einsum` for a network's weights, at the precision that the user has chosen."""
    return jnp.einsum(subscripts, *operands, precision=product_precision())


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def precision() -> float:
    """The machine epsilon of JAX's default float."""
    return float(jnp.finfo(jnp.result_type(float)).eps)


def in_working_precision(tree: PyTree) -> Any:
    """Settings that were made before `jax_enable_x64` was set are still in float32."""
    return jax.tree.map(lambda x: x.astype(float) if eqx.is_inexact_array(x) else x, tree)


def divide(top: Array, bottom: Array) -> Array:
    """`top / bottom`, dividing by 1 where `bottom` is 0, with finite derivatives."""
    return top / jnp.where(bottom == 0, 1, bottom)


def root(value: Array) -> Array:
    """A square root whose value and derivative are 0 at and below 0. NaN stays NaN."""
    return jnp.where(value <= 0, 0, jnp.sqrt(jnp.where(value <= 0, 1, value)))


def rounded_up(count: int, least: int) -> int:
    """A power of 2 to pad `count` to, so that arrays of about that size share one program."""
    return max(least, 1 << (count - 1).bit_length())


def concrete_or_none(value: object) -> np.ndarray | None:
    """The value in NumPy, or None where a transformation such as `jit` hides it."""
    for reveal in (lambda v: v, jax.lax.stop_gradient):  # the second sees through `grad`
        try:
            return np.asarray(reveal(value))
        except jax.errors.TracerArrayConversionError:
            continue
    return None


def is_eager(tree: PyTree) -> bool:
    """Whether no transformation traces any of its leaves."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def library_for(tree: PyTree) -> tuple[Any, PyTree]:
    """Return NumPy with the tree's arrays in it; or `jax.numpy` and the tree, if any is traced."""
    if not is_eager(tree):
        return jnp, tree
    return np, jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, tree)


def on_host(change: Callable[[Any], Any], array: Array) -> Array:
    """Return `change(array)`, in NumPy unless it is traced: JAX compiles every small operation."""
    return jnp.asarray(change(library_for(array)[1]))


def real(value: object, name: str, *, minimum: float | None = None) -> Array:
    """`value` as a finite array of the default float, so that it is a leaf and never retraces."""
    dtype = jnp.result_type(float)
    if hasattr(value, "detach"):  # a torch tensor
        value = value.detach().cpu().double().numpy()
    check_unmasked(value, name)
    try:
        if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
            value = np.asarray(value)
            if value.dtype.kind in "cUS" or (value.ndim == 0 and value.dtype.kind == "O"):
                raise TypeError(f"got {value.item()!r}" if value.ndim == 0 else value.dtype)
            with np.errstate(over="ignore"):
                value = value.astype(dtype)
        elif jnp.iscomplexobj(jnp.asarray(value)):
            raise TypeError("it is complex")
        array = jnp.asarray(value, dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be real numbers of a regular shape ({error})") from None
    seen = value if isinstance(value, np.ndarray) else concrete_or_none(array)
    if seen is not None:
        check_finite(seen, f"`{name}`")
        if minimum is not None and (seen < minimum).any():
            raise ValueError(f"`{name}` must be at least {minimum:g}, not {seen.min():g}")
    return array


def check_unmasked(value: object, name: str) -> None:
    """NumPy's conversions drop a mask, and would use the values under it."""
    if any(map(np.ma.is_masked, jax.tree.leaves(value))):
        raise ValueError(f"`{name}` has masked values: remove them, or fill them with `.filled`")


def check_finite(values: np.ndarray, what: str) -> None:
    bad = ~np.isfinite(values)
    if bad.any():
        index = tuple(int(i) for i in np.argwhere(bad)[0]) if values.ndim else ()
        kind = "NaN" if np.isnan(values[index]) else f"a value that is infinite in {values.dtype}"
        place = f" at index {list(index)}" if index else ""
        raise ValueError(f"{what} holds {kind}{place}: remove or replace it")


def covariance(value: object, name: str) -> Float[Array, "size size"]:
    """A symmetric, positive semi-definite matrix, to within rounding in float32."""
    matrix = real(value, name)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise ValueError(f"`{name}` must be a square matrix, not shape {matrix.shape}")
    if (seen := concrete_or_none(matrix)) is not None:
        size, least = np.abs(seen).max(), np.linalg.eigvalsh(seen.astype(float))[0]
        if np.abs(seen - seen.T).max() > 1e-4 * size or least < -1e-5 * size * len(seen):
            raise ValueError(
                f"`{name}` is not a covariance: it must be symmetric and positive semi-definite"
            )
    return (matrix + matrix.T) / 2


def scalar(value: object, name: str, *, minimum: float | None = 0.0) -> Scalar:
    array = real(value, name, minimum=minimum)
    if array.ndim:
        raise ValueError(
            f"`{name}` must be one number, not an array of shape {array.shape}: "
            "use `jax.vmap` to sweep it"
        )
    return array


def as_int(value: Any, name: str, *, minimum: int = 1) -> int:
    """`value` as a Python integer: such settings fix shapes, and so cannot be traced."""
    try:
        if isinstance(value, bool):
            raise TypeError
        count = operator.index(value)
    except TypeError:
        raise ValueError(f"`{name}` must be a plain integer, not {value!r}") from None
    if count < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, not {count}")
    if count > LIMITS.get(name, count):
        raise ValueError(f"`{name}` is {count:,}, and the limit is {LIMITS[name]:,}")
    return count


def flag(value: Any, name: str) -> bool:
    """Return true or false. Unlike `bool`, this refuses the text "false"."""
    if np.ndim(value) or value not in (True, False):
        raise ValueError(f"`{name}` must be true or false, not {value!r}")
    return bool(value)


def unknown_name(kind: str, name: object, choices: Iterable[str], hint: str = "") -> ValueError:
    options = sorted(choices)
    close = difflib.get_close_matches(str(name).lower(), options, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return ValueError(f"Unknown {kind} {name!r}.{guess} Choose from {', '.join(options)}{hint}.")


def unreachable(name: str, value: float | None, least: float) -> ValueError:
    dtype = jnp.result_type(float)
    wider = ", or turn on float64 with jax.config.update('jax_enable_x64', True)"
    return ValueError(
        f"`{name}`={value:g} is finer than {dtype} can reach: use at least {least:.1g}"
        + wider * (dtype != np.float64)
    )


def frozen(tree: PyTree) -> Any:
    """Return `tree` with no gradient through its arrays."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if isinstance(x, jax.Array) else x, tree)

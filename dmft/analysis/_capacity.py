"""Manifold capacity and geometry, after Chou, Le, Wang and Chung (arXiv 2503.18114)."""

import bisect
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .._arrays import as_int
from ..results._estimate import Estimate, jackknife, mean_of
from ..results._solution import Solution
from ._features import need_kernels
from ._manifolds import as_manifolds, cone_weights, separable

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_GROUPS = 10  # of draws, for the jackknife


@dataclasses.dataclass(frozen=True)
class Geometry:
    """capacity = utility × (1 + radius⁻²) / dimension. For single points, the rest are None.

    Attributes:
        capacity: the manifolds for each dimension that random labels leave linearly separable.
        radius, dimension: a manifold's extent, relative to its centre, and its directions.
        utility: the share of the constraint that is due to that extent.
        center_alignment, axis_alignment, center_axis_alignment: mean absolute cosines between
            different manifolds' centres, their axes, and the one's centre and the other's axis.
    """

    capacity: Estimate
    radius: Estimate | None = None
    dimension: Estimate | None = None
    utility: Estimate | None = None
    center_alignment: Estimate | None = None
    axis_alignment: Estimate | None = None
    center_axis_alignment: Estimate | None = None

    def __str__(self) -> str:
        return "\n".join(f"{name}: {one}" for name, one in vars(self).items() if one is not None)


def _generator(seed: int) -> np.random.Generator:
    """Not `default_rng(seed)`: a user's own points may have come from that very stream."""
    return np.random.default_rng([as_int(seed, "seed", minimum=0), 0x6361706163697479])


def _one_thread(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The matrices are so small that BLAS's threads only wait for each other."""

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        import scipy.optimize  # noqa: F401 (so that its own BLAS is loaded, and limited too)
        from threadpoolctl import threadpool_limits

        with threadpool_limits(1, "blas"):
            return function(*args, **kwargs)

    return wrapper


@_one_thread
def manifold_capacity(
    points: Any, labels: Any = None, *, draws: int = 200, center: bool = True, seed: int = 0
) -> Geometry:
    """Compute the mean-field capacity P / E‖Π t‖², with Π t a Gaussian's projection on the cone.

    With few manifolds, the rare draws in which all labels agree give it a heavy tail.

    Args:
        points: [manifold, point, feature], or a list of [point, feature]; with `labels`, a kernel.
        labels: the manifold of each of the kernel's rows.
        draws: of t and the labels. Their scatter gives the error bars.
        center: whether to subtract the mean of all points first.
        seed: fixes the random draws.

    Returns:
        The capacity and the manifolds' geometry, with error bars.
    """
    manifolds, rng = as_manifolds(points, labels, center), _generator(seed)
    rows, starts = manifolds
    t = rng.normal(size=(as_int(draws, "draws", minimum=_GROUPS), rows.shape[1]))
    anchors, lengths = np.zeros((draws, len(starts), rows.shape[1])), np.zeros(draws)
    present, owner = (
        np.zeros((draws, len(starts)), bool),
        np.repeat(np.arange(len(starts)), manifolds.sizes),
    )
    for draw in range(draws):
        signs = manifolds.labelled(rng)
        weights = cone_weights(manifolds, signs, t[draw])
        active, totals = np.flatnonzero(weights), np.add.reduceat(weights, starts)
        shares = (
            (owner[active] == np.arange(len(starts))[:, None])
            * weights[active]
            / totals[owner[active]]
        )
        anchors[draw], present[draw] = shares @ rows[active], totals > 0
        lengths[draw] = np.sum(((signs * weights)[active] @ rows[active]) ** 2)
    extended = np.abs(rows - rows[starts][owner]).max() > 1e-6

    def statistics(kept: np.ndarray) -> list[float]:
        capacity = [len(starts) / lengths[kept].mean()]
        if not extended:
            return capacity
        return capacity + _geometry(anchors[kept], present[kept], t[kept], lengths[kept].mean())

    groups = np.arange(draws) % _GROUPS
    errors = jackknife(jnp.array([statistics(groups != group) for group in range(_GROUPS)]))
    found = zip(jnp.array(statistics(groups >= 0)), errors, strict=True)
    return Geometry(*(Estimate(value, error, _GROUPS) for value, error in found))


def _geometry(
    anchors: Float[np.ndarray, "draw manifold feature"],
    present: np.ndarray,
    t: np.ndarray,
    a: float,
) -> list[float]:
    """With centres S₀ = E[anchor] and axes S₁ = anchor − S₀, on the manifolds that have an anchor:

    b = (S₁t)ᵀ (S₁S₁ᵀ)⁺ (S₁t)          c = (S₁t)ᵀ (S₀S₀ᵀ + S₁S₁ᵀ)⁺ (S₁t)
    """
    centers = anchors.sum(axis=0) / np.maximum(present.sum(axis=0), 1)[:, None]
    axes, both = (anchors - centers) * present[..., None], present[:, :, None] & present[:, None]
    of_centers, of_axes, pull = centers @ centers.T, axes @ axes.mT, axes @ t[..., None]
    b, c = (
        np.mean(pull.mT @ np.linalg.pinv(gram, 1e-10, hermitian=True) @ pull)
        for gram in (of_axes, of_axes + both * of_centers)
    )

    def alignment(products: np.ndarray, left: np.ndarray, right: np.ndarray) -> float:
        scales = np.sqrt(left[..., :, None] * right[..., None, :])
        counted = (scales > 1e-9) & ~np.eye(len(centers), dtype=bool)
        return np.sum(np.abs(products[counted]) / scales[counted]) / max(counted.sum(), 1)

    squares = np.diag(of_centers), np.diagonal(of_axes, axis1=1, axis2=2)
    return [
        np.sqrt(c / (b - c)) if b > c else np.inf,
        b / len(centers),
        c / a,
        alignment(of_centers, squares[0], squares[0]),
        alignment(of_axes, squares[1], squares[1]),
        alignment(centers @ axes.mT, *squares),
    ]


@_one_thread
def simulated_capacity(
    points: Any, labels: Any = None, *, draws: int = 200, center: bool = True, seed: int = 0
) -> Estimate:
    """Find P / n, where random labels are separable half the time in n random dimensions.

    Each draw bisects for the fewest dimensions that separate it. Arguments are those of
    `manifold_capacity`, which this approaches as manifolds are added.

    Args:
        points, labels, draws, center, seed: as for `manifold_capacity`.

    Returns:
        The capacity, with its standard error.
    """
    manifolds, rng = as_manifolds(points, labels, center), _generator(seed)
    most = manifolds.points.shape[1]

    def fewest() -> int:
        signed, limit = manifolds.labelled(rng)[:, None] * manifolds.points, 1
        seen = signed @ rng.normal(size=(most, limit))
        while limit < most and not separable(seen):
            seen = np.hstack([seen, signed @ rng.normal(size=(most, min(limit, most - limit)))])
            limit = seen.shape[1]
        return bisect.bisect(
            range(limit + 1), 0.5, limit // 2 or 1, key=lambda n: separable(seen[:, :n])
        )

    needed = np.array([fewest() for _ in range(as_int(draws, "draws", minimum=_GROUPS))])
    if np.mean(needed <= most) < 0.5:
        raise ValueError(
            f"Only {np.mean(needed <= most):.0%} of the labellings are separable in all {most} "
            "dimensions, so no projection separates half: use fewer manifolds, or more features"
        )

    def capacity(needed: np.ndarray) -> float:
        n = np.quantile(needed, 0.5, method="inverted_cdf")
        below, at = np.mean(needed < n), np.mean(needed == n)
        return len(manifolds.starts) / (n - 1 + (0.5 - below) / at)

    spread = np.std([capacity(rng.choice(needed, draws)) for _ in range(400)])
    return Estimate(jnp.asarray(capacity(needed)), jnp.asarray(spread), draws)


def layer_capacity(
    solution: Solution,
    *,
    task: int = 0,
    layer: int = -1,
    record: int = -1,
    draws: int = 200,
    seed: int = 0,
) -> Geometry:
    """Measure `manifold_capacity` for one task's classes in one layer, from the recorded Φ.

    Real networks are measured one by one, and their scatter gives the error bars. A task that is
    in no phase gives the capacity for classes that were never trained on.

    Args:
        solution: what `solve` returned.
        task: the task's number, from 0.
        layer: the hidden layer's number, from 0; by default the last.
        record: the record's number; by default the last.
        draws: as for `manifold_capacity`.
        seed: fixes the random draws.

    Returns:
        The capacity and the manifolds' geometry, with error bars.
    """
    need_kernels(solution, "Capacity")
    if not solution.status:
        raise ValueError(f"`solution` is a solve that failed. {solution.status.message}")
    rows = solution.examples(task)
    labels = np.unique(np.asarray(solution.targets[rows]), axis=0, return_inverse=True)[1].ravel()
    apart = solution.settings["solver"]["kind"] == "FiniteWidth"
    kernels = np.asarray(
        solution.replicas.feature_kernel if apart else solution.feature_kernel[None]
    )
    found = [
        manifold_capacity(
            kernel[record, layer, rows, rows], labels, draws=draws, seed=seed + number
        )
        for number, kernel in enumerate(kernels)
    ]
    if len(found) == 1:
        return found[0]
    values = [{k: one and one.value for k, one in vars(each).items()} for each in found]
    return Geometry(**jax.tree.map(lambda *each: mean_of(each), *values))

"""Manifolds as the convex hulls of labelled points, and the two problems solved on them."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .._arrays import check_finite, covariance


class Manifolds(NamedTuple):
    """`points` are in order of their manifold, and `starts` are each one's first row."""

    points: Float[np.ndarray, "point feature"]
    starts: Int[np.ndarray, " manifold"]

    @property
    def sizes(self) -> Int[np.ndarray, " manifold"]:
        return np.diff(self.starts, append=len(self.points))

    def labelled(self, rng: np.random.Generator) -> Float[np.ndarray, " point"]:
        return np.repeat(rng.choice([-1.0, 1.0], len(self.starts)), self.sizes)


def as_manifolds(points: Any, labels: Any, center: bool) -> Manifolds:
    groups = _listed(points) if labels is None else _from_kernel(points, np.asarray(labels))
    if len(groups) < 2:
        raise ValueError(f"Capacity needs at least two manifolds to separate, not {len(groups)}")
    rows = np.concatenate(groups)
    check_finite(rows, "`points`")
    scale = np.abs(rows).max()
    rows = rows - center * rows.mean(axis=0)
    if not np.abs(rows).max() > 1e-6 * scale:
        raise ValueError("All the points coincide, so nothing can separate them")
    if rows.shape[1] > len(rows):  # only their Gram matrix matters
        rows = np.transpose(np.linalg.qr(rows.T, mode="r"))
    starts = np.cumsum([0, *map(len, groups[:-1])])
    return Manifolds(rows / np.sqrt(np.mean(np.sum(rows**2, axis=1))), starts)


def _listed(points: Any) -> list[np.ndarray]:
    groups = [np.asarray(manifold, float) for manifold in points]
    for number, group in enumerate(groups):
        if group.ndim != 2 or not group.size or group.shape[1] != groups[0].shape[-1]:
            raise ValueError(
                "`points` must be [manifold, point, feature], a list of [point, feature] with the "
                f"same features, or a kernel with `labels`. But manifold {number} has shape "
                f"{group.shape}"
            )
    return groups


def _from_kernel(kernel: Any, labels: np.ndarray) -> list[np.ndarray]:
    covariance(kernel, "points, a kernel since there are labels,")
    if labels.shape != (len(kernel),):
        raise ValueError(
            f"`labels` must have one entry for each of the kernel's {len(kernel)} rows"
        )
    kernel = np.asarray(kernel)
    values, vectors = np.linalg.eigh(kernel.astype(float))
    # Rounding must not pass for a direction: any direction at all helps to separate.
    kept = values > 8 * np.finfo(np.result_type(kernel.dtype, np.float32)).eps * values[-1]
    rows = vectors * np.sqrt(np.where(kept, values, 0))
    return [
        rows[labels == label][:, min(np.argmax(kept), len(kept) - 1) :]
        for label in np.unique(labels)
    ]


def cone_weights(
    manifolds: Manifolds, signs: np.ndarray, t: np.ndarray
) -> Float[np.ndarray, " point"]:
    """The λ ≥ 0 that brings Σ λ y x nearest to t.

    Few points are active, so it solves on a working set that takes in each manifold's worst point.
    """
    from scipy.optimize import nnls

    points, weights = manifolds.points, np.zeros(len(signs))
    working, residual, best = np.zeros(0, int), t, np.inf
    while True:
        pull = signs * (points @ residual)
        worst = np.repeat(np.maximum.reduceat(pull, manifolds.starts), manifolds.sizes)
        joining = np.flatnonzero((pull == worst) & (pull > 1e-9))
        if not len(joining) or not residual @ residual < best:
            return weights
        best, working = residual @ residual, np.union1d(working, joining)
        columns = (signs[working, None] * points[working]).T
        weights[working] = nnls(columns, t, maxiter=100 * len(working))[0]
        residual, working = t - columns @ weights[working], working[weights[working] > 0]


def separable(signed: Float[np.ndarray, "point feature"]) -> bool:
    """Whether some w has `signed` w > 0. By Gordan's theorem, none has if their hull holds 0."""
    from scipy.optimize import nnls

    columns = np.vstack([signed.T, np.ones(len(signed))])
    return bool(nnls(columns, np.eye(len(columns))[-1], maxiter=100 * len(signed))[1] > 1e-9)

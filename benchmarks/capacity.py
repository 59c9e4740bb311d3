"""Manifold capacity of ten manifolds of 50 points in 500 dimensions, with 200 draws."""

import numpy as np

import dmft

from ._harness import show, timed

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    points = rng.normal(size=(10, 1, 500)) + 0.5 * rng.normal(size=(10, 50, 500))
    timing = timed(lambda seed: dmft.analysis.manifold_capacity(points, seed=seed).capacity, 5)
    show(__doc__, ["warm (s)", "capacity"], [[timing.cells[1], str(timing.results[-1])]])

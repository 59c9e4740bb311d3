"""Initial weights that are drawn entry by entry. A checkpoint draws them again from its key, so
what a key gives must never change."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt32

from ..._arrays import Arrays, Scalar
from ...estimators._dense import Bias, Dense, Readout
from ...estimators._estimator import Estimator
from ...networks._layout import Site, Survey, shapes_of
from ...networks._operations import LAWS, Weights
from ...problem._problem import Problem
from .._sharding import over_samples
from ._sampling import SOBOL_DIMENSIONS, normal, quasi_normal


def weights_of(problem: Problem) -> dict[str, Weights]:
    return Survey(problem.network, problem.example_shape, problem.num_outputs).weights


def random_vectors(problem: Problem) -> list[str]:
    """Name the hidden layers' biases, and any other vectors that are drawn."""
    weights, sites = weights_of(problem), problem.layout.of_kind("input", "hidden", "vector")
    names = [name for site in sites for name in site.names[site.kind != "vector" :]]
    return [name for name in names if weights[name].law != "constant"]


def plain_normals(problem: Problem, width: int, key: PRNGKeyArray) -> Arrays:
    """Return independent standard normals for every array."""
    layout, shapes = problem.layout, shapes_of(problem.layout, width)
    matrices, readout = layout.of_kind("input", "hidden"), layout.sites[-1]
    *keys, bias_key, readout_key = jax.random.split(key, len(matrices) + 2)
    names = [site.name for site in (*matrices, readout)]
    found = {n: normal(k, *shapes[n]) for n, k in zip(names, [*keys, readout_key], strict=True)}
    vectors = random_vectors(problem)
    ends = np.cumsum([0, *(shapes[name][0] for name in vectors)])
    found |= zip(vectors, jnp.split(normal(bias_key, int(ends[-1])), ends[1:-1]), strict=False)
    found = over_samples(found)
    if readout.bias is not None:
        found[readout.bias] = normal(jax.random.fold_in(bias_key, 1), readout.size)
    return found


def quasi_normals(problem: Problem, width: int, key: PRNGKeyArray) -> Arrays:
    """As `plain_normals`, with Sobol points for each neuron's first weights, bias and readout."""
    weights_key, sobol_key, plain_key = jax.random.split(key, 3)
    found, (first, *_, last) = plain_normals(problem, width, weights_key), problem.layout.sites
    count = found[first.name].shape[-1]
    names = [n for n in (*first.names, last.name) if n in found and found[n].shape[-1] == count]
    ends = np.cumsum([found[name].size // count for name in names]).tolist()
    points = quasi_normal(sobol_key, min(ends[-1], SOBOL_DIMENSIONS), count)
    points = over_samples(
        jnp.concatenate([points, normal(plain_key, ends[-1] - len(points), count)])
    )
    parts = zip(names, jnp.split(points, ends[:-1]), strict=True)
    return found | {name: part.reshape(found[name].shape) for name, part in parts}


def noise_seed(problem: Problem, key: PRNGKeyArray) -> UInt32[Array, ""] | None:
    if not problem.layout.has_noise:
        return None
    return jax.random.bits(jax.random.fold_in(key, 3), dtype=jnp.uint32)


def scale_of(site: Site, weights: Weights) -> Scalar:
    """Return the array's own scale, and for a matrix 1/√fan-in at the base width."""
    is_matrix = weights.name == site.name and site.kind != "vector"
    return jnp.asarray(weights.scale * (site.taps * site.inputs) ** (-0.5 * is_matrix), float)


def dense_estimators(problem: Problem, width: int, normals: Arrays) -> dict[str, Estimator]:
    """Hold entry by entry each array that has `normals`, and each vector that needs none."""
    layout, weights, shapes = problem.layout, weights_of(problem), shapes_of(problem.layout, width)
    widening = width / layout.base_width
    found: dict[str, Estimator] = {}
    for site, name in ((one, name) for one in layout.sites for name in one.names):
        if name in found or (name not in normals and len(shapes[name]) > 1):
            continue
        values = LAWS[weights[name].law](normals.get(name, jnp.zeros(shapes[name])))
        scales = scale_of(site, weights[name]), jnp.asarray(weights[name].init, float)
        if name == site.bias and site.kind == "readout":  # it has no axis that widens
            found[name] = Bias(*scales, values * widening**-0.5, 1.0)
        elif values.ndim == 1:
            found[name] = Bias(*scales, values, widening)
        elif site.kind == "readout":
            found[name] = Readout(*scales, values.T, widening)
        else:
            fan = widening if site.kind == "hidden" else 1.0
            found[name] = Dense(*scales, values, widening, fan, site.convolution)
    return found

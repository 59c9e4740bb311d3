"""Whether a module is a `StandardMLP`, for which more solvers and cheaper forms exist."""

import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..networks._activations import ACTIVATIONS, values_and_slopes
from ..networks._mlp import INITS, StandardMLP
from ._imported import ImportedNetwork


def as_standard(
    network: ImportedNetwork, passes: Callable[..., Any], examples: int
) -> tuple[StandardMLP, dict[str, list[str]]] | None:
    """Return it, with each parameter's new name. `passes` runs the network on so many examples."""
    traced, width, rng = network._traced, network.width, np.random.default_rng(0)
    layout, sites = traced.layout, traced.layout.sites
    matrices, biases = (
        layout.of_kind("input", "hidden", "projection"),
        layout.of_kind("vector", "fixed"),
    )
    depth, inputs = len(matrices) - 1, traced.programs[1].x.size
    sizes = [inputs, *[width] * depth, network.heads[-1][-1] + 1]
    wanted = [*itertools.pairwise(sizes)]
    if layout.has_noise or layout.running or network._has_tokens or not layout.has_outer_products:
        return None
    if [(s.inputs, s.size) for s in matrices] != wanted or [s.size for s in biases] != sizes[1:]:
        return None
    if len(network.heads) > 1 or layout.clones or len(sites) != len(traced.shapes):
        return None

    def has_laws(weight: float, bias: float, law: str) -> bool:
        for matrix, own in zip(matrices, biases, strict=True):
            for site, size in ((matrix, weight), (own, bias)):
                found = network._laws[site.name]
                is_alike = found.name == (law if size else "constant") and found.fixed is None
                if not (is_alike and np.isclose(found.std, size / matrix.inputs**0.5)):
                    return False
        return True

    init = next((name for name, laws in INITS.items() if has_laws(*laws)), None)
    candidates = [*ACTIVATIONS] if init else []
    x = np.geomspace(0.1, 10, examples)[:, None] * rng.normal(size=(examples, inputs))
    for reach in (0.5, 5, 5, 1e2, 1e4) * bool(init):  # the larger meets an activation's caps
        held = {s.name: rng.normal(size=(s.inputs, s.size)) / s.inputs**0.5 for s in matrices}
        held |= {s.name: reach * rng.normal(size=s.size) for s in biases}
        parameters = network._as_parameters(held | {matrices[-1].name: held[matrices[-1].name].T})
        found = [outputs for outputs, _ in passes(parameters, x.astype(jnp.result_type(float)))]

        def fits(activation: str, held: Any = held, found: Any = found) -> bool:
            h = x @ held[matrices[0].name] + held[biases[0].name]
            for matrix, bias in zip(matrices[1:], biases[1:], strict=True):
                h = values_and_slopes(activation, h)[0] @ held[matrix.name] + held[bias.name]
            return all(np.linalg.norm(h - own) < 2e-5 * np.linalg.norm(h) for own in found)

        candidates = [*filter(fits, candidates)]
    if not (init and candidates):
        return None
    names = {s.name: [f"weight_{n}"] for n, s in enumerate(matrices, 1)}
    names |= {s.name: [f"bias_{n}"] for n, s in enumerate(biases, 1)}
    names |= {matrices[-1].name: ["readout"], biases[-1].name: ["output_bias"]}
    return StandardMLP(width=width, depth=depth, activation=candidates[0], init=init), names

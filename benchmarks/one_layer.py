"""Causal and FixedPoint beside the textbook and real networks, on the paper's setting."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import dmft

from ._harness import (
    COLUMNS,
    ENDS,
    PAPER_TRAINING,
    Timing,
    in_turns,
    isolated,
    paper_arrays,
    quartiles,
    rms_error,
    run_parts,
    show,
    timed,
)
from .textbook import textbook

SAMPLES, REPEATS = 4096, 7
SOLVERS = {
    "textbook": None,
    "Causal": dmft.Causal(samples=SAMPLES, replicas=1),
    "FixedPoint": dmft.FixedPoint(samples=SAMPLES, replicas=1),
    **{f"width {n:,}": dmft.FiniteWidth(width=n, replicas=1) for n in (1024, SAMPLES)},
}


def outputs(tasks: list[dmft.Task], richness: float, solver: Any, key: int) -> jax.Array:
    network = dmft.MLP(richness=richness)
    solution = dmft.solve(network, tasks, PAPER_TRAINING, solver, record=ENDS, key=key)
    return solution.outputs[1:, :, 0]


def runner(solver: Any, richness: float, arrays: Any = None) -> Callable[[int], jax.Array]:
    x, y = map(np.stack, zip(*arrays or paper_arrays(), strict=True))
    if solver is None:
        sizes = dict(steps=1000, samples=SAMPLES)
        return lambda key: textbook(x, y, richness, 0.25, jax.random.key(key), **sizes)
    tasks = [*map(dmft.Task, x, y)]
    if isinstance(solver, dmft.FiniteWidth):  # the same networks, on 60 inputs in place of 784
        x = x.reshape(60, -1)
        tasks = dmft.data.from_gram(x @ x.T / 784, y.ravel(), task=np.arange(60) // 30)
    return functools.partial(outputs, tasks, richness, solver)


def cold(method: str, arrays: Any) -> Timing:
    """It is given its arrays, so that loading MNIST is not in its peak."""
    return timed(runner(SOLVERS[method], 1.0, arrays), 1)


def first_solve() -> None:
    rows = []
    for method in ("textbook", "Causal", "FixedPoint"):
        runs = [isolated(cold, method, paper_arrays()) for _ in range(3)]
        rows.append([method, quartiles([run.compile for run in runs]), runs[0].cells[2]])
    show("Each in a new process", ["method", COLUMNS[0], COLUMNS[2]], rows)


def race() -> None:
    """More replicas cut any method's error as 1 / √time, which gives the times at equal error."""
    for richness in (0.01, 1.0):
        truth = np.asarray(runner(dmft.Causal(samples=8192, replicas=16), richness)(1000))
        found = in_turns({name: runner(one, richness) for name, one in SOLVERS.items()}, REPEATS)
        rows, baseline = [], None
        for method, pairs in found.items():
            seconds, results = zip(*pairs, strict=True)
            error, spread = rms_error(results, truth)
            baseline = baseline or (np.array(seconds), error)
            ratios = baseline[0] / seconds, baseline[0] / seconds * (baseline[1] / error) ** 2
            cells = quartiles(seconds), f"{error:.4f} ± {spread:.4f}", *map(quartiles, ratios)
            rows.append([method, *cells])
        show(
            f"Richness {richness:g}: medians (quartiles), and errors against 16 × 8,192 samples",
            ["method", "warm (s)", "RMS error", "speed-up", "at equal error"],
            rows,
        )


@jax.jit
def barest(kernel: jax.Array, h: jax.Array) -> jax.Array:
    """One ReLU layer and nothing else: no draws, no records, and no care for a small richness."""

    def step(_: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        h, z = state
        features = jax.nn.relu(h)
        signal = 0.01 * (1 - features @ z / SAMPLES)
        return h + kernel @ ((h > 0) * signal[:, None] * z), z + signal @ features

    return jax.lax.fori_loop(0, 2000, step, (h, h[0]))[1]


def floor() -> None:
    """A step cannot cost less than its product of Kˣ with the fields."""
    kernel, fields = jnp.eye(30), jnp.ones((30, SAMPLES))
    products = jax.jit(
        lambda k, f: jax.lax.fori_loop(0, 2000, lambda _, f: jnp.dot(k, f, precision="highest"), f)
    )
    points = [runner(SOLVERS["Causal"], value) for value in np.geomspace(0.01, 1, 16)]
    runs = {
        "2,000 products alone": lambda _: products(kernel, fields),
        "the barest step": lambda _: barest(kernel, fields),
        "Causal": points[-1],
        "textbook": runner(None, 1.0),
        "a sweep of 16 richness values": lambda key: [point(key) for point in points],
    }
    found = {name: np.array([t for t, _ in pairs]) for name, pairs in in_turns(runs, 5).items()}
    rows = [[name, quartiles(t), quartiles(t / found["Causal"])] for name, t in found.items()]
    show("The floor, and a sweep", ["", "warm (s)", "in Causal runs"], rows)


if __name__ == "__main__":
    run_parts(__doc__, first_solve, race, floor)

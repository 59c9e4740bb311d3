"""The time to a first answer, each in a fresh process with an empty compilation cache."""

import os
import pathlib
import re
import subprocess
import sys
import tempfile
import time
import unittest.mock

import jax
import numpy as np

import dmft
from dmft.solvers._compiled import Program, Sealed

from ._harness import ENDS, Timing, isolated, quartiles, random_tasks, run_parts, show, timed
from .textbook import textbook

REPEATS = 3


def at_depth(depth: int) -> Timing:
    network, tasks = dmft.MLP(depth=depth, activation="tanh"), random_tasks(5)
    training, solver = dmft.GradientDescent(learning_rate=0.2, steps=50), dmft.Causal(replicas=2)
    return timed(
        lambda key: dmft.solve(network, tasks, training, solver, record=ENDS, key=key).outputs, 2
    )


def small(method: str) -> Timing:
    """Two tasks of 5 examples, for which the arithmetic takes next to no time."""
    tasks = random_tasks(5)
    if method == "textbook":
        x, y = np.stack([task.x for task in tasks]), np.stack([task.y[:, 0] for task in tasks])
        return timed(
            lambda key: textbook(x, y, 1.0, 0.2, jax.random.key(key), steps=50, samples=2048), 5
        )
    training, solver = dmft.GradientDescent(learning_rate=0.2, steps=50), dmft.Causal(replicas=2)
    return timed(
        lambda key: dmft.solve(dmft.MLP(), tasks, training, solver, record=ENDS, key=key).outputs, 5
    )


def first_solve() -> None:
    runs = [[isolated(small, name) for name in ("textbook", "Causal")] for _ in range(REPEATS)]
    plain, ours = np.transpose([[one.compile + one.warm for one in pair] for pair in runs])
    row = [*map(quartiles, (plain, ours, ours / plain, [pair[1].warm for pair in runs]))]
    show(
        "A first solve: medians (quartiles)",
        ["textbook (s)", "Causal (s)", "ratio", "warm (s)"],
        [row],
    )


def kernels_at(depth: int) -> dict[str, int]:
    found, call = {}, Program.__call__

    def counted(program: Program, *parts: Sealed) -> Sealed:
        if program.jitted.__name__ not in found:
            text = program.jitted.lower(*parts).compile().as_text()
            found[program.jitted.__name__] = text.count(" fusion(")
        return call(program, *parts)

    with unittest.mock.patch.object(Program, "__call__", counted):
        at_depth(depth)
    return found


def kernels() -> None:
    counts = [isolated(kernels_at, layers) for layers in (1, 2, 12)]
    rows = [[name, *(f"{found[name]}" for found in counts)] for name in counts[0]]
    show("Fused kernels in each stage", ["", "one layer", "depth 2", "depth 12"], rows)


def depth() -> None:
    runs = [[isolated(at_depth, layers) for layers in (2, 12)] for _ in range(REPEATS)]
    rows = []
    for name in ("compile", "warm"):
        shallow, deep = np.transpose([[getattr(one, name) for one in pair] for pair in runs])
        rows.append([name, *map(quartiles, (shallow, deep, deep / shallow))])
    show("Causal: medians (quartiles)", ["", "depth 2 (s)", "depth 12 (s)", "ratio"], rows)


def seconds(command: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
        environment["XDG_CACHE_HOME"] = folder
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
        return time.perf_counter() - start


def programs() -> None:
    readme = (pathlib.Path(__file__).parents[1] / "README.md").read_text()
    commands = {
        "import jax": "import jax",
        "import dmft": "import dmft",
        "the README's example": re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0],
        "dmft demo": "from dmft.app import main; main(['demo'])",
    }
    rows = [
        [name, quartiles([seconds([sys.executable, "-c", code]) for _ in range(REPEATS)])]
        for name, code in commands.items()
    ]
    show("Whole programs: medians (quartiles)", ["", "seconds"], rows)


if __name__ == "__main__":
    run_parts(__doc__, first_solve, kernels, depth, programs)

"""The time to a first answer, each in a fresh process with an empty compilation cache."""

import os
import pathlib
import re
import subprocess
import sys
import tempfile
import time

import numpy as np

import dmft

from ._harness import ENDS, Timing, isolated, quartiles, random_tasks, run_parts, show, timed

REPEATS = 3


def at_depth(depth: int) -> Timing:
    network, tasks = dmft.MLP(depth=depth, activation="tanh"), random_tasks(5)
    training, solver = dmft.GradientDescent(learning_rate=0.2, steps=50), dmft.Causal(replicas=2)
    return timed(
        lambda key: dmft.solve(network, tasks, training, solver, record=ENDS, key=key).outputs, 2
    )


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
    run_parts(__doc__, depth, programs)

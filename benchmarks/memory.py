"""The memory estimate, by which a solve is refused, beside the peak that the solve adds."""

import jax
import numpy as np

import dmft
from dmft.solvers._once import plan

from ._harness import ENDS, Timing, isolated, once, random_tasks, show

CASES = {
    "Causal": (dmft.MLP(), 200, dmft.Causal(samples=2**17, replicas=1), ENDS),
    "Causal, 3 layers": (
        dmft.MLP(depth=3),
        30,
        dmft.Causal(samples=2**17, replicas=1, rank=128),
        ENDS,
    ),
    "Causal, kernels": (
        dmft.MLP(),
        1200,
        dmft.Causal(samples=256, replicas=4),
        dmft.Record(per_phase=2, kernels=True),
    ),
    "FixedPoint": (dmft.MLP(), 200, dmft.FixedPoint(samples=2**16, replicas=1), ENDS),
    "FixedPoint, 2 layers": (
        dmft.MLP(depth=2, activation="tanh"),
        10,
        dmft.FixedPoint(samples=2**16, replicas=1),
        ENDS,
    ),
    "Exact": (dmft.MLP(richness=0), 5000, dmft.Exact(), ENDS),
    "FiniteWidth, 2 layers": (
        dmft.MLP(depth=2),
        10,
        dmft.FiniteWidth(width=8192, replicas=1),
        ENDS,
    ),
    "FiniteWidth, ResNet": (
        dmft.ResNet(depth=3),
        200,
        dmft.FiniteWidth(width=256, replicas=1),
        ENDS,
    ),
}


def measure(name: str) -> Timing:
    """Its result is the estimate in MB. Its peak leaves out what the compiler took."""
    network, examples, solver, record = CASES[name]
    tasks = random_tasks(examples, 1024 if "ResNet" in name else 64)
    if "ResNet" in name:
        tasks = [dmft.Task(task.x.reshape(-1, 32, 32), task.y) for task in tasks]
    training = dmft.GradientDescent(learning_rate=0.1, steps=2)
    solve = jax.jit(lambda tasks: dmft.solve(network, tasks, training, solver, record=record))
    compiled = solve.lower(tasks).compile()
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # resets the peak
    before = once(lambda: 0).peak
    peak = once(lambda: compiled(tasks).loss).peak - before
    return Timing(0, 0, 0, peak, [plan(network, tasks, training, solver, record)[2] / 1e6])


if __name__ == "__main__":
    rows = []
    for name in CASES:
        found = isolated(measure, name)
        estimate = np.squeeze(found.results)
        rows.append(
            [name, f"{estimate:,.0f}", f"{found.peak:,.0f}", f"{estimate / found.peak:.2f}"]
        )
    show("Host memory, on Linux", ["", "estimate (MB)", "measured (MB)", "ratio"], rows)

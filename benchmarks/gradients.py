"""What a gradient costs in time and memory, and how biased it is in arrays under ReLU."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import dmft

from ._harness import (
    ENDS,
    Timing,
    in_turns,
    isolated,
    once,
    paper_arrays,
    quartiles,
    random_tasks,
    run_parts,
    show,
)


def descent(tasks: list, solver: Any, rates: jax.Array, key: Any, **network: Any) -> jax.Array:
    training = dmft.GradientDescent(learning_rate=rates, steps=len(rates) // 2)
    solution = dmft.solve(dmft.MLP(**network), tasks, training, solver, record=ENDS, key=key)
    return solution.loss_matrix[-1, 0]


def flow(
    fast: bool, tasks: list, solver: Any, duration: Any, key: Any, **network: Any
) -> jax.Array:
    training = dmft.GradientFlow(duration=duration, reverse_only=fast)
    solution = dmft.solve(dmft.MLP(**network), tasks, training, solver, record=ENDS, key=key)
    return solution.loss_matrix[-1, 0]


def cost() -> None:
    paper, small = [dmft.Task(x, y) for x, y in paper_arrays()], random_tasks(5)
    long, short, times = jnp.full(2000, 0.25), jnp.full(100, 0.5), jnp.full(2, 25.0)
    causal, iterated = dmft.Causal(samples=4096, replicas=1), dmft.FixedPoint(replicas=1)
    cases = {
        "Causal, paper": (descent, paper, causal, long, 1),
        "FixedPoint, paper, 400 steps": (descent, paper, iterated, long[:400], 1),
        "Causal, 3 layers": (descent, small, causal, short, 3),
        "flow, paper": (functools.partial(flow, False), paper, causal, times, 1),
        "reverse_only flow, paper": (functools.partial(flow, True), paper, causal, times, 1),
    }
    rows = []
    for name, (kind, tasks, solver, setting, depth) in cases.items():
        loss = functools.partial(kind, tasks, solver, activation="tanh", depth=depth)
        functions = dict(forward=jax.jit(loss), backward=jax.jit(jax.value_and_grad(loss)))
        runs = {
            k: lambda key, f=f, s=setting: f(s, jax.random.key(key)) for k, f in functions.items()
        }
        forward, backward = (
            np.array([t for t, _ in pairs]) for pairs in in_turns(runs, 3).values()
        )
        rows.append([name, *map(quartiles, (forward, backward, backward / forward))])
    columns = ["tanh", "forward (s)", "gradient (s)", "ratio"]
    show("The gradient in the whole schedule, or in a flow's durations", columns, rows)


def measure_schedule(arrays: list, activation: str) -> Timing:
    tasks = [dmft.Task(x, y) for x, y in arrays]
    loss = functools.partial(
        descent, tasks, dmft.Causal(samples=4096, replicas=2), activation=activation
    )
    return once(lambda: jax.grad(loss)(jnp.full(2000, 0.25), 0))


def memory() -> None:
    arrays, rows = paper_arrays(), []
    tasks, solver = [dmft.Task(x, y) for x, y in arrays], dmft.Causal(samples=4096, replicas=1)
    gradient = jax.jit(jax.grad(functools.partial(descent, tasks, solver, activation="tanh")))
    for steps in (2000, 32000):
        compiled = gradient.lower(jnp.full(steps, 0.25), jax.random.key(0)).compile()
        size = compiled.memory_analysis().temp_size_in_bytes / 1e6
        rows.append([f"{steps:,}", f"{size:.0f}", f"{size / steps**0.5:.2f}"])
    show("Reverse mode's buffers, 4,096 samples", ["steps", "MB", "MB / √steps"], rows)
    found = isolated(measure_schedule, arrays, "relu")
    show(
        "A 2,000-step schedule with ReLU and 2 × 4,096 samples",
        ["seconds", "peak (MB)"],
        [[f"{found.warm:.0f}", found.cells[2]]],
    )


def bias() -> None:
    """The slope that the array estimator predicts along itself, against the true dynamics'."""
    paper = [dmft.Task(x, y) for x, y in paper_arrays()]
    cases = [("random", random_tasks(5), 0.5, 60, 1, richness) for richness in (0.3, 1, 2)]
    cases += [("random", random_tasks(5), 0.5, 20, 2, 1)]
    cases += [("paper", paper, 1.0, 100, 1, 0.3)]
    rows = []
    for name, (first, second), rate, steps, depth, richness in cases:
        start = dict(rates=jnp.full(2 * steps, rate), weights=jnp.ones(len(second.x)), x=second.x)
        row = [name, f"{depth}", f"{richness:g}"]
        for varied in start:

            def problem(value: jax.Array) -> tuple:
                found = start | {varied: value}  # noqa: B023
                task = dmft.Task(found["x"], second.y, weights=found["weights"])  # noqa: B023
                training = dmft.GradientDescent(learning_rate=found["rates"], steps=steps)  # noqa: B023
                return dmft.MLP(depth=depth, richness=richness), [first, task], training  # noqa: B023

            solver = dmft.Causal(samples=4096, replicas=1 if name == "paper" else 4)
            with warnings.catch_warnings(action="ignore"):
                found = dmft.gradient(
                    dmft.analysis.forgetting, problem, start[varied], solver=solver, step=0.1
                )
            error = np.hypot(found.predicted.stderr, found.measured.stderr) / found.measured.value
            off = found.predicted.value / found.measured.value - 1
            row.append(f"{100 * off:+.0f} ± {100 * abs(error):.0f}")
        rows.append(row)
    columns = ["data", "depth", "richness", "schedule", "example weights", "inputs"]
    show("ReLU: the bias of the gradient of forgetting in an array (%)", columns, rows)


if __name__ == "__main__":
    run_parts(__doc__, cost, memory, bias)

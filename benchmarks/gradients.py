"""What a gradient costs in time and memory, and how biased it is in arrays under ReLU."""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dmft
from dmft.solvers._once import plan
from dmft.solvers.derivatives._differentiated import gradient_bytes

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


def stepped(rates: jax.Array) -> dmft.GradientDescent:
    return dmft.GradientDescent(learning_rate=rates, steps=len(rates) // 2)


def flowing(fast: bool, duration: jax.Array) -> dmft.GradientFlow:
    return dmft.GradientFlow(duration=duration, reverse_only=fast)


def descent(
    tasks: list, solver: Any, rates: jax.Array, key: Any, derivative: Any = None, **network: Any
) -> jax.Array:
    training = stepped(rates)
    options = dict(record=ENDS, key=key, derivative=derivative)
    return dmft.solve(dmft.MLP(**network), tasks, training, solver, **options).loss_matrix[-1, 0]


def flow(
    fast: bool, tasks: list, solver: Any, duration: Any, key: Any, **network: Any
) -> jax.Array:
    training = flowing(fast, duration)
    solution = dmft.solve(dmft.MLP(**network), tasks, training, solver, record=ENDS, key=key)
    return solution.loss_matrix[-1, 0]


def relu(derivative: Any) -> Any:
    def loss(*given: Any, **network: Any) -> jax.Array:
        return descent(*given, derivative, **network | dict(activation="relu"))

    return loss


def cost() -> None:
    paper, small = [dmft.Task(x, y) for x, y in paper_arrays()], random_tasks(5)
    long, short, times = jnp.full(2000, 0.25), jnp.full(100, 0.5), jnp.full(2, 25.0)
    causal, iterated = dmft.Causal(samples=4096, replicas=1), dmft.FixedPoint(replicas=1)
    cases = {
        "Causal, paper": (descent, paper, causal, long, 1),
        "FixedPoint, paper, 400 steps": (descent, paper, iterated, long[:400], 1),
        "Causal, 3 layers": (descent, small, causal, short, 3),
        "Causal, paper, ReLU, Crossings": (relu(dmft.Crossings()), paper, causal, long, 1),
        "Causal, paper, ReLU, Smoothing": (relu(dmft.Smoothing()), paper, causal, long, 1),
        "Causal, 10 examples, ReLU, 100 differences": (relu(None), small, causal, short, 1),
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
    columns = ["tanh, or as named", "forward (s)", "gradient (s)", "ratio"]
    show("The gradient in the whole schedule, or in a flow's durations", columns, rows)


def measure_schedule(arrays: list, activation: str) -> Timing:
    tasks = [dmft.Task(x, y) for x, y in arrays]
    solver = dmft.Causal(samples=4096, replicas=2)
    options = dict(derivative=dmft.Crossings(), activation=activation)
    loss = functools.partial(descent, tasks, solver, **options)
    return once(lambda: jax.grad(loss)(jnp.full(2000, 0.25), 0))


def memory() -> None:
    arrays, rows = paper_arrays(), []
    tasks, solver = [dmft.Task(x, y) for x, y in arrays], dmft.Causal(samples=4096, replicas=1)
    for depth, steps in itertools.product((1, 2), (2000, 32000)):
        loss = functools.partial(descent, tasks, solver, activation="tanh", depth=depth)
        gradient = jax.jit(jax.grad(loss))
        compiled = gradient.lower(jnp.full(steps, 0.25), jax.random.key(0)).compile()
        size = compiled.memory_analysis().temp_size_in_bytes / 1e6
        rows.append([f"{depth}", f"{steps:,}", f"{size:.0f}", f"{size / steps**0.5:.2f}"])
    show("Reverse mode's buffers, 4,096 samples", ["depth", "steps", "MB", "MB / √steps"], rows)
    found = isolated(measure_schedule, arrays, "relu")
    show(
        "A 2,000-step schedule with ReLU and 2 × 4,096 samples",
        ["seconds", "peak (MB)"],
        [[f"{found.warm:.0f}", found.cells[2]]],
    )


def estimate_row(
    name: str, tasks: list, solver: Any, depth: int, training: Callable, at: jax.Array
) -> list[str]:
    network = dmft.MLP(activation="tanh", depth=depth)

    def loss(value: jax.Array) -> jax.Array:
        return dmft.solve(network, tasks, training(value), solver, record=ENDS).loss_matrix[-1, 0]

    size = jax.jit(jax.grad(loss)).lower(at).compile().memory_analysis().temp_size_in_bytes
    _, timeline, forward = plan(network, tasks, training(at), solver, ENDS)
    found = gradient_bytes((network, tasks, training(at), solver, None), ENDS, timeline, forward)
    return [name, f"{found / 1e6:,.0f}", f"{size / 1e6:,.0f}", f"{found / size:.2f}"]


def estimate() -> None:
    """The memory by which a gradient is refused, beside the buffers that XLA gives it."""
    paper, small = [dmft.Task(x, y) for x, y in paper_arrays()], random_tasks(5)
    cases = {
        "Causal, paper, 8 replicas": (paper, dmft.Causal(samples=4096, replicas=8), 1000, 1),
        "Causal, 3 layers": (small, dmft.Causal(samples=4096, replicas=4), 50, 3),
        "FiniteWidth, 2 layers": (paper, dmft.FiniteWidth(width=1024, replicas=2), 400, 2),
        "FixedPoint": (paper, dmft.FixedPoint(replicas=2), 200, 1),
    }
    rows = []
    for name, (tasks, solver, steps, depth) in cases.items():
        given = tasks, solver, depth
        rows.append(estimate_row(name, *given, stepped, jnp.full(2 * steps, 0.25)))
        for fast in () if name == "FixedPoint" else (False, True):  # it steps along a flow too
            label, training = f"  flow, reverse_only={fast}", functools.partial(flowing, fast)
            rows.append(estimate_row(label, *given, training, jnp.full(2, 20.0)))
    show("A gradient's memory", ["", "estimate (MB)", "buffers (MB)", "ratio"], rows)


def bias_in(varied: str, network: dmft.MLP, tasks: list, training: Any, **options: Any) -> str:
    """The slope of forgetting that an estimator predicts along itself, against the true one."""
    first, second = tasks
    ones = jnp.ones(len(second.x))
    start = dict(schedule=jnp.ones(2 * training["steps"]), old=ones, new=ones, inputs=second.x)

    def problem(value: jax.Array) -> tuple:
        found = start | {varied: value}
        old = dmft.Task(first.x, first.y, weights=found["old"])
        new = dmft.Task(found["inputs"], second.y, weights=found["new"])
        scaled = training | dict(learning_rate=training["learning_rate"] * found["schedule"])
        return network, [old, new], dmft.GradientDescent(**scaled)

    with warnings.catch_warnings(action="ignore"):
        found = dmft.gradient(dmft.analysis.forgetting, problem, start[varied], step=0.1, **options)
    if found.bias is None:
        return "no slope"
    return f"{100 * found.bias.value:+.0f} ± {100 * found.bias.stderr:.0f}"


def bias() -> None:
    paper, small = [dmft.Task(x, y) for x, y in paper_arrays()], random_tasks(5)
    plain = dict(learning_rate=0.5, steps=60)
    adam = dict(learning_rate=1.0, steps=30, optimizer=dmft.MuP(optax.adam(0.02, eps=1e-3)))
    cases = {f"random, γ = {g:g}": (dmft.MLP(richness=g), small, plain) for g in (0.3, 1.0, 2.0)}
    cases |= {
        "random, 2 layers": (dmft.MLP(depth=2), small, plain | dict(steps=20)),
        "MNIST, γ = 0.3": (dmft.MLP(richness=0.3), paper, dict(learning_rate=1.0, steps=100)),
        "random, Adam": (dmft.MLP(), small, adam),
    }
    for way in (dmft.Crossings(), dmft.Smoothing()):
        is_smoothing, rows = isinstance(way, dmft.Smoothing), []
        columns = ["schedule", "new", "old", *["inputs"] * is_smoothing]
        for name, (network, tasks, training) in cases.items():
            if is_smoothing or training is not adam:
                solver = dmft.Causal(samples=4096, replicas=1 if tasks is paper else 4)
                given = network, tasks, training
                cells = [bias_in(one, *given, solver=solver, derivative=way) for one in columns]
                rows.append([name, *cells])
        title = f"{type(way).__name__}: bias (%) in a schedule, each task's weights, and inputs"
        show(title, ["problem", *columns], rows)


if __name__ == "__main__":
    run_parts(__doc__, cost, memory, estimate, bias)

"""Adam: the limit beside ensembles, its bias at depth, and one network beside PyTorch."""

import functools
import time
import warnings

import numpy as np
import optax

import dmft

from ._harness import ENDS, in_turns, quartiles, random_tasks, rms_error, run_parts, show

REPEATS = 8
ADAM = dmft.GradientDescent(optimizer=dmft.MuP(optax.adam(0.02, eps=1e-3)), steps=100)


def outputs(problem: tuple, solver: object, key: int) -> np.ndarray:
    return dmft.solve(*problem, ADAM, solver, record=ENDS, key=key, progress=False).outputs[1:]


def race() -> None:
    """Each solver trains 16,384 neurons in all. Its error counts its bias."""
    digits = dmft.data.permuted(dmft.data.load("digits", normalize=True), per_class=1)
    problems = {
        "ReLU, 6 inputs": (dmft.MLP(), random_tasks(5, 6)),
        "tanh, 16 inputs": (dmft.MLP(activation="tanh"), random_tasks(10)),
        "ReLU, 64 pixels, 10 outputs": (dmft.MLP(), [dmft.Task(t.x, t.y) for t in digits]),
    }
    solvers = {"Causal": dmft.Causal(samples=4096, replicas=4)}
    solvers |= {f"width {n}": dmft.FiniteWidth(width=n, replicas=2**14 // n) for n in (512, 4096)}
    rows = []
    for name, problem in problems.items():
        truth = np.asarray(outputs(problem, dmft.Causal(samples=2**15, replicas=16), 1000))
        runs = {label: functools.partial(outputs, problem, one) for label, one in solvers.items()}
        costs = {}
        for label, pairs in in_turns(runs, REPEATS).items():
            seconds, results = zip(*pairs, strict=True)
            error, spread = rms_error(results, truth)
            costs[label] = np.array(seconds) * error**2
            cells = quartiles(seconds), f"{error:.5f} ± {spread:.5f}"
            rows.append([name, label, *cells, quartiles(costs[label] / costs["Causal"])])
    columns = ["problem", "solver", "warm (s)", "RMS error", "time at equal error, over Causal's"]
    show("One hidden layer under Adam", columns, rows)


def bias() -> None:
    """At depth, against the widest population less its own estimate of its bias."""
    rows = []
    for activation in ("tanh", "relu"):
        problem = dmft.MLP(depth=2, activation=activation), random_tasks(5, 6), ADAM
        with warnings.catch_warnings(action="ignore"):
            *narrow, wide = (
                dmft.solve(*problem, dmft.Causal(samples=n, replicas=2**15 // n), record=ENDS)
                for n in (16, 32, 64, 128, 512)
            )
        for samples, one in zip((16, 32, 64, 128), narrow, strict=True):
            gap = one.outputs - (wide.outputs - wide.width_bias)
            noise = np.hypot(
                one.outputs_stderr, np.hypot(wide.outputs_stderr, wide.width_bias_stderr)
            )
            found = gap, noise, one.width_bias, one.width_bias_stderr
            sizes = (f"{np.sqrt(np.mean(values[1:] ** 2)):.4f}" for values in found)
            rows.append([activation, str(samples), *sizes])
    columns = ["activation", "samples", "bias", "its noise", "width_bias", "its noise"]
    show("Two hidden layers under Adam: RMS over the outputs", columns, rows)


def script(tasks: list[dmft.Task], adam: bool, seed: int) -> float:
    """Domain-incremental Split-MNIST as one writes it in PyTorch, with the data in memory."""
    import torch
    from torch import nn

    torch.manual_seed(seed)
    layers = nn.Linear(1024, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU(), nn.Linear(400, 2)
    model = nn.Sequential(nn.Flatten(), *layers)
    kind, rate = (torch.optim.Adam, 1e-3) if adam else (torch.optim.SGD, 0.01)
    optimizer, scores = kind(model.parameters(), rate), []

    def tensors(task: dmft.Task) -> tuple:
        return torch.tensor(np.asarray(task.x)), torch.tensor(np.asarray(task.labels)).long()

    tests = [tensors(task.test) for task in tasks]
    for x, labels in map(tensors, tasks):
        for _ in range(4):
            for rows in torch.randperm(len(x)).split(128):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x[rows]), labels[rows]).backward()
                optimizer.step()
        with torch.no_grad():
            scores = [(model(x).argmax(1) == labels).float().mean() for x, labels in tests]
    return 100 * float(np.mean(scores))


def ours(tasks: list[dmft.Task], adam: bool, seed: int) -> float:
    rate = dict(optimizer=optax.adam(1e-3)) if adam else dict(learning_rate=0.01)
    training = dmft.GradientDescent(epochs=4, batch_size=128, loss="cross_entropy", seed=0, **rate)
    network, solver = dmft.StandardMLP(width=400, depth=2), dmft.FiniteWidth(width=400, replicas=1)
    record = dmft.Record(per_phase=1, probe=1)
    solution = dmft.solve(network, tasks, training, solver, record=record, key=seed, progress=False)
    return 100 * float(solution.test_accuracy[-1].mean())


def pytorch() -> None:
    mnist = dmft.data.normalize(dmft.data.pad(dmft.data.load("mnist"), 2), center=True)
    tasks, rows = dmft.data.split(mnist, scenario="domain"), []
    for name, adam in dict(SGD=False, Adam=True).items():
        began = time.perf_counter()
        ours(tasks, adam, 0)
        first = time.perf_counter() - began
        runs = {f.__name__: functools.partial(f, tasks, adam) for f in (script, ours)}
        theirs, own = (np.array(pairs) for pairs in in_turns(runs, 3).values())
        times = map(quartiles, (theirs[:, 0], own[:, 0], own[:, 0] / theirs[:, 0]))
        rows.append([name, *times, f"{first:.1f}", *map(quartiles, (theirs[:, 1], own[:, 1]))])
    columns = ["", "PyTorch (s)", "dmft (s)", "ratio", "first run (s)", "its accuracy", "ours"]
    show("One network of width 400 on Split-MNIST", columns, rows)


if __name__ == "__main__":
    run_parts(__doc__, race, bias, pytorch)

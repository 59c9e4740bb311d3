"""Run on commit 9a1aae4, this wrote the other files in this folder. Never edit it.

Each has a kind of checkpoint, and `numbers.json` has its predictions and how it goes on.
"""

import json
import pathlib

import numpy as np

import dmft

X = np.random.default_rng(0).normal(size=(4, 2, 2))
TASKS = dmft.Task(X[:2], [1, -1]), dmft.Task(X[2:], [1, -1])
SMALL = dmft.Causal(samples=32, replicas=1)
KINDS = dict(
    buffer=(dmft.MLP(), SMALL, dict(method=dmft.methods.DER(None, alpha=0))),
    even=(dmft.MLP(depth=2), dmft.Causal(samples=1024, replicas=1), {}),
    standard=(dmft.StandardMLP(width=8, depth=2), dmft.Causal(samples=8, replicas=1), {}),
    batch_norm=(dmft.CNN(depth=1, batch_norm=True), SMALL, {}),
)


def training(kind):
    return dmft.GradientDescent(learning_rate=0.1, steps=2, **KINDS[kind][2])


def numbers(kind, start):
    later = dmft.solve(KINDS[kind][0], TASKS[1], training(kind), start=start)
    return np.concatenate([dmft.predict(start, X).value, later.outputs[-1]]).tolist()


if __name__ == "__main__":
    folder, found = pathlib.Path(__file__).parent, {}
    for kind, (network, solver, _) in KINDS.items():
        record = dmft.Record(per_phase=1, checkpoint=True)
        start = dmft.solve(network, TASKS[0], training(kind), solver, record=record)
        start.save(folder / f"{kind}.nc")
        found[kind] = numbers(kind, dmft.Solution.load(folder / f"{kind}.nc"))
    (folder / "numbers.json").write_text(json.dumps(found))

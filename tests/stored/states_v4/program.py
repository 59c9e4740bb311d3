"""This wrote the other files in this folder, which are of format 4. Never edit it.

Each has a checkpoint with blocks and narrower populations, and `numbers.json` has its predictions
and how it goes on. The files are compressed, since most of each is empty.
"""

import json
import lzma
import pathlib

import numpy as np
import optax

import dmft

X = np.random.default_rng(0).normal(size=(6, 2, 3))
Y = np.array([[1, 0], [0, 1], [-1, 1]])
TASKS = dmft.Task(X[:3], Y), dmft.Task(X[3:], Y)
SOLVER = dmft.Causal(samples=64, replicas=1, rank=2, blocks=4, extrapolate=True)
KINDS = dict(
    low_rank=(dmft.MLP(depth=2, activation="tanh"), dmft.MuP(optax.sgd(1.0, momentum=0.5))),
    recurrent=(dmft.RNN(), dmft.MuP(optax.adam(0.3, eps=1e-2))),
)


def training(kind):
    return dmft.GradientDescent(learning_rate=0.2, steps=2, optimizer=KINDS[kind][1])


def numbers(kind, start):
    given = KINDS[kind][0], TASKS[1], training(kind)
    later = dmft.solve(*given, start=start, keep_optimizer_state=True)
    return np.concatenate([dmft.predict(start, X).value, later.outputs[-1]]).tolist()


if __name__ == "__main__":
    folder, found = pathlib.Path(__file__).parent, {}
    record = dmft.Record(per_phase=1, checkpoint=True)
    for kind, (network, _) in KINDS.items():
        path = folder / f"{kind}.nc"
        start = dmft.solve(network, TASKS[0], training(kind), SOLVER, record=record)
        start.save(path)
        found[kind] = numbers(kind, start)
        path.with_suffix(".nc.xz").write_bytes(lzma.compress(path.read_bytes()))
        path.unlink()
    (folder / "numbers.json").write_text(json.dumps(found))

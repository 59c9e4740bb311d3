"""Run on commit 9a1aae4, this wrote the other files in this folder. Never edit it.

Each checkpoint has the state of an optimiser or a method, and `numbers.json` has its predictions
and how it goes on. The files are compressed, since most of each is empty.
"""

import json
import lzma
import pathlib

import numpy as np
import optax

import dmft
from dmft.methods import DER, EWC

X = np.random.default_rng(0).normal(size=(6, 4, 4))
Y = np.array([[1, 0], [0, 1], [-1, 1]])
TASKS = dmft.Task(X[:3], Y), dmft.Task(X[3:], Y)
SCALES = dict(richness=0.7, weight_scale=1.2, bias_scale=0.5, output_bias_scale=0.4)
DEEP, STANDARD = dmft.MLP(depth=2, activation="tanh", **SCALES), dict(width=8, activation="tanh")
FEW, MANY = dmft.Causal(samples=16, replicas=1), dmft.Causal(samples=1024, replicas=1)
REAL = dmft.FiniteWidth(width=12, replicas=1)
HEAVY, ADAM = dict(momentum=0.5), optax.adam(0.3, eps=1e-2)
KINDS = dict(
    one_layer=(dmft.MLP(activation="tanh", **SCALES), FEW, HEAVY | dict(weight_decay=0.1)),
    low_rank=(DEEP, dmft.Causal(samples=128, replicas=1), HEAVY),
    dense=(DEEP, FEW, dict(optimizer=dmft.MuP(ADAM), method=EWC(0.5))),
    bare_optax=(DEEP, REAL, dict(optimizer=ADAM)),
    standard_low_rank=(dmft.StandardMLP(depth=2, **STANDARD), MANY, HEAVY),
    standard_real=(
        dmft.StandardMLP(depth=2, **STANDARD),
        REAL,
        HEAVY | dict(method=DER(None, alpha=0.3)),
    ),
    residual=(
        dmft.ResNet(depth=3, activation="tanh", layer_norm=True, pooling="average", **SCALES),
        FEW,
        dict(optimizer=dmft.MuP(ADAM)),
    ),
    flattened=(
        dmft.CNN(depth=2, activation="tanh", pooling="none", flatten=True, **SCALES),
        REAL,
        HEAVY,
    ),
    two_time=(DEEP, dmft.FixedPoint(samples=64, replicas=1), HEAVY),
)


def training(kind):
    return dmft.GradientDescent(learning_rate=0.05, steps=2, **KINDS[kind][2])


def numbers(kind, start):
    given = KINDS[kind][0], TASKS[1], training(kind)
    later = dmft.solve(*given, start=start, keep_optimizer_state=True)
    return np.concatenate([dmft.predict(start, X).value, later.outputs[-1]]).tolist()


if __name__ == "__main__":
    folder, found = pathlib.Path(__file__).parent, {}
    for kind, (network, solver, _) in KINDS.items():
        record, path = dmft.Record(per_phase=1, checkpoint=True), folder / f"{kind}.nc"
        dmft.solve(network, TASKS[0], training(kind), solver, record=record).save(path)
        found[kind] = numbers(kind, dmft.Solution.load(path))
        path.with_suffix(".nc.xz").write_bytes(lzma.compress(path.read_bytes()))
        path.unlink()
    (folder / "numbers.json").write_text(json.dumps(found))

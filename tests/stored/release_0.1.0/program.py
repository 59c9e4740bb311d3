"""A user's program, written against release 0.1.0 (commit 23908fd). Never edit it.

Run on that commit, it wrote the other files in this folder. `numbers.json` holds what it found.
"""

import json
import pathlib
import sys

import jax
import numpy as np
import optax

import dmft


class Scaled(dmft.SaddlePoint):
    factor: jax.Array

    def signal(self, batch, outputs):
        return self.factor * super().signal(batch, outputs)

    def velocity(self, neurons, signal, gradients):
        free = super().velocity(neurons, signal, gradients)
        return jax.tree.map(lambda v, moved: v - 0.1 * moved, free, neurons.parameters)


def run(out):
    table = out / "trials.csv"
    table.write_text("Day;Dose;Mass;Outcome\n1;0,5;1,2;ok\n1;2;0,8;ill\n2;1;1;ok\n2;0,1;2;ill\n")
    own = dmft.data.read(table, target="outcome", task="day")
    digits = dmft.data.load("digits", normalize=True)
    tasks = dmft.data.split(digits, classes=[[0, 1], [2, 3]], per_class=3, scenario="task")
    network = dmft.MLP(depth=1, activation="tanh", richness=0.5, bias_scale=0.2)
    training = dmft.GradientDescent(
        learning_rate=optax.cosine_decay_schedule(0.5, 12),
        steps=12,
        loss="cross_entropy",
        momentum=0.3,
        batch_size=4,
        phases=dmft.protocols.replay(2, weight=0.5, buffer=3),
    )
    solver = dmft.Causal(samples=128, replicas=3)
    record = dmft.Record(per_phase=2, kernels=True, samples=4)
    solution = dmft.solve(network, tasks, training, solver, record=record, key=1)
    solution.save(out / "solution.nc")

    ends, plain = dmft.Record(per_phase=1), dmft.GradientDescent(learning_rate=0.3, steps=6)
    deep = dmft.MLP(depth=2, activation="tanh", skip=True)
    keep = dmft.Record(per_phase=1, checkpoint=True)
    first = dmft.solve(deep, own[0], plain, dmft.Causal(samples=256, replicas=2), record=keep)
    changed = dmft.FixedPoint(samples=64, replicas=2, equations=Scaled(jax.numpy.array(0.5)))
    adam = dmft.GradientDescent(optimizer=optax.adam(0.01), steps=6)
    finite = dmft.FiniteWidth(width=16, replicas=2)

    def old_loss(richness):
        linear = dmft.MLP(activation="linear", richness=richness)
        return dmft.solve(linear, own, plain, dmft.Exact(), record=ends).loss_matrix[-1, 0]

    study = dict(
        name="Released",
        data=dict(name="digits", sequence="permuted", per_class=1, normalize=True),
        training=dict(learning_rate=0.5, steps=5),
        solver=dict(samples=64, replicas=2),
        record=dict(per_phase=1),
        sweep=dict(richness={"from": 0.1, "to": 1, "points": 2, "log": True}),
    )
    numbers = dict(
        outputs=solution.outputs,
        test_accuracy=solution.test_accuracy_matrix,
        ntk=solution.ntk[-1],
        forgetting=dmft.analysis.forgetting(solution).interval(),
        default_classes=dmft.Task(np.eye(2), labels=[1, 3]).y,
        continued=dmft.solve(deep, own[1], plain, record=ends, start=first).outputs,
        predicted=dmft.predict(first, own[1].x).value,
        changed=dmft.solve(network, own, plain, changed, record=ends).outputs,
        adam=dmft.solve(deep, own, adam, finite, record=ends).outputs,
        gradient=jax.grad(old_loss)(0.7),
        study=dmft.studies.run(study, out / "study", progress=False)["forgetting_loss"],
    )
    return {name: np.asarray(values).tolist() for name, values in numbers.items()}


if __name__ == "__main__":
    folder = pathlib.Path(sys.argv[1])
    (folder / "numbers.json").write_text(json.dumps(run(folder)))

"""Problems and comparisons that many tests share."""

import json
import os
import pathlib

import jax
import numpy as np
import optax
import pytest
from PIL import Image

import dmft

REFERENCE = pathlib.Path(__file__).parent / "reference"
ENDS = dmft.Record(per_phase=1)
DESCENT = dmft.GradientDescent(learning_rate=0.4, steps=20)

needs_mnist = pytest.mark.skipif(
    not (pathlib.Path(os.environ.get("DMFT_DATA", "")) / "mnist").is_dir(),
    reason="DMFT_DATA does not name a folder that holds mnist/",
)


needs_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it counts a CPU's work")


def names(prefix):
    found = sorted(path.stem for path in REFERENCE.glob(f"{prefix}*.json"))
    assert found
    return found


def reference(name):
    """A reference file, and the problem that it describes."""
    case = json.loads((REFERENCE / f"{name}.json").read_text())
    kind = dmft.GradientFlow if "duration" in case["training"] else dmft.GradientDescent
    tasks = [dmft.Task(**task) for task in case["tasks"]] if case["tasks"] else paper_tasks()
    standard, training = case.get("standard_network"), dict(case["training"])
    network = dmft.StandardMLP(**standard) if standard else dmft.MLP(**case["network"])
    for part, module in dict(optimizer=optax, method=dmft.methods).items():
        if settings := dict(case.get(part) or {}):
            training[part] = getattr(module, settings.pop("name"))(**settings)
    if "optimizer" in training and not standard:
        training["optimizer"] = dmft.MuP(training["optimizer"])
    return case, (network, tasks, kind(**training))


def reference_error(case, solution):
    return rms(solution.outputs[np.array(solution.phase_ends)], case["outputs_after_each_task"])


def paper_tasks():
    mnist = dmft.data.load("mnist")
    labels = np.asarray(mnist.labels)
    rows = np.concatenate([np.flatnonzero(labels == digit)[:3] for digit in range(10)])
    x = np.asarray(mnist.x[rows]).reshape(30, -1)
    order = np.random.default_rng(0).permutation(784)
    return [dmft.Task(x, labels[rows]), dmft.Task(x[:, order], labels[rows])]


def random_tasks(sizes=(4, 4), inputs=10, outputs=1, test=0, seed=0):
    rng = np.random.default_rng(seed)

    def draw(size):
        return rng.normal(size=(size, inputs)), rng.choice([-1.0, 1.0], (size, outputs))

    return [dmft.Task(*draw(size), test=draw(test) if test else None) for size in sizes]


def approx(expected, **tolerances):
    """`pytest.approx` cannot take a JAX array."""
    return pytest.approx(float(expected), **tolerances)


def rms(a, b=0):
    return float(np.sqrt(np.mean((np.asarray(a, float) - np.asarray(b, float)) ** 2)))


def assert_agree(a, b, name="outputs"):
    """Within three joint standard errors in RMS, which must be small beside the values."""
    first, second = (s.estimate(lambda s: getattr(s, name)) for s in (a, b))
    error = np.hypot(rms(first.stderr), rms(second.stderr))
    assert error < 0.03 * rms(first.value), "the error bars are too wide to show anything"
    assert rms(first.value, second.value) < 3 * error


# Tests that share a size share its programs. Choose another only where the size is the point.
SMALL = dmft.Causal(samples=256, replicas=2)  # at depth, its learned weights have a low rank
SMALL_ITERATED = dmft.FixedPoint(samples=256, replicas=2)
ONE_NETWORK = dmft.FiniteWidth(width=8, replicas=1)
NARROW = dmft.FiniteWidth(width=32, replicas=2)
WIDE = dmft.FiniteWidth(width=512, replicas=48)  # close enough to a deep network's limit
WIDEST = dmft.FiniteWidth(width=16384, replicas=16)  # for one layer
SOLVERS = dict(
    Causal=dmft.Causal(samples=512, replicas=8),
    FixedPoint=dmft.FixedPoint(samples=512, replicas=8),
    FiniteWidth=dmft.FiniteWidth(width=1024, replicas=16),
    Exact=dmft.Exact(),
)


def run_with(name, tasks, training=DESCENT, *, richness=1.0, record=ENDS, **network):
    """For `Exact` the network is lazy."""
    network = dmft.MLP(richness=richness * (name != "Exact"), **network)
    return dmft.solve(network, tasks, training, SOLVERS[name], record=record)


def assert_close(a, b, first, second):
    """`first` and `second` are the same outputs of the solutions a and b."""
    error = np.hypot(rms(a.outputs_stderr), rms(b.outputs_stderr))
    assert rms(first, second) < 3 * error + 1e-4 < 0.1 * rms(first)


def tiny_imagenet(folder, classes=4):
    """Its layout, with images whose shade is 20 times their class."""
    labels = [f"n{number}" for number in range(classes)]
    for number, label in enumerate(labels):
        trained = [f"train/{label}/images/{label}_{n}.JPEG" for n in range(3)]
        for name in (*trained, f"val/images/val_{9 - number}.JPEG", f"test/images/{number}.JPEG"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (8, 8), (20 * number,) * 3).save(folder / name)
        (folder / f"train/{label}/{label}_boxes.txt").write_text("")
    rows = [f"val_{9 - number}.JPEG\t{label}\t0\t0\t7\t7\n" for number, label in enumerate(labels)]
    (folder / "val/val_annotations.txt").write_text("".join(rows))
    return folder

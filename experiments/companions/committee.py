"""Saad and Solla's equations beside online SGD in 2,000 dimensions."""

import jax
import numpy as np

import dmft
from dmft.theories import committee

from .._common import BLUE, arguments, figure, save

options = arguments(__doc__)
end, size = (2, dict(dimension=100, replicas=2)) if options.quick else (60, dict(replicas=4))
start = np.diag([0.3, 0.5]), np.diag([0.05, 0.02]), np.eye(2)
both = dict(
    switches=[end / 2], heads=[[0.1, -0.05], [0.05, 0.1]], teacher_heads=np.eye(2), head_rate=1
)
ring = np.kron(np.eye(2), start[0]), np.vstack([start[1], start[1][::-1] / 2]), start[2]
cases = {
    "erf: a plateau, and the escape": ((*start, 1.0), {}, []),
    "ReLU, with noisy labels": ((*start, 0.5), dict(activation="relu", noise=0.3), []),
    "Two teachers in turn": ((*start[:2], [[1, 0.4], [0.4, 1]], 1.0), both, ["first", "second"]),
    "Two workers that gossip": (
        (*ring, 1.0),
        dict(laplacian=[[0.1, -0.1], [-0.1, 0.1]]),
        ["worker 1", "worker 2"],
    ),
    "A hidden manifold, D/N = 0.05": ((*start, 0.1), dict(latent_ratio=0.05), []),
}

made, panels = figure(3, rows=2)
rows = []
for axes, (title, (problem, setting, labels)) in zip(panels.flat, cases.items(), strict=False):
    if options.quick and rows:
        break
    span = end / 6 if "latent_ratio" in setting else end
    curve = committee.learning_curve(*problem, np.linspace(0, span, 241), **setting)
    real = committee.simulate(*problem, curve.times[::20], **setting, **size)
    dmft.plots.beside(curve, real, "error", labels=labels, title=title, axes=axes)
    axes.set(yscale="linear" if "switches" in setting else "log")
    apart = np.sqrt(np.mean((real.error.value - curve.error[::20]) ** 2))
    rows.append(dict(case=title, rms_gap=apart, rms_stderr=np.sqrt(np.mean(real.error.stderr**2))))
    print(rows[-1])


def forgotten(similarity: float) -> jax.Array:
    T, heads = similarity + (1 - similarity) * np.eye(2), [[1e-3, -5e-4], [5e-4, 1e-3]]
    setting = both | dict(switches=[100], heads=heads)
    return committee.learning_curve(
        1e-6 * np.eye(2), np.zeros((2, 2)), T, 1, [200], **setting
    ).error


if not options.quick:
    similarities = np.linspace(0, 1, 21)
    panels[1, 2].plot(similarities, [forgotten(one)[0, 0] for one in similarities], color=BLUE)
    panels[1, 2].set(xlabel="the teachers' overlap", ylabel="final error on the first teacher")
    panels[1, 2].set_title("Forgetting against similarity")
save(options, "committee", made, rows)

"""What feature learning does to the classes' manifolds: against richness, and over two tasks.

Four digits train, and then three others. The last three are never trained on.
"""

import matplotlib
import numpy as np

import dmft
from dmft.analysis import alignment, feature_change, layer_capacity

from .._common import arguments, bars, figure, images, save

options = arguments(__doc__)
per_class, steps, draws = (3, 10, 20) if options.quick else (15, 300, 400)
groups = [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9]]
tasks = dmft.data.split(
    images(options.quick, normalize=True), classes=groups, per_class=per_class, test_per_class=1
)
training = dmft.GradientDescent(learning_rate=1.0, steps=steps, phases=[0, 1], loss="cross_entropy")
marks = np.unique(np.geomspace(1, steps, 2 if options.quick else 6).astype(int))
record = dmft.Record(steps=[*marks, *(steps + marks)], kernels=True, samples=256)
x = np.concatenate([np.reshape(task.x, (len(task.x), -1)) for task in tasks])
inverse = np.linalg.pinv(np.asarray(x, float) @ x.T)


def weight_change(solution: dmft.Solution) -> np.ndarray:
    """‖ΔW‖ / ‖W‖. The change lies in the span of the examples, so their fields show all of it."""
    moved = solution.preactivations[:, 0] - solution.preactivations[0, 0]
    return np.sqrt(
        np.einsum("tis,ij,tjs->t", moved, inverse, moved, optimize=True) / moved.shape[-1]
    )


def measured(richness: float, solver: object) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Each quantity's values and 95% bars, [2, time]."""
    solution = dmft.solve(dmft.MLP(richness=richness), tasks, training, solver, record=record)
    times = range(len(solution.steps))
    first, never = (
        [layer_capacity(solution, task=k, record=t, draws=draws) for t in times] for k in (0, 2)
    )
    names = "capacity", "radius", "dimension", "center_alignment"
    found = {name.replace("_", " "): bars([getattr(one, name) for one in first]) for name in names}
    found["capacity, never trained"] = bars([one.capacity for one in never])
    for name, estimate, part in (
        ("weight change", solution.estimate(weight_change), ...),
        ("1 − CKA with the start", feature_change(solution), np.s_[:, 0, 0]),
        ("NTK-target alignment", alignment(solution, kernel="ntk"), np.s_[:, 0]),
    ):
        found[name] = estimate.value[part], (estimate.interval()[1] - estimate.value)[part]
    return np.asarray(solution.steps), {name: np.array(pair) for name, pair in found.items()}


made, panels = figure(4, rows=2)
runs = [(richness, np.inf) for richness in ((1.0,) if options.quick else (0.03, 0.3, 1.0, 3.0))]
runs += [] if options.quick else [(1.0, 256)]
shades, rows = matplotlib.colormaps["viridis"](np.linspace(0.85, 0.1, 4)), []
for number, (richness, width) in enumerate(runs):
    solver = (
        dmft.Causal(replicas=4) if width == np.inf else dmft.FiniteWidth(width=width, replicas=4)
    )
    at, found = measured(richness, solver)
    label = f"γ = {richness:g}" + f", width {width}" * (width < np.inf)
    style = dict(color=shades[number]) if width == np.inf else dict(color="black", ls=":")
    for axes, (name, (values, reach)) in zip(panels.flat, found.items(), strict=True):
        axes.errorbar(range(len(at)), values, reach, marker="o", ms=3, label=label, **style)
        axes.set(ylabel=name, xlabel="step, the second task from the line (bars: 95%)")
        axes.set_xticks(range(0, len(at), 2), at[::2])
        axes.axvline(len(marks), color="0.7", lw=1)
    for time, step in enumerate(at):
        rows.append(dict(richness=richness, width=width, step=step))
        for name, (values, reach) in found.items():
            rows[-1] |= {name: values[time], f"{name} ±": reach[time]}
panels[0, 0].set_title("The first task's four classes")
panels[1, 1].legend(fontsize=9)
save(options, "geometry", made, rows)

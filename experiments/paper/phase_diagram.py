"""Forgetting and test accuracy over richness and task similarity, at infinite width."""

import functools

import numpy as np
from scipy.stats import t as student

import dmft
from dmft.analysis import average, forgetting

from .._common import arguments, figure, images, save
from .._statistics import report, resampled
from ._setting import READOUTS, descent, draws, mlp, sized, table

options = arguments(__doc__)


@functools.lru_cache(maxsize=1)
def tasks(draw: int, similarity: float) -> list[dmft.Task]:
    data, count = images(options.quick, normalize=True), sized(options, 1, 5, 100)
    return dmft.data.permuted(
        data, per_class=count, test_per_class=4 * min(count, 25), similarity=similarity, seed=draw
    )


def point(draw: int, similarity: float, readout: str, richness: float, rate: float = 2) -> dict:
    steps = round(sized(options, 20, 400) / rate)
    training = descent(options, learning_rate=rate, steps=steps, loss="cross_entropy")
    solver = dmft.Causal(samples=sized(options, 128, 1024), replicas=2)
    problem = mlp(richness, readout), tasks(draw, similarity), training, solver
    solution = dmft.solve(*problem, record=dmft.Record(per_phase=1), key=draw)
    return dict(
        forgetting=100 * float(forgetting(solution, "test_accuracy")),
        accuracy=100 * float(average(solution, "test_accuracy")),
    )


grid = dict(
    similarity=(0.0, 0.5, 0.75, 0.9, 1.0), readout=READOUTS, richness=(0.01, 0.1, 0.3, 1.0, 3.0)
)
found = table(options, "phase_diagram", point, draw=draws(options), **grid)

made, panels = figure(2, rows=2)
titles = dict(forgetting="fall in test accuracy (%)", accuracy="final test accuracy (%)")
for column, (metric, title) in zip(panels.T, titles.items(), strict=True):
    count, means = found.sizes["draw"], found[metric].mean("draw")
    halves = student.ppf(0.975, count - 1) * found[metric].std("draw", ddof=1) / count**0.5
    for axes, readout in zip(column, READOUTS, strict=True):
        mean, half = means.sel(readout=readout).values, halves.sel(readout=readout).values
        shades = "Oranges" if metric == "forgetting" else "Blues"
        top = means.max() + 0.4 * np.ptp(means.values)
        axes.imshow(mean, shades, origin="lower", aspect="auto", vmin=means.min(), vmax=top)
        for (row, cell), value in np.ndenumerate(mean):
            axes.text(
                cell,
                row,
                f"{value:.1f}\n± {half[row, cell]:.1f}",
                ha="center",
                va="center",
                fontsize=8,
            )
        for name, ticks in (("richness", axes.set_xticks), ("similarity", axes.set_yticks)):
            ticks(range(found.sizes[name]), [f"{value:g}" for value in found[name].values])
        axes.set(xlabel="richness (± 95%)", ylabel="similarity")
        axes.set_title(f"{readout} readout: {title}", fontsize=10)
    values = resampled(found[metric])
    report(f"{title}, richest less laziest", values.isel(richness=-1) - values.isel(richness=0))

# Is the worst cell the work of the richness, or of a step that is too large for it?
grid = dict(similarity=(0.5,), readout=READOUTS, richness=(3.0,), rate=(0.5,))
slow = table(options, "phase_diagram_slow", point, draw=draws(options), **grid)
report("The fall in test accuracy (%) with a quarter of the step", resampled(slow.forgetting))
save(options, "phase_diagram", made)

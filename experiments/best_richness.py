"""Which richness leaves the least average loss? By gradient, and on a fine grid."""

import time

import numpy as np

import dmft
from dmft.analysis import average

from ._common import BLUE, ORANGE, arguments, bars, figure, images, save

options = arguments(__doc__)
steps, points, updates = (10, 5, 3) if options.quick else (1000, 25, 40)
tasks = dmft.data.permuted(images(options.quick), per_class=3, test_per_class=1, target="label")
training = dmft.GradientDescent(learning_rate=0.25, steps=steps)


def problem(richness: float) -> tuple:
    return dmft.MLP(richness=richness), tasks, training


search, solver = dmft.Causal(samples=1024, replicas=1), dmft.Causal(samples=1024, replicas=4)
began = time.perf_counter()
tuned = dmft.tune(
    average, problem, 0.5, bounds="positive", steps=updates, solver=search, final_replicas=8
)
tuning_time, began = time.perf_counter() - began, time.perf_counter()
grid = np.geomspace(0.03, 1, points)
solutions = [dmft.solve(*problem(value), solver, record=dmft.Record(per_phase=1)) for value in grid]
scores = [average(solution) for solution in solutions]
grid_time = time.perf_counter() - began

best = int(np.argmin([float(score) for score in scores]))
at_tuned = dmft.solve(*problem(tuned.settings), solver, record=dmft.Record(per_phase=1))
excess = at_tuned.estimate(lambda a, b: average(a).value - average(b).value, solutions[best])
print(f"gradient: richness {tuned.settings:.3f} in {tuning_time:.0f} s; {tuned}")
print(f"grid of {points}: richness {grid[best]:.3f} in {grid_time:.0f} s; {scores[best]}")
print(f"on the grid's draws, the gradient's choice is worse by {excess}")

made, (curve, path) = figure(2)
values, reach = bars(scores)
curve.fill_between(grid, values - reach, values + reach, color=BLUE, alpha=0.25, lw=0)
curve.plot(grid, values, ".-", color=BLUE, label="grid, with its 95% band")
curve.errorbar([tuned.settings], *bars([tuned.score]), fmt="o", color=ORANGE, label="tuned")
curve.set(xscale="log", xlabel="richness γ", ylabel="average final loss", title="The objective")
curve.legend()
path.semilogy([*tuned.path, tuned.settings], "o-", color=ORANGE, ms=4, label="dmft.tune")
path.axhline(grid[best], color=BLUE, ls="--", label="best of the grid")
path.set(
    xlabel="gradient step",
    ylabel="richness γ",
    title="The search",
    xticks=range(0, updates + 1, 10),
)
path.legend()
rows = [
    dict(richness=value, average_loss=score.value, stderr=score.stderr)
    for value, score in zip(grid, scores, strict=True)
]
save(options, "best_richness", made, rows)

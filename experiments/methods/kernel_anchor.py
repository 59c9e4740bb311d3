"""Does anchoring the feature kernel beat EWC, LwF and laziness, at equal memory?

At width 128, EWC holds 53,000 numbers and LwF half as many. 180 images and their kernel are 52,000.
Replay of the same images shows what else that memory could buy.
"""

import math

import jax
import matplotlib
import numpy as np

import dmft
from dmft.methods import DER, EWC, KernelAnchor, LwF

from .._common import arguments, figure, save
from .._statistics import report, resampled
from .._tables import draws, sized, table
from ._setting import at_width, counts, small_images, solve

options = arguments(__doc__)
BUFFER = sized(options, 8, 180)
# Each remedy's setting, from its weakest level to its strongest.
LEVELS = {
    "kernel anchor": (0.01, 0.03, 0.1, 0.3, 1, 3),
    "laziness": (1, 0.3, 0.1, 0.03, 0.01, 0),
    "EWC": (0.01, 0.1, 0.3, 1, 3, 30),
    "LwF": (0.1, 0.3, 1, 2, 4, 8),
    "replay": (0.01, 0.03, 0.1, 0.3, 1, 2),
}
METHODS = {
    "kernel anchor": lambda strength: KernelAnchor(strength, BUFFER),
    "EWC": lambda strength: EWC(strength, implicit=True),
    "LwF": LwF,
    "laziness": lambda _: None,
    "replay": lambda strength: DER(BUFFER, alpha=0, beta=strength),
}


def with_validation(task: dmft.Task) -> dmft.Task:
    test, validation = (jax.tree.map(lambda x, k=k: x[k::2], task.test) for k in (0, 1))
    head = dict(classes=task.classes, outputs=task.outputs)
    return dmft.Task(task.x, labels=task.labels, test=test, validation=validation, **head)


def point(tasks: str, width: float, remedy: str, draw: int, level: int) -> dict:
    data, sizes = small_images(options.quick), counts(options, 100, 100) | dict(seed=draw)
    if tasks == "permuted":
        pair = dmft.data.permuted(data, **sizes)
    else:
        pair = dmft.data.split(data, num_tasks=2, scenario="task", **sizes)
    setting = LEVELS[remedy][level]
    training = dmft.GradientDescent(
        learning_rate=2.0,
        steps=sized(options, 5, 300),
        batch_size=32,
        loss="cross_entropy",
        method=METHODS[remedy](setting),
        seed=draw,
    )
    network = dmft.MLP(richness=setting if remedy == "laziness" else 1.0)
    solver = at_width(options, width, 1024)
    solution = solve(network, [*map(with_validation, pair)], training, solver, draw=draw)
    old, new = solution.test_accuracy[-1]
    return dict(old=old, new=new, validation=solution.validation_accuracy[-1].mean())


found = table(
    options,
    "kernel_anchor",
    point,
    tasks=sized(options, ("permuted",), ("permuted", "split")),
    width=sized(options, (math.inf,), (128, math.inf)),
    remedy=[*LEVELS],
    draw=draws(options, 5),
    level=range(6),
)
made, panels = figure(2, rows=2)
mean = 100 * found.mean("draw", skipna=False)
error = 100 * found.std("draw", ddof=1) / found.sizes["draw"] ** 0.5
for axes, (row, column) in zip(panels.flat, np.ndindex(found.validation.shape[:2]), strict=False):
    own, bars = (part.isel(tasks=row, width=column) for part in (mean, error))
    for remedy, color in zip(own.remedy.values, matplotlib.color_sequences["tab10"], strict=False):
        line, bar = own.sel(remedy=remedy), bars.sel(remedy=remedy)
        axes.errorbar(
            line.old, line.new, bar.new, bar.old, "o-", ms=3, lw=1, color=color, label=remedy
        )
    axes.set(  # the settings that overshoot lie outside these limits
        title=f"{own.tasks.item()}, width {own.width.item():g}".replace("inf", "∞"),
        xlabel="old task's test accuracy (%, ± standard error)",
        ylabel="new task's test accuracy (%)",
        xlim=(own.old.sel(remedy="laziness").min() - 2, own.old.max() + 2),
        ylim=(own.new.sel(remedy="laziness").min() - 2, own.new.max() + 2),
    )
made.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5)

chosen = mean.validation.argmax("level")
print("The levels that validation chose:", chosen.to_series().unstack(), sep="\n")
tuned = resampled(50 * (found.old + found.new).isel(level=chosen, drop=True))
report("Mean test accuracy, once tuned", tuned)
report("The kernel anchor's lead", tuned.sel(remedy="kernel anchor", drop=True) - tuned)
save(options, "kernel_anchor", made)

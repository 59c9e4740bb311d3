"""Does the stability gap survive at infinite width? Rotated MNIST, with full replay."""

import math

import dmft

from .._common import arguments, figure, save
from .._statistics import curves, report, resampled
from .._tables import draws, sized, table
from ._setting import at_width, columns, counts, curve, small_images, solve

options = arguments(__doc__)
STEPS, DENSE = sized(options, (5, 2), (400, 40))


def point(width: float, draw: int) -> dict:
    sizes = counts(options, 300, 100)
    tasks = dmft.data.rotated(small_images(options.quick), angle=80, seed=draw, **sizes)
    training = dmft.GradientDescent(
        learning_rate=0.03,
        momentum=0.9,
        steps=STEPS,
        batch_size=64,
        loss="cross_entropy",
        phases=[0, {0: 0.5, 1: 0.5}],
        seed=draw,
    )
    problem = dmft.StandardMLP(width=64), tasks, training, at_width(options, width, 4096)
    record = dmft.Record(per_phase=10, after_switch=DENSE, probe=1)
    solution = solve(*problem, record=record, draw=draw)
    gap = 100 * float(dmft.analysis.stability_gap(solution, "test_accuracy"))
    since = slice(solution.phase_ends[0], None)
    steps, accuracy = solution.steps[since] - STEPS, 100 * solution.test_accuracy[since, 0]
    return dict(gap=gap) | columns("accuracy", steps.tolist(), accuracy)


widths = sized(options, (math.inf,), (64, 256, 1024, math.inf))
found = table(options, "stability_gap", point, width=widths, draw=draws(options, 8))
made, axes = figure(1)
accuracy = curve(found, "accuracy", "step")
change = (accuracy - accuracy.isel(step=0, drop=True)).rename("change")
curves(
    axes,
    change,
    "The old task after the switch",
    "step",
    dict(change="change in test accuracy (points)"),
)
axes.set_xscale("symlog", linthresh=1, linscale=0.3)
axes.set(xlim=(0, STEPS), xlabel="steps since the switch (bands: 95%)")
report("The stability gap, in points", resampled(found.gap))
report("The change by the end of the phase", resampled(change.isel(step=-1, drop=True)))
save(options, "stability_gap", made)

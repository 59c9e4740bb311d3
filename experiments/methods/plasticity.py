"""Does the loss of plasticity survive at infinite width? 100 permuted tasks, under Adam."""

import math

import optax

import dmft

from .._common import arguments, figure, save
from .._statistics import curves, report, resampled
from .._tables import draws, sized, table
from ._setting import at_width, columns, counts, curve, small_images, solve

options = arguments(__doc__)
TASKS, GROUP = sized(options, (4, 2), (100, 10))
ADAM, SAMPLES = optax.adam(0.01), 512
LABELS = dict(
    accuracy="test accuracy on the new task (%)",
    dead="dead units in the last layer (%)",
    rank="effective rank of the last layer",
)


def point(width: float, draw: int) -> dict:
    sizes = counts(options, 100, 30)
    tasks = dmft.data.permuted(small_images(options.quick), num_tasks=TASKS, seed=draw, **sizes)
    training = dmft.GradientDescent(
        optimizer=ADAM, steps=sized(options, 5, 100), batch_size=16, loss="cross_entropy", seed=draw
    )
    problem = (
        dmft.StandardMLP(width=32, depth=2),
        tasks,
        training,
        at_width(options, width, SAMPLES),
    )
    record = dmft.Record(per_phase=1, current_task=True, probe=200, plasticity=True)
    solution, row = solve(*problem, record=record, draw=draw), {}
    values = 100 * solution.test_accuracy, 100 * solution.dead_units, solution.effective_rank
    for name, each in zip(LABELS, values, strict=True):
        row |= columns(
            name, range(GROUP, TASKS + 1, GROUP), each[1:, -1].reshape(-1, GROUP).mean(1)
        )
    return row


widths = sized(options, (16,), (32, 128, math.inf))
found = table(options, "plasticity", point, width=widths, draw=draws(options, 4))
made, panels = figure(3)
samples = at_width(options, math.inf, SAMPLES).samples
for axes, name in zip(panels, LABELS, strict=True):
    values = curve(found, name, "task")
    curves(axes, values, f"Means of {GROUP} tasks; ∞ is {samples:,} samples", "task", LABELS)
    axes.set_xscale("linear")
    ends = resampled(values).isel(task=[0, -1])
    report(LABELS[name], ends)
    report("The last less the first", ends.diff("task"))
save(options, "plasticity", made)

"""Richness drives both feature movement and forgetting. Does the movement itself cause it?

One control slows the hidden layer at a fixed richness. Both stop every task at one training loss,
so that how well a task was learned cannot be the cause.
"""

from .._common import arguments, figure, save
from .._statistics import curves, report, resampled
from ._setting import READOUTS, descent, draws, measure, mlp, sized, table

options = arguments(__doc__)
LOSS, STEPS = sized(options, (6.0, 20), (0.1, 2000))


def matched(draw: int, readout: str, richness: float, hidden_rate: float, rate: float) -> dict:
    training = descent(
        options, learning_rate=rate, steps=STEPS, stop_loss=LOSS, layer_rates=[hidden_rate, 1.0]
    )
    return measure(options, mlp(richness, readout), draw, training)


def by_richness(draw: int, readout: str, richness: float) -> dict:
    # A lazy network needs far longer to reach the loss, and is stable at a far larger rate.
    return matched(draw, readout, richness, 1.0, min(4.0, 0.25 / richness))


def by_hidden_rate(draw: int, readout: str, hidden_rate: float) -> dict:
    return matched(draw, readout, 1.0, hidden_rate, min(4.0, 0.25 / hidden_rate**0.5))


grid = dict(draw=draws(options, 10), readout=READOUTS)
controls = dict(
    richness=table(
        options, "objection_2_richness", by_richness, **grid, richness=(0.001, 0.1, 0.3, 1.0)
    ),
    hidden_rate=table(
        options, "objection_2_hidden", by_hidden_rate, **grid, hidden_rate=(0.0001, 0.01, 0.1, 1.0)
    ),
)

made, panels = figure(2, rows=2)
titles = f"Stopped at loss {LOSS}, by readout", "The same at γ = 1, hidden layer slowed"
for row, title, (along, found) in zip(panels, titles, controls.items(), strict=True):
    for axes, metric in zip(row, ("feature_evolution", "forgetting"), strict=True):
        curves(axes, found[metric], title, along)
    print(f"The highest loss at which tasks ended: {float(found.learning.max()):.3g}")
    forgetting = resampled(found.forgetting)
    report(f"Forgetting by {along}", forgetting)
    report("The last over the first", forgetting.isel({along: -1}) / forgetting.isel({along: 0}))
save(options, "objection_2", made)

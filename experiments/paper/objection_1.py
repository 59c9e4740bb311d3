"""A sweep of richness is also one of the raw learning rate. Do the transition and γ* survive a
rate that is retuned at each richness, and gradient flow, which has no step size?"""

import numpy as np

import dmft

from .._common import arguments, figure, save
from .._statistics import best, curves, onset, report, resampled
from ._setting import READOUTS, descent, draws, limit, measure, mlp, permuted, sized, table

options, RATES = arguments(__doc__), (0.0625, 0.25, 1.0, 4.0, 16.0)


def retuned(network: dmft.MLP, draw: int) -> float:
    """The rate with the least validation loss on the first task, among those that are stable."""
    first = permuted(options.quick, draw, validation=20)[0]
    solver, ends = dmft.Causal(samples=limit(options).samples, replicas=1), dmft.Record(per_phase=1)
    losses = [
        dmft.solve(
            network, first, descent(options, learning_rate=rate), solver, record=ends, throw=False
        ).validation_loss[-1, 0]
        for rate in RATES
    ]
    return RATES[np.nanargmin(losses)]


def point(protocol: str, draw: int, readout: str, richness: float) -> dict:
    network = mlp(richness, readout)
    rate = retuned(network, draw) if protocol == "retuned rate" else 0.25
    flow = dmft.GradientFlow(duration=sized(options, 5, 250))
    training = flow if protocol == "gradient flow" else descent(options, learning_rate=rate)
    return measure(options, network, draw, training) | dict(rate=rate)


grid = dict(protocol=("retuned rate", "gradient flow", "fixed rate"), draw=draws(options))
grid |= dict(readout=READOUTS, richness=(0.01, 0.03, 0.1, 0.3, 1.0))
found = table(options, "objection_1", point, **grid)

made, panels = figure(3, rows=2)
for row, readout in zip(panels, READOUTS, strict=True):
    for axes, metric in zip(row, ("feature_evolution", "forgetting", "average"), strict=True):
        curves(axes, found[metric].sel(readout=readout), f"{readout} readout")
print(found.rate.sel(protocol="retuned rate").median("draw").to_pandas())
forgetting = resampled(found.forgetting)
report(
    "Forgetting, richest over laziest", forgetting.isel(richness=-1) / forgetting.isel(richness=0)
)
report("Onset of forgetting", onset(forgetting))
average = resampled(found.average)
report("γ*", best(average))
report("Average loss less the laziest network's", average - average.isel(richness=0, drop=True))
save(options, "objection_1", made)

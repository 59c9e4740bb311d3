"""Do more similar tasks move the transition, and γ*, to a larger richness?"""

from .._common import arguments, figure, save
from .._statistics import best, curves, onset, report, resampled
from ._setting import READOUTS, RICHNESS, draws, measure, mlp, table

options = arguments(__doc__)


def point(draw: int, similarity: float, readout: str, richness: float) -> dict:
    return measure(options, mlp(richness, readout), draw, similarity=similarity)


grid = dict(similarity=(0.0, 0.75, 0.95), readout=READOUTS, richness=RICHNESS[1:])
found = table(options, "claim_4", point, draw=draws(options), **grid)

made, panels = figure(3, rows=2)
for row, readout in zip(panels, READOUTS, strict=True):
    for axes, metric in zip(row, ("feature_evolution", "forgetting", "average"), strict=True):
        curves(axes, found[metric].sel(readout=readout), f"{readout} readout")
for name, values in (
    ("Onset of feature evolution", onset(resampled(found.feature_evolution))),
    ("Onset of forgetting", onset(resampled(found.forgetting))),
    ("γ*", best(resampled(found.average))),
):
    report(name, values)
    report(
        f"{name}, most over least similar", values.isel(similarity=-1) / values.isel(similarity=0)
    )
save(options, "claim_4", made)

"""Does longer training raise feature evolution and forgetting?"""

from .._common import arguments, figure, save
from .._statistics import curves, report, resampled
from ._setting import READOUTS, descent, draws, measure, mlp, sized, table

options = arguments(__doc__)


def point(steps: int, draw: int, readout: str, richness: float) -> dict:
    return measure(options, mlp(richness, readout), draw, descent(options, steps=steps))


grid = dict(steps=sized(options, (10, 20), (250, 1000, 4000)), draw=draws(options, 8))
found = table(options, "claim_7", point, **grid, readout=READOUTS, richness=(0.01, 0.1, 1.0))

made, panels = figure(2, rows=2)
for column, metric in zip(panels.T, ("feature_evolution", "forgetting"), strict=True):
    for axes, readout in zip(column, READOUTS, strict=True):
        curves(axes, found[metric].sel(readout=readout), f"{readout} readout", "steps")
shortest, longest = (found.map(resampled).isel(steps=end) for end in (0, -1))
report("Feature evolution, longest over shortest", (longest / shortest).feature_evolution)
report("Forgetting, longest less shortest", (longest - shortest).forgetting)
panels[0, 0].set_yscale("log")
panels[1, 0].set_yscale("log")
save(options, "claim_7", made)

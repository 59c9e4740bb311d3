"""Is γ* the same with 1, 2 and 3 hidden layers, at infinite width?"""

import dmft

from .._common import arguments, figure, save
from .._statistics import curves, transfer
from ._setting import READOUTS, draws, measure, mlp, sized, table

options = arguments(__doc__)


def point(depth: int, draw: int, readout: str, richness: float) -> dict:
    solver = dmft.Causal(samples=sized(options, 256, 1024, 4096), replicas=1)
    return measure(options, mlp(richness, readout, depth=depth), draw, solver=solver)


grid = dict(depth=sized(options, (1, 2), (1, 2, 3)), draw=draws(options, 4), readout=READOUTS)
found = table(options, "depth", point, **grid, richness=(0.03, 0.1, 0.3, 1.0)).average

made, panels = figure(2)
for axes, readout in zip(panels, READOUTS, strict=True):
    curves(axes, found.sel(readout=readout), f"{readout} readout")
    axes.set(ylim=(0, 3))  # a network whose ReLUs have died is far above
transfer("Infinite width", found, "depth")
save(options, "depth", made)

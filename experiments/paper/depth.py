"""Is γ* the same with 1, 2 and 3 hidden layers, at a rate at which the ReLUs stay alive?"""

import dmft

from .._common import arguments, figure, save
from .._statistics import curves, transfer
from ._setting import READOUTS, descent, draws, measure, mlp, sized, table

options = arguments(__doc__)


def point(depth: int, draw: int, readout: str, richness: float) -> dict:
    """The paper's time of training, in steps a quarter as long."""
    samples = sized(options, 256, 256, 4096)
    solver = dmft.Causal(samples=samples, replicas=1, rank=samples)
    training = descent(options, learning_rate=0.0625, steps=sized(options, 20, 4000))
    return measure(options, mlp(richness, readout, depth=depth), draw, training, solver)


grid = dict(draw=draws(options, 12), depth=sized(options, (1, 2), (1, 2, 3)), readout=READOUTS)
found = table(options, "depth", point, **grid, richness=(0.03, 0.1, 0.2, 0.4, 1.0)).average

made, panels = figure(2)
for axes, readout in zip(panels, READOUTS, strict=True):
    curves(axes, found.sel(readout=readout), f"{readout} readout")
transfer("MLP", found, "depth")
save(options, "depth", made)

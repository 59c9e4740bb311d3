"""In a linear network, has forgetting no term of first order in the richness?"""

import numpy as np

import dmft
from dmft.analysis import forgetting

from .._common import arguments, figure, save
from .._statistics import curves, report, resampled
from ._setting import READOUTS, descent, draws, mlp, permuted, table

options = arguments(__doc__)


def point(draw: int, readout: str, richness: float) -> dict:
    def at(richness: float) -> float:
        network, tasks = mlp(richness, readout, activation="linear"), permuted(options.quick, draw)
        ends = dmft.Record(per_phase=1)
        return float(
            forgetting(dmft.solve(network, tasks, descent(options), dmft.Exact(), record=ends))
        )

    return dict(change=abs(at(richness) - at(0.0)))


grid = dict(draw=draws(options, 8), readout=READOUTS, richness=(0.001, 0.002, 0.004, 0.008))
found = table(options, "claim_9", point, **grid).change

made, axes = figure(1)
curves(
    axes, found, "Linear network, by readout", labels=dict(change="|forgetting less the lazy one|")
)
richness, first = found["richness"].values, float(found.mean(["draw", "readout"])[0])
for power, style in ((1, ":"), (2, "--")):
    axes.plot(
        richness, first * (richness / richness[0]) ** power, "k" + style, label=f"slope {power}"
    )
axes.set(yscale="log")
axes.set_xticks(richness, [f"{value:g}" for value in richness])
axes.minorticks_off()
axes.legend()
values = resampled(found)
rise = abs(values.isel(richness=-1) / values.isel(richness=0))
slope = np.log(rise) / np.log(richness[-1] / richness[0])
report("The power of the richness", slope)
save(options, "claim_9", made)

"""The paper has no error bars, and reads γ* off by eye. How well is it determined?"""

import numpy as np

from .._common import GREY, arguments, figure, save
from .._statistics import best, curves, report, resampled
from ._setting import READOUTS, richness_sweep

options = arguments(__doc__)
found = richness_sweep(options)

made, (*panels, spread) = figure(3)
within = found.average.sel(richness=slice(1))  # the paper's range
each = best(within)
for number, (axes, readout) in enumerate(zip(panels, READOUTS, strict=True)):
    values = found.average.sel(readout=readout)
    axes.plot(values["richness"], values.T, color=GREY, lw=0.5)
    curves(axes, values, f"{readout} readout: draws, and their mean")
    own = each.sel(readout=readout).values
    spread.plot(own, number + np.linspace(-0.2, 0.2, len(own)), "o", ms=4)
    print(f"{readout} readout: a single draw's γ* runs from {own.min():.2g} to {own.max():.2g}")
spread.set(
    xscale="log", xlabel="γ*", yticks=[0, 1], yticklabels=READOUTS, title="Each draw's γ*, up to 1"
)
report("γ* of the mean curve", best(resampled(within)))
means = resampled(found.average)
if not options.quick:
    report("Average loss less that at richness 0.2", means - means.sel(richness=0.2, drop=True))
seeds, both = (found.average_stderr**2).mean("draw") ** 0.5, found.average.std("draw", ddof=1)
print(
    f"\nThe average loss scatters by {float(seeds.median()):.2g} over seeds (the median), ", end=""
)
print(f"and by {float(both.median()):.2g} over draws of the data.")
save(options, "objection_3", made)

"""Is the average loss least at a middle richness γ*, the same at every width and in the limit?"""

import numpy as np
import xarray

import dmft

from .._common import arguments, figure, save
from .._statistics import RESNET_LABELS, curves, report, resampled, transfer
from ._resnets import resnet_sweep, with_limit
from ._setting import READOUTS, RICHNESS, draws, measure, mlp, richness_sweep, sized, table

options = arguments(__doc__)


def dense(width: int, draw: int, readout: str, richness: float) -> dict:
    solver = dmft.FiniteWidth(width=width, replicas=1)
    return measure(options, mlp(richness, readout), draw, solver=solver)


grid = dict(draw=draws(options), readout=READOUTS, richness=sized(options, RICHNESS, RICHNESS[1:]))
finite = table(options, "claim_3_mlp", dense, width=(64, 256, 1024, 4096), **grid).average
limits = richness_sweep(options).average.expand_dims(width=[np.inf])
mlps = xarray.concat([finite, limits], "width", join="inner")
resnets = with_limit(resnet_sweep(options)).average

made, (*panels, last) = figure(3)
for axes, readout in zip(panels, READOUTS, strict=True):
    curves(axes, mlps.sel(readout=readout), f"One layer, {readout} readout")
curves(last, resnets, "ResNet", labels=RESNET_LABELS)
transfer("One layer", mlps, "width")
transfer("ResNet", resnets, "width")
means = resampled(resnets)
report("ResNet: error less that of the laziest", means - means.isel(richness=0, drop=True))
save(options, "claim_3", made)

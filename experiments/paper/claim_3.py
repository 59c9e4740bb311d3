"""Is the average loss least at a middle richness γ*, the same at every width and in the limit?"""

import numpy as np
import xarray

import dmft

from .._common import arguments, figure, save
from .._statistics import RESNET_LABELS, curves, transfer
from ._setting import (
    READOUTS,
    RICHNESS,
    draws,
    measure,
    mlp,
    resnet,
    resnet_richness,
    richness_sweep,
    sized,
    table,
)

options = arguments(__doc__)


def dense(width: int, draw: int, readout: str, richness: float) -> dict:
    solver = dmft.FiniteWidth(width=width, replicas=1)
    return measure(options, mlp(richness, readout), draw, solver=solver)


def convolutional(width: int, draw: int, richness: float) -> dict:
    return resnet(options, draw, network=dict(richness=richness), solver=dict(width=width))


grid = dict(draw=draws(options), readout=READOUTS, richness=sized(options, RICHNESS, RICHNESS[1:]))
finite = table(options, "claim_3_mlp", dense, width=(64, 256, 1024, 4096), **grid).average
limits = richness_sweep(options).average.expand_dims(width=[np.inf])
mlps = xarray.concat([finite, limits], "width", join="inner")
widths = sized(options, (4, 8), (8, 16, 32), (64, 256, 1024))
grid = dict(width=widths, draw=draws(options, 4), richness=resnet_richness(options))
resnets = table(options, "claim_3_resnet", convolutional, **grid).average

made, (*panels, last) = figure(3)
for axes, readout in zip(panels, READOUTS, strict=True):
    curves(axes, mlps.sel(readout=readout), f"One layer, {readout} readout")
curves(last, resnets, "ResNet", labels=RESNET_LABELS)
transfer("One layer", mlps, "width")
transfer("ResNet", resnets, "width")
save(options, "claim_3", made)

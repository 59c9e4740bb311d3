"""Does width lower forgetting under the neural-tangent parameterisation, and not under μP?"""

import numpy as np
import xarray

import dmft

from .._common import arguments, figure, save
from .._statistics import RESNET_LABELS, curves, report, resampled
from ._resnets import BASE_WIDTH, resnet, resnet_draws, resnet_sweep, resnet_widths, with_limit
from ._setting import READOUTS, draws, measure, mlp, table

options, KINDS = arguments(__doc__), ("neural-tangent", "μP")


def richness(parameterization: str, width: int) -> float:
    """Beside the base width, this makes μP the neural-tangent parameterisation."""
    return 1.0 if parameterization == "μP" else (BASE_WIDTH / width) ** 0.5


def dense(draw: int, readout: str, parameterization: str, width: int) -> dict:
    solver = dmft.FiniteWidth(width=width, base_width=BASE_WIDTH, replicas=1)
    return measure(options, mlp(richness(parameterization, width), readout), draw, solver=solver)


def neural_tangent(width: int, draw: int) -> dict:
    return resnet(options, draw, width, richness=richness(KINDS[0], width))


grid = dict(readout=READOUTS, parameterization=KINDS, width=(64, 256, 1024, 4096))
mlps = table(options, "claim_1_mlp", dense, draw=draws(options), **grid).forgetting
grid = dict(width=resnet_widths(options), draw=resnet_draws(options))
tangent, sweep = table(options, "claim_1_resnet", neural_tangent, **grid), resnet_sweep(options)
# At infinite width the neural-tangent parameterisation is lazy.
lazy = with_limit(sweep).sel(width=[np.inf]).isel(richness=0, drop=True)
both = xarray.concat([tangent, lazy], "width"), with_limit(sweep).sel(richness=1, drop=True)
resnets = xarray.concat(both, xarray.DataArray([*KINDS], dims="parameterization")).forgetting

made, (*panels, last) = figure(3)
for axes, readout in zip(panels, READOUTS, strict=True):
    curves(axes, mlps.sel(readout=readout), f"One layer, {readout} readout", "width")
curves(last, resnets.isel(width=slice(-1)), "ResNet", "width", RESNET_LABELS)
mlps, resnets = resampled(mlps), resampled(resnets)
report("One layer: forgetting, widest over narrowest", mlps.isel(width=-1) / mlps.isel(width=0))
report("ResNet: forgetting", resnets)
for first in (0, 1):
    ratios = resnets.isel(width=slice(first + 1, None)) / resnets.isel(width=first, drop=True)
    report(f"ResNet: forgetting over that at width {resnets.width[first]:g}", ratios)
save(options, "claim_1", made)

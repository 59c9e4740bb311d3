"""Does `Causal` find the small ResNet's limit where extrapolating real networks puts it?"""

import warnings

import numpy as np
import xarray

import dmft

from .._common import arguments, figure, save
from .._statistics import RESNET_LABELS, curves, report, resampled
from .._tables import sized, table
from ._resnets import BASE_WIDTH, on_mnist, resnet_draws, resnet_sweep, with_limit

options = arguments(__doc__)
if options.size == "full":
    raise SystemExit("This checks the small setting: use `--size quick` or `--size standard`.")


def solved(draw: int, richness: float) -> dict:
    solver = dmft.Causal(samples=sized(options, 8, 64), replicas=4, extrapolate=True)
    with warnings.catch_warnings():
        # So few channels do scatter widely. What that costs is what this comparison measures.
        warnings.filterwarnings("ignore", "The replicas differ")
        return on_mnist(options, draw, solver, richness=richness / BASE_WIDTH**0.5)


grid = dict(draw=resnet_draws(options), richness=(0.125, 1.0, 4.0))
causal = table(options, "resnet_limit", solved, **grid)
real = with_limit(resnet_sweep(options)).sel(width=np.inf, richness=causal.richness, drop=True)
ways = xarray.DataArray(["Causal", "real networks, extrapolated"], dims="way", name="way")
both = xarray.concat([causal, real], ways)

made, panels = figure(2)
for axes, name in zip(panels, ("forgetting", "average"), strict=True):
    curves(axes, both[name], "The small ResNet's limit", labels=RESNET_LABELS)
    means = resampled(both[name])
    report(name, means)
    report(f"{name}: Causal less real networks", resampled(causal[name] - real[name]))
    report(f"{name}: less that of the laziest", means - means.isel(richness=0, drop=True))
save(options, "resnet_limit", made)

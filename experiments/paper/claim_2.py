"""Are feature evolution and forgetting flat at small richness, and do they then rise together?"""

from .._common import arguments, figure, save
from .._statistics import RESNET_LABELS, curves, onset, report, resampled
from ._resnets import resnet_sweep, with_limit
from ._setting import richness_sweep

options = arguments(__doc__)
limits = richness_sweep(options).sel(richness=slice(1))
resnets = with_limit(resnet_sweep(options)).sel(richness=slice(4))  # past that, some diverge

made, panels = figure(2, rows=2)
for column, metric in zip(panels.T, ("feature_evolution", "forgetting"), strict=True):
    curves(column[0], limits[metric], "Infinite width, by readout")
    curves(column[1], resnets[metric], "ResNet", labels=RESNET_LABELS)
for name, found in (("Infinite width", limits), ("ResNet", resnets)):
    features, forgetting = resampled(found.feature_evolution), resampled(found.forgetting)
    report(f"{name}: onset of feature evolution", onset(features))
    report(f"{name}: onset of forgetting", onset(forgetting))
    report(f"{name}: the first onset over the second", onset(features) / onset(forgetting))
    flat = forgetting.isel(richness=1) / forgetting.isel(richness=0)
    report(f"{name}: forgetting, second laziest over laziest", flat)
    rise = forgetting.isel(richness=-1) / forgetting.isel(richness=0)
    report(f"{name}: forgetting, richest over laziest", rise)
save(options, "claim_2", made)

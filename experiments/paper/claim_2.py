"""Are feature evolution and forgetting flat at small richness, and do they then rise together?"""

from .._common import arguments, figure, save
from .._statistics import RESNET_LABELS, curves, onset, report, resampled
from ._setting import draws, resnet, richness_sweep, sized, table

options, RICHNESS = arguments(__doc__), (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)


def convolutional(draw: int, richness: float) -> dict:
    # Kernels grow as the square of the examples, so there are fewer, seen more often.
    return resnet(
        options,
        draw,
        data=dict(per_class=sized(options, 4, 50, 200)),
        network=dict(richness=richness),
        training=dict(epochs=sized(options, 1, 20, 125)),
        record=dict(kernels=True),
    )


limits = richness_sweep(options).sel(richness=slice(1))
grid = dict(draw=draws(options, 4), richness=sized(options, (0.1, 1.0), RICHNESS))
resnets = table(options, "claim_2_resnet", convolutional, **grid)

made, panels = figure(2, rows=2)
for column, metric in zip(panels.T, ("feature_evolution", "forgetting"), strict=True):
    curves(column[0], limits[metric], "Infinite width, by readout")
    curves(column[1], resnets[metric], "ResNet", labels=RESNET_LABELS)
for name, found in (("Infinite width", limits), ("ResNet", resnets)):
    features, forgetting = resampled(found.feature_evolution), resampled(found.forgetting)
    report(f"{name}: onset of feature evolution", onset(features))
    report(f"{name}: onset of forgetting", onset(forgetting))
    rise = forgetting.isel(richness=-1) / forgetting.isel(richness=0)
    report(f"{name}: forgetting, richest over laziest", rise)
save(options, "claim_2", made)

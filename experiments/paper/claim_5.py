"""With residual branches scaled by 1/√depth, is γ* the same at every depth?"""

from .._common import arguments, figure, save
from .._statistics import RESNET_LABELS, curves, transfer
from ._setting import draws, resnet, resnet_richness, sized, table

options = arguments(__doc__)


def point(depth: int, draw: int, richness: float) -> dict:
    return resnet(options, draw, network=dict(depth=depth, richness=richness, scale_branches=True))


depths = sized(options, (3, 6), (3, 6, 12), (6, 12, 24, 48))
grid = dict(depth=depths, draw=draws(options, 4), richness=resnet_richness(options))
found = table(options, "claim_5", point, **grid)

made, panels = figure(2)
for axes, metric in zip(panels, ("average", "forgetting"), strict=True):
    curves(axes, found[metric], "ResNet with scaled branches", labels=RESNET_LABELS)
transfer("ResNet", found.average, "depth")
save(options, "claim_5", made)

"""With residual branches scaled by 1/√depth, is γ* the same at every depth?"""

from .._common import arguments, figure, save
from .._statistics import RESNET_LABELS, curves, transfer
from ._resnets import resnet, resnet_draws, with_limit
from ._setting import RICHNESS, sized, table

options = arguments(__doc__)


def point(width: int, depth: int, draw: int, richness: float) -> dict:
    return resnet(options, draw, width, depth=depth, richness=richness, scale_branches=True)


grid = dict(
    width=sized(options, (4,), (32, 96), (64, 256)),
    depth=sized(options, (3, 6), (3, 6, 12), (6, 12, 24, 48)),
    draw=resnet_draws(options)[: sized(options, 2, 8, 32)],
    richness=sized(options, (0.1, 1.0), (1.0, 2.0, 4.0, 8.0, 16.0), RICHNESS),
)
found = with_limit(table(options, "claim_5", point, **grid)).average

made, panels = figure(found.sizes["width"])
for axes, (width, errors) in zip(panels, found.groupby("width"), strict=True):
    title = f"Scaled branches, width {width:g}".replace("inf", "∞")
    curves(axes, errors.squeeze("width", drop=True), title, labels=RESNET_LABELS)
transfer("ResNet", found, "depth")
save(options, "claim_5", made)

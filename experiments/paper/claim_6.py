"""With many classes in each task, does forgetting fall again at a large richness?

The paper needs up to 40 classes in a task for it, so for a real test name a folder of TinyImagenet
in resnet.toml, and run the full size.
"""

from .._common import arguments, figure, save
from ._setting import RESNET_RICHNESS, draws, resnet, sized, table
from ._statistics import RESNET_LABELS, curves, report, resampled

options = arguments(__doc__)


def point(tasks: int, draw: int, richness: float) -> dict:
    """The classes are shared out, so fewer tasks have more of them."""
    return resnet(options, draw, data=dict(num_tasks=tasks), network=dict(richness=richness))


grid = dict(tasks=sized(options, (2,), (2,), (5, 20, 100)), draw=draws(options, 4))
found = table(options, "claim_6", point, **grid, richness=RESNET_RICHNESS)

made, panels = figure(2)
for axes, metric in zip(panels, ("forgetting", "average"), strict=True):
    curves(axes, found[metric], "ResNet, with the classes shared among", labels=RESNET_LABELS)
forgetting = resampled(found.forgetting)
report(
    "Forgetting at the largest richness, less that at the one before",
    forgetting.diff("richness").isel(richness=-1),
)
save(options, "claim_6", made)

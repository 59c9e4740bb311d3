"""With many classes in each task, does forgetting fall again at a large richness?

The paper needs up to 40 classes in a task for it, so the full size reads TinyImagenet, from a
folder tiny-imagenet-200 beside this file.
"""

from .._common import arguments, figure, save
from .._statistics import RESNET_LABELS, curves, report, resampled
from ._resnets import on_cifar
from ._setting import RICHNESS, draws, sized, table

options = arguments(__doc__)


def point(tasks: int, draw: int, richness: float) -> dict:
    """The classes are shared out, so fewer tasks have more of them."""
    data, training = dict(num_tasks=tasks), {}
    if options.size == "full":
        data, training = data | dict(folder="tiny-imagenet-200"), dict(learning_rate=15, epochs=10)
    return on_cifar(options, draw, data=data, training=training, network=dict(richness=richness))


grid = dict(tasks=sized(options, (2,), (2,), (5, 20, 100)), draw=draws(options, 4))
grid["richness"] = sized(options, (0.01, 0.1), (0.01, 0.1, 1.0, 3.0, 10.0), RICHNESS)
found = table(options, "claim_6", point, **grid)

made, panels = figure(2)
for axes, metric in zip(panels, ("forgetting", "average"), strict=True):
    curves(axes, found[metric], "ResNet, by the number of tasks", labels=RESNET_LABELS)
forgetting = resampled(found.forgetting)
report(
    "Forgetting at the largest richness, less that at the one before",
    forgetting.diff("richness").isel(richness=-1),
)
save(options, "claim_6", made)

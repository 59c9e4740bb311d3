"""Does laziness still protect against forgetting under Adam? The paper's setting, in the limit."""

import optax

import dmft
from dmft.analysis import feature_evolution, forgetting, learning

from .._common import arguments, figure, images, save
from .._statistics import curves, report, resampled
from .._tables import draws, sized, table
from ._setting import solve

options = arguments(__doc__)
ADAM, STOPPED = dmft.MuP(optax.adam(0.03)), "stopped at loss 0.1"


def point(training: str, draw: int, richness: float) -> dict:
    # Adam depends on the pixels themselves, and not only on their Gram matrix.
    sizes = dict(per_class=3, test_per_class=1)
    tasks = dmft.data.permuted(images(options.quick), target="label", seed=draw, **sizes)
    descent = dmft.GradientDescent(
        optimizer=ADAM, steps=sized(options, 10, 1000), stop_loss=0.1 * (training == STOPPED)
    )
    solver = dmft.Causal(samples=sized(options, 64, 512, 4096), replicas=1)
    record = dmft.Record(per_phase=1, kernels=True)
    solution = solve(dmft.MLP(richness=richness), tasks, descent, solver, record=record, draw=draw)
    return {m.__name__: float(m(solution)) for m in (learning, forgetting, feature_evolution)}


found = table(
    options,
    "adam_richness",
    point,
    training=("for 1,000 steps", STOPPED),
    draw=draws(options, 8),
    richness=(0.001, 0.01, 0.03, 0.1, 0.3, 1.0),
)
made, panels = figure(2)
for axes, metric in zip(panels, ("feature_evolution", "forgetting"), strict=True):
    curves(axes, found[metric], "Under Adam, with each task trained")
report("The loss on a task just learned", resampled(found.learning))
rise = resampled(found.forgetting)
report("Forgetting", rise)
report("Over that of the laziest", rise / rise.isel(richness=0, drop=True))
save(options, "adam_richness", made)

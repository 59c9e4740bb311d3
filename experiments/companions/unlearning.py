"""When does a network lose the feature that it has found? The equations, and real SGD."""

import itertools

import numpy as np

import dmft
from dmft.theories import unlearning

from .._common import BLUE, ORANGE, arguments, figure, save

options = arguments(__doc__)
size = dict(width=20, dimension=20, batch_size=200) if options.quick else {}
made, ((portrait, sgd), (powers, phases)) = figure(2, rows=2)

quadratic, times = ((1, 0.5), (1, -0.5)), np.geomspace(0.05, 30, 200)
dmft.plots.phase_portrait(*quadratic, title="c = (1, ½) and c* = (1, −½)", axes=portrait)
real = unlearning.simulate(*quadratic, 1, [0.1, 0.3, 1, 2, 4, 8, 16, 30], replicas=3, **size)
dmft.plots.beside(
    unlearning.trajectory(*quadratic, 1, times), real, "alignment", title="Real SGD", axes=sgd
)
sgd.set(xscale="log")

for teacher, shade in (((1, -0.5), BLUE), ((1, 0), ORANGE)):
    path = unlearning.trajectory((1, 0.5), teacher, 2, np.geomspace(0.1, 1e5, 200))
    law = unlearning.asymptote((1, 0.5), teacher)
    label = f"c* = {teacher}: {law.exponent:.3f}, fitted {path.exponent():.3f}"
    powers.loglog(path.times, path.scale, color=shade, label=label)
    powers.loglog(path.times[60:], law.prefactor * path.times[60:] ** law.exponent, "k--", lw=0.8)
powers.set(xlabel="time", ylabel="scale a", title="The predicted power (dashes)")
powers.legend(fontsize=9)

count = 3 if options.quick else 41
bends, scales = np.linspace(-1, 1, count), np.geomspace(0.1, 30, count)
rows = [
    dict(
        c2=bend,
        initial_scale=scale,
        unlearns=unlearning.unlearns((1, 0.5, 0.2), (1, bend, 1), scale),
    )
    for scale, bend in itertools.product(scales, bends)
]
verdicts = np.reshape([row["unlearns"] for row in rows], (count, count))
phases.pcolormesh(bends, scales, verdicts, cmap="Oranges", vmin=0, vmax=2)
phases.text(0.25, 1, "learns")
phases.text(-0.85, 12, "unlearns")
phases.set(yscale="log", xlabel="the teacher's c₂*", ylabel="initial scale")
phases.set_title("c = (1, ½, 0.2) and c* = (1, c₂*, 1)")
edge = [
    dict(c2=bend, unlearns_from=np.min(scales[column], initial=np.inf))
    for bend, column in zip(bends, verdicts.T, strict=True)
]
save(options, "unlearning", made, edge)

"""Does Adam's best rate stay put as a network widens: as a script widens it, and under μP?"""

import math

import optax

import dmft

from .._common import arguments, figure, save
from .._statistics import best, curves, report, resampled
from .._tables import draws, sized, table
from ._setting import at_width, counts, small_images, solve

options = arguments(__doc__)
RATES = (0.0003, 0.00075, 0.0019, 0.0047, 0.012, 0.03, 0.075)
WIDTHS = sized(options, (16,), (64, 256, 1024, 4096))
ADAM = optax.adam(1.0)
network = dmft.StandardMLP(width=WIDTHS[0], depth=2)


def measured(parameterization: str, widths: tuple[float, ...]) -> object:
    def point(width: float, draw: int, rate: float) -> dict:
        sizes = counts(options, 320, 100)
        tasks = dmft.data.permuted(small_images(options.quick), num_tasks=1, seed=draw, **sizes)
        training = dmft.GradientDescent(
            optimizer=ADAM,
            learning_rate=rate,
            steps=sized(options, 5, 50, 500),
            batch_size=64,
            loss="cross_entropy",
            seed=draw,
        )
        solver = at_width(options, width, 2048, parameterization)
        return dict(test_loss=solve(network, tasks, training, solver, draw=draw).test_loss[-1, 0])

    axes = dict(width=widths, draw=draws(options, 3), rate=RATES)
    return table(options, f"adam_rate_{parameterization}", point, **axes).test_loss


tables = {
    "Widened as a script would": measured("standard", WIDTHS),
    "Widened under μP": measured("mup", (*WIDTHS, math.inf)),
}
made, panels = figure(2)
for axes, (title, found) in zip(panels, tables.items(), strict=True):
    curves(axes, found, title, "rate", dict(test_loss="test loss"))
    axes.set(
        yscale="log", ylim=(0.25, 2.5), yticks=[0.3, 0.5, 1, 2], xlabel="Adam's rate (bands: 95%)"
    )
    axes.set_yticklabels(["0.3", "0.5", "1", "2"])
    axes.tick_params(axis="y", which="minor", labelleft=False)
    rates = best(resampled(found), "rate")
    report(f"{title}: the best rate", rates)
    report(f"{title}: over that of the narrowest", rates / rates.isel(width=0, drop=True))
save(options, "adam_rate", made)

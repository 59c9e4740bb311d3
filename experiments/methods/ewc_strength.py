"""Does EWC's best strength transfer across widths: in unit coordinates, and on raw weights?"""

import optax

import dmft

from .._common import arguments, figure, save
from .._statistics import best, curves, report, resampled
from .._tables import draws, sized, table
from ._setting import at_width, counts, small_images, solve

options = arguments(__doc__)
WIDTHS = sized(options, (16,), (32, 128, 512), (32, 128, 512, 2048))
UNDER_MUP, AS_WRITTEN = dmft.MuP(optax.adam(0.1)), optax.adam(0.003)


class RawEWC(dmft.methods.EWC):
    """One strength on the raw weights of a μP network: 1/N of it in unit coordinates, or 1/N²."""

    def gradient(self, state, gradient, parameters, info):
        penalty = super().gradient(state, optax.tree.zeros_like(gradient), parameters, info)
        width = len(parameters["readout"])
        return {n: g + penalty[n] / width ** (1 + (n == "weight_2")) for n, g in gradient.items()}


def measured(name: str, strengths: tuple[float, ...]) -> object:
    def point(width: int, draw: int, strength: float) -> dict:
        sizes = counts(options, 200, 100)
        tasks = dmft.data.permuted(small_images(options.quick), num_tasks=3, seed=draw, **sizes)
        script = name == "script"
        training = dmft.GradientDescent(
            optimizer=AS_WRITTEN if script else UNDER_MUP,
            method=(RawEWC if name == "raw" else dmft.methods.EWC)(strength),
            steps=sized(options, 5, 150),
            batch_size=64,
            loss="cross_entropy",
            seed=draw,
        )
        network = dmft.StandardMLP(width=width, depth=2) if script else dmft.MLP(depth=2)
        solution = solve(network, tasks, training, at_width(options, width, 0), draw=draw)
        return dict(error=float(dmft.analysis.average(solution, "test_error")))

    axes = dict(width=WIDTHS, draw=draws(options, 5), strength=strengths)
    return table(options, f"ewc_strength_{name}", point, **axes).error


tables = {
    "μP, in unit coordinates": measured("unit", (0.001, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)),
    "μP, on raw weights": measured("raw", tuple(10**power for power in range(8))),
    "A plain script": measured("script", (1, 3, 10, 30, 100, 300, 1000, 10000)),
}
made, panels = figure(3)
for axes, (title, found) in zip(panels, tables.items(), strict=True):
    curves(axes, found, title, "strength", dict(error="average final test error"))
    strengths = best(resampled(found), "strength")
    report(f"{title}: the best strength", strengths)
    report(f"{title}: over that of the narrowest", strengths / strengths.isel(width=0, drop=True))
    report(f"{title}: the least error", resampled(found).min("strength"))
save(options, "ewc_strength", made)

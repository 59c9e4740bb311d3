"""Do the limit's losses, kernels and distributions of h and g match those at width 4,096?"""

import numpy as np
from scipy.stats import ks_2samp

import dmft

from .._common import BLUE, ORANGE, arguments, figure, save
from .._statistics import report, resampled
from ._setting import READOUTS, descent, draws, mlp, permuted, sized, table

options = arguments(__doc__)
steps, width = sized(options, (10, 128), (500, 4096))
every = steps // 10
record = dmft.Record(every=every, kernels=True, samples=width // 4)
SEEN = [9, 11]  # the records just before and just after the first switch
solvers = dmft.Causal(samples=width // 4, replicas=4), dmft.FiniteWidth(width=width, replicas=2)


def both(draw: int, readout: str) -> list[dmft.Solution]:
    problem = (
        mlp(1.0, readout),
        permuted(options.quick, draw, num_tasks=4),
        descent(options, steps=steps),
    )
    return [dmft.solve(*problem, solver, record=record, key=draw) for solver in solvers]


def point(draw: int, readout: str) -> dict:
    limit, finite = both(draw, readout)

    def apart(name: str, rows: object) -> float:
        a, b = (np.asarray(getattr(solution, name))[rows] for solution in (limit, finite))
        return np.linalg.norm(a - b) / np.linalg.norm(a)

    def distance(name: str) -> float:
        a, b = (np.asarray(getattr(s, name))[SEEN[1], 0, :30].ravel() for s in (limit, finite))
        return ks_2samp(a, b, method="asymp").statistic

    found = {name: apart(name, SEEN) for name in ("feature_kernel", "gradient_kernel")}
    return found | dict(
        loss=apart("loss", slice(1, None)), h=distance("preactivations"), g=distance("gradients")
    )


found = table(options, "claim_8", point, draw=draws(options, 4), readout=READOUTS)
title = "Relative RMS distance, or for h and g Kolmogorov's distance"
report(title, resampled(found.to_dataarray("quantity")))

made, panels = figure(4, rows=2)
for (losses, kernels, *densities), readout in zip(panels, READOUTS, strict=True):
    limit, finite = both(0, readout)
    low, high = limit.estimate(lambda s: s.loss).interval()
    for task in range(4):
        losses.fill_between(limit.steps, low[:, task], high[:, task], color=f"C{task}", alpha=0.3)
        losses.plot(limit.steps, limit.loss[:, task], color=f"C{task}", lw=1)
        losses.plot(finite.steps, finite.loss[:, task], ".", color=f"C{task}")
    losses.set(xlabel="step (bands: 95%)", ylabel="each task's loss")
    losses.set_title(f"{readout} readout: limit (lines), {width:,} (dots)", fontsize=11)
    across = [
        s.estimate(lambda s: s.feature_kernel[SEEN[1], 0, :30, 30:60].ravel())
        for s in (limit, finite)
    ]
    kernels.errorbar(
        *(one.value for one in across), across[1].stderr, across[0].stderr, ".", ms=2, lw=0.4
    )
    kernels.axline((0, 0), slope=1, color="black", lw=0.8)
    kernels.set(xlabel="limit (bars: standard errors)", ylabel=f"width {width:,}")
    kernels.set_title(f"Φ across two tasks, step {every * SEEN[1]}", fontsize=11)
    for axes, name, symbol in zip(densities, ("preactivations", "gradients"), "hg", strict=True):
        a, b = (np.asarray(getattr(s, name))[SEEN[1], 0, :30].ravel() for s in (limit, finite))
        edges = np.histogram_bin_edges(a, 41)
        axes.hist(b, edges, density=True, color=ORANGE, alpha=0.5, label=f"width {width:,}")
        axes.hist(a, edges, density=True, histtype="step", color=BLUE, label="limit")
        axes.set(xlabel=f"{symbol} on the first task", ylabel="density", yscale="log")
    densities[0].legend()
save(options, "claim_8", made)

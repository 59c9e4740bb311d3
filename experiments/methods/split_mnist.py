"""Hsu et al.'s Split-MNIST table, from split_mnist.toml: at their width of 400, and in the limit.

Run the same command again to resume.
"""

import math
import pathlib
import tomllib

import numpy as np
import pandas

import dmft

from .._common import BLUE, GREY, ORANGE, arguments, figure, save
from .._tables import sized

options = arguments(__doc__)
SCENARIOS = ("task", "domain", "class")
# Mean test accuracy over 10 runs, from Table 2 of the paper (arXiv 1810.12488).
PUBLISHED = {
    "SGD": (97.98, 63.20, 19.46),
    "Adam": (93.46, 55.16, 19.71),
    "online EWC": (98.04, 57.33, 19.77),
    "SI": (98.56, 64.76, 19.67),
    "MAS": (99.22, 68.57, 19.52),
    "rehearsal": (99.40, 95.16, 90.78),
}
SOLVERS = sized(
    options,
    [dict(width=400, replicas=2)],
    [dict(width=400, replicas=3), dict(width=math.inf, samples=800, replicas=4)],
    [dict(width=400, replicas=10), dict(width=math.inf, samples=3200, replicas=10)],
)

study = tomllib.loads(pathlib.Path(__file__).with_suffix(".toml").read_text("utf-8"))
del study["sweep"]
study["training"]["seed"] = 0  # so that the widths differ by nothing else
if options.quick:
    study["data"] |= dict(name="digits", per_class=10)
    study["cases"] = {k: case for k, case in study["cases"].items() if k.startswith("domain")}

rows = []
for solver in SOLVERS:
    folder = options.out / "studies" / f"split_mnist_{solver['width']}"
    found = dmft.studies.run(study | dict(solver=solver), folder)
    for number, case in enumerate(found["case"].values):
        (scenario, method), solution = case.split(": "), dmft.studies.solution(folder, number)
        # The limit's error bar includes the bias of its finitely many samples.
        score = solution.estimate(lambda one: 100 * one.test_accuracy[-1].mean())
        rows.append(
            dict(scenario=scenario, method=method, width=solver["width"])
            | dict(accuracy=float(score), stderr=float(score.stderr), status=solution.status.name)
            | dict(published=PUBLISHED[method][SCENARIOS.index(scenario)])
        )

frame = pandas.DataFrame(rows)
print(frame.to_string(index=False))
made, panels = figure(3)
for axes, (scenario, part) in zip(panels, frame.groupby("scenario", sort=False), strict=False):
    places = -np.arange(len(PUBLISHED))
    axes.plot(part.published[: len(places)], places + 0.2, "s", color=GREY, label="published")
    for (width, runs), color, shift in zip(
        part.groupby("width"), (BLUE, ORANGE), (0, 0.2), strict=False
    ):
        label = f"Causal, {SOLVERS[-1]['samples']:,} samples" if width > 400 else "width 400"
        values, errors = (np.array([*runs[name]], float) for name in ("accuracy", "stderr"))
        axes.errorbar(values, places - shift, xerr=errors, fmt="o", color=color, label=label)
    axes.set_yticks(places, [*PUBLISHED])
    axes.set(title=f"{scenario}-incremental", xlabel="test accuracy (%, ± standard error)")
panels[-1 if len(frame) > len(PUBLISHED) else 0].legend()
save(options, "split_mnist", made, rows)

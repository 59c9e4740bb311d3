"""The paper's infinite-width setting, and tables of what is measured on it.

Every table has an axis `draw`. A draw has its own images, permutations and initial weights, so the
scatter over draws holds both the data's and the seeds'.
"""

import functools
from typing import Any

import numpy as np
import xarray

import dmft
from dmft.analysis import average, feature_evolution, forgetting, learning

from .._common import images
from .._tables import Options, draws, sized, table

READOUTS = ("Gaussian", "zero")
RICHNESS = (0.001, 0.01, 0.03, 0.06, 0.1, 0.2, 0.4, 1.0)  # the paper's range


@functools.lru_cache(maxsize=256)
def permuted(quick: bool, draw: int, validation: int = 0, **sequence: Any) -> list[dmft.Task]:
    """3 images of each digit, whose value is the target.

    Networks see only the images' Gram matrix, and its square root has far fewer columns.
    """
    tasks = dmft.data.permuted(
        images(quick),
        per_class=3,
        test_per_class=validation or 1,
        target="label",
        seed=draw,
        **sequence,
    )
    if validation:  # from the test images, which these experiments use for nothing else
        return [dmft.Task(task.x, task.y, validation=task.test) for task in tasks]
    x = np.concatenate([np.reshape(task.x, (30, -1)) for task in tasks])
    y, owner = np.concatenate([task.y for task in tasks]), np.arange(len(x)) // 30
    return dmft.data.from_gram(x @ x.T / x.shape[1], y, task=owner)


def mlp(richness: float, readout: str, **network: Any) -> dmft.MLP:
    return dmft.MLP(richness=richness, readout_init=float(readout == "Gaussian"), **network)


def descent(options: Options, **changes: Any) -> dmft.GradientDescent:
    rate, steps = sized(options, (0.1, 20), (0.25, 1000))
    return dmft.GradientDescent(**dict(learning_rate=rate, steps=steps) | changes)


def limit(options: Options) -> dmft.Causal:
    return dmft.Causal(samples=sized(options, 128, 1024), replicas=3)


def measure(
    options: Options,
    network: dmft.MLP,
    draw: int,
    training: Any = None,
    solver: Any = None,
    **sequence: Any,
) -> dict[str, float]:
    """The metrics of one run on the infinite-width setting. They are NaN if it diverges."""
    solution = dmft.solve(
        network,
        permuted(options.quick, draw, **sequence),
        training or descent(options),
        solver or limit(options),
        record=dmft.Record(per_phase=1, kernels=True),
        key=draw,
        throw=False,
    )
    metrics = (learning, forgetting, average, feature_evolution)
    found = {metric.__name__: metric(solution) for metric in metrics}
    stderr = found["average"].stderr
    values = {name: float(one) if solution.status else np.nan for name, one in found.items()}
    return values if stderr is None else values | dict(average_stderr=stderr)


def richness_sweep(options: Options) -> xarray.Dataset:
    """It goes one point past the paper's range."""

    def point(draw: int, readout: str, richness: float) -> dict:
        return measure(options, mlp(richness, readout), draw)

    axes = dict(draw=draws(options), readout=READOUTS, richness=(*RICHNESS, 2.0))
    return table(options, "limit_by_richness", point, **axes)

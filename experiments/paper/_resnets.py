"""The paper's ResNet: on permuted MNIST at a size for a CPU, and as resnet.toml describes it."""

import functools
import pathlib
import tomllib
from typing import Any

import numpy as np
import optax
import xarray

import dmft
from dmft import analysis

from .._common import images
from .._tables import Options, draws, sized, table
from ._setting import RICHNESS

BASE_WIDTH = 64  # at which a richness of 1 is the neural-tangent parameterisation
_DRAWS = 12


@functools.cache
def _small_images(quick: bool) -> dmft.Task:
    def halved(part: dmft.Task, **more: Any) -> dmft.Task:
        count, side = len(part.x), part.x.shape[1] // 2
        x = np.reshape(part.x, (count, side, 2, side, 2)).mean(axis=(2, 4))
        return dmft.Task(x, labels=part.labels, **more)

    data = images(quick)
    data = data if quick else halved(data, test=halved(data.test))
    return dmft.data.normalize(data, center=True)


@functools.lru_cache(maxsize=32)
def _permuted(quick: bool, draw: int) -> list[dmft.Task]:
    count, tested = (4, 2) if quick else (320, 50)
    return dmft.data.permuted(
        _small_images(quick), num_tasks=3, per_class=count, test_per_class=tested, seed=draw
    )


def resnet(options: Options, draw: int, width: int, **network: Any) -> dict[str, float]:
    """The metrics of one real network. They are NaN if it diverges."""
    if options.size == "full":
        record = dict(probe=256, kernels=True)
        return on_cifar(options, draw, network=network, solver=dict(width=width), record=record)
    solver = dmft.FiniteWidth(width=width, base_width=BASE_WIDTH, replicas=1)
    return on_mnist(options, draw, solver, **network)


def on_mnist(
    options: Options, draw: int, solver: dmft.Causal | dmft.FiniteWidth, **network: Any
) -> dict[str, float]:
    rate, steps = sized(options, (0.01, 4), (2.0, 200))
    solution = dmft.solve(
        dmft.ResNet(**dict(depth=sized(options, 3, 6), batch_norm=False) | network),
        _permuted(options.quick, draw),
        dmft.GradientDescent(
            learning_rate=optax.cosine_decay_schedule(rate, steps),
            steps=steps,
            batch_size=32,
            loss="cross_entropy",
            seed=draw,
        ),
        solver,
        record=dmft.Record(per_phase=1, probe=64, kernels=True),
        key=draw,
        throw=False,
    )
    found = dict(
        forgetting=float(analysis.forgetting(solution, "test_accuracy")),
        average=1 - float(analysis.average(solution, "test_accuracy")),
        learning=1 - float(analysis.learning(solution, "test_accuracy")),
        feature_evolution=float(analysis.feature_evolution(solution)),
    )
    return found if solution.status else dict.fromkeys(found, np.nan)


def resnet_widths(options: Options) -> tuple[int, ...]:
    return sized(options, (4, 8), (16, 32, 64, 128), (64, 256, 1024))


def resnet_draws(options: Options) -> range:
    return draws(options, _DRAWS)


def resnet_sweep(options: Options) -> xarray.Dataset:
    """Fewer steps at a lower rate than the paper's move features less, so γ goes higher."""
    richness = sized(options, (0.125, 1.0), (0.03125, 0.125, 0.5, 1.0, 2.0, 4.0, 8.0), RICHNESS)
    grid = dict(width=resnet_widths(options), draw=resnet_draws(options), richness=richness)
    return table(options, "resnet_by_richness", functools.partial(resnet, options), **grid)


def with_limit(found: xarray.Dataset) -> xarray.Dataset:
    """Add width ∞: each draw's metrics along a line in 1 / width, through the three widest.

    The metrics are extrapolated and not the outputs, whose noise would itself lower an accuracy.
    """
    widest = found.isel(width=slice(-3, None))
    design = np.vander(1 / widest.width.values, 2, increasing=True)
    intercept = xarray.DataArray(np.linalg.pinv(design)[0], dims="width")
    limit = (widest * intercept).sum("width", skipna=False)
    return xarray.concat([found, limit.expand_dims(width=[np.inf])], "width")


_SMALLER = dict(
    quick=dict(
        data=dict(name="digits", per_class=4, test_per_class=2),
        network=dict(depth=3),
        training=dict(learning_rate=0.01, epochs=2, batch_size=8),
        solver=dict(width=4),
    ),
    # At this size the paper's rate of 30 diverges from a richness of 1.
    standard=dict(
        data=dict(subset=True, per_class=200, test_per_class=50),
        training=dict(learning_rate=2, batch_size=32),
        solver=dict(width=16),
    ),
    full={},
)


def on_cifar(options: Options, draw: int, **changes: dict[str, Any]) -> dict[str, float]:
    """The metrics of one run of resnet.toml, with `changes` to its tables."""
    path = pathlib.Path(__file__).with_name("resnet.toml")
    study = tomllib.loads(path.read_text("utf-8"))
    del study["sweep"]
    seeds = {section: dict(seed=draw) for section in ("data", "training", "solver")}
    for layer in (_SMALLER[options.size], seeds, changes):
        study |= {section: study[section] | keys for section, keys in layer.items()}
    if "folder" in study["data"]:
        study["data"]["folder"] = path.parent / study["data"]["folder"]
        study["data"].pop("name", None)
    found = dmft.studies.run(study, progress=False)
    names = dict(
        forgetting="forgetting_test_accuracy",
        average="average_test_accuracy",
        learning="learning_test_accuracy",
        feature_evolution="feature_evolution",
    )
    values = {name: float(found[own]) for name, own in names.items() if own in found}
    return values | {name: 1 - values[name] for name in ("average", "learning")}  # errors

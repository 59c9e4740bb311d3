"""Does width lower forgetting under the neural-tangent parameterisation, and not under μP?"""

import functools

import dmft

from .._common import arguments, figure, save
from .._statistics import RESNET_LABELS, curves, report, resampled
from ._setting import READOUTS, draws, measure, mlp, resnet, sized, table

options, KINDS = arguments(__doc__), ("neural-tangent", "μP")


def richness(parameterization: str, width: int) -> float:
    """With a base width of 64, this makes μP the neural-tangent parameterisation."""
    return 1.0 if parameterization == "μP" else (64 / width) ** 0.5


def dense(draw: int, readout: str, parameterization: str, width: int) -> dict:
    solver = dmft.FiniteWidth(width=width, base_width=64, replicas=1)
    return measure(options, mlp(richness(parameterization, width), readout), draw, solver=solver)


@functools.cache  # at the base width the two are one network
def trained(draw: int, richness: float, width: int) -> dict:
    return resnet(options, draw, network=dict(richness=richness), solver=dict(width=width))


def convolutional(draw: int, parameterization: str, width: int) -> dict:
    return trained(draw, richness(parameterization, width), width)


grid = dict(readout=READOUTS, parameterization=KINDS, width=(64, 256, 1024, 4096))
mlps = table(options, "claim_1_mlp", dense, draw=draws(options), **grid).forgetting
grid = dict(parameterization=KINDS, width=sized(options, (4, 8), (8, 16, 32, 64), (64, 256, 1024)))
resnets = table(options, "claim_1_resnet", convolutional, draw=draws(options, 4), **grid).forgetting

made, (*panels, last) = figure(3)
for axes, readout in zip(panels, READOUTS, strict=True):
    curves(axes, mlps.sel(readout=readout), f"One layer, {readout} readout", "width")
curves(last, resnets, "ResNet", "width", RESNET_LABELS)
for name, found in (("One layer", mlps), ("ResNet", resnets)):
    found = resampled(found)
    report(f"{name}: forgetting, widest over narrowest", found.isel(width=-1) / found.isel(width=0))
save(options, "claim_1", made)

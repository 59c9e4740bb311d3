"""Figures, each returned as a matplotlib Figure. Nothing else imports matplotlib."""

from ._solutions import accuracy_matrix, distributions, kernels, loss_curves, two_time
from ._sweeps import front, phase_diagram, sweep
from ._theories import beside, phase_portrait

__all__ = [
    "accuracy_matrix",
    "beside",
    "distributions",
    "front",
    "kernels",
    "loss_curves",
    "phase_diagram",
    "phase_portrait",
    "sweep",
    "two_time",
]

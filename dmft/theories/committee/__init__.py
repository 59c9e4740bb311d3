"""The soft committee machine: a student Σ_i v_i g(w_i·x/√N) with K units learns, one fresh Gaussian
example at a time, from a teacher Σ_n u_n g(B_n·x/√N) with M units.

As N grows, the overlaps Q = w wᵀ/N and R = w Bᵀ/N follow Saad and Solla's equations in the time
steps / N. T = B Bᵀ/N is fixed.
"""

from ._curves import Curve, learning_curve, mix
from ._setting import Setting
from ._simulation import simulate
from ._stability import Plateau, largest_stable_rate, plateau

__all__ = [
    "Curve",
    "Plateau",
    "Setting",
    "largest_stable_rate",
    "learning_curve",
    "mix",
    "plateau",
    "simulate",
]

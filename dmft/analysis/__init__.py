"""What is read from a Solution: forgetting, convergence in width, alignment and tuning."""

from ._compare import Comparison
from ._features import feature_evolution
from ._gradient import Gradient
from ._metrics import average, forgetting, forgetting_rate, learning
from ._tune import Tuning

__all__ = [
    "Comparison",
    "Gradient",
    "Tuning",
    "average",
    "feature_evolution",
    "forgetting",
    "forgetting_rate",
    "learning",
]

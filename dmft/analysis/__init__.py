"""What is read from a Solution: forgetting, convergence in width, alignment and tuning."""

from ._compare import Comparison
from ._features import feature_evolution
from ._metrics import average, forgetting, forgetting_rate, learning

__all__ = [
    "Comparison",
    "average",
    "feature_evolution",
    "forgetting",
    "forgetting_rate",
    "learning",
]

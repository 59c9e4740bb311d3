"""What is read from a Solution: forgetting, convergence in width, alignment and tuning."""

from ._compare import Comparison
from ._features import alignment, feature_change, feature_evolution
from ._gradient import Gradient
from ._metrics import average, forgetting, forgetting_rate, learning
from ._tangent import attribution, sharpness
from ._tune import Tuning

__all__ = [
    "Comparison",
    "Gradient",
    "Tuning",
    "alignment",
    "attribution",
    "average",
    "feature_change",
    "feature_evolution",
    "forgetting",
    "forgetting_rate",
    "learning",
    "sharpness",
]

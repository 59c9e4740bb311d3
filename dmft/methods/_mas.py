"""Memory-aware synapses."""

import optax
from jaxtyping import ArrayLike

from .._arrays import Arrays, flag
from ..problem._protocol import StepInfo
from ._base import as_strength
from ._evaluator import Evaluator
from ._importance import Anchored, ImportancePenalty, mean_over_phase


class MAS(ImportancePenalty):
    """Memory-aware synapses (Aljundi et al. 2018): the penalty λ Ω (û − û*)².

    Each phase adds to Ω the mean, over its examples, of the absolute gradient of ‖f‖² on the
    example's head.

    Args:
        strength: λ, one value or one per phase.
        implicit: as for `EWC`.
    """

    def __init__(self, strength: ArrayLike, *, implicit: bool = False):
        self.strength, self.implicit = as_strength(strength), flag(implicit, "implicit")

    def end_phase(self, state: Anchored, parameters: Arrays, info: StepInfo) -> Anchored:
        def sensitivity(network: Evaluator) -> Arrays:
            slopes = 2 * network.batch.heads * network.outputs()
            return network.per_example(slopes[None], network.batch.weights[None], 1)

        added = mean_over_phase(info, parameters, sensitivity)
        return Anchored(optax.tree.add(state.importance, added), parameters)

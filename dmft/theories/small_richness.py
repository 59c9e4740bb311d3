"""Forgetting in a linear network at small richness: CF = CF₀ + γ² CF₂ + O(γ⁴)."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._arrays import Scalar
from ..analysis._metrics import forgetting
from ..networks._mlp import MLP
from ..problem._tasks import Task
from ..problem._training import Training
from ..solvers._solve import solve
from ..solvers.exact._solver import Exact
from ..training._record import Record

__all__ = ["Expansion", "expand"]


class Expansion(eqx.Module):
    """CF₀ is `lazy` and CF₂ is `quadratic`. Call it with a richness for their sum."""

    lazy: Scalar
    quadratic: Scalar

    def __call__(self, richness: ArrayLike) -> Array:
        return self.lazy + jnp.asarray(richness) ** 2 * self.quadratic


def expand(
    network: MLP, tasks: Sequence[Task], training: Training, *, score: str = "loss"
) -> Expansion:
    """Expand `dmft.analysis.forgetting` about richness 0, by differentiating `Exact` twice.

    The readout's law is symmetric, so odd orders vanish. The network's own richness is unused.

    Args:
        network: an `MLP` with the linear activation.
        tasks: a Task, or a list of them.
        training: a `GradientDescent` or a `GradientFlow`.
        score: a loss, as `dmft.analysis.forgetting` names it.

    Returns:
        CF₀ and CF₂.
    """
    if network.activation.name != "linear":
        raise ValueError(f"The expansion needs a linear network, not {network.activation.name}")
    if not score.endswith("loss"):
        raise ValueError(f"Only a loss is smooth in the richness, and `score` is {score!r}")

    def value(richness: Scalar) -> Scalar:
        rich = eqx.tree_at(lambda n: n.richness, network, richness)
        solution = solve(rich, tasks, training, Exact(), record=Record(per_phase=1))
        return forgetting(solution, score).value

    def with_slope(richness: Scalar) -> tuple[Scalar, Scalar]:
        return jax.jvp(value, (richness,), (jnp.ones(()),))

    (lazy, _), (_, curvature) = jax.jvp(with_slope, (jnp.zeros(()),), (jnp.ones(()),))
    return Expansion(lazy, curvature / 2)

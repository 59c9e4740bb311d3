"""The limit of infinite depth, by extrapolation."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._arrays import root
from ..results._estimate import Estimate
from ..results._extrapolation import extrapolated
from ..results._solution import Solution

_FEWEST_DEPTHS = 3  # two for the term in 1 / depth, and one more to see what it leaves


def infinite_depth(
    quantity: Callable[[Solution], ArrayLike | Estimate], solutions: Sequence[Solution]
) -> Estimate:
    """Extrapolate a result of residual networks to infinite depth, as a polynomial in 1 / depth.

    Args:
        quantity: a function of a Solution, such as a metric. It may return an array.
        solutions: those of an `MLP(skip=True)` on the same tasks, at three or more depths.
            Depths that double, such as 4, 8 and 16, keep the error bar small.

    Returns:
        The quantity at infinite depth. Its error bar joins the replicas' scatter with the change
        that leaving out the shallowest network would make.

    Example:
        ```python
        networks = [dmft.MLP(depth=depth, skip=True) for depth in (4, 8, 16)]
        solutions = [dmft.solve(network, tasks, training) for network in networks]
        print(dmft.analysis.infinite_depth(dmft.analysis.forgetting, solutions))
        ```
    """
    by_depth = _by_depth(solutions)
    depths = sorted(by_depth, reverse=True)

    def limits(*group: Solution) -> Array:
        found = [quantity(solution) for solution in group]
        values = [jnp.asarray(x.value if isinstance(x, Estimate) else x, float) for x in found]
        if len({value.shape for value in values}) > 1:
            raise ValueError("The shape of `quantity` changes with the depth: pick one layer of it")
        return jnp.stack([extrapolated(depths, values), extrapolated(depths[:-1], values[:-1])])

    deepest, *others = (by_depth[depth] for depth in depths)
    both = deepest.estimate(limits, *others)
    value, coarser = both.value
    stderr = None if both.stderr is None else root(both.stderr[0] ** 2 + (value - coarser) ** 2)
    return Estimate(value, stderr, both.replicas)


def _by_depth(solutions: Sequence[Solution]) -> dict[int, Solution]:
    """Raise unless these are one problem's solutions, at depths that lead to a limit."""
    if isinstance(solutions, Solution) or not all(isinstance(s, Solution) for s in solutions):
        raise TypeError("`solutions` must be a list of Solutions, one for each depth")
    settings = [solution.settings for solution in solutions]
    depths = [own["network"].pop("depth") for own in settings]
    if len(depths) < _FEWEST_DEPTHS or len(set(depths)) < len(depths):
        raise ValueError(f"`solutions` needs at least three depths, each once, and has {depths}")
    for depth, solution, own in zip(depths, solutions, settings, strict=True):
        if not solution.status:
            raise ValueError(f"The solve at depth {depth} failed. {solution.status.message}")
        if not own["network"].get("skip"):
            raise ValueError("`infinite_depth` covers only a residual `MLP`: give it `skip=True`")
        if own["training"].get("optimizer") is not None:
            raise ValueError(
                "`infinite_depth` covers descent and flow, and no `optimizer`: under Adam the "
                "features' change grows as √depth, so there is no limit at a fixed rate"
            )
        own["solver"] = {name: own["solver"].get(name) for name in ("samples", "width")}
        for part in ("network", "tasks", "training", "solver"):
            if own[part] != settings[0][part]:
                raise ValueError(
                    f"The solutions at depths {depths[0]} and {depth} differ in their {part}, and "
                    "must differ only in `depth`"
                )
    return dict(zip(depths, solutions, strict=True))

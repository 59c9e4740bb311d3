"""The coordinate check: do activations and their updates keep their size as a network grows?"""

import dataclasses
import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from .._arrays import as_int, root
from ..networks._network import Network
from ..problem._tasks import Task
from ..problem._training import Training
from ..results._estimate import Estimate
from ..results._solution import Solution
from ..solvers._finite_width import FiniteWidth
from ..solvers._solve import solve
from ..solvers.population._sampling import as_key
from ..training._record import Record


@dataclasses.dataclass(frozen=True)
class CoordinateCheck:
    """RMS sizes, [depth, width, layer], in the first, the middle and the last hidden layer.

    Attributes:
        activations: h before training.
        updates: its change over training. Under μP neither depends on the width, and with 1/√depth
            branches neither depends on the depth. A neural-tangent update falls as width^(−1/2).
    """

    widths: tuple[int, ...]
    depths: tuple[int, ...]
    activations: Estimate
    updates: Estimate

    def exponent(self, of: str = "updates", *, along: str = "width") -> Estimate:
        """[layer]: the fitted power of the width, or of the depth, averaged over the other."""
        if of not in ("activations", "updates") or along not in ("width", "depth"):
            raise ValueError(
                '`of` is "activations" or "updates", and `along` is "width" or "depth"'
            )
        sizes, grid = getattr(self, of), np.log(self.widths if along == "width" else self.depths)
        if len(grid) < 2:
            raise ValueError(f"An exponent needs at least two {along}s")
        lever = (grid - grid.mean()) / np.sum((grid - grid.mean()) ** 2)
        lever = lever[None, :, None] if along == "width" else lever[:, None, None]
        lever = lever * len(grid) / (len(self.widths) * len(self.depths))
        variance = jnp.sum((lever * sizes.stderr / sizes.value) ** 2, axis=(0, 1))
        power = jnp.sum(lever * jnp.log(sizes.value), axis=(0, 1))
        return Estimate(power, jnp.sqrt(variance), sizes.replicas)

    def __str__(self) -> str:
        lines = ["depth  width  RMS h in the first, middle and last layer; its update"]
        for d, w in np.ndindex(len(self.depths), len(self.widths)):
            sizes = (*self.activations.value[d, w], *self.updates.value[d, w])
            cells = "".join(f"{size:>10.3g}" for size in sizes)
            lines.append(f"{self.depths[d]:>5}{self.widths[w]:>7,}{cells}")
        return "\n".join(lines)


def coordinate_check(
    network: Network,
    tasks: Task | Sequence[Task],
    training: Training,
    *,
    widths: Sequence[int] = (32, 128, 512),
    depths: Sequence[int] | None = None,
    replicas: int = 4,
    parameterization: str = "mup",
    base_width: int = 1,
    key: PRNGKeyArray | int | None = None,
) -> CoordinateCheck:
    """Train real networks of each width and depth, for the few steps that `training` gives.

    Args:
        network: the network.
        tasks: a Task, or a list of them.
        training: a `GradientDescent` or a `GradientFlow`.
        widths: the widths to try.
        depths: by default the network's own.
        replicas: independent runs, whose scatter gives the error bars.
        parameterization, base_width: as for `FiniteWidth`.
        key: a JAX key or an integer seed.

    Returns:
        The sizes of the activations and of their updates, at each depth and width.
    """
    widths = tuple(as_int(width, "widths") for width in widths)
    own_depth = getattr(network, "depth", 1)
    depths = tuple(as_int(depth, "depths") for depth in depths or [own_depth])
    replicas = as_int(replicas, "replicas", minimum=2)
    found: list[Estimate] = []
    if not widths or len(set(widths)) < len(widths) or len(set(depths)) < len(depths):
        raise ValueError(
            f"`widths` and `depths` must each list a size once, not {widths}, {depths}"
        )
    for depth in depths:
        deep = network if depth == own_depth else dataclasses.replace(network, depth=depth)  # type: ignore[call-arg]
        for width in widths:
            solver = FiniteWidth(
                width=width,
                replicas=replicas,
                parameterization=parameterization,
                base_width=base_width,
            )
            own = jax.random.fold_in(as_key(key), len(found))
            record = Record(per_phase=1, samples=width)
            with warnings.catch_warnings():  # so few steps are not meant to learn
                warnings.filterwarnings("ignore", "Training did no better")
                solution = solve(deep, tasks, training, solver, record=record, key=own)
            found.append(solution.estimate(_sizes))
    stacked = jax.tree.map(lambda *x: jnp.stack(x).reshape(len(depths), -1, 2, 3), *found)
    parts = (jax.tree.map(lambda x, n=n: x[:, :, n], stacked) for n in range(2))
    return CoordinateCheck(widths, depths, *parts)


def _sizes(solution: Solution) -> Array:
    h = solution.preactivations
    assert h is not None
    h = h[:, np.array([0, h.shape[1] // 2, -1])]
    return root(jnp.mean(jnp.stack([h[0], h[-1] - h[0]]) ** 2, axis=(2, 3)))

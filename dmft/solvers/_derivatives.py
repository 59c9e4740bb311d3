"""The ways to differentiate training through a kink, and which of them serves each setting."""

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from ..problem._networks import Network
from ..problem._problem import Problem
from ..problem._training import Training, above_zero
from ..rules._mup import MuP
from ..training._record import Record
from ._solver import Solver
from .causal._crossings import obstacle

_FEW = 4  # an array of so few entries, such as one rate per phase, counts as scalars
_DOZENS = 32  # by default, arrays of so many entries in all are differenced too
_BIAS = dict(Crossings=13, Smoothing=54)  # in percent, from the table in docs/gradients.md


class Derivative(eqx.Module):
    """A way to differentiate in arrays of settings: `Differences`, `Crossings` or `Smoothing`."""


class Differences(Derivative):
    """Central differences of the true dynamics, on the same draws: two solves for each entry.

    Args:
        step: the move to each side, relative to the entry. By default 8% for a kinked network, so
            that many neurons cross their kink, and 2% for a smooth one under `MuP`.
    """

    step: float | None = eqx.field(static=True)

    def __init__(self, step: float | None = None):
        self.step = None if step is None else above_zero(step, "step")
        if self.step is not None and self.step >= 1:
            raise ValueError(f"`step` is relative to a setting, so it must be under 1, not {step}")


class Crossings(Derivative):
    """Autodiff of the true dynamics, with a boundary term wherever a neuron crosses its kink.

    It needs `Causal`, a rectifier and plain full-batch descent. Inputs, and whatever acts through
    `start`, move neurons across the kink before any step, so they are still smoothed.
    """


class Smoothing(Derivative):
    """Autodiff of the dynamics of a smoothed activation.

    Args:
        width: of the smoothing, relative to the first layer's initial RMS field. One that is less
            than a neuron's move in a step makes the derivative blow up.
    """

    width: float = eqx.field(static=True)

    def __init__(self, width: float = 0.2):
        self.width = above_zero(width, "width")


class Policy(eqx.Module):
    """How one solve is differentiated. Unless the user chose, `for_arrays` is a last resort."""

    for_arrays: Derivative
    is_chosen: bool = eqx.field(static=True)

    def routes(self, direction: PyTree) -> dict[Derivative, PyTree]:
        """Split the tangents of a solve's settings by the way in which each is followed."""
        chosen = self.for_arrays
        entries = sum(leaf.size for leaf in jax.tree.leaves(direction) if leaf.size > _FEW)
        if not self.is_chosen and entries <= _DOZENS:
            chosen = Differences()

        def way(path: tuple, leaf: Array) -> Derivative:
            if isinstance(chosen, Differences):
                return chosen
            if leaf.size <= _FEW:
                return Differences()
            is_initial = path[0].idx == 4 or is_input(path)
            return Smoothing() if is_initial and isinstance(chosen, Crossings) else chosen

        def along(one: Derivative) -> PyTree:
            return jax.tree.map_with_path(lambda p, x: x if way(p, x) == one else None, direction)

        return {
            one: along(one) for one in (way(*at) for at in jax.tree.leaves_with_path(direction))
        }

    def caution(self, direction: PyTree) -> str | None:
        """Return what to tell a user who did not choose, and would get a biased derivative."""
        biased = [way for way in self.routes(direction) if not isinstance(way, Differences)]
        if self.is_chosen or not biased:
            return None
        used = " and ".join(
            f"`dmft.{type(way).__name__}()`, measured to be up to {_BIAS[type(way).__name__]}% off"
            for way in biased
        )
        return (
            "Training has kinks here (as under ReLU, max-pooling or Adam), and the settings have "
            f"too many entries to difference by default. Their derivative comes from {used}, and "
            "severalfold off for an earlier task's settings whose true effect is small. "
            "`derivative=dmft.Differences()` is right, at two solves for each entry, and "
            "`dmft.gradient` measures the bias on your problem. Any `derivative=` silences this."
        )


def is_input(path: tuple) -> bool:
    """Whether this path into a solve's settings leads to a task's inputs."""
    return path[0].idx == 1 and jax.tree_util.keystr(path).endswith(".x")


def is_differenced(network: Network, training: Training) -> bool:
    return network._is_kinked or isinstance(getattr(training, "optimizer", None), MuP)


def policy_of(
    derivative: Derivative | None, solver: Solver, problem: Problem, record: Record
) -> Policy | None:
    """Return None where plain autodiff is right."""
    if derivative is not None and type(derivative) not in (Differences, Crossings, Smoothing):
        raise TypeError(
            "`derivative` must be dmft.Differences(), dmft.Crossings() or dmft.Smoothing(), "
            f"not {derivative!r}"
        )
    if solver._exact or not is_differenced(problem.network, problem.training):
        return None
    lacking = obstacle(solver, problem, record)
    if lacking and isinstance(derivative, Crossings):
        raise ValueError(
            f"`Crossings` needs {lacking}: use `dmft.Differences()` or `dmft.Smoothing()`"
        )
    return Policy(derivative or (Smoothing() if lacking else Crossings()), derivative is not None)

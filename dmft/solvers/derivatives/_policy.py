"""The ways to differentiate training through a kink, and which of them serves each setting."""

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from ...equations._saddle_point import SaddlePoint
from ...methods._base import Method
from ...networks._network import Network
from ...problem._problem import Problem
from ...problem._training import Training, above_zero
from ...training._record import Record
from .._solver import Solver
from ..exact._solver import Exact
from ._crossings import obstacle

_FEW = 4  # an array of so few entries, such as one rate per phase, counts as scalars
DOZENS = 32  # so many differences are never refused: their cost is in proportion to one solve's
_MOST_WORK = 3e12  # multiply-adds in the differences of one derivative, unless they are asked for


class Derivative(eqx.Module):
    """A way to differentiate in arrays of settings: `Differences`, `Crossings` or `Smoothing`."""


class Differences(Derivative):
    """Finite differences of the true dynamics, on the same draws. This is the default.

    `jax.grad` takes two solves for each entry, and `jax.jvp` two for its whole direction. Passing
    it lifts the limit on their cost, and differences smooth training too.

    Args:
        step: the move to each side, relative to the entry. By default 8% for a kinked network, so
            that many neurons cross their kink, and 2% for a smooth one; and up to five times that
            for one step's rate or one input. Near 0 it is widened until the outputs move.
    """

    step: float | None = eqx.field(static=True)

    def __init__(self, step: float | None = None):
        self.step = None if step is None else above_zero(step, "step")
        if self.step is not None and self.step >= 1:
            raise ValueError(f"`step` is relative to a setting, so it must be under 1, not {step}")


class Crossings(Derivative):
    """Autodiff of the true dynamics, with a boundary term wherever a neuron crosses its kink.

    It takes one backward pass, and is biased. It needs `Causal`, a rectifier and plain full-batch
    descent. Inputs, and whatever acts through `start`, move neurons across the kink before any
    step, so they are still differenced.
    """


class Smoothing(Derivative):
    """Autodiff of the dynamics of a smoothed activation. It takes one backward pass, and is biased.

    Args:
        width: of the smoothing, relative to the first layer's initial RMS field. One that is less
            than a neuron's move in a step makes the derivative blow up.
    """

    width: float = eqx.field(static=True)

    def __init__(self, width: float = 0.2):
        self.width = above_zero(width, "width")


class OnePass(Derivative):
    """The least biased way that takes one backward pass, for a caller that verifies its steps."""


class Policy(eqx.Module):
    """How one solve is differentiated.

    Attributes:
        for_initial: the way for arrays that act before any step: the inputs, and `start`.
        is_limited: whether differences past the limit on their cost are refused.
        can_cross: whether `Crossings` could serve this solve.
    """

    for_arrays: Derivative
    for_initial: Derivative
    is_limited: bool = eqx.field(static=True)
    can_cross: bool = eqx.field(static=True)

    def routes(self, direction: PyTree) -> dict[Derivative, PyTree]:
        """Split the tangents of a solve's settings by the way in which each is followed."""

        def way(path: tuple, leaf: Array) -> Derivative:
            if leaf.size <= _FEW and not isinstance(self.for_arrays, Differences):
                return Differences()
            return self.for_initial if is_start(path) or is_data(path, ".x") else self.for_arrays

        def along(one: Derivative) -> PyTree:
            return jax.tree.map_with_path(lambda p, x: x if way(p, x) == one else None, direction)

        return {
            one: along(one) for one in (way(*at) for at in jax.tree.leaves_with_path(direction))
        }

    def refuse_if_costly(self, differences: int, work: float) -> None:
        """`work` is that of one solve, in multiply-adds."""
        total = 2 * differences * work
        if not self.is_limited or differences <= DOZENS or total <= _MOST_WORK:
            return
        quick = "`dmft.Crossings()` (not for inputs or `start`) or " * self.can_cross
        raise ValueError(
            "Training can jump here, as under ReLU, max-pooling or Adam, so its derivative is "
            f"found by differences. This one needs {2 * differences:,} solves, or about "
            f"{total:.1e} multiply-adds, and the limit is {_MOST_WORK:.0e}. The choices are:\n"
            "- `jax.jvp` or `jax.jacfwd`, if these entries depend on only a few numbers: each "
            "direction takes two solves.\n"
            "- `derivative=dmft.Differences()`, which lifts the limit. Fewer `samples` or "
            "`replicas` make it quicker.\n"
            f"- `derivative=` {quick}`dmft.Smoothing()`, for one backward pass. The result is "
            "biased, often by half, and `dmft.gradient` checks it."
        )


def is_data(path: tuple, *names: str) -> bool:
    """Whether this path into a solve's settings leads to one of these arrays of a task."""
    return path[0].idx == 1 and jax.tree_util.keystr(path).endswith(names)


def is_start(path: tuple) -> bool:
    return path[0].idx == 4


def can_jump(network: Network, training: Training, solver: Solver) -> bool:
    """Whether a neuron's update may jump with the settings, which autodiff would not see.

    An optimiser may follow the gradient's sign, as Adam does at first, and a user's class may do
    anything.
    """
    optimizer, methods = getattr(training, "optimizer", None), getattr(training, "method", ())
    is_users = (
        isinstance(part, SaddlePoint | Method) and not type(part).__module__.startswith("dmft.")
        for part in (solver._equations, *methods)
    )
    return network._is_kinked or network._is_users or optimizer is not None or any(is_users)


def policy_of(
    derivative: Derivative | None, solver: Solver, problem: Problem, record: Record
) -> Policy | None:
    """Return None where plain autodiff is right."""
    if derivative is not None and type(derivative) not in _WAYS:
        raise TypeError(
            "`derivative` must be dmft.Differences(), dmft.Crossings() or dmft.Smoothing(), "
            f"not {derivative!r}"
        )
    network, is_asked = problem.network, isinstance(derivative, Differences)
    if isinstance(solver, Exact) or not (is_asked or can_jump(network, problem.training, solver)):
        return None
    lacking = obstacle(solver, problem, record)
    if lacking and isinstance(derivative, Crossings):
        raise ValueError(
            f"`Crossings` needs {lacking}: use `dmft.Differences()` or `dmft.Smoothing()`"
        )
    for_arrays = for_initial = derivative or Differences()
    if isinstance(derivative, Crossings):
        for_initial = Differences()
    elif isinstance(derivative, OnePass):
        for_initial = Smoothing() if can_smooth(network, solver) else Differences()
        for_arrays = for_initial if lacking else Crossings()
    return Policy(for_arrays, for_initial, not is_asked, not lacking)


def can_smooth(network: Network, solver: Solver) -> bool:
    return not (network._is_max_pooled and solver._pooled)


_WAYS = Differences, Crossings, Smoothing, OnePass

"""The one table of what each solver supports. It refuses the rest, and docs/solvers.md shows it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..equations._convolutional import NOT_GAUSSIAN, is_gaussian
from ..equations._saddle_point import NO_VELOCITY_ON_KERNELS, SaddlePoint
from ..methods._base import Method
from ..problem._arrays import is_eager
from ..problem._networks import ConvNet, Network
from ..problem._problem import Problem
from ..problem._spaces import Space
from ..problem._standard import StandardMLP
from ..problem._training import GradientDescent, GradientFlow, SteppedFlow, Training
from ..rules._base import UpdateRule
from ..rules._mup import MuP
from ..training._record import Record

CAUSAL, WINDOWS, TWO_TIME = "Causal", "FixedPoint, one layer", "FixedPoint, two-time kernels"
EXACT, FINITE = "Exact", "FiniteWidth"
COLUMNS = (CAUSAL, WINDOWS, TWO_TIME, EXACT, FINITE)
_LIMITS = (CAUSAL, WINDOWS, TWO_TIME, EXACT)


class Request(NamedTuple):
    problem: Problem
    record: Record
    equations: SaddlePoint

    @property
    def users_parts(self) -> tuple[Method | UpdateRule, ...]:
        rule = self.problem.optimizer
        return (*[rule] * isinstance(rule, UpdateRule), *self.problem.methods)

    @property
    def decays(self) -> bool:
        """Whether weights decay now, or have done so in the limit's checkpoint."""
        states = self.problem.start and self.problem.start.states
        decayed = getattr(states and states.parameters, "retained", None) is not None
        return decayed or self.problem.hyperparameters.weight_decay is not None


class Feature(NamedTuple):
    """Something to ask of a solver, and why each that lacks it does."""

    name: str
    is_asked: Callable[[Request], bool]
    refusals: dict[str, str]


def _all(columns: Sequence[str], reason: str) -> dict[str, str]:
    return dict.fromkeys(columns, reason)


_NOT_EXACT = (
    "Exact takes no `weight_decay` or `layer_rates`, and keeps no checkpoint: use Causal, which "
    "also solves richness 0 and linear networks"
)
FEATURES = (
    Feature("`GradientFlow`", lambda r: True, {}),
    Feature(
        "`GradientFlow`, with a checkpoint or `start=`",
        lambda r: (
            isinstance(r.problem.training, GradientFlow | SteppedFlow)
            and (r.record.checkpoint or r.problem.start is not None)
        ),
        {EXACT: _NOT_EXACT}
        | _all(
            (WINDOWS, TWO_TIME),
            "FixedPoint takes GradientFlow only as a whole, with no checkpoint or `start`: train "
            "all the tasks in one solve, or use Causal",
        ),
    ),
    Feature(
        "`CNN`",
        lambda r: isinstance(r.problem.network, ConvNet),
        _all(
            (WINDOWS, TWO_TIME),
            "FixedPoint covers fully connected networks only: use Causal, or train this {network} "
            "with dmft.FiniteWidth",
        ),
    ),
    Feature(
        "`ResNet`, batch norm and max-pooling",
        lambda r: isinstance(r.problem.network, ConvNet) and not is_gaussian(r.problem.network),
        _all((WINDOWS, TWO_TIME, EXACT), NOT_GAUSSIAN),
    ),
    Feature(
        "`StandardMLP`",
        lambda r: isinstance(r.problem.network, StandardMLP),
        _all((TWO_TIME, EXACT), "This solver takes dmft.MLP only: use Causal for a StandardMLP"),
    ),
    Feature("minibatches, `momentum`, `pull` and `stop_loss`", lambda r: True, {}),
    Feature(
        "minibatches or buffers without a `seed`, with a checkpoint or `start=`",
        lambda r: r.problem.draws and (r.record.checkpoint or r.problem.start is not None),
        {
            TWO_TIME: "On two-time kernels all replicas go on from one list of steps: give the "
            "training a `seed`, or use Causal",
            EXACT: _NOT_EXACT,
        },
    ),
    Feature(
        "`weight_decay` and `layer_rates`",
        lambda r: r.decays or r.problem.hyperparameters.layer_rates is not None,
        {EXACT: _NOT_EXACT},
    ),
    Feature(
        "a bare optax optimiser, with an `MLP`",
        lambda r: not isinstance(r.problem.optimizer, UpdateRule | None),
        _all(
            _LIMITS,
            "The limit has no raw weights, so it cannot take a bare `optimizer` from optax: wrap "
            "it, as in `dmft.MuP(optax.adam(0.02))`. For your own script's raw rates, describe its "
            "network as a dmft.StandardMLP; or solve with FiniteWidth",
        ),
    ),
    Feature(
        "`MuP`, `method=`, and your own `UpdateRule`",
        lambda r: bool(r.users_parts),
        {
            TWO_TIME: "Two-time kernels hold no weights for a method or an optimiser: use Causal",
            EXACT: "Exact holds no weights for a method or an optimiser to act on: use Causal",
        },
    ),
    Feature(
        "your own `Layer`",
        lambda r: r.problem.network._own_layer is not None,
        _all(
            (WINDOWS, TWO_TIME, EXACT),
            "This solver knows the kernels of dense and residual layers only: use Causal for a "
            "new `layer`",
        ),
    ),
    Feature(
        "a new `signal`",
        lambda r: r.equations._overrides("signal"),
        {EXACT: "Exact solves only the usual equations: use Causal"},
    ),
    Feature(
        "a new `velocity`, at depth",
        lambda r: r.equations._overrides("velocity") and r.problem.network.depth > 1,
        _all((WINDOWS, TWO_TIME, EXACT), NO_VELOCITY_ON_KERNELS),
    ),
    Feature(
        "a new `velocity`, method or rule, under `weight_decay`",
        lambda r: r.decays and (r.equations._overrides("velocity") or bool(r.users_parts)),
        _all(
            _LIMITS,
            "A new `velocity`, method or rule acts on (θ − θ₀)/γ, which the limit does not hold "
            "under `weight_decay`, in this training or in that of `start`: leave one of the two "
            "out; or put the decay in a `MuP` optimiser, or solve with FiniteWidth",
        ),
    ),
    Feature(
        "a new `velocity`, with convolutions",
        lambda r: r.equations._overrides("velocity") and isinstance(r.problem.network, ConvNet),
        _all(COLUMNS, "A `velocity` is written for an MLP's neurons: use a `dmft.methods.Method`"),
    ),
    Feature(
        "a new `__call__` of the equations",
        lambda r: r.equations._overrides("__call__"),
        _all(
            (CAUSAL, EXACT, FINITE),
            "This solver does not iterate, so it never calls the equations' `__call__`: override "
            "`signal` or `velocity` instead",
        ),
    ),
    Feature("`Record(checkpoint=True)`", lambda r: r.record.checkpoint, {EXACT: _NOT_EXACT}),
    Feature(
        "`Record(samples=)`",
        lambda r: r.record.samples > 0,
        {EXACT: "Exact has no neurons to sample: use Causal for `Record(samples=)`"},
    ),
    Feature(
        "`Record(probe=)` and `Record(current_task=True)`",
        lambda r: r.record._is_partial,
        _all((TWO_TIME, EXACT), "This solver records every example: use Causal to record fewer"),
    ),
    Feature(
        "`Record(plasticity=True)`",
        lambda r: r.record.plasticity,
        {EXACT: "Exact has no neurons to count: use Causal for `Record(plasticity=True)`"},
    ),
    Feature(
        "`Record(plasticity=True)`, with convolutions",
        lambda r: r.record.plasticity and isinstance(r.problem.network, ConvNet),
        _all(COLUMNS, "`Record(plasticity=True)` is for fully connected networks only"),
    ),
    Feature(
        "`Record(two_time=True)`",
        lambda r: r.record.two_time,
        _all(
            (CAUSAL, WINDOWS, EXACT, FINITE),
            "Only FixedPoint has two-time kernels: pass it as the solver",
        ),
    ),
)


def check_capabilities(column: str, request: Request) -> None:
    """Raise the reason for the first feature that is asked for and that this column lacks."""
    for feature in FEATURES:
        if column in feature.refusals and feature.is_asked(request):
            network = type(request.problem.network).__name__
            raise ValueError(feature.refusals[column].format(network=network))


def as_solved(network: Network, training: Training, *, is_last: bool) -> Training:
    """Return the training with a standard network's optimiser in unit coordinates.

    If no other solve can come after, methods of strength 0 are left out, with their cost.
    """
    if not isinstance(training, GradientDescent):
        return training
    optimizer = training.optimizer
    if isinstance(network, StandardMLP) and not isinstance(optimizer, UpdateRule | None):
        training = dataclasses.replace(training, optimizer=MuP(optimizer))
    active = tuple(method for method in training.method if not (is_last and _is_off(method)))
    unchanged = len(active) == len(training.method)
    return training if unchanged else dataclasses.replace(training, method=active)


def _is_off(method: object) -> bool:
    values = method._strengths().values() if isinstance(method, Method) else ()
    known = values and is_eager([*values])
    return bool(known) and not any(np.any(np.asarray(value)) for value in values)


def in_cheapest_space(problem: Problem, equations: SaddlePoint) -> Problem:
    """Return the problem with the cheapest parameter space that serves its rule and methods."""
    parts = Request(problem, Record(), equations).users_parts
    for part in parts:
        if not isinstance(part, Method | UpdateRule):
            raise TypeError(f"`method` must be an instance of dmft.methods.Method, not {part!r}")
    needs = [Space(part.space) for part in parts]
    needs += [Space.EXPLICIT] * equations._overrides("velocity")
    needs += [Space.LOW_RANK] * (problem.inherited > 0)  # those examples have no coefficients
    return dataclasses.replace(problem, space=max(needs, default=Space.COEFFICIENTS))


def capability_table() -> str:
    """Return the table in Markdown."""
    rows = [("", *COLUMNS), ("---",) * (1 + len(COLUMNS))]
    rows += [(f.name, *("no" if c in f.refusals else "yes" for c in COLUMNS)) for f in FEATURES]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)

"""What the driver needs of anything that it trains, and what `solve` needs of a solver."""

import abc
import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..equations._descent import Inertia, Update, at_rest, descend, linear_update
from ..equations._dynamics import Outputs
from ..equations._kernels import Kernels
from ..problem._networks import Network, fully_connected
from ..problem._problem import Batch, Problem
from ..problem._protocol import Pace
from ..problem._status import Status
from ._record import Record, Timeline
from ._second_order import Setting


class State(eqx.Module):
    """`parameters` follow the velocity. `memory` is whatever else a model carries along."""

    parameters: Any
    memory: Any = None
    inertia: Inertia = Inertia()


class Observation(eqx.Module):
    outputs: Float[Array, "example output"]
    kernels: Kernels | None = None
    preactivations: Float[Array, "layer example sample"] | None = None
    gradients: Float[Array, "layer example output sample"] | None = None
    code: Int[Array, ""] | None = None  # a failure that showed only now; it is not recorded


class Stage(eqx.Module):
    """A model set up for one batch."""

    batch: Batch

    @abc.abstractmethod
    def velocity(self, state: State) -> tuple[Any, Outputs]:
        """The parameters' rate of change, and the outputs on the batch."""

    def step(self, state: State, pace: Pace) -> tuple[State, Outputs]:
        velocity, outputs = self.velocity(state)
        return self.moved(state, velocity, outputs, pace), outputs

    def moved(
        self,
        state: State,
        velocity: Any,
        outputs: Outputs,
        pace: Pace,
        update: Update = linear_update,
    ) -> State:
        loss = self.batch.objective(outputs)
        parameters, inertia = descend(state.parameters, state.inertia, velocity, loss, pace, update)
        return State(parameters, state.memory, inertia)

    def leave(self, state: State) -> State:
        """Undo what `Model.enter` did to the state's form."""
        return state


class Model(eqx.Module):
    # Whether it is entered on each minibatch, or on the whole phase with weights for each step.
    takes_minibatches: ClassVar[bool] = True

    def inertia(self, parameters: Any, problem: Problem) -> Inertia:
        return at_rest(parameters, problem.terms, problem.num_phases)

    @abc.abstractmethod
    def start(self) -> State: ...

    @abc.abstractmethod
    def enter(self, state: State, batch: Batch) -> tuple[Stage, State]: ...

    @abc.abstractmethod
    def observe(self, state: State, record: Record) -> Observation: ...

    def failure(self, state: State) -> Int[Array, ""]:
        """A status code for a failure of the method itself."""
        return jnp.zeros((), jnp.int32)


class Run(eqx.Module):
    """Observations [time, ...], with a leading replica axis once a solver returns them."""

    observations: Observation
    status: Status
    stats: dict[str, Array]
    two_time: Any = None
    checkpoint: Any = None
    width_bias: Float[Array, "replica time example output"] | None = None


class Solver(eqx.Module):
    """A way to solve a problem. Its subclasses are FixedPoint, Causal, Exact and FiniteWidth."""

    # Whether replicas estimate one limit, so that a loss is that of their mean outputs.
    _pooled: ClassVar[bool] = True
    _exact: ClassVar[bool] = False

    @abc.abstractmethod
    def _run(self, problem: Problem, record: Record, timeline: Timeline, key: PRNGKeyArray) -> Run:
        """Train every replica."""

    @abc.abstractmethod
    def _bytes(self, problem: Problem, record: Record) -> float:
        """The working memory, records aside. Arrays in `problem` are only shapes here."""

    def _prepared(self, problem: Problem) -> Problem:
        """The problem, with whatever this solver's settings ask of its layout."""
        equations = getattr(self, "equations", None)
        explicit = equations is not None and equations._overrides("velocity")
        return dataclasses.replace(problem, explicit=explicit)

    def _check(self, problem: Problem, record: Record) -> tuple[str, ...]:
        """Refuse what this solver cannot do, and return what the user should be told."""
        if record.two_time:
            raise ValueError("Only FixedPoint has two-time kernels: pass it as the solver")
        if self._pooled:
            refuse_in_the_limit(problem)
        return ()

    def _advice(self, problem: Problem, record: Record) -> str:
        """What to change when the working memory does not fit."""
        return "Use fewer `samples` and more `replicas`, or fewer examples in each phase."

    def _first_order_only(self, network: Network) -> dict[str, Setting]:
        """The settings whose second derivative this solver may get wrong, and whether it does."""
        if not network.activation.kinked:
            return {}
        # At 0, the differences through a kink have no step on one side, or on either.
        scales = {name: x for name, x in vars(network).items() if isinstance(x, jax.Array)}
        return {name: (value, value == 0) for name, value in scales.items()}

    def _enlarged(self, problem: Problem) -> "Solver | None":
        """The solver to try after this one has run out of rank."""
        return None


def refuse_in_the_limit(problem: Problem) -> None:
    fully_connected(problem.network, "The infinite-width limit")
    if getattr(problem.training, "optimizer", None) is not None:
        raise ValueError(
            "The limit is solved for linear update rules only, so it cannot take an `optimizer`: "
            "use `momentum`, `weight_decay` and `pull`, or solve with FiniteWidth"
        )
    _refuse_decay_under_a_new_velocity(problem)


def _refuse_decay_under_a_new_velocity(problem: Problem) -> None:
    states = problem.start and problem.start.states
    decayed = states is not None and states.parameters.retained is not None
    if problem.explicit and (problem.terms.weight_decay is not None or decayed):
        raise ValueError(
            "A new `velocity` acts on (θ − θ₀)/γ, which has no limit of its own under "
            "`weight_decay`, in this training or in that of `start`: leave one of the two out"
        )


def in_blocks(evaluate: Any, examples: int, block: int = 256) -> Any:
    """`evaluate(indices)` for all examples, a block at a time, to bound the memory."""
    blocks = -(-examples // block)
    if blocks == 1:
        return evaluate(jnp.arange(examples))
    size = -(-examples // blocks)
    indices = jnp.minimum(jnp.arange(blocks * size), examples - 1).reshape(blocks, size)
    results = jax.lax.map(jax.checkpoint(evaluate), indices)
    return jax.tree.map(lambda x: x.reshape(blocks * size, *x.shape[2:])[:examples], results)


def as_key(key: PRNGKeyArray | int | None) -> PRNGKeyArray:
    return jax.random.key(key or 0) if key is None or isinstance(key, int | np.integer) else key

"""Where training ended, kept so that other training can go on from there."""

import dataclasses
import math

import equinox as eqx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from ..problem._kept import KeptExamples
from ..problem._layout import Names
from ..problem._networks import Network
from ..problem._problem import Problem
from ..problem._sealed import Sealed
from ..problem._tasks import Task
from ..problem._training import GradientDescent, Training
from ..training._state import TrainState
from ._history import History
from ._own_code import without_own_code
from ._private import for_file


class SamplingDesign(eqx.Module):
    """What all replicas are drawn from.

    Attributes:
        directions: those of the inputs that get the most quasi-random noise.
        carried: the examples for which neurons hold coefficients, if they hold no weights.
        schedule: on two-time kernels, all the steps so far. They stand in for a state.
        conditioning_inputs: those whose initial fields are quasi-random in the deeper layers too.
    """

    key: PRNGKeyArray
    directions: Float[Array, "direction input"] | None = None
    carried: Float[Array, "carried input+1"] | None = None
    schedule: PyTree = None
    conditioning_inputs: Float[Array, "example input"] | None = None


class Junction(eqx.Module):
    """How a training goes on from its checkpoint.

    Attributes:
        stream: the number of its first order of minibatches, and the steps taken in that.
        trained: those of its tasks that the checkpoint's buffer draws from already.
        keeps_state: whether the optimiser's state carries on. None, if it is the same optimiser's.
    """

    stream: tuple[int, int] | Int[Array, " 2"]
    trained: tuple[int, ...] = eqx.field(static=True)
    keeps_state: bool | None = eqx.field(static=True)


class Checkpoint(eqx.Module):
    """Each replica's TrainState. Its initial weights are drawn again, from `key`.

    Attributes:
        settings: the network, the solver, and the design's schedule.
        scales: γ / γ_head for each output.
        optimizer: in words, what the states of the optimiser belong to.
        is_random: whether the replicas have drawn examples of their own.
        methods: the names of the methods whose states it holds.
        kept: the examples that their buffer draws from.
        own_code: in a file, marks of the user's code that it needs.
        even_inputs: format 2's name for the design's `conditioning_inputs`, which it has in place
            of `TrainState.summary`.
    """

    key: PRNGKeyArray
    states: TrainState | None
    directions: Float[Array, "direction input"] | None
    carried: Float[Array, "carried input+1"] | None
    scales: Float[Array, " output"] | None
    settings: Sealed
    outputs: int = eqx.field(static=True)
    example_shape: tuple[int, ...] = eqx.field(static=True)
    channel_axis: int | None = eqx.field(static=True)
    columns: tuple[Names | None, Names | None] = eqx.field(static=True)
    optimizer: str | None = eqx.field(static=True)
    is_random: bool = eqx.field(static=True, default=False)
    history: History = eqx.field(static=True, default=History())
    junction: Junction | None = None
    own_code: dict[str, tuple[str, Array]] | None = None
    methods: tuple[str, ...] = eqx.field(static=True, default=())
    kept: KeptExamples | None = None
    even_inputs: Float[Array, "example input"] | None = None

    network = property(lambda self: self.settings.opened()[0])
    solver = property(lambda self: self.settings.opened()[1])
    schedule = property(lambda self: self.settings.opened()[2])
    inputs = property(lambda self: math.prod(self.example_shape))

    def with_network(self, network: Network, solver: eqx.Module) -> "Checkpoint":
        return dataclasses.replace(self, settings=Sealed.of((network, solver, self.schedule)))

    def for_file(self) -> "Checkpoint":
        return without_own_code(for_file(self))


def optimizer_kind(training: Training) -> str | None:
    if not isinstance(training, GradientDescent):
        return None
    names = [name for name in ("momentum", "optimizer") if getattr(training, name) is not None]
    return " and ".join(names) or None


def make_checkpoint(
    problem: Problem, task: Task, design: SamplingDesign, states: TrainState | None
) -> Checkpoint:
    """Return a checkpoint that still lacks its network and solver."""
    columns, earlier = task._columns, problem.start.columns if problem.start else (None, None)
    kept = None
    if problem.final_buffer is not None:
        rows, weights = problem.final_buffer
        data = problem.x[rows], problem.y[rows], problem.heads[rows]
        kept = KeptExamples(*data, weights, problem.final_buffer_sizes)
    return Checkpoint(
        key=design.key,
        states=states,
        directions=design.directions,
        carried=design.carried,
        scales=problem.scales,
        settings=Sealed.of((None, None, design.schedule)),
        outputs=problem.num_outputs,
        example_shape=task.x.shape[1:],
        channel_axis=task.channel_axis,
        columns=(columns[0] or earlier[0], columns[1] or earlier[1]),
        optimizer=optimizer_kind(problem.training),
        is_random=problem.is_random,
        methods=tuple(type(method).__name__ for method in problem.methods),
        kept=kept,
    )

"""Real networks, trained by autodiff. They share none of the limit's update equations."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from ..equations._descent import Inertia
from ..equations._dynamics import Outputs
from ..equations._loops import moved, zeros
from ..problem._arrays import Scalar, divide, precision, unknown_name, whole
from ..problem._networks import ConvNet, Network
from ..problem._problem import Batch, Problem
from ..problem._protocol import Pace
from ..problem._status import Code
from ._architecture import Architecture, Dense, Function, Weights
from ._budget import float_bytes
from ._checkpoint import keeping, with_checkpoint
from ._convolutional import Convolutional
from ._driver import drive
from ._model import Model, Observation, Run, Solver, Stage, State, in_blocks
from ._record import Record, Timeline
from ._second_order import Setting
from ._sharding import at_once, over_replicas

_PARAMETERIZATIONS = ("mup", "neural_tangent")


class FiniteWidth(Solver):
    """Real networks of one width, as a check on the limit. A loss is the mean of their losses.

    Args:
        width: neurons, or channels, in each hidden layer.
        replicas: networks, each from its own seed.
        parameterization: "mup" uses the network's richness γ. "neural_tangent" has γ = 1/√width.
        base_width: with "mup", the width N₀ at which a richness of 1 is the neural-tangent
            parameterisation: γ becomes γ/√N₀.
    """

    width: int = eqx.field(static=True)
    replicas: int = eqx.field(static=True)
    parameterization: str = eqx.field(static=True)
    base_width: int = eqx.field(static=True)
    _pooled: ClassVar[bool] = False

    def __init__(
        self,
        *,
        width: int = 1024,
        replicas: int = 8,
        parameterization: str = "mup",
        base_width: int = 1,
    ):
        self.width = whole(width, "width")
        self.replicas = whole(replicas, "replicas")
        if parameterization not in _PARAMETERIZATIONS:
            raise unknown_name("parameterization", parameterization, _PARAMETERIZATIONS)
        self.parameterization = parameterization
        self.base_width = whole(base_width, "base_width")

    def _richness(self, network: Network) -> Scalar:
        if self.parameterization == "neural_tangent":
            return jnp.asarray(self.width**-0.5, float)
        return network.richness * self.base_width**-0.5

    def _check(self, problem: Problem, record: Record) -> tuple[str, ...]:
        if record.samples > self.width:
            raise ValueError(f"`Record(samples={record.samples})` exceeds the width, {self.width}")
        return super()._check(problem, record)

    def _bytes(self, problem: Problem, record: Record) -> float:
        copies = 5 + len(jax.tree.leaves(problem.terms)) + 2 * self.replicas * record.checkpoint
        weights, fields = _architecture(problem).sizes(record, self.width)
        return float_bytes() * (
            at_once(self.replicas) * (copies * weights + fields) + 2 * problem.x.size
        )

    def _advice(self, problem: Problem, record: Record) -> str:
        if isinstance(problem.network, ConvNet):
            return "Use a smaller `width` or `batch_size`."
        return "Use a smaller `width`, or `Causal` for the infinite-width limit."

    def _first_order_only(self, network: Network) -> dict[str, Setting]:
        """The form of the outputs that serves a tiny richness is right to first order in it."""
        tiny = self._richness(network) < precision() ** 0.5
        return super()._first_order_only(network) | dict(richness=(network.richness, tiny))

    def _run(self, problem: Problem, record: Record, timeline: Timeline, key: PRNGKeyArray) -> Run:
        # What the limit drops as 0 is O(1/γ) here, and an optimiser acts on θ itself.
        raw = problem.terms.weight_decay is not None or _optimizer(problem) is not None
        richness = self._richness(problem.network)
        trained = eqx.tree_at(lambda p: p.network.richness, problem, richness)
        key, earlier = (problem.start.key, problem.start.states) if problem.start else (key, None)

        def replica(key: PRNGKeyArray, earlier: State | None) -> Run:
            # A key of its own, so that networks are independent of a limit solved with this key.
            layers = _architecture(trained)
            weights = layers.initialize(self.width, jax.random.fold_in(key, 2))
            run, state = drive(_Network(layers, weights, earlier), trained, record, timeline)
            if raw or not layers.has_lazy_form:
                least = 0 if layers.has_lazy_form else precision() ** 0.7
                code = jnp.where(richness <= least, int(Code.NO_RICHNESS), run.status.code)
                run = eqx.tree_at(lambda run: run.status.code, run, code)
            return keeping(run, state, record)

        run = over_replicas(replica, key, self.replicas, earlier)
        return with_checkpoint(run, problem, key, None)


def _architecture(problem: Problem) -> Architecture:
    return (Convolutional if isinstance(problem.network, ConvNet) else Dense)(problem)


def _optimizer(problem: Problem) -> Any:
    return getattr(problem.training, "optimizer", None)


@contextlib.contextmanager
def _naming_the_optimizer() -> Iterator[None]:
    try:
        yield
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            "A schedule inside `optimizer` gets a traced step, so it cannot use `if` or `math`: "
            "write it with `jnp.where`, or pass it as `learning_rate`"
        ) from error
    except (TypeError, AttributeError) as error:
        raise ValueError(
            "The `optimizer` needs more than a gradient, the weights, and `value`, `grad` and "
            f"`value_fn`, which are all that it gets ({error})"
        ) from error


class _Network(Model):
    """The weights are θ₀ + γ u, and u is what is stored: in θ itself, the steps of a lazy network
    would be lost to rounding. θ ← θ − η γ² N ∇_θ is then u ← u − η N ∇_u."""

    architecture: Architecture
    initial: Weights
    earlier: State | None

    @property
    def problem(self) -> Problem:
        return self.architecture.problem

    def start(self) -> State:
        return self.earlier or State(zeros(self.initial), self.architecture.first_memory())

    def inertia(self, parameters: Weights, problem: Problem) -> Inertia:
        inertia, optimizer = super().inertia(parameters, problem), _optimizer(problem)
        if optimizer is None:
            return inertia
        weights = moved(self.initial, parameters, problem.network.richness)
        with _naming_the_optimizer():
            state = optimizer.init(weights)
        # Weakly typed leaves would change their type in the first step.
        return dataclasses.replace(inertia, velocity=jax.tree.map(jnp.asarray, state))

    def enter(self, state: State, batch: Batch) -> tuple[Stage, State]:
        raw = self.architecture.in_training(batch)
        return _NetworkStage(batch, self, raw, raw(self.initial)), state

    def by_regime(self, use: Any, raw: Function, untrained: Outputs) -> Any:
        """`use(f)`, for the outputs f(u) in the form that is accurate at this richness."""
        richness = self.problem.network.richness

        def quotient(u: Weights) -> Outputs:
            return divide(raw(moved(self.initial, u, richness)) - untrained, richness)

        def derivative(u: Weights) -> Outputs:
            return jax.jvp(raw, (moved(self.initial, u, richness / 2),), (u,))[1]

        if not self.architecture.has_lazy_form:
            return use(quotient)
        tiny = richness < precision() ** 0.5
        return jax.lax.cond(tiny, lambda: use(derivative), lambda: use(quotient))

    def observe(self, state: State, record: Record) -> Observation:
        def evaluate(rows: Array) -> Outputs:
            raw = self.architecture.at_record(rows, state.memory)
            return self.by_regime(lambda f: f(state.parameters), raw, raw(self.initial))

        outputs = in_blocks(evaluate, len(self.problem.x), self.architecture.block)
        if not (record.kernels or record.samples):
            return Observation(outputs)
        weights = moved(self.initial, state.parameters, self.problem.network.richness)
        return self.architecture.inspect(weights, state.memory, record, outputs)


class _NetworkStage(Stage):
    network: _Network
    raw: Function
    untrained: Outputs

    def _gradient(self, u: Weights) -> tuple[Weights, Outputs]:
        def differentiate(f: Any) -> tuple[Weights, Outputs]:
            def objective(u: Weights) -> tuple[Scalar, Outputs]:
                outputs = f(u)
                return u.readout.shape[1] * self.batch.objective(outputs), outputs

            return jax.grad(objective, has_aux=True)(u)

        return self.network.by_regime(differentiate, self.raw, self.untrained)

    def velocity(self, state: State) -> tuple[Weights, Outputs]:
        gradient, outputs = self._gradient(state.parameters)
        return jax.tree.map(jnp.negative, gradient), outputs

    def step(self, state: State, pace: Pace) -> tuple[State, Outputs]:
        gradient, outputs = self._gradient(state.parameters)
        memory = self.network.architecture.remember(state.memory, self.batch)
        state = dataclasses.replace(state, memory=memory)
        return self.moved(state, gradient, outputs, pace, self._update), outputs

    def _value(self, anchor: Weights | None, pull: Scalar | None, weights: Weights) -> Scalar:
        """What an optimiser's gradient is that of: γ² N loss, with the pull's penalty."""
        richness = self.network.problem.network.richness
        u = jax.tree.map(lambda x: divide(x, richness), moved(weights, self.network.initial, -1))
        outputs = divide(self.raw(weights) - self.untrained, richness)
        value = u.readout.shape[1] * self.batch.objective(outputs)
        if pull is not None:
            value += pull / 2 * sum(jnp.sum(x**2) for x in jax.tree.leaves(moved(u, anchor, -1)))
        return richness**2 * value

    def _update(self, u: Weights, gradient: Weights, inner: Any, anchor: Any, pace: Pace) -> Any:
        import optax

        problem, initial, terms = self.network.problem, self.network.initial, pace.terms
        richness, optimizer = problem.network.richness, _optimizer(problem)
        inverse = divide(jnp.ones(()), richness)
        if terms.pull is not None:
            gradient = moved(gradient, moved(u, anchor, -1), terms.pull)
        if optimizer is None:
            if terms.weight_decay is not None:
                gradient = moved(gradient, moved(u, initial, inverse), terms.weight_decay)
            if terms.momentum is not None:
                gradient = inner = optax.trace(terms.momentum).update(
                    gradient, optax.TraceState(inner)
                )[0]
            updates = optax.sgd(pace.rate).update(gradient, optax.sgd(0.0).init(u))[0]
        else:
            raw = optax.tree.scale(richness, gradient)
            weights = moved(initial, u, richness)
            value = functools.partial(self._value, anchor, terms.pull)
            with _naming_the_optimizer():
                updates, inner = optax.with_extra_args_support(optimizer).update(
                    raw, inner, weights, value=value(weights), grad=raw, value_fn=value
                )
            updates = optax.tree.scale(pace.rate * inverse, updates)
        if terms.layer_rates is not None:
            updates = updates.by_layer(terms.layer_rates)
        return optax.apply_updates(u, updates), inner

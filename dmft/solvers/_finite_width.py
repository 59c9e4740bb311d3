"""Real networks, trained by autodiff. They share none of the limit's update equations."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..equations._dynamics import Outputs
from ..equations._loops import moved, zeros
from ..problem._arrays import Scalar, contract, divide, precision, whole
from ..problem._networks import MLP, hidden_scales
from ..problem._problem import Batch, Problem
from ._budget import at_once, float_bytes, inspected_fields
from ._driver import drive
from ._model import Clock, Model, Observation, Run, Solver, Stage, State, in_blocks, over_replicas
from ._population import inspect
from ._record import Record, Timeline
from ._sampling import normal

Inputs = Float[Array, "example input"]


class FiniteWidth(Solver):
    """Real networks of one width, as a check on the limit. A loss is the mean of their losses.

    Args:
        width: neurons in each hidden layer.
        replicas: networks, each from its own seed.
    """

    width: int = eqx.field(static=True)
    replicas: int = eqx.field(static=True)
    _pooled: ClassVar[bool] = False

    def __init__(self, *, width: int = 1024, replicas: int = 8):
        self.width = whole(width, "width")
        self.replicas = whole(replicas, "replicas")

    def _check(self, problem: Problem, record: Record) -> tuple[str, ...]:
        if record.samples > self.width:
            raise ValueError(f"`Record(samples={record.samples})` exceeds the width, {self.width}")
        return super()._check(problem, record)

    def _bytes(self, problem: Problem, record: Record) -> float:
        depth = problem.network.depth
        batch = max(problem.members.shape[1], min(len(problem.x), 256))
        rows = 5 * (problem.x.shape[1] + (depth - 1) * self.width) + 4 * depth * batch
        rows += inspected_fields(problem, record)
        return float_bytes() * (at_once(self.replicas) * self.width * rows + 2 * problem.x.size)

    def _advice(self, problem: Problem, record: Record) -> str:
        return "Use a smaller `width`, or `Causal` for the infinite-width limit."

    def _run(self, problem: Problem, record: Record, timeline: Timeline, key: PRNGKeyArray) -> Run:
        def replica(key: PRNGKeyArray) -> Run:
            # A key of its own, so that networks are independent of a limit solved with this key.
            weights = _initialize(problem, self.width, jax.random.fold_in(key, 2))
            return drive(_Network(problem, weights), problem, record, timeline)[0]

        return over_replicas(replica, key, self.replicas)


class _Weights(eqx.Module):
    matrices: tuple[Float[Array, "fan_in width"], ...]
    biases: Float[Array, "layer width"]
    readout: Float[Array, "output width"]
    output_bias: Float[Array, " output"]


def _initialize(problem: Problem, width: int, key: PRNGKeyArray) -> _Weights:
    network = problem.network
    *keys, bias_key, readout_key = jax.random.split(key, network.depth + 2)
    fans = [problem.x.shape[1]] + [width] * (network.depth - 1)
    return _Weights(
        tuple(network.weight_init * normal(k, n, width) for k, n in zip(keys, fans, strict=True)),
        network.bias_init * normal(bias_key, network.depth, width),
        network.readout_init * normal(readout_key, problem.num_outputs, width),
        jnp.zeros(problem.num_outputs),
    )


def _forward(
    network: MLP, weights: _Weights, x: Inputs, nudges: Any = None
) -> tuple[Outputs, list[Array]]:
    """wᵀ φ(h^L) / N + σc c / √N, and each layer's h. `nudges` are added to h, to find ∂f/∂h."""
    layers: list[Array] = []
    features, scales = x, (network.weight_scale, network.bias_scale)
    for number, (matrix, bias) in enumerate(zip(weights.matrices, weights.biases, strict=True)):
        h = contract("ij,jn->in", features, matrix) * (scales[0] * len(matrix) ** -0.5)
        h += scales[1] * bias
        if network.skip and layers:
            h += layers[-1]
        layers.append(h if nudges is None else h + nudges[number])
        features, scales = network.activation(layers[-1]), hidden_scales(network)
    width = features.shape[1]
    outputs = contract("in,cn->ic", features, weights.readout) / width
    return outputs + network.output_bias_scale * width**-0.5 * weights.output_bias, layers


class _Network(Model):
    """The weights are θ₀ + γ u, and u is what is stored: in θ itself, the steps of a lazy network
    would be lost to rounding. θ ← θ − η γ² N ∇_θ is then u ← u − η N ∇_u."""

    problem: Problem
    initial: _Weights

    def start(self) -> State:
        return State(zeros(self.initial))

    def enter(self, state: State, batch: Batch) -> tuple[Stage, State]:
        x = self.problem.x[batch.indices]
        return _NetworkStage(self, x, self.raw(self.initial, x), batch), state

    def raw(self, weights: _Weights, x: Inputs) -> Outputs:
        return _forward(self.problem.network, weights, x)[0]

    def by_regime(self, use: Any, x: Inputs, untrained: Outputs) -> Any:
        """`use(f)`, for the outputs f(u) in the form that is accurate at this richness."""
        richness = self.problem.network.richness

        def quotient(u: _Weights) -> Outputs:
            return divide(self.raw(moved(self.initial, u, richness), x) - untrained, richness)

        def derivative(u: _Weights) -> Outputs:
            middle = moved(self.initial, u, richness / 2)
            return jax.jvp(lambda weights: self.raw(weights, x), (middle,), (u,))[1]

        tiny = richness < precision() ** 0.5
        return jax.lax.cond(tiny, lambda: use(derivative), lambda: use(quotient))

    def observe(self, state: State, record: Record) -> Observation:
        problem, network = self.problem, self.problem.network

        def evaluate(rows: Array) -> Outputs:
            x = problem.x[rows]
            return self.by_regime(lambda f: f(state.parameters), x, self.raw(self.initial, x))

        outputs = in_blocks(evaluate, len(problem.x))
        if not (record.kernels or record.samples):
            return Observation(outputs)
        weights = moved(self.initial, state.parameters, network.richness)
        x, width = problem.x[: problem.trained], weights.readout.shape[1]

        def nudged(nudges: list[Array]) -> tuple[Array, list[Array]]:
            raw, layers = _forward(network, weights, x, nudges)
            return width * raw.sum(axis=0), layers

        still = [jnp.zeros((len(x), width))] * network.depth
        gradients, layers = jax.jacrev(nudged, has_aux=True)(still)
        return inspect(problem, network, record, outputs, layers, gradients)


class _NetworkStage(Stage):
    network: _Network
    x: Inputs
    untrained: Outputs
    batch: Batch

    def _gradient(self, u: _Weights) -> tuple[_Weights, Outputs]:
        def differentiate(f: Any) -> tuple[_Weights, Outputs]:
            def objective(u: _Weights) -> tuple[Scalar, Outputs]:
                outputs = f(u)
                return u.readout.shape[1] * self.batch.objective(outputs), outputs

            return jax.grad(objective, has_aux=True)(u)

        return self.network.by_regime(differentiate, self.x, self.untrained)

    def velocity(self, state: State) -> tuple[_Weights, Outputs]:
        gradient, outputs = self._gradient(state.parameters)
        return jax.tree.map(jnp.negative, gradient), outputs

    def step(self, state: State, rate: Scalar, clock: Clock) -> tuple[State, Outputs]:
        import optax

        gradient, outputs = self._gradient(state.parameters)
        optimizer = optax.sgd(rate)
        updates, _ = optimizer.update(gradient, optimizer.init(state.parameters))
        return State(optax.apply_updates(state.parameters, updates)), outputs

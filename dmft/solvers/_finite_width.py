"""Real networks, trained by autodiff. They share none of the limit's update equations."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..equations._descent import Inertia
from ..equations._dynamics import Outputs
from ..equations._loops import moved, zeros
from ..problem._arrays import Scalar, contract, divide, precision, unknown_name, whole
from ..problem._networks import MLP, hidden_scales
from ..problem._problem import Batch, Problem
from ..problem._protocol import Pace
from ..problem._status import Code
from ._budget import at_once, float_bytes, inspected_fields
from ._checkpoint import keeping, with_checkpoint
from ._driver import drive
from ._model import Model, Observation, Run, Solver, Stage, State, in_blocks, over_replicas
from ._population import inspect
from ._record import Record, Timeline
from ._sampling import normal

Inputs = Float[Array, "example input"]

_PARAMETERIZATIONS = ("mup", "neural_tangent")


class FiniteWidth(Solver):
    """Real networks of one width, as a check on the limit. A loss is the mean of their losses.

    Args:
        width: neurons in each hidden layer.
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

    def _richness(self, network: MLP) -> Scalar:
        if self.parameterization == "neural_tangent":
            return jnp.asarray(self.width**-0.5, float)
        return network.richness * self.base_width**-0.5

    def _check(self, problem: Problem, record: Record) -> tuple[str, ...]:
        if record.samples > self.width:
            raise ValueError(f"`Record(samples={record.samples})` exceeds the width, {self.width}")
        return super()._check(problem, record)

    def _bytes(self, problem: Problem, record: Record) -> float:
        depth = problem.network.depth
        batch = max(problem.batch_size, min(len(problem.x), 256))
        rows = 5 * (problem.x.shape[1] + (depth - 1) * self.width) + 4 * depth * batch
        rows += inspected_fields(problem, record)
        copies = len(jax.tree.leaves(problem.terms)) + 2 * self.replicas * record.checkpoint
        rows += copies * (problem.x.shape[1] + (depth - 1) * self.width)
        return float_bytes() * (at_once(self.replicas) * self.width * rows + 2 * problem.x.size)

    def _advice(self, problem: Problem, record: Record) -> str:
        return "Use a smaller `width`, or `Causal` for the infinite-width limit."

    def _run(self, problem: Problem, record: Record, timeline: Timeline, key: PRNGKeyArray) -> Run:
        # What the limit drops as 0 is O(1/γ) here, and an optimiser acts on θ itself.
        raw = problem.terms.weight_decay is not None or _optimizer(problem) is not None
        richness = self._richness(problem.network)
        trained = eqx.tree_at(lambda p: p.network.richness, problem, richness)
        key, earlier = (problem.start.key, problem.start.states) if problem.start else (key, None)

        def replica(key: PRNGKeyArray, earlier: State | None) -> Run:
            # A key of its own, so that networks are independent of a limit solved with this key.
            weights = _initialize(problem, self.width, jax.random.fold_in(key, 2))
            run, state = drive(_Network(trained, weights, earlier), trained, record, timeline)
            if raw:
                code = jnp.where(richness == 0, int(Code.NO_RICHNESS), run.status.code)
                run = eqx.tree_at(lambda run: run.status.code, run, code)
            return keeping(run, state, record)

        run = over_replicas(replica, key, self.replicas, earlier)
        return with_checkpoint(run, problem, self, key, None)


def _optimizer(problem: Problem) -> Any:
    return getattr(problem.training, "optimizer", None)


class _Weights(eqx.Module):
    matrices: tuple[Float[Array, "fan_in width"], ...]
    biases: Float[Array, "layer width"]
    readout: Float[Array, "output width"]
    output_bias: Float[Array, " output"]

    def by_layer(self, factors: Float[Array, " layer"]) -> "_Weights":
        matrices = tuple(factors[layer] * matrix for layer, matrix in enumerate(self.matrices))
        last = factors[-1]
        return _Weights(
            matrices, factors[:-1, None] * self.biases, last * self.readout, last * self.output_bias
        )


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
    earlier: State | None

    def start(self) -> State:
        return self.earlier or State(zeros(self.initial))

    def inertia(self, parameters: _Weights, problem: Problem) -> Inertia:
        inertia, optimizer = super().inertia(parameters, problem), _optimizer(problem)
        if optimizer is None:
            return inertia
        weights = moved(self.initial, parameters, problem.network.richness)
        return dataclasses.replace(inertia, velocity=optimizer.init(weights))

    def enter(self, state: State, batch: Batch) -> tuple[Stage, State]:
        x = self.problem.x[batch.indices]
        return _NetworkStage(batch, self, x, self.raw(self.initial, x)), state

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

    def step(self, state: State, pace: Pace) -> tuple[State, Outputs]:
        gradient, outputs = self._gradient(state.parameters)
        return self.moved(state, gradient, outputs, pace, self._update), outputs

    def _update(self, u: _Weights, gradient: _Weights, inner: Any, anchor: Any, pace: Pace) -> Any:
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
            updates, inner = optimizer.update(raw, inner, moved(initial, u, richness))
            updates = optax.tree.scale(pace.rate * inverse, updates)
        if terms.layer_rates is not None:
            updates = updates.by_layer(terms.layer_rates)
        return optax.apply_updates(u, updates), inner

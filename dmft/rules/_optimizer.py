"""An update rule with its methods: all that lies between the outputs and the next parameters."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from ..methods._base import Method
from ..methods._early_stopping import EarlyStopping, EarlyStoppingState
from ..methods._evaluator import Evaluator, Passes
from ..methods._layer_rates import LayerRates
from ..methods._pull import Pull
from ..methods._weight_decay import WeightDecay
from ..problem._arrays import Scalar, divide
from ..problem._batch import Batch
from ..problem._losses import Outputs
from ..problem._problem import Problem
from ..problem._protocol import Hyperparameters, StepInfo
from ..problem._training import SteppedFlow
from ..problem._units import UnitCoordinates
from ._base import UpdateRule
from ._descent import AdamsBashforth, Descent
from ._mup import MuP, MuPInUnits
from ._optax import RawOptax
from ._units import MethodInUnits, RuleInUnits

Signal = Callable[[Batch, Outputs], Outputs]


class OptState(eqx.Module):
    """What the rule remembers, and what each method does."""

    rule: PyTree = None
    methods: tuple[PyTree, ...] = ()


class Optimizer(eqx.Module):
    """By default, plain descent. It acts on any pytree of parameters.

    The built-in parts are linear. So the same optimiser moves the learned weights, the share that
    is left of the initial ones, and the kernel through which a past signal acts on the present.
    """

    rule: UpdateRule = Descent()
    methods: tuple[Method, ...] = ()

    def init(self, parameters: PyTree) -> OptState:
        return OptState(self.rule.init(parameters), tuple(m.init(parameters) for m in self.methods))

    @property
    def chosen(self) -> list[MethodInUnits]:
        """The methods from `GradientDescent(method=)`."""
        return [method for method in self.methods if isinstance(method, MethodInUnits)]

    @property
    def needs_richness(self) -> bool:
        """Whether the rule reads θ / γ."""
        return isinstance(self.rule, MuPInUnits) and self.rule.initial is not None

    def with_network(
        self,
        info: StepInfo,
        batch: Batch,
        passes_on: Callable[[Batch], Passes],
        parameters: PyTree,
        *,
        divisible: bool = False,
    ) -> StepInfo:
        """Return `info`, with the network for methods to run."""
        if not self.chosen:
            return info
        network = Evaluator(batch, passes_on, parameters, self.chosen[0].units, divisible)
        return dataclasses.replace(info, network=network)

    def signal(
        self, state: OptState, batch: Batch, outputs: Outputs, info: StepInfo, of_loss: Signal
    ) -> tuple[Outputs, Scalar]:
        """Return the error signal, which is `of_loss` plus the methods' terms, and the loss."""
        pairs = list(zip(self.methods, state.methods, strict=True))
        for method, own in pairs:
            batch = method.batch(own, batch, info)

        def of_methods(batch: Batch, outputs: Outputs) -> Outputs:
            def total(outputs: Outputs) -> Scalar:
                at_heads = batch._at_heads(outputs)
                return jnp.stack([m.loss(own, batch, at_heads, info) for m, own in pairs]).sum()

            return -jax.grad(total)(outputs)

        signal = of_loss(batch, outputs)
        if any(method._overrides("loss") for method in self.methods):
            signal += batch._without_idle(of_methods, outputs)
        return signal, batch.objective(outputs)

    def step(
        self,
        parameters: PyTree,
        state: OptState,
        gradient: PyTree,
        loss: Scalar,
        info: StepInfo,
        objective: Callable[[PyTree], Scalar] | None = None,
    ) -> tuple[PyTree, OptState]:
        """Return the parameters and the state after one step.

        `objective` is the function that `gradient` is the gradient of, where there is one.
        """
        pairs = list(zip(self.methods, state.methods, strict=True))

        pulls = [(m, m._anchor(own, parameters, info)) for m, own in pairs if isinstance(m, Pull)]

        def penalized(parameters: PyTree) -> Scalar:
            assert objective is not None
            return objective(parameters) + sum(m._penalty(a, parameters, info) for m, a in pulls)

        info = dataclasses.replace(info, loss=loss, _objective=objective and penalized)
        total = gradient
        for method, own in pairs:
            total = method.gradient(own, total, parameters, info)
        if any(method._overrides("loss") for method in self.chosen):
            # `update` hooks get the task's own gradient. The compiler drops it if none reads it.
            batch = info.network.batch
            gradient = info.network._own_gradient(lambda f, _: batch.weights @ batch.losses(f))
        before = state.rule
        if info.hyperparameters.reset is not None:
            afresh = (info.step == 0) & (info.hyperparameters.reset > 0)
            before = optax.tree.where(afresh, self.rule.init(parameters), before)
        update, rule_state = self.rule.update(before, total, parameters, info)
        update = optax.tree.scale(info.rate, update)
        states: list[PyTree] = []
        for method, own in pairs:
            update, own = method.update(own, update, gradient, parameters, info)
            if isinstance(own, EarlyStoppingState):  # it comes last, and idles the others
                rule_state = optax.tree.where(own.stopped, before, rule_state)
                states = [
                    optax.tree.where(own.stopped, old, new) if isinstance(m, MethodInUnits) else new
                    for (m, old), new in zip(pairs, states, strict=False)
                ]
            states.append(own)
        return optax.tree.add(parameters, update), OptState(rule_state, tuple(states))

    def end_phase(self, parameters: PyTree, state: OptState, info: StepInfo) -> OptState:
        pairs = zip(self.methods, state.methods, strict=True)
        return OptState(state.rule, tuple(m.end_phase(own, parameters, info) for m, own in pairs))

    def stats(self, state: OptState) -> dict[str, Array]:
        stopping = [own for own in state.methods if isinstance(own, EarlyStoppingState)]
        return {"steps_taken": stopping[0].steps_taken} if stopping else {}

    def for_outputs(self, state: OptState, zeros: Outputs) -> tuple["Optimizer", OptState]:
        """Return the part that can move a correction to the outputs, which starts at `zeros`.

        Outputs have no layers and no single weights. They stop when the parameters do.
        """
        rule = self.rule if isinstance(self.rule, Descent) else Descent()
        methods, states = [], []
        for method, own in zip(self.methods, state.methods, strict=True):
            if isinstance(method, EarlyStopping):
                states.append(dataclasses.replace(own, parameters=zeros))
            elif isinstance(method, WeightDecay | Pull):
                states.append(method.init(zeros))
            else:
                continue
            methods.append(method)
        return Optimizer(rule, tuple(methods)), OptState(rule.init(zeros), tuple(states))


def optimizer_of(
    problem: Problem,
    units: UnitCoordinates | None = None,
    *,
    hyperparameters: Hyperparameters | None = None,
    initial: Callable[[], PyTree] | None = None,
    is_limit: bool = True,
    holds_initial: bool = False,
) -> Optimizer:
    """Assemble what the problem's training asks for.

    Args:
        units: needed for an optimiser, a user's rule or methods.
        hyperparameters: in place of the problem's own.
        initial: gives the initial weights, for what acts on the weights themselves.
        is_limit: False for a real network.
        holds_initial: whether the model keeps its initial weights whole, and adds what it learns.
    """
    given = problem.hyperparameters if hyperparameters is None else hyperparameters
    richness, chosen = problem.network.richness, problem.optimizer
    rule: UpdateRule = Descent(given.momentum is not None)
    if isinstance(problem.training, SteppedFlow):
        rule = AdamsBashforth()
    elif chosen is not None:
        assert units is not None and initial is not None
        if isinstance(chosen, MuP):
            rule = MuPInUnits.of(chosen, units, initial, is_limit)
        elif isinstance(chosen, UpdateRule):
            rule = RuleInUnits(chosen, units)
        else:
            rule = RawOptax(chosen, initial(), richness)
    methods: list[Method] = []
    if given.layer_rates is not None:
        methods.append(LayerRates())
    for method in problem.methods:
        assert units is not None
        methods.append(MethodInUnits(method, units, problem))
    # As in a script, these two belong to the optimiser's step: no method sees them in its gradient.
    if given.weight_decay is not None:
        start = initial() if holds_initial and initial is not None else None
        methods.append(WeightDecay(optax.tree.scale(divide(jnp.ones(()), richness), start)))
    if given.pull is not None:
        methods.append(Pull())
    if given.stop_loss is not None:
        methods.append(EarlyStopping(problem.num_phases))
    return Optimizer(rule, tuple(methods))

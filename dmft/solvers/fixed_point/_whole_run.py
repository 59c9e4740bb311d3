"""FixedPoint on two-time kernels: all of training, on all examples, is one unknown."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from ..._arrays import Scalar, frozen, root
from ..._loops import zeros
from ...equations._kernels import with_outputs
from ...equations._lazy import initial_kernels
from ...equations._order_parameters import Noise, OrderParameters, TwoTimeKernels, Window
from ...equations._saddle_point import SaddlePoint
from ...estimators._estimator import Estimator
from ...estimators._two_time import KernelMemory
from ...interpreters._limit import Limit
from ...networks._activations import blunted
from ...networks._layout import RETAINED
from ...networks._network import Stack
from ...problem._problem import Problem
from ...rules._optimizer import optimizer_of
from ..population._kernel_machine import apply_kernel
from ..population._sampling import normal, signs
from ..population._weights import scale_of, weights_of
from ._iteration import Iteration, Progress, converge, precondition, update
from ._unrolled import UnrolledSchedule, past_size

_BENDING = 0.3  # of the initial RMS field: the smoothing of φ″, which only the responses use


def whole_window(
    problem: Problem,
    schedule: UnrolledSchedule,
    outer: dict[str, Estimator],
    key: PRNGKeyArray,
    smoothing: float,
) -> Window:
    network = cast(Stack, problem.network)
    if network.depth > 1 and network.activation.kinked:
        size = schedule.field_size
        activation = blunted(network.activation, smoothing * size, max(smoothing, _BENDING) * size)
        network = eqx.tree_at(lambda n: n.activation, network, activation)
    (examples, outputs), times = schedule.batch.targets.shape, len(schedule.weights)
    decays = schedule.infos.hyperparameters.weight_decay is not None
    outer = {name: estimator.on(jnp.arange(examples)) for name, estimator in outer.items()}
    first = [outer[name] for name in problem.layout.sites[0].names if name in outer]
    initial = functools.reduce(jnp.add, (part.initial(schedule.x) for part in first))
    for site in problem.layout.hidden:  # each step fills these from the order parameters
        scale = scale_of(site, weights_of(problem)[site.name])
        outer[site.name] = KernelMemory(scale, jnp.ones(()), *[jnp.zeros((1, 0))] * 4)
    samples, start = initial.shape[1], {name: one.zeros() for name, one in outer.items()}
    start |= {RETAINED: jnp.ones(network.depth + 1)} if decays else {}

    def noise(key: PRNGKeyArray) -> Noise:
        keys = jax.random.split(key, 4)
        return Noise(
            normal(keys[0], times + (times if decays else 1), examples, samples),
            normal(keys[1], times, outputs, examples, samples),
            signs(keys[2], times, examples, samples),
            signs(keys[3], times, outputs, examples, samples),
        )

    optimizer = optimizer_of(problem, hyperparameters=schedule.infos.hyperparameters)
    return Window(
        neurons=Limit(network, problem.layout, outer, schedule.x, untrained={0: initial}),
        start=start,
        optimizer=optimizer,
        optimizer_state=optimizer.init(start),
        batch=schedule.batch,
        weights=schedule.weights,
        infos=schedule.infos,
        length=jnp.int32(times),
        scale=problem.target_scale,
        trained=schedule.trained,
        noise=tuple(map(noise, jax.random.split(jax.random.fold_in(key, 1), network.depth - 1))),
        most_trained=max(problem.members.shape[1], past_size(problem)[1]),
    )


def lazy_guess(equations: SaddlePoint, window: Window) -> OrderParameters:
    """The order parameters of a network whose kernels never move."""
    lazy = initial_kernels(window.network, window.neurons.x, window.neurons.x)
    times, (examples, outputs) = len(window.rates), window.batch.targets.shape
    still = jnp.zeros((times, examples, outputs))
    guess = precondition(equations, window, still, still, lambda _, s: apply_kernel(lazy.ntk, s))
    forward, backward = (times, examples), (times, outputs, examples)

    def kernels(feature: Array, gradient: Array) -> TwoTimeKernels:
        same_output = jnp.eye(outputs)[:, None, None, :, None] * gradient[:, None, None, :]
        total = len(window.noise[0].forward)
        first = total - times
        return TwoTimeKernels(
            moments=jnp.zeros((total, examples) * 2).at[:first, :, :first].set(feature[:, None]),
            gradient_kernel=jnp.broadcast_to(same_output, backward * 2),
            change_response=jnp.zeros(forward + backward),
            backward_response=jnp.zeros(backward + forward),
            equal_time_response=jnp.zeros(backward),
        )

    ntk = jnp.broadcast_to(with_outputs(lazy.ntk, outputs), (times, *(examples, outputs) * 2))
    return OrderParameters(guess, tuple(map(kernels, lazy.feature[:-1], lazy.gradient[1:])), ntk)


def _iterate(
    equations: SaddlePoint, window: Window, rule: Iteration
) -> tuple[OrderParameters, Array, Progress]:
    """Train only up to a horizon, and move it on from each converged solution."""
    steps = len(window.rates) - 1

    def until(horizon: Array) -> Window:
        rates = jnp.where(jnp.arange(steps + 1) < horizon, window.rates, 0)
        return eqx.tree_at(lambda w: w.infos.rate, window, rates)

    def extend(carry: tuple[OrderParameters, Array, Progress]) -> Any:
        order, reached, progress = carry
        length = jnp.minimum(progress.size, steps - reached)
        part = until(reached + length)
        guess = optax.tree.where(reached == 0, lazy_guess(equations, part), order)
        step = functools.partial(update, equations, part)
        attempt = converge(step, guess, rule, abort_early=rule.adapt & (length > 1))
        order, reached = optax.tree.where(
            attempt.converged, (attempt.value, reached + length), carry[:2]
        )
        return order, reached, progress.after(attempt, length, rule)

    def unfinished(carry: tuple[OrderParameters, Array, Progress]) -> Array:
        return ((carry[1] < steps) | (carry[2].stats["windows"] == 0)) & ~carry[2].failed

    blank = zeros(eqx.filter_eval_shape(lazy_guess, equations, window))
    return jax.lax.while_loop(unfinished, extend, (blank, jnp.int32(0), Progress.start(rule)))


@eqx.filter_custom_jvp
def _implicit(
    setting: tuple[SaddlePoint, Window], order: OrderParameters, *, rule: Iteration
) -> OrderParameters:
    """`order`, a fixed point of F, with the derivative that solves (1 − ∂F/∂order) δ = δF."""
    return dataclasses.replace(order, ntk=None)  # it only steers the iteration, and is no unknown


@_implicit.def_jvp
def _implicit_jvp(primals: PyTree, tangents: PyTree, *, rule: Iteration) -> Any:
    setting, ntk, order = primals[0], primals[1].ntk, _implicit(*primals, rule=rule)

    def mapped(setting: tuple[SaddlePoint, Window], order: OrderParameters) -> OrderParameters:
        new = update(*setting, dataclasses.replace(order, ntk=ntk))[0]
        return dataclasses.replace(new, ntk=None)

    push = eqx.filter_jvp(lambda setting: mapped(setting, order), (setting,), (tangents[0],))[1]
    push = jax.tree.map(lambda x, t: jnp.zeros_like(x) if t is None else t, order, push)
    _, jacobian = jax.linearize(functools.partial(mapped, setting), order)

    def matvec(v: OrderParameters) -> OrderParameters:
        return jax.tree.map(jnp.subtract, v, jacobian(v))

    solve = functools.partial(_richardson, rule=rule)
    return order, jax.lax.custom_linear_solve(matvec, push, solve, transpose_solve=solve)


def _richardson(matvec: Callable[[PyTree], PyTree], target: PyTree, *, rule: Iteration) -> Any:
    """The same iteration as for the fixed point, linearised. The Jacobian is never formed."""

    def square(tree: PyTree) -> Scalar:
        return jnp.stack([jnp.sum(leaf**2) for leaf in jax.tree.leaves(tree)]).sum()

    def step(v: PyTree) -> tuple[Any, Scalar]:
        gap = jax.tree.map(jnp.subtract, target, matvec(v))
        size = jnp.maximum(square(target), square(v))
        return jax.tree.map(jnp.add, v, gap), root(square(gap) / jnp.where(size > 0, size, 1))

    patient = Iteration(rule.tolerance / 10, 4 * rule.max_iterations, 1, 1, False)
    attempt = converge(step, target, patient, abort_early=jnp.array(False))
    return eqx.error_if(
        attempt.value,
        ~attempt.converged,
        "The fixed point's derivative did not converge: raise `max_iterations`, or use Causal.",
    )


def fixed_point(
    equations: SaddlePoint, window: Window, rule: Iteration
) -> tuple[OrderParameters, Int[Array, ""], Progress]:
    """Return the differentiable fixed point, the steps that it has reached, and its account."""
    order, reached, progress = _iterate(frozen(equations), frozen(window), rule)
    return _implicit((equations, window), order, rule=rule), reached, progress

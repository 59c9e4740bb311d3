"""FixedPoint on two-time kernels: all of training, on all examples, is one unknown."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ..equations._descent import at_rest
from ..equations._dynamics import Wiring
from ..equations._kernels import sample_kernels
from ..equations._lazy import initial_kernels
from ..equations._loops import select, zeros
from ..equations._order_parameters import Noise, OrderParameters, TwoTimeKernels, Window
from ..equations._saddle_point import Paths, SaddlePoint, distance, precondition
from ..equations._two_time import second_moment
from ..problem._activations import blunted
from ..problem._arrays import Scalar, frozen, root
from ..problem._networks import Network
from ..problem._problem import Problem
from ..problem._status import Code, code_if, note, success
from ._course import Course, clocks, past_size
from ._driver import diverged, runaway
from ._inputs import Ends
from ._iteration import Iteration, Progress, converge
from ._kernel_machine import apply_kernel
from ._model import Run
from ._population import inspect
from ._record import Record, Timeline
from ._sampling import normal, signs
from ._solution import TwoTime

# Of the initial RMS field: the smoothing of φ and φ′, and that of φ″, which only responses use.
SMOOTHING, _BENDING = 0.05, 0.3


def whole_window(problem: Problem, course: Course, ends: Ends, key: PRNGKeyArray) -> Window:
    network = problem.network
    if network.depth > 1 and network.activation.kinked:
        size = course.field_size
        activation = blunted(network.activation, SMOOTHING * size, _BENDING * size)
        network = eqx.tree_at(lambda n: n.activation, network, activation)
    (examples, outputs), times = course.batch.targets.shape, len(course.weights)
    samples, decays = ends.samples, course.paces.terms.weight_decay is not None
    start = ends.unlearned(0, decays)

    def noise(key: PRNGKeyArray) -> Noise:
        keys = jax.random.split(key, 4)
        return Noise(
            normal(keys[0], times + (times if decays else 1), examples, samples),
            normal(keys[1], times, outputs, examples, samples),
            signs(keys[2], times, examples, samples),
            signs(keys[3], times, outputs, examples, samples),
        )

    indices = jnp.arange(examples)
    return Window(
        wiring=Wiring(
            network, ends.coupling(indices), (), (ends.initial(indices),), ends.readout, ends.biases
        ),
        start=start,
        inertia=at_rest(start, course.paces.terms, problem.num_phases),
        batch=course.batch,
        weights=course.weights,
        paces=course.paces,
        length=jnp.int32(times),
        scale=problem.target_scale,
        trained=course.trained,
        noise=tuple(map(noise, jax.random.split(jax.random.fold_in(key, 1), network.depth - 1))),
        x=course.x,
    )


def lazy_guess(equations: SaddlePoint, window: Window) -> OrderParameters:
    """The order parameters of a network whose kernels never move."""
    lazy = initial_kernels(window.wiring.network, window.x, window.x)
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

    return OrderParameters(guess, tuple(map(kernels, lazy.feature[:-1], lazy.gradient[1:])))


def _update(
    equations: SaddlePoint, window: Window, order: OrderParameters
) -> tuple[OrderParameters, Scalar]:
    new, paths = equations._average(order, window)
    features = [layer.features for layer in paths.layers]
    kernels = functools.partial(sample_kernels, window.wiring.network, window.x, per_output=True)
    found = jax.vmap(kernels)(features, paths.gradients, layer_rates=window.paces.terms.layer_rates)
    ntk = jax.lax.stop_gradient(found.ntk)
    signals = equations._signals(order.outputs, window)
    outputs = precondition(
        equations, window, new.outputs, signals, lambda time, s: apply_kernel(ntk[time], s)
    )
    return OrderParameters(outputs, new.kernels), distance(order, new, window)


def _iterate(
    equations: SaddlePoint, window: Window, rule: Iteration
) -> tuple[OrderParameters, Array, Progress]:
    """Train only up to a horizon, and move it on from each converged solution."""
    steps = len(window.rates) - 1

    def until(horizon: Array) -> Window:
        rates = jnp.where(jnp.arange(steps + 1) < horizon, window.rates, 0)
        return eqx.tree_at(lambda w: w.paces.rate, window, rates)

    def extend(carry: tuple[OrderParameters, Array, Progress]) -> Any:
        order, reached, progress = carry
        length = jnp.minimum(progress.size, steps - reached)
        part = until(reached + length)
        guess = select(reached == 0, lazy_guess(equations, part), order)
        update = functools.partial(_update, equations, part)
        attempt = converge(update, guess, rule, hasty=rule.adapt & (length > 1))
        order, reached = select(attempt.converged, (attempt.value, reached + length), carry[:2])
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
    return order


@_implicit.def_jvp
def _implicit_jvp(primals: Any, tangents: Any, *, rule: Iteration) -> Any:
    setting, order = primals[0], _implicit(*primals, rule=rule)
    push = eqx.filter_jvp(lambda s: _update(s[0], s[1], order)[0], (setting,), (tangents[0],))[1]
    push = jax.tree.map(lambda x, t: jnp.zeros_like(x) if t is None else t, order, push)
    _, jacobian = jax.linearize(lambda order: _update(setting[0], setting[1], order)[0], order)

    def matvec(v: OrderParameters) -> OrderParameters:
        return jax.tree.map(jnp.subtract, v, jacobian(v))

    solve = functools.partial(_richardson, rule=rule)
    return order, jax.lax.custom_linear_solve(matvec, push, solve, transpose_solve=solve)


def _richardson(matvec: Any, target: Any, *, rule: Iteration) -> Any:
    """The same iteration as for the fixed point, linearised. The Jacobian is never formed."""

    def square(tree: Any) -> Scalar:
        return jnp.stack([jnp.sum(leaf**2) for leaf in jax.tree.leaves(tree)]).sum()

    def update(v: Any) -> tuple[Any, Scalar]:
        gap = jax.tree.map(jnp.subtract, target, matvec(v))
        size = jnp.maximum(square(target), square(v))
        return jax.tree.map(jnp.add, v, gap), root(square(gap) / jnp.where(size > 0, size, 1))

    patient = Iteration(rule.tolerance / 10, 4 * rule.max_iterations, 1, 1, False)
    attempt = converge(update, target, patient, hasty=jnp.array(False))
    return eqx.error_if(
        attempt.value,
        ~attempt.converged,
        "The fixed point's derivative did not converge: raise `max_iterations`, or use Causal.",
    )


def solve_whole_run(
    equations: SaddlePoint,
    window: Window,
    rule: Iteration,
    problem: Problem,
    record: Record,
    timeline: Timeline,
) -> Run:
    order, reached, progress = _iterate(frozen(equations), frozen(window), rule)
    order = _implicit((equations, window), order, rule=rule)
    # Recomputed from the fixed point, so that every observable has its full derivative.
    order, paths = equations._average(order, window)
    network, rows = window.wiring.network, problem.rows("train")

    def observe(time: Array) -> Any:
        h = [layer.preactivation[time, rows] for layer in paths.layers]
        g = [gradient[time, :, rows] for gradient in paths.gradients]
        return inspect(problem, network, record, paths.outputs[time, : len(problem.x)], h, g)

    past = past_size(problem)[0]
    phases, steps = (jnp.asarray(np.pad(clock, (past, 0))) for clock in clocks(problem))
    codes = jax.vmap(diverged, (0, None))(paths.outputs[:, rows], runaway(problem))
    first = jnp.argmax(codes)
    status = note(
        success(), code_if(progress.failed, Code.NOT_CONVERGED), phases[reached], steps[reached]
    )
    status = note(status, codes[first], phases[first], steps[first])
    two_time = _two_time(network, order, paths, rows, past) if record.two_time else None
    results = jax.vmap(observe)(jnp.asarray(past + timeline.steps)), two_time
    seen, two_time = jax.tree.map(lambda x: x + jnp.where(status.ok, 0, jnp.nan), results)
    return Run(seen, status, progress.stats | _steps_taken(window, order), two_time)


def _steps_taken(window: Window, order: OrderParameters) -> dict[str, Array]:
    if window.inertia.watch is None:
        return {}

    def step(state: Any, time: Array) -> tuple[Any, None]:
        return window.step(state, zeros(window.start), order.outputs[time], time), None

    end: Any = jax.lax.scan(step, (window.start, window.inertia), jnp.arange(len(window.rates)))[0]
    return dict(steps_taken=end[1].watch.taken)


def _two_time(
    network: Network, order: OrderParameters, paths: Paths, rows: slice, past: int
) -> TwoTime:
    features = [layer.features[:, rows] for layer in paths.layers]
    gradients = [gradient[:, :, rows].swapaxes(1, 2) for gradient in paths.gradients]
    times, examples, outputs = gradients[0].shape[:3]
    forward = jnp.zeros((len(order.kernels), times, examples, times, examples, outputs))
    backward = jnp.zeros((len(order.kernels), times, examples, outputs, times, examples))
    t, i = np.ogrid[:times, :examples]
    for layer, k in enumerate(order.kernels):
        a = network.richness * k.change_response[:, rows][..., rows].swapaxes(-1, -2)
        b = k.backward_response[:, :, rows][..., rows].swapaxes(1, 2)
        b = b.at[t, i, :, t, i].set(k.equal_time_response[..., rows].swapaxes(1, 2))
        forward, backward = forward.at[layer].set(a), backward.at[layer].set(b)
    return TwoTime(
        jnp.stack([second_moment(phi[past:], phi[past:]) for phi in features]),
        jnp.stack([second_moment(g[past:], g[past:]) for g in gradients]),
        forward[:, past:, :, past:],
        backward[:, past:, :, :, past:],
    )

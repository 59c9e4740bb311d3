import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import (
    DESCENT,
    ENDS,
    SOLVERS,
    approx,
    assert_agree,
    random_tasks,
    reference,
    reference_error,
    rms,
)

import dmft

SIZE = dict(samples=512, replicas=8)  # those of SOLVERS, for the same draws
LONG = dmft.GradientDescent(learning_rate=0.4, steps=60)


def test_the_same_draws_give_causals_answer_to_the_tolerance():
    problem = dmft.MLP(activation="tanh", richness=2), random_tasks(), LONG
    iterated = dmft.solve(*problem, dmft.FixedPoint(residual_tolerance=1e-5, **SIZE))
    causal = dmft.solve(*problem, SOLVERS["Causal"])
    assert np.abs(iterated.replicas.outputs - causal.replicas.outputs).max() < 1e-4
    residuals = iterated.stats["residuals"]
    assert residuals[:, 0].min() > 1e-2
    assert residuals[:, -1].max() <= 1e-5


@pytest.mark.slow
def test_windows_shrink_where_a_long_one_fails():
    problem = dmft.MLP(richness=4), random_tasks(), LONG
    rigid = dmft.FixedPoint(window=60, adapt=False, max_iterations=8, **SIZE)
    with pytest.raises(dmft.SolveError, match=r"did not converge at step 0 of task 0.*Causal"):
        dmft.solve(*problem, rigid)
    adapted = dmft.solve(*problem, dataclasses.replace(rigid, adapt=True))
    causal = dmft.solve(*problem, SOLVERS["Causal"])
    assert adapted.stats["rejected_windows"].min() > 0
    assert rms(adapted.outputs, causal.outputs) < rms(causal.outputs_stderr)


@pytest.mark.slow
def test_the_equations_can_be_iterated_by_hand():
    problem = dmft.MLP(activation="tanh"), random_tasks(), DESCENT
    order, window = dmft.FixedPoint(samples=512).prepare(*problem)
    equations = eqx.filter_jit(dmft.SaddlePoint())
    assert dmft.SaddlePoint().residual(order, window) > 1e-2
    for _ in range(41):  # each pass settles one more step
        order = equations(order, window)
    assert isinstance(order, dmft.OrderParameters)
    assert dmft.SaddlePoint().residual(order, window) < 1e-5
    limit = dmft.solve(*problem, record=dmft.Record(every=1))
    assert rms(order.outputs, limit.outputs) < 0.02


def test_causals_answer_on_the_same_draws_is_a_fixed_point_of_the_equations():
    # Layer rates turn off the lazy correction, which is applied after the equations are solved.
    training = dataclasses.replace(DESCENT, layer_rates=[1, 1])
    problem = dmft.MLP(activation="tanh"), random_tasks(), training
    causal = dmft.solve(*problem, SOLVERS["Causal"], record=dmft.Record(every=1))
    window = SOLVERS["FixedPoint"].prepare(*problem)[1]
    residual = eqx.filter_jit(dmft.SaddlePoint().residual)
    own, other = (residual(dmft.OrderParameters(f), window) for f in causal.replicas.outputs[:2])
    assert own < 1e-5 < 1e-3 < other


@pytest.mark.slow
def test_causals_answer_at_depth_is_a_fixed_point_within_the_sampling_error():
    """Causal has no two-time kernels, so the map finds those that go with its outputs."""
    training = dmft.GradientDescent(learning_rate=0.5, steps=5)
    problem = dmft.MLP(depth=2, activation="tanh"), random_tasks((2, 2)), training
    causal = dmft.solve(*problem, record=dmft.Record(every=1))
    equations, prepare = eqx.filter_jit(dmft.SaddlePoint()), dmft.FixedPoint(samples=4096).prepare

    def mapped(outputs, key):
        order, window = eqx.filter_jit(prepare)(*problem, key=jax.random.key(key))
        for _ in range(10):
            order = equations(dmft.OrderParameters(outputs, order.kernels), window)
        return order.outputs

    found = np.array([mapped(causal.outputs, key) for key in range(8)])
    error = np.hypot(rms(found.std(axis=0, ddof=1)) / 8**0.5, rms(causal.outputs_stderr))
    assert rms(found.mean(axis=0), causal.outputs) < 3 * error
    assert rms(mapped(0.8 * causal.outputs, 0), 0.8 * causal.outputs) > 10 * error


class Anchored(dmft.SaddlePoint):
    """A pull towards the initial weights."""

    strength: jax.Array

    def velocity(self, neurons, signal, gradients):
        free = super().velocity(neurons, signal, gradients)
        return jax.tree.map(lambda v, moved: v - self.strength * moved, free, neurons.parameters)


@pytest.mark.parametrize("solver", [dmft.FixedPoint, dmft.Causal])
def test_a_subclass_adds_a_term(solver):
    """Against a linear network with that pull, whose weights are their own Gaussian coordinates."""
    tasks, rate, strength = random_tasks(), 0.4, 0.1
    x = np.concatenate([task.x for task in tasks]) / 10**0.5
    first, readout = np.eye(11)[:10], np.eye(11)[10]
    for task, rows in zip(tasks, (x[:4], x[4:]), strict=True):
        for _ in range(20):
            force = rows.T @ (task.y[:, 0] - rows @ first @ readout) / 4
            first, readout = (
                first + rate * (np.outer(force, readout) - strength * (first - np.eye(11)[:10])),
                readout + rate * (force @ first - strength * (readout - np.eye(11)[10])),
            )
    solver = solver(equations=Anchored(jnp.array(strength)), **SIZE)
    solution = dmft.solve(dmft.MLP(activation="linear"), tasks, DESCENT, solver, record=ENDS)
    np.testing.assert_allclose(solution.outputs[-1, :, 0], x @ first @ readout, atol=3e-4)


class Unresponsive(dmft.SaddlePoint):
    def _probe(self, order, signals, window):
        paths, *reactions = super()._probe(order, signals, window)
        paths = dataclasses.replace(
            paths, equal_time_responses=jax.tree.map(jnp.zeros_like, paths.equal_time_responses)
        )
        return paths, *jax.tree.map(jnp.zeros_like, reactions)


@pytest.mark.exhaustive
def test_dropping_the_responses_fails():
    case, problem = reference("deep_tanh")
    solver = dmft.FixedPoint(samples=1024, replicas=4, equations=Unresponsive)
    solution = dmft.solve(*problem, solver, record=ENDS)
    error = reference_error(case, solution)
    assert error > max(2 * case["tolerance_rms"], 4 * rms(solution.outputs_stderr[1:]))


@pytest.mark.slow
def test_two_time_kernels_and_responses_at_depth():
    training = dmft.GradientDescent(learning_rate=0.5, steps=5)
    problem = dmft.MLP(depth=2, activation="tanh"), random_tasks((2, 2)), training
    record = dmft.Record(every=1, kernels=True)
    two_time = dataclasses.replace(record, two_time=True)
    iterated = dmft.solve(*problem, dmft.FixedPoint(replicas=8), record=two_time)
    causal = dmft.solve(*problem, record=record)
    for name in ("outputs", "feature_kernel", "gradient_kernel"):
        assert_agree(iterated, causal, name)
    found = iterated.two_time
    equal_times = np.einsum("ltitj->tlij", found.feature_kernel)
    np.testing.assert_allclose(equal_times, iterated.feature_kernel, atol=1e-5)
    response = np.asarray(found.forward_response[0, ..., 0])
    assert not np.triu(np.abs(response).sum(axis=(1, 3))).any()
    # A kick to r moves the first layer at the next step: A = η γ Δ Kˣ E[φ′ φ′], and E = G/E[z²].
    x, y = (np.asarray(getattr(problem[1][0], name))[0] for name in "xy")
    square = np.mean(x**2)
    points, weights = np.polynomial.hermite_e.hermegauss(60)
    slopes = np.average(np.cosh(points * square**0.5) ** -4, weights=weights)
    assert response[1, 0, 0, 0] == approx(0.5 * y[0] / 2 * square * slopes, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    "depth", [1, pytest.param(2, marks=[pytest.mark.exhaustive, pytest.mark.optimized])]
)
def test_gradient_flow_meets_the_exact_solution(depth):
    problem = dmft.MLP(depth=depth, activation="linear"), random_tasks((2, 2))
    flow, record = dmft.GradientFlow(duration=(2, 1), rtol=3e-3), dmft.Record(times=(0.3, 2.5))
    exact = dmft.solve(*problem, dmft.GradientFlow(duration=(2, 1)), dmft.Exact(), record=record)
    found = dmft.solve(*problem, flow, dmft.FixedPoint(samples=1024, replicas=8), record=record)
    np.testing.assert_allclose(found.times, exact.times, atol=1e-5)
    np.testing.assert_array_equal(found.steps, exact.steps)
    assert found.settings["training"]["rtol"] == 3e-3
    assert found.settings["solver"]["flow_steps"] >= 16
    assert rms(found.outputs, exact.outputs) < 3e-3 + 2 * rms(found.outputs_stderr)


@pytest.mark.slow
def test_the_grid_of_a_flow_is_of_second_order_and_has_a_gradient():
    def old_loss(duration, solver):
        network, flow = dmft.MLP(activation="tanh"), dmft.GradientFlow(duration=duration)
        return dmft.solve(network, random_tasks(), flow, solver, record=ENDS).loss_matrix[-1, 0]

    truth = old_loss(4.0, SOLVERS["Causal"])
    coarse, fine = (dmft.FixedPoint(flow_steps=n, residual_tolerance=1e-5, **SIZE) for n in (8, 24))
    value, slope = jax.value_and_grad(old_loss)(4.0, fine)
    assert abs(value - truth) < abs(old_loss(4.0, coarse) - truth) / 6
    above, below = (old_loss(duration, SOLVERS["Causal"]) for duration in (4.2, 3.8))
    assert float(slope) == pytest.approx(float(above - below) / 0.4, rel=0.03)
    with pytest.raises(ValueError, match="pass the `flow_steps`"):
        jax.jit(lambda duration: old_loss(duration, dmft.FixedPoint(**SIZE)))(4.0)


def test_a_problem_too_large_for_two_time_kernels_is_refused():
    training = dmft.GradientDescent(learning_rate=0.1, steps=500)
    with pytest.raises(MemoryError, match=r"TB of memory.*500 examples × 1,000 steps.*Causal"):
        dmft.solve(dmft.MLP(depth=2), random_tasks((250, 250)), training, dmft.FixedPoint())


def test_a_tolerance_beyond_float32_is_refused():
    with pytest.raises(ValueError, match="finer than float32"):
        dmft.solve(dmft.MLP(), random_tasks(), DESCENT, dmft.FixedPoint(residual_tolerance=1e-9))

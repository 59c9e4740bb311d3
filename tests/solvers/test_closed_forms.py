import jax
import numpy as np
import pytest
from cases import DESCENT, ENDS, approx, random_tasks, rms
from scipy.integrate import solve_ivp

import dmft
from dmft.networks._activations import Activation

SAMPLERS = [dmft.Causal(samples=1024, replicas=4), dmft.FixedPoint(samples=1024, replicas=4)]
SOLVERS = pytest.mark.parametrize(
    "solver", [*SAMPLERS, dmft.Exact()], ids=lambda solver: type(solver).__name__
)


def stacked(tasks):
    x, y = (np.concatenate([getattr(t, name) for t in tasks]).astype(float) for name in "xy")
    return x, y, np.split(np.arange(len(x)), np.cumsum([len(t.x) for t in tasks])[:-1])


def lazy_relu(tasks, rate, steps):
    """The arc-cosine NTK, and each task's move in the eigenbasis of its own block."""
    x, y, groups = stacked(tasks)
    gram = x @ x.T / x.shape[1]
    norms = np.sqrt(np.outer(np.diag(gram), np.diag(gram)))
    angle = np.arccos(np.clip(gram / norms, -1, 1))
    ntk = (norms * np.sin(angle) + 2 * gram * (np.pi - angle)) / (2 * np.pi)
    outputs = [np.zeros_like(y)]
    for rows in groups:
        values, vectors = np.linalg.eigh(ntk[np.ix_(rows, rows)])
        gain = (1 - (1 - rate * values / len(rows)) ** steps) / values
        move = vectors * gain @ vectors.T @ (y - outputs[-1])[rows]
        outputs.append(outputs[-1] + ntk[:, rows] @ move)
    return np.array(outputs)


@SOLVERS
def test_richness_zero_is_kernel_regression(solver):
    tasks = random_tasks()
    solution = dmft.solve(dmft.MLP(richness=0), tasks, DESCENT, solver, record=ENDS)
    np.testing.assert_allclose(solution.outputs, lazy_relu(tasks, 0.4, 20), atol=2e-4)


@pytest.mark.parametrize("solver", SAMPLERS, ids=lambda solver: type(solver).__name__)
@pytest.mark.parametrize("richness", [1e-6, 1e-3])
def test_a_tiny_richness_has_no_cancellation_noise(solver, richness):
    tasks = random_tasks()
    solution = dmft.solve(dmft.MLP(richness=richness), tasks, DESCENT, solver, record=ENDS)
    np.testing.assert_allclose(solution.outputs, lazy_relu(tasks, 0.4, 20), atol=5e-4)


@SOLVERS
def test_a_linear_layer_follows_its_covariance(solver):
    tasks, richness = random_tasks(), 1.3
    x, y, groups = stacked(tasks)
    gram = x @ x.T / x.shape[1]
    covariance = np.block([[gram, np.zeros((8, 1))], [np.zeros((1, 8)), np.ones((1, 1))]])
    expected = []
    for rows in groups:
        for _ in range(20):
            signal = np.isin(np.arange(8), rows) * (y[:, 0] - covariance[:8, 8] / richness) / 4
            step = np.eye(9)
            step[:8, 8], step[8, :8] = 0.4 * richness * gram @ signal, 0.4 * richness * signal
            covariance = step @ covariance @ step.T
        expected.append(covariance[:8, 8] / richness)
    network = dmft.MLP(activation="linear", richness=richness)
    solution = dmft.solve(network, tasks, DESCENT, solver, record=ENDS)
    np.testing.assert_allclose(solution.outputs[1:, :, 0], expected, atol=3e-4)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [SAMPLERS[0], dmft.Exact()], ids=["Causal", "Exact"])
def test_whitened_linear_flow_obeys_its_scalar_equation(solver):
    task = dmft.data.similar(similarity=0, examples=4, target_norm=1.5)[0]
    network, flow = dmft.MLP(activation="linear", richness=2), dmft.GradientFlow(duration=3)
    solution = dmft.solve(network, task, flow, solver, record=dmft.Record(per_phase=6))
    expected = solve_ivp(
        lambda _, f: 2 * np.sqrt(1 + 4 * f**2) * (1.5 - f),
        (0, 0.75),
        [0.0],
        t_eval=np.linspace(0, 0.75, 7),
        rtol=1e-9,
    ).y[0]
    along = expected[:, None, None] * np.asarray(task.y) / 1.5
    np.testing.assert_allclose(solution.outputs, along, atol=3e-4)


@pytest.mark.slow
def test_descent_converges_to_flow_at_first_order():
    network, tasks, solver = dmft.MLP(activation="tanh"), random_tasks(), SAMPLERS[0]
    flow = dmft.GradientFlow(duration=4, rtol=1e-6, atol=1e-6)
    limit = dmft.solve(network, tasks, flow, solver, record=ENDS).outputs

    def gap(steps):
        descent = dmft.GradientDescent(learning_rate=4 / steps, steps=steps)
        return rms(dmft.solve(network, tasks, descent, solver, record=ENDS).outputs, limit)

    assert np.log(gap(20) / gap(160)) / np.log(8) == approx(1, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("skip", [False, True])
def test_deep_linear_exact_is_lazy_at_richness_zero(skip):
    """The two branches of Exact share no kernel code: one has none."""
    settings = dict(depth=3, richness=0, skip=skip, bias_scale=0.4, weight_scale=0.9)
    tasks, training = random_tasks(outputs=2), dmft.GradientDescent(learning_rate=0.1, steps=20)
    named, custom = (
        dmft.solve(dmft.MLP(activation=a, **settings), tasks, training, dmft.Exact(), record=ENDS)
        for a in ("linear", Activation(jax.numpy.positive, "custom"))
    )
    np.testing.assert_allclose(named.outputs, custom.outputs, atol=1e-4)

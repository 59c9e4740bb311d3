import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import DESCENT, ENDS, SOLVERS, random_tasks, reference, rms

import dmft
from dmft.results._estimate import jackknife


def derived(solution):
    ratio = solution.loss_matrix[-1, 0] / solution.loss_matrix[0, 1]
    return solution.outputs[1:], solution.loss_matrix, ratio


@pytest.mark.slow
@pytest.mark.parametrize("name", ["one_layer_relu", "one_layer_cross_entropy"])
@pytest.mark.optimized
def test_95_percent_intervals_cover_a_precise_answer(name):
    _, problem = reference(name)
    truth = derived(dmft.solve(*problem, dmft.Causal(samples=2**16), record=ENDS, key=1000))
    covered = []
    for key in range(100):
        solution = dmft.solve(*problem, record=ENDS, key=key)
        intervals = [solution.estimate(lambda s, k=k: derived(s)[k]).interval() for k in range(3)]
        inside = zip(intervals, truth, strict=True)
        covered.append([np.mean((low <= value) & (value <= high)) for (low, high), value in inside])
    coverage = np.mean(covered, axis=0)
    print(name, coverage)
    assert np.all((coverage >= 0.9) & (coverage <= 0.99))


def metrics(solution):
    analysis = dmft.analysis
    kinds = analysis.learning, analysis.average, analysis.forgetting, analysis.forgetting_rate
    found = {(k.__name__, s): k(solution, s) for k in kinds for s in ("test_loss", "test_accuracy")}
    found["forgetting", "loss"] = analysis.forgetting(solution)
    return found | {("feature_evolution", ""): analysis.feature_evolution(solution)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solver", "precise", "richness"),
    [
        (dmft.Causal(samples=1024, replicas=8), dmft.Causal(samples=2**15, replicas=32), 0.1),
        (dmft.Causal(samples=1024, replicas=8), dmft.Causal(samples=2**15, replicas=32), 1),
        (dmft.FiniteWidth(width=256), dmft.FiniteWidth(width=256, replicas=1000), 1),
    ],
    ids=["lazy", "rich", "networks"],
)
@pytest.mark.optimized
def test_every_metrics_interval_covers_a_precise_answer(solver, precise, richness):
    rng = np.random.default_rng(0)

    def task(teacher):
        x = rng.normal(size=(206, 4))
        return dmft.Task(x[:6], np.sign(x[:6] @ teacher), test=(x[6:], np.sign(x[6:] @ teacher)))

    problem = dmft.MLP(richness=richness), [task(t) for t in rng.normal(size=(2, 4))], DESCENT
    record = dmft.Record(per_phase=1, kernels=True)
    truth = metrics(dmft.solve(*problem, precise, record=record, key=1000))
    runs = jax.lax.map(
        lambda key: {
            name: jnp.stack(found.interval())
            for name, found in metrics(dmft.solve(*problem, solver, record=record, key=key)).items()
        },
        jax.random.split(jax.random.key(0), 200),
    )
    for name, intervals in runs.items():
        low, high = np.transpose(intervals)
        coverage = np.mean((low <= truth[name].value) & (truth[name].value <= high))
        reach = np.mean(high - low) / 2 / rms((high + low) / 2, truth[name].value)
        print(name, coverage, reach)
        # 0.9 is three standard errors of 200 runs under 0.95. Nor may an interval be idly wide.
        assert coverage >= 0.9, name
        assert reach < 5, name


def test_on_many_examples_the_networks_own_scatter_is_their_accuracys_error_bar():
    x = np.random.default_rng(0).normal(size=(4006, 4))
    task = dmft.Task(x[:6], np.sign(x[:6, 0]), test=(x[6:], np.sign(x[6:, 0])))
    solver = dmft.FiniteWidth(width=64, replicas=3)
    solution = dmft.solve(dmft.MLP(), [task], DESCENT, solver, record=ENDS)
    own = np.std(solution.replicas.test_accuracy[:, -1, 0], ddof=1) / 3**0.5
    stated = dmft.analysis.average(solution, "test_accuracy").stderr
    assert own > 1e-3
    assert abs(stated - own) < 1 / 4000


@pytest.mark.slow
def test_a_limit_pools_outputs_and_real_networks_pool_losses():
    tasks = random_tasks()

    def first_loss(outputs):
        return 0.5 * np.mean((outputs[..., :4, :] - tasks[0].y) ** 2, axis=(-2, -1))

    limit = dmft.solve(dmft.MLP(), tasks, DESCENT, SOLVERS["Causal"])
    np.testing.assert_allclose(limit.loss[:, 0], first_loss(limit.outputs), atol=1e-6)
    finite = dmft.solve(dmft.MLP(), tasks, DESCENT, dmft.FiniteWidth(width=64, replicas=5))
    losses = first_loss(np.asarray(finite.replicas.outputs))
    np.testing.assert_allclose(finite.loss[:, 0], losses.mean(axis=0), atol=1e-6)
    expected = np.std(losses, axis=0, ddof=1) / 5**0.5
    np.testing.assert_allclose(finite.loss_stderr[:, 0], expected, atol=1e-6)


def test_pairing_tightens_a_difference():
    low, high = (
        dmft.solve(dmft.MLP(richness=richness), *reference("one_layer_relu")[1][1:], record=ENDS)
        for richness in (1.0, 1.05)
    )
    paired = high.estimate(lambda a, b: a.loss[-1, 0] - b.loss[-1, 0], low)
    assert 0 < paired.stderr < 0.3 * high.loss_stderr[-1, 0]


@pytest.mark.parametrize("count", [3, 7, 16])
def test_replicas_that_agree_have_an_error_bar_of_exactly_zero(count):
    accuracies = np.tile(np.linspace(0, 1, 21, dtype=np.float32), (count, 1))
    assert not jackknife(accuracies).any()
    assert not jackknife(accuracies.T, axis=1).any()


def test_a_failed_replica_among_equal_ones_leaves_the_error_bar_unknown():
    values = np.ones((64, 4096), np.float32)  # large enough for XLA's `max` to skip a NaN
    values[5] = np.nan
    assert np.isnan(jackknife(values)).all()


def test_one_replica_has_no_error_bar():
    solution = dmft.solve(dmft.MLP(), random_tasks(), DESCENT, dmft.Causal(replicas=1))
    assert solution.outputs_stderr is None
    with pytest.raises(ValueError, match="One replica has no error bar"):
        dmft.analysis.forgetting(solution).interval()

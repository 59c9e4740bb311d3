"""The bias of a finite number of samples is removed, or the user is told."""

import dataclasses
import warnings

import jax
import numpy as np
import pytest
from cases import DESCENT, ENDS, approx, random_tasks, reference, reference_error, rms

import dmft
from dmft.results._estimate import error_bar, leave_one_out
from dmft.solvers._limitless import is_limitless

LINEAR = dmft.MLP(depth=2, activation="linear")
FAR = "replicas differ by"


def solve(network, tasks, training, solver, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f".*{FAR}")
        return dmft.solve(network, tasks, training, solver, record=ENDS, **options)


@pytest.mark.slow
@pytest.mark.optimized
def test_extrapolation_removes_the_bias_that_many_replicas_show():
    problem = LINEAR, random_tasks((12, 12), 16), dmft.GradientDescent(learning_rate=0.2, steps=15)
    exact, size = solve(*problem, dmft.Exact()), dict(samples=64, replicas=2048)
    plain = solve(*problem, dmft.Causal(**size))
    scatter = rms(np.std(plain.replicas.outputs, axis=0)) / 2048**0.5
    assert rms(plain.outputs, exact.outputs) > 4 * scatter
    # The default bars hold that bias, in the outputs and in all that is made from them.
    assert rms(plain.outputs_stderr) == approx(rms(plain.outputs, exact.outputs), rel=0.4)
    for quantity in (dmft.analysis.forgetting, lambda s: s.estimate(lambda s: s.loss[-1].sum())):
        low, high = quantity(plain).interval()
        assert low < quantity(exact).value < high
    found = solve(*problem, dmft.Causal(**size, extrapolate=True))
    assert rms(found.outputs, exact.outputs) < 2 * rms(found.outputs_stderr)
    assert rms(found.outputs_stderr) < 2 * scatter
    assert rms(found.loss, exact.loss) < 0.4 * rms(plain.loss, exact.loss)
    assert found.width_bias is None
    assert not found.notes


@pytest.mark.slow
def test_extrapolation_under_adam_meets_the_reference():
    case, problem = reference("adam_two_layers")
    found = solve(*problem, dmft.Causal(samples=128, replicas=128, extrapolate=True))
    assert reference_error(case, found) < case["tolerance_rms"]


@pytest.mark.slow
def test_the_gradient_is_that_of_the_extrapolated_value():
    def loss(richness):
        network = dmft.MLP(depth=2, activation="tanh", richness=richness)
        solver = dmft.Causal(samples=16, replicas=2, extrapolate=True)
        return solve(network, random_tasks(), DESCENT, solver).loss_matrix[-1, 0]

    difference = (loss(1.01) - loss(0.99)) / 0.02
    assert float(jax.grad(loss)(1.0)) == pytest.approx(float(difference), rel=0.01)


@pytest.mark.slow
def test_oscillating_training_has_no_limit_and_is_scored_as_single_networks():
    digits = dmft.data.load("digits", normalize=True)
    tasks = dmft.data.permuted(digits, num_tasks=2, per_class=3, test_per_class=1)

    def solved(learning_rate):
        training = dmft.GradientDescent(learning_rate=learning_rate, steps=60)
        return dmft.solve(dmft.MLP(), tasks, training, dmft.Causal(samples=512, replicas=4))

    calm = solved(0.5)
    assert (calm.status.name, calm.notes) == ("success", ())
    with pytest.warns(UserWarning, match="no limit to report"):
        found = solved(4.0)
    assert found.status and found.status.name == "no_limit"
    assert found.notes == (found.status.message,)
    errors = np.asarray(found.replicas.outputs)[:, -1, 30:] - tasks[1].y
    assert found.loss[-1, 1] == approx(np.mean(np.sum(errors**2, axis=2)) / 2, rel=1e-4)
    assert found.loss[-1, 1] > 1.1 * np.mean(np.sum(errors.mean(axis=0) ** 2, axis=1)) / 2
    for solution in (calm, found):
        own = solution.estimate(lambda s: s.accuracy_matrix)
        for estimate in (own, dmft.analysis.learning(solution, "accuracy")):
            assert np.min(estimate.interval()) >= 0 and np.max(estimate.interval()) <= 1


@pytest.mark.parametrize(
    ("scatter", "samples", "at_quarter", "expected"),
    [(0.4, 1024, 0.61, True), (0.19, 1024, 0.18, True), (0.13, 256, 0.27, False)],
    ids=["wild, and falling by chance", "not falling", "calm and deep"],
)
def test_measured_scatters_are_told_apart(scatter, samples, at_quarter, expected):
    assert is_limitless(np.float32(scatter), samples, np.float32(at_quarter)) == expected


@pytest.mark.slow
def test_a_deep_network_that_oscillates_gently_has_no_limit_either():
    """Its error is far outside its error bar, and `width_bias` does not show it."""
    network, tasks = dmft.MLP(depth=3, activation="linear"), random_tasks((60, 60), 80)

    def status(learning_rate):
        training = dmft.GradientDescent(learning_rate=learning_rate, steps=40)
        return solve(network, tasks, training, dmft.Causal(samples=512)).status.name

    assert (status(0.8), status(0.3)) == ("no_limit", "success")


def test_a_population_too_small_to_trust_is_pointed_out():
    with pytest.warns(UserWarning, match=FAR):
        dmft.solve(dmft.MLP(), random_tasks(), DESCENT, dmft.Causal(samples=8), record=ENDS)


@pytest.mark.slow
def test_a_narrow_run_that_diverges_fails_the_extrapolation():
    def status(learning_rate, extrapolate):
        training = dmft.GradientDescent(learning_rate=learning_rate, steps=40)
        solver = dmft.Causal(samples=32, replicas=64, extrapolate=extrapolate)
        return solve(dmft.MLP(richness=0), random_tasks(), training, solver, throw=False).status

    pairs = [(status(rate, False), status(rate, True)) for rate in np.geomspace(0.2, 8, 16)]
    assert {(bool(plain), bool(found)) for plain, found in pairs} == {
        (True, True),
        (True, False),
        (False, False),
    }
    assert all("a quarter of that size" in found.message for _, found in pairs if not found)


def test_what_cannot_be_extrapolated_is_refused():
    with pytest.raises(ValueError, match="at least 4 `samples`"):
        dmft.Causal(samples=3, extrapolate=True)
    keep, solver = dmft.Record(checkpoint=True), dmft.Causal(samples=256, replicas=2)
    start = dmft.solve(dmft.MLP(), random_tasks(), DESCENT, solver, record=keep)
    solver = dmft.Causal(samples=256, replicas=2, extrapolate=True)
    with pytest.raises(ValueError, match="narrower populations"):
        dmft.solve(dmft.MLP(), random_tasks(), DESCENT, solver, start=start)


@pytest.mark.slow
def test_an_extrapolated_solution_predicts_its_own_outputs():
    tasks, solver = random_tasks(), dmft.Causal(samples=64, replicas=4, extrapolate=True)
    keep = dmft.Record(per_phase=1, checkpoint=True)
    start = dmft.solve(
        LINEAR,
        tasks,
        dataclasses.replace(DESCENT, momentum=0.0, weight_decay=0.0),
        solver,
        record=keep,
    )
    np.testing.assert_allclose(
        dmft.predict(start, tasks[0].x).value, start.outputs[-1, :4], atol=1e-4
    )


def test_the_bar_takes_the_noise_off_the_bias_and_is_unbounded_where_that_is():
    wide = np.random.default_rng(0).normal(size=(16, 20_000)).astype(np.float32)
    narrow = 2 * np.random.default_rng(1).normal(size=wide.shape).astype(np.float32)
    for bias in (0.0, 0.25, 0.5):  # the mean's scatter is 0.25
        left_out = leave_one_out(wide + bias)
        bar = error_bar(left_out, leave_one_out(narrow + 4 * bias))
        low, high = dmft.Estimate(left_out.mean(axis=0), bar, 16).interval()
        assert 0.88 < np.mean((low < 0) & (high > 0)) < 0.98
    assert np.isinf(error_bar(left_out, np.nan * narrow)).all()

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import DESCENT, ENDS, SMALL, approx, random_tasks, reference

import dmft
from dmft.analysis import average, forgetting
from dmft.analysis._gradient import _judge
from dmft.theories import similarity

TASKS = random_tasks()
LINEAR = dmft.MLP(activation="linear")
LAZY, WHITE = dmft.MLP(activation="linear", richness=0), dmft.data.similar(similarity=0)[0]
QUIET = dict(solver=dmft.Exact(), progress=False)


def similar(rho):
    return (
        LINEAR,
        dmft.data.similar(similarity=rho),
        dmft.GradientDescent(learning_rate=0.05, steps=800),
    )


def one_step(rate):
    """With Kˣ = I the NTK is 2, so a rate of P / 2 = 2 fits in a single step."""
    return LAZY, WHITE, dmft.GradientDescent(learning_rate=rate, steps=1)


@pytest.mark.slow
def test_the_error_bar_covers_the_reference_derivative():
    case, (_, tasks, training) = reference("relu_gradient")
    found = dmft.gradient(
        lambda solution: solution.loss_matrix[-1, 0],
        lambda settings: (dmft.MLP(**settings), tasks, training),
        dict(richness=1),
    )
    error = np.hypot(found.stderr["richness"], case["derivative_stderr"])
    assert abs(found.value["richness"] - case["derivative_in_richness"]) < 3 * error < 0.01
    assert found.passed
    assert "gradient['richness']: -0.03" in str(found)


@pytest.mark.parametrize("rho", [0.0, 0.3, 1.0])
def test_the_check_passes_inside_and_at_the_edge_of_a_range(rho):
    found = dmft.gradient(lambda s: s.loss_matrix[0, 1], similar, rho, solver=dmft.Exact())
    assert found.value == approx(-(1 - rho) / 4, abs=1e-3)
    assert found.passed
    assert found.stderr == 0


@pytest.mark.slow
def test_a_wrong_gradient_gets_a_warning():
    def half_hidden(rate):
        return one_step((rate + jax.lax.stop_gradient(rate)) / 2)

    with pytest.warns(UserWarning, match="fails its check"):
        found = dmft.gradient(average, half_hidden, 1.0, solver=dmft.Exact())
    assert not found.passed
    assert float(found.measured) == approx(2 * float(found.predicted), rel=1e-3)
    assert float(found.bias) == approx(-0.5, abs=1e-3)


@pytest.mark.parametrize(
    ("bias", "noise", "passed", "inconclusive"),
    [
        (0.02, 0.02, True, False),
        (0.18, 0.02, False, False),
        (-0.18, 0.15, False, True),
        (0.0, 0.5, False, True),
    ],
)
def test_neither_noise_nor_curvature_lets_a_biased_gradient_pass(bias, noise, passed, inconclusive):
    predicted = 1 + bias + noise * np.array([1, -1] * 4)
    differences = np.tile([1, 0.15], (8, 1))
    _, _, is_passed, found, is_inconclusive = _judge(predicted, differences, 0.1, 1e-6)
    assert (is_passed, is_inconclusive) == (passed, inconclusive)
    assert float(found) == approx(bias, abs=1e-6)


@pytest.mark.slow
def test_one_number_that_makes_a_long_schedule_takes_one_difference(monkeypatch):
    """Entry by entry, it would be refused."""
    monkeypatch.setattr("dmft.solvers.derivatives._policy._MOST_WORK", 0)

    def problem(peak):
        rates = peak * jnp.linspace(1, 0, 40)
        return dmft.MLP(), TASKS, dmft.GradientDescent(learning_rate=rates, steps=20)

    assert dmft.gradient(average, problem, 0.5, solver=dmft.Causal(samples=1024, replicas=1)).passed


def test_a_gradient_that_is_not_finite_is_an_error():
    with pytest.raises(FloatingPointError, match="not finite"):
        dmft.gradient(lambda s: jnp.sqrt(0 * s.loss.sum()), one_step, 1.0, solver=dmft.Exact())


@pytest.mark.slow
def test_tuning_finds_the_closed_forms_worst_similarity():
    tuned = dmft.tune(lambda s: -forgetting(s).value, similar, 0.2, bounds=(0, 1), **QUIET)
    grid = np.linspace(0, 1, 1001)
    worst = grid[np.argmax(similarity.forgetting(similarity=grid, richness=1))]
    assert tuned.settings == approx(worst, abs=0.01)
    assert tuned.path[0] == approx(0.2)
    assert tuned.history[0] == approx(float(tuned.initial_score))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bounds", "best"),
    [("positive", 2), (None, 2), ({"rate": (None, 1.5)}, 1.5), ({"rate": (0.5, 1.25)}, 1.25)],
)
def test_tuning_keeps_within_bounds(bounds, best):
    tuned = dmft.tune(
        average, lambda s: one_step(s["rate"]), dict(rate=1), bounds=bounds, steps=80, **QUIET
    )
    assert tuned.settings["rate"] == approx(best, abs=0.03)
    assert best == 2 or tuned.path["rate"].max() < best


def test_a_step_is_halved_until_it_lowers_the_objective():
    """The rate would become e¹⁶, which diverges. From e⁸ down to e² it is worse than at 1."""
    optimizer = optax.chain(optax.scale_by_sign(), optax.scale(-16))
    with pytest.warns(UserWarning, match="still falling"):
        tuned = dmft.tune(
            average, one_step, 1.0, bounds="positive", steps=1, optimizer=optimizer, **QUIET
        )
    assert tuned.retreats == 4
    assert tuned.settings == approx(np.e)
    assert tuned.improvement.value > 0


def test_a_gradient_of_the_wrong_sign_moves_nothing():
    def reversed_slope(rate):
        return one_step(2 * jax.lax.stop_gradient(rate) - rate)

    with pytest.warns(UserWarning, match="stalled"):
        tuned = dmft.tune(average, reversed_slope, 1.0, steps=3, **QUIET)
    assert (tuned.refused, tuned.settings) == (3, 1)


@pytest.mark.slow
def test_many_settings_are_tuned_in_one_pass_each(monkeypatch):
    monkeypatch.setattr("dmft.solvers.derivatives._policy._MOST_WORK", 0)

    def problem(rates):
        return dmft.MLP(), TASKS, dmft.GradientDescent(learning_rate=rates, steps=20)

    options = dict(solver=dmft.Causal(samples=256, replicas=4), final_replicas=4, progress=False)
    with pytest.warns(UserWarning, match="still falling"):
        tuned = dmft.tune(
            average, problem, jnp.full(40, 0.02), bounds="positive", steps=3, **options
        )
    assert tuned.improvement.interval()[0] > 0


@pytest.mark.slow
def test_the_final_score_is_on_fresh_draws_with_an_error_bar():
    def problem(richness):
        return dmft.MLP(activation="tanh", richness=richness), TASKS, DESCENT

    solver = SMALL
    tuned = dmft.tune(average, problem, 0.3, bounds="positive", steps=8, solver=solver)
    assert tuned.solution.num_replicas == 16
    assert tuned.improvement.interval()[0] > 0
    check = average(dmft.solve(*problem(tuned.settings), record=ENDS, key=7))
    assert abs(check.value - tuned.score.value) < 3 * np.hypot(check.stderr, tuned.score.stderr)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(bounds=(1, 2)), "strictly inside"),
        (dict(bounds="postive"), "Did you mean 'positive'"),
        (dict(bounds={"rat": "positive"}), "Did you mean 'rate'"),
        (dict(bounds=3), "arranged like the settings"),
        (dict(objective=lambda s: s.loss), "one number"),
    ],
)
def test_bad_arguments_are_named(options, message):
    defaults = dict(objective=average, problem=lambda s: one_step(s["rate"]), settings=dict(rate=1))
    with pytest.raises(ValueError, match=message):
        dmft.tune(**defaults | options, **QUIET)


@pytest.mark.slow
def test_tuning_that_stops_short_says_so():
    def problem(rate):
        training = dmft.GradientDescent(learning_rate=rate, steps=3)
        return dmft.MLP(richness=0), dmft.data.similar(similarity=0.5), training

    with pytest.warns(UserWarning, match="still falling"):
        dmft.tune(
            dmft.analysis.average, problem, 0.01, bounds="positive", steps=2, solver=dmft.Exact()
        )

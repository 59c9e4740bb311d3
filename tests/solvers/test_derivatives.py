"""The choice of how to differentiate through a kink: its defaults and refusals."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import ENDS, WIDEST, approx, needs_mnist, random_tasks, reference

import dmft
from dmft.methods import AGEM, DER, EWC, MAS, SI, KernelAnchor, LwF
from dmft.solvers import _budget
from dmft.solvers.derivatives import _crossings

_, (_, TASKS, _) = reference("relu_gradient")
SMALL = dmft.Causal(samples=64, replicas=1)
STATED = 0.13  # the bias of `Crossings` along its own gradient, as the manual states it


def loss(rates, derivative=None, solver=SMALL, network=dmft.MLP(), **training):  # noqa: B008
    training = dmft.GradientDescent(learning_rate=rates, steps=len(rates) // 2, **training)
    found = dmft.solve(network, TASKS, training, solver, record=ENDS, derivative=derivative)
    return found.loss_matrix[-1, 0]


def slope_of_real_networks(found, rates, along):
    real = functools.partial(found, solver=WIDEST)
    return (real(rates + 0.1 * along) - real(rates - 0.1 * along)) / 0.2


def traced_gradient(steps, **options):
    return jax.eval_shape(jax.grad(lambda rates: loss(rates, **options)), jnp.full(steps, 0.5))


@pytest.mark.slow
@pytest.mark.optimized
def test_a_long_schedule_has_the_gradient_of_real_networks_by_default():
    """`Crossings` is about 30% too high for the second task's first steps."""
    tasks = random_tasks((5, 5), inputs=8, seed=1)
    rates, early = jnp.full(100, 0.5), 0.5 * (jnp.arange(100) // 10 == 5)

    def forgotten(rates, solver=dmft.Causal(replicas=4), key=0):  # noqa: B008
        training = dmft.GradientDescent(learning_rate=rates, steps=50)
        found = dmft.solve(dmft.MLP(), tasks, training, solver, record=ENDS, key=key)
        return found.loss_matrix[-1, 0]

    truth = slope_of_real_networks(forgotten, rates, early)
    backward = [jax.grad(forgotten)(rates, key=key) @ early for key in range(4)]
    assert np.mean(backward) == approx(truth, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "activation", ["relu", pytest.param("leaky_relu", marks=pytest.mark.exhaustive)]
)
def test_crossings_are_within_their_stated_bias_of_real_networks(activation):
    found = functools.partial(loss, network=dmft.MLP(activation=activation))
    rates, late = jnp.full(120, 0.5), 0.5 * (jnp.arange(120) >= 60)
    truth = slope_of_real_networks(found, rates, late)
    value, gradient = jax.value_and_grad(found)(rates, dmft.Crossings(), dmft.Causal())
    assert value == approx(found(rates, solver=dmft.Causal()), abs=1e-6)
    assert gradient @ late == approx(truth, rel=STATED)


@pytest.mark.slow
def test_crossings_meet_real_networks_at_low_richness_where_smoothing_does_not():
    """Over 12 keys they are 0.8% high and 7.3% low, and one key's gap scatters by 0.8%."""
    found = functools.partial(loss, network=dmft.MLP(richness=0.3))
    rates, late = jnp.full(120, 0.5), 0.5 * (jnp.arange(120) >= 60)
    truth = slope_of_real_networks(found, rates, late)
    assert jax.grad(found)(rates, dmft.Crossings(), dmft.Causal()) @ late == approx(truth, rel=0.04)
    assert jax.grad(found)(rates, dmft.Smoothing(), dmft.Causal()) @ late != approx(truth, rel=0.04)


@pytest.mark.slow
@pytest.mark.parametrize(("derivative", "step"), [(None, 0.4), (dmft.Differences(step=0.3), 0.3)])
def test_entries_are_differenced_without_a_warning(derivative, step):
    rates = jnp.linspace(0.3, 0.6, 12)
    with warnings.catch_warnings(action="error"):
        gradient = jax.grad(loss)(rates, derivative)
    moves = step * np.diag(rates)
    by_hand = [(loss(rates + move) - loss(rates - move)) / (2 * move.sum()) for move in moves]
    np.testing.assert_allclose(gradient, by_hand, atol=1e-5)


@pytest.mark.slow
def test_smoothing_differentiates_a_network_smoothed_by_the_width_that_is_given():
    rates, relu = jnp.linspace(0.3, 0.6, 12), dmft.MLP()
    field = np.sqrt(np.mean([np.square(task.x) for task in TASKS]))
    smooth = dmft.MLP(activation=relu.activation.smoothed(0.6 * field))
    by_hand = (loss(1.01 * rates, network=smooth) - loss(0.99 * rates, network=smooth)) / 0.02
    assert jax.grad(loss)(rates, dmft.Smoothing(width=0.6)) @ rates == approx(by_hand, rel=2e-3)


def test_copies_of_an_example_share_one_crossing_however_many_there_are():
    """The field falls through 0 by 1 a step, and then stops. 600 copies span several blocks."""
    now, trains = jnp.full((600, 3), 0.5), jnp.ones(600, bool)
    gains = _crossings._steps_per_shift(now, now - 1, now - 1, trains)
    np.testing.assert_allclose(gains, 1 / 600, rtol=1e-4)


class Signed(dmft.methods.Method):
    def gradient(self, state, gradient, parameters, info):
        return jax.tree.map(jnp.sign, gradient)


TANH = dmft.MLP(activation="tanh")


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(momentum=0.5),
        dict(solver=dmft.FixedPoint()),
        dict(network=TANH, optimizer=dmft.MuP(optax.adam(0.02))),
        dict(network=TANH, optimizer=optax.adam(0.02), solver=dmft.FiniteWidth(width=64)),
        dict(network=TANH, method=Signed()),
    ],
)
def test_a_costly_default_is_refused_on_every_path(options):
    with pytest.raises(ValueError, match=r"(?s)40,000 solves.*Differences.*Smoothing") as error:
        traced_gradient(20000, **options)
    assert ("Crossings" in str(error.value)) == (not options)


def test_crossings_do_not_smooth_the_inputs_unasked():
    def of_inputs(x):
        training = dmft.GradientDescent(learning_rate=0.5, steps=20000)
        task = dmft.Task(x, jnp.ones(len(x)))
        return dmft.solve(dmft.MLP(), task, training, record=ENDS, derivative=dmft.Crossings()).loss

    with pytest.raises(ValueError, match="by differences"):
        jax.eval_shape(jax.jacrev(of_inputs), jnp.ones((10, 8)))


@pytest.mark.slow
def test_a_choice_a_smooth_network_and_a_plain_solve_do_not_warn():
    with warnings.catch_warnings(action="error"):
        assert traced_gradient(40, derivative=dmft.Crossings()).shape == (40,)
        assert traced_gradient(40, network=dmft.MLP(activation="tanh")).shape == (40,)
        assert jax.eval_shape(loss, jnp.full(40, 0.5)).shape == ()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(derivative="smoothing"), TypeError, "must be dmft.Differences"),
        (dict(derivative=dmft.Crossings(), momentum=0.5), ValueError, "plain gradient descent"),
        (dict(derivative=dmft.Crossings(), solver=dmft.FiniteWidth()), ValueError, "`Causal`"),
    ],
)
def test_a_way_that_cannot_serve_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        traced_gradient(40, **options)


def test_a_gradient_that_cannot_fit_is_refused_although_its_solve_fits(monkeypatch):
    monkeypatch.setattr(_budget, "available_bytes", lambda: 1e8)
    options = dict(network=dmft.MLP(activation="tanh"), solver=dmft.Causal(samples=2**15))
    rates = jnp.full(20000, 0.5)
    assert jax.eval_shape(
        jax.jit(lambda r: jax.jvp(lambda r: loss(r, **options), (r,), (r,))), rates
    )
    with pytest.raises(MemoryError, match="with its gradient"):
        traced_gradient(len(rates), **options)
    assert traced_gradient(60000, derivative=dmft.Differences()).shape == (60000,)


@pytest.mark.slow
@pytest.mark.parametrize(("reverse_only", "buffers"), [(False, 2.3e9), (True, 2.8e9)])
def test_a_flows_gradient_is_refused_near_the_size_of_its_buffers(
    monkeypatch, reverse_only, buffers
):
    """`buffers` is what XLA allocates for this gradient on a CPU."""

    def traced(available):
        def flowed(duration):
            training = dmft.GradientFlow(duration=duration, reverse_only=reverse_only)
            network = dmft.MLP(activation="tanh", depth=2)
            solver = dmft.FiniteWidth(width=1024, replicas=2)
            return dmft.solve(network, TASKS, training, solver, record=ENDS).loss_matrix[-1, 0]

        monkeypatch.setattr(_budget, "available_bytes", lambda: available)
        return jax.eval_shape(jax.grad(flowed), jnp.full(2, 20.0))

    assert traced(2 * buffers).shape == (2,)
    with pytest.raises(MemoryError, match=r"with its gradient.*`max_steps`"):
        traced(buffers / 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [EWC(1.0), SI(0.1), MAS(0.1), [LwF(0.5), DER(4, 0.5, 0.5), AGEM(4), KernelAnchor(5, buffer=4)]],
    ids=["EWC", "SI", "MAS", "those that replay"],
)
def test_adam_and_a_method_where_a_weights_gradient_is_exactly_zero(method):
    """The first input is always 0, so Adam takes the square root of 0 for its weights."""
    tasks = [dmft.Task(task.x.at[:, 0].set(0), task.y) for task in TASKS]
    adam = dmft.MuP(optax.adam(0.02, eps=1e-3))

    def scaled(rates):
        training = dmft.GradientDescent(learning_rate=rates, steps=6, optimizer=adam, method=method)
        options = dict(record=ENDS, derivative=dmft.Smoothing())
        found = dmft.solve(dmft.MLP(activation="tanh"), tasks, training, SMALL, **options)
        return found.loss_matrix[-1, 0]

    rates = jnp.ones(12)
    difference = (scaled(1.01 * rates) - scaled(0.99 * rates)) / 0.02
    assert jax.grad(scaled)(rates).sum() == approx(difference, rel=0.03)


@pytest.mark.slow
@needs_mnist
@pytest.mark.optimized
def test_crossings_mostly_stay_bounded_where_similar_examples_cross_together():
    """On the paper's images at a high rate, uncapped boundary terms reach 10⁸.

    Capped, they still run away on about one key in ten, and rounding decides on which.
    """
    _, (_, tasks, _) = reference("paper_mnist")
    late = 1.0 * (jnp.arange(200) >= 100)

    def forgetting(rates, key):
        problem = (
            dmft.MLP(richness=0.3),
            tasks,
            dmft.GradientDescent(learning_rate=rates, steps=100),
        )
        options = dict(record=ENDS, key=key, derivative=dmft.Crossings())
        solution = dmft.solve(*problem, dmft.Causal(replicas=1), **options)
        return dmft.analysis.forgetting(solution).value

    slope = jax.jit(lambda rates, key: jax.jvp(lambda r: forgetting(r, key), (rates,), (late,)))
    found = np.array([slope(jnp.ones(200), key)[1] for key in range(8)])
    ends = [[slope(1 + move * late, key)[0] for key in range(8)] for move in (0.1, -0.1)]
    measured = np.subtract(*ends) / 0.2
    is_calm = np.abs(np.log2(found / measured.mean())) < 1
    found, measured = found[is_calm], measured[is_calm]
    stderr = np.std(found - measured, ddof=1) / len(found) ** 0.5
    assert is_calm.sum() >= 6
    assert found.mean() == approx(measured.mean(), abs=float(STATED * measured.mean() + 2 * stderr))


@pytest.mark.slow
def test_an_integer_seed_that_jit_has_traced_gives_the_same_draws():
    def outputs(seed):
        training = dmft.GradientDescent(learning_rate=0.5, steps=6)
        return dmft.solve(dmft.MLP(), TASKS, training, SMALL, record=ENDS, key=seed).outputs

    np.testing.assert_allclose(jax.jit(outputs)(3), outputs(3), atol=1e-6)
    assert not np.allclose(outputs(3), outputs(4), atol=1e-4)


def weighted(f, y, weight):
    return weight * (f - y) ** 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "holding",
    [
        lambda weight: lambda f, y: weighted(f, y, weight),
        lambda weight: functools.partial(weighted, weight=weight),
    ],
    ids=["closure", "partial"],
)
def test_a_loss_may_hold_a_traced_setting(holding):
    """A weight on the loss acts as the learning rate does."""
    rates = jnp.full(12, 0.4)

    def output(weight, rates):
        training = dmft.GradientDescent(learning_rate=rates, steps=6, loss=holding(weight))
        return dmft.solve(dmft.MLP(), TASKS, training, SMALL, record=ENDS).outputs[-1, 0, 0]

    expected = (output(0.5, 1.08 * rates) - output(0.5, 0.92 * rates)) / 0.08
    assert abs(expected) > 0.01
    assert jax.jit(jax.jacfwd(output))(0.5, rates) == approx(expected, rel=0.05)

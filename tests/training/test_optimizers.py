"""optax's optimisers under μP."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import plain
import pytest
from cases import ENDS, SMALL, approx, assert_agree, random_tasks, rms

import dmft

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:Training did no better")
EACH = dict(
    weight_1=optax.adamw(0.05, weight_decay=0.3),
    bias_1=optax.rmsprop(0.05),
    weight_2=optax.lion(0.05),
    bias_2=optax.sign_sgd(0.05),
    readout=optax.adagrad(0.2),
    output_bias=optax.sgd(0.1, momentum=0.8, nesterov=True),
)
# One optimiser for each array, so that one compilation tries them all.
MIXED = optax.partition(EACH, {name: name for name in EACH})


def under_mup(optimizer, steps=10, **more):
    return dmft.GradientDescent(optimizer=dmft.MuP(optimizer), steps=steps, **more)


def test_each_optimiser_acts_as_in_a_plain_loop_and_is_reset():
    training = under_mup(MIXED, plain.STEPS, reset_optimizer=True)
    plain.assert_trains_alike(training, MIXED, reset=True)


ADAM = optax.adam(0.05, eps=1e-3)
PLATEAU = optax.contrib.reduce_on_plateau(factor=0.5, patience=1, rtol=0.1, cooldown=1)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.3), ADAM)
TOO_LARGE = functools.partial(optax.skip_large_updates, max_squared_norm=2.0)
WRAPPERS = dict(
    accumulated_plateau=optax.MultiSteps(optax.chain(CLIPPED, PLATEAU), 2),
    lookahead=optax.lookahead(optax.adamw(0.05, eps=1e-3, weight_decay=0.1), 4, 0.5),
    skipping=optax.chain(
        optax.MultiSteps(optax.identity(), 2, should_skip_update_fn=optax.skip_not_finite),
        optax.MultiSteps(ADAM, lambda step: 1 + step % 2, should_skip_update_fn=TOO_LARGE),
    ),
    others=optax.chain(
        optax.apply_every(2),
        optax.apply_if_finite(CLIPPED, 2),
        optax.ema(0.5),
        optax.inject_hyperparams(optax.scale)(optax.linear_schedule(1, 0.5, 9)),
    ),
    sam=optax.contrib.sam(ADAM, optax.chain(optax.contrib.normalize(), optax.sgd(0.05))),
)
QUICK = ("accumulated_plateau", "lookahead")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[slow] * (n not in QUICK)) for n in WRAPPERS]
)
def test_optaxs_wrappers_act_as_in_a_script(name):
    optimizer, looks_ahead = WRAPPERS[name], name == "lookahead"
    training = dmft.GradientDescent(optimizer=optimizer, steps=plain.STEPS)
    solution = dmft.solve(plain.SCRIPTED, plain.TASKS, training, plain.OWN_WIDTH, record=plain.KEEP)

    @jax.jit
    def step(w, state, x, y):
        loss = jax.value_and_grad(lambda w: plain.squared(plain.logits(w, x), y))
        value, gradient = loss(w.fast if looks_ahead else w)
        extras = dict(value=value) if "plateau" in name else {}
        update, state = optimizer.update(gradient, state, w, **extras)
        return optax.apply_updates(w, update), state

    w = dmft.raw_weights(solution, trained=False)
    w = optax.LookaheadParams.init_synced(w) if looks_ahead else w
    state = optimizer.init(w)
    for task in plain.TASKS:
        for _ in range(plain.STEPS):
            w, state = step(w, state, task.x, task.y)
    assert "plateau" not in name or optax.tree.get(state, "scale") < 1
    for key, array in dmft.raw_weights(solution).items():
        np.testing.assert_allclose(array, (w.fast if looks_ahead else w)[key], atol=2e-5)


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_limit_takes_optaxs_wrappers(name):
    training = under_mup(WRAPPERS[name])
    jax.eval_shape(lambda: dmft.solve(dmft.MLP(), random_tasks(), training, SMALL).outputs)


@slow
def test_accumulating_a_full_batch_halves_the_steps_even_at_richness_zero():
    found, expected = (
        dmft.solve(dmft.MLP(richness=0), random_tasks(), training, SMALL, record=ENDS).outputs
        for training in (under_mup(optax.MultiSteps(CLIPPED, 2), 10), under_mup(CLIPPED, 5))
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


@slow
@pytest.mark.parametrize("name", QUICK)
def test_a_bare_wrapper_on_raw_weights(name):
    """On a full batch, each of these is a simpler optimiser."""
    wrapped, steps = dict(
        accumulated_plateau=(optax.MultiSteps(optax.chain(ADAM, PLATEAU), 2), 8),
        lookahead=(optax.lookahead(optax.chain(ADAM, optax.scale(4.0)), 1, 0.25), 4),
    )[name]
    simple = optax.chain(ADAM, PLATEAU) if "plateau" in name else ADAM
    found, expected = (
        dmft.solve(dmft.MLP(), random_tasks(), training, plain.REAL, record=ENDS).outputs
        for training in (
            dmft.GradientDescent(optimizer=wrapped, steps=steps),
            dmft.GradientDescent(optimizer=simple, steps=4),
        )
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_settings_inside_multisteps_are_leaves_and_need_no_new_compilation():
    one, other = (dmft.MuP(optax.MultiSteps(optax.scale(jnp.array(r)), 2)) for r in (-0.5, -0.25))
    assert jax.tree.structure(one) == jax.tree.structure(other)
    assert {float(x) for x in jax.tree.leaves(other) if isinstance(x, jax.Array)} == {-0.25}


@slow
def test_each_optimiser_has_the_limit_of_real_networks():
    training = under_mup(optax.chain(optax.clip_by_global_norm(0.5), MIXED), batch_size=2, seed=0)
    limit, real = (
        dmft.solve(plain.NETWORK, plain.TASKS, training, solver, record=ENDS)
        for solver in (dmft.Causal(samples=256), dmft.FiniteWidth(width=256, replicas=32))
    )
    assert_agree(limit, real)


@slow
def test_the_global_norm_is_the_one_that_the_tangent_kernel_is_made_of():
    """A tiny step along the clipped gradient lowers the loss by its rate × the gradient's norm."""
    network, (task,) = dmft.MLP(depth=2, richness=0, bias_scale=0.5), random_tasks((4,))
    training = under_mup(optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0)), steps=1)
    dense = dmft.Causal(samples=128, replicas=2, blocks=1)  # blocks only sample the norm's sum
    solution = dmft.solve(network, task, training, dense, record=dmft.Record(kernels=True))
    signal, own = task.y[:, 0] / 4, solution.replicas
    norms = np.sqrt(np.einsum("i,rij,j->r", signal, own.ntk[:, 0], signal))
    np.testing.assert_allclose(own.outputs[:, 1, :, 0] @ signal, 0.01 * norms, rtol=1e-3)


@slow
def test_sgd_under_mup_is_plain_descent():
    problem = plain.NETWORK, plain.TASKS
    descent = dmft.GradientDescent(learning_rate=0.3, momentum=0.5, steps=10, layer_rates=[1] * 3)
    dense = dmft.Causal(samples=128, replicas=2, blocks=1)
    found, expected = (
        dmft.solve(*problem, training, dense, record=ENDS).outputs
        for training in (under_mup(optax.sgd(0.3, momentum=0.5)), descent)
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)


@slow
def test_adams_updates_keep_their_size_under_mup_and_grow_without_it():
    def exponents(optimizer):
        training = dmft.GradientDescent(optimizer=optimizer, steps=3)
        problem = dmft.MLP(depth=2), random_tasks((6,)), training
        return dmft.analysis.coordinate_check(*problem, widths=(64, 512), replicas=8).exponent()

    assert np.abs(exponents(dmft.MuP(optax.adam(0.02))).value).max() < 0.1
    assert exponents(optax.adam(0.02)).value[-1] > 0.3


@slow
def test_the_gradient_in_adams_own_settings():
    tasks, network = random_tasks(), dmft.MLP(activation="tanh")

    def loss(settings):
        training = under_mup(optax.inject_hyperparams(optax.adam)(**settings))
        return dmft.solve(network, tasks, training, SMALL, record=ENDS).loss[-1].sum()

    settings = jax.tree.map(jnp.array, dict(learning_rate=0.05, b1=0.8, b2=0.9, eps=0.02))
    for name, slope in jax.grad(loss)(settings).items():
        above, below = (loss(settings | {name: settings[name] * k}) for k in (1.01, 0.99))
        assert slope == approx((above - below) / (0.02 * settings[name]), rel=0.03), name


@slow
def test_the_gradient_in_a_schedule_is_finite_where_adams_second_moment_is_0():
    """The biases have a scale of 0, and so a gradient of exactly 0."""
    tasks, network = random_tasks(), dmft.MLP(activation="tanh")

    def loss(rates):
        training = under_mup(optax.adam(0.05, eps=0.02), learning_rate=rates)
        return dmft.solve(network, tasks, training, SMALL, record=ENDS).loss[-1].sum()

    rates, along = jnp.ones(10), jnp.linspace(0, 0.02, 10)
    expected = (loss(rates + along) - loss(rates - along)) / 2
    assert jax.grad(loss)(rates) @ along == approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("optimizer", "solver", "message"),
    [
        (optax.adam(0.02), SMALL, r"dmft\.MuP\(optax"),
        (dmft.MuP(optax.lamb(0.02)), SMALL, "scale_by_trust_ratio.* mixes the entries"),
        (dmft.MuP(optax.adafactor(0.02)), SMALL, "scale_by_factored_rms.* mixes the entries"),
        (dmft.MuP(optax.novograd(0.02)), SMALL, "scale_by_novograd.* mixes the entries"),
        (dmft.MuP(optax.flatten(optax.adam(0.02))), SMALL, "`optax.flatten` joins"),
        (dmft.MuP(optax.lbfgs()), SMALL, "value_fn.*line search"),
        (dmft.MuP(optax.adam(0.02)), dmft.Exact(), "Exact holds no weights"),
    ],
)
def test_an_optimiser_with_no_limit_is_refused_by_name(optimizer, solver, message):
    training = dmft.GradientDescent(optimizer=optimizer, steps=2)
    with pytest.raises(ValueError, match=message):
        dmft.solve(dmft.MLP(), random_tasks(), training, solver)


def test_weight_decay_is_refused_at_richness_zero():
    problem = random_tasks(), under_mup(optax.adamw(0.05)), SMALL
    with pytest.raises(dmft.SolveError, match="richness"):
        dmft.solve(dmft.MLP(richness=0), *problem)
    assert rms(dmft.solve(dmft.MLP(richness=0.1), *problem).outputs) > 0.1

"""Every term of a protocol: FiniteWidth against the bare definition, and the limit against both."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import DESCENT, ENDS, SMALL, SOLVERS, approx, assert_agree, random_tasks, rms

import dmft
from dmft.problem._assembly import assemble
from dmft.solvers.population._weights import plain_normals

slow = pytest.mark.slow
KEEP = dmft.Record(per_phase=1, checkpoint=True)


def all_terms(depth, steps=12):
    network = dmft.MLP(depth=depth, activation="tanh", bias_scale=0.5, output_bias_scale=0.3)
    first, second = random_tasks((4, 3))
    tasks = [
        dmft.Task(first.x, first.y, outputs=[0]),
        dmft.Task(second.x, second.y, outputs=[1], richness=0.6),
    ]
    training = dmft.GradientDescent(
        learning_rate=0.2,
        steps=steps,
        phases=dmft.protocols.replay(2, weight=0.3, buffer=2),
        batch_size=2,
        seed=0,
        momentum=0.5,
        weight_decay=[0.05, 0.1],
        pull=0.2,
        layer_rates=[[1.0] * depth + [0.7], [0.0] + [1.5] * depth],
    )
    return network, tasks, training


def in_two_solves(network, first, second, key=0, **sizes):
    def pretrain(task):
        return dmft.solve(network, task, DESCENT, dmft.Causal(**sizes), record=KEEP, key=key)

    start, later = jax.jit(pretrain)(first), dataclasses.replace(DESCENT, phases=[1])
    return dmft.solve(network, [first, second], later, record=ENDS, start=start).loss[-1, 0]


def initial_weights(problem, width):
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), 0), 2)
    drawn, depth = plain_normals(problem, width, key), problem.network.depth
    layers = [[drawn[f"weight_{n + 1}"], drawn[f"bias_{n + 1}"]] for n in range(depth)]
    return [*layers, [drawn["readout"], jnp.zeros(problem.num_outputs)]]


def raw_outputs(weights, x, bias_scale=0.0, output_bias_scale=0.0):
    for matrix, bias in weights[:-1]:
        x = jnp.tanh(x @ matrix / len(matrix) ** 0.5 + bias_scale * bias)
    width = x.shape[1]
    return x @ weights[-1][0].T / width + output_bias_scale * weights[-1][1] / width**0.5


def test_real_networks_follow_the_definition():
    """θ itself is stepped here, by the formula in the docs."""
    network, tasks, training = all_terms(2)
    problem, width = assemble(network, tasks, training), 16
    initial, richness = initial_weights(problem, width), jnp.array([1.0, 0.6])

    def outputs(weights):
        now, before = (raw_outputs(w, problem.x, 0.5, 0.3) for w in (weights, initial))
        return (now - before) / richness

    @jax.jit
    def step(weights, velocity, anchor, phase, shares):
        def loss(weights):
            errors = jnp.where(problem.heads, outputs(weights) - problem.y, 0)
            return shares @ jnp.sum(errors**2, axis=1) / 2

        pace, decay = richness[phase] ** 2 * width, training.weight_decay[phase]
        velocity = jax.tree.map(
            lambda v, g, w, a: 0.5 * v - pace * g - decay * w - 0.2 * phase * (w - a),
            *(velocity, jax.grad(loss)(weights), weights, anchor),
        )
        layers = zip(weights, velocity, training.layer_rates[phase], strict=True)
        return [
            [w + 0.2 * a * v for w, v in zip(*pair, strict=True)] for *pair, a in layers
        ], velocity

    weights, velocity, buffer = initial, jax.tree.map(jnp.zeros_like, initial), set()
    for phase in range(2):
        anchor = weights
        for number in range(12):
            rows = np.asarray(problem.minibatch(phase, number).indices)[: 2 + 2 * phase]
            shares = np.bincount(rows, np.where((rows < 4) & (phase == 1), 0.3, 1) / 2, 7)
            buffer |= set(rows[rows < 4]) if phase else set()
            weights, velocity = step(weights, velocity, anchor, phase, shares)
    assert len(buffer) == 2
    found = dmft.solve(network, tasks, training, dmft.FiniteWidth(width=width, replicas=1))
    np.testing.assert_allclose(found.outputs[-1], outputs(weights), atol=1e-4)


@slow
@pytest.mark.parametrize(
    ("depth", "solver"),
    [
        (1, dmft.Causal()),
        (1, dmft.FixedPoint()),
        (3, dmft.Causal()),
        (2, dmft.FixedPoint(replicas=8)),
        pytest.param(3, dmft.FixedPoint(replicas=8), marks=pytest.mark.exhaustive),
    ],
)
def test_the_limit_follows_real_networks(depth, solver):
    finite = dmft.FiniteWidth(width=8192 if depth == 1 else 512, replicas=32 if depth == 1 else 64)
    assert_agree(*(dmft.solve(*all_terms(depth), s, record=ENDS) for s in (solver, finite)))


def test_an_epoch_sees_every_example_once():
    training = dmft.GradientDescent(learning_rate=1e-3, epochs=1, batch_size=2, seed=0)
    lazy, tasks = dmft.MLP(richness=0), random_tasks((8, 4))
    batched = dmft.solve(lazy, tasks, training, dmft.Exact(), record=ENDS)
    assert batched.steps.tolist() == [0, 4, 6]
    whole = dmft.GradientDescent(learning_rate=[4e-3, 2e-3], steps=1)
    expected = dmft.solve(lazy, tasks, whole, dmft.Exact(), record=ENDS).outputs
    assert rms(batched.outputs, expected) < 0.01 * rms(expected)


@slow
def test_momentum_and_pull_at_richness_zero():
    training = dmft.GradientDescent(learning_rate=0.3, steps=15, momentum=0.8, pull=0.1)
    lazy, tasks = dmft.MLP(richness=0), random_tasks()
    ntk, y = np.asarray(dmft.lazy_kernels(lazy, tasks).ntk), np.concatenate([t.y for t in tasks])
    f = v = np.zeros_like(y)
    for phase, rows in enumerate((slice(0, 4), slice(4, 8))):
        anchor = f
        for _ in range(15):
            v = 0.8 * v + ntk[:, rows] @ (y - f)[rows] / 4 - 0.1 * phase * (f - anchor)
            f = f + 0.3 * v
    for solver in (dmft.Exact(), SOLVERS["Causal"]):
        np.testing.assert_allclose(
            dmft.solve(lazy, tasks, training, solver).outputs[-1], f, atol=1e-4
        )


@pytest.mark.parametrize(
    ("depth", "solver"),
    [
        (1, SOLVERS["Causal"]),
        pytest.param(1, SOLVERS["FixedPoint"], marks=slow),
        pytest.param(2, dmft.FixedPoint(replicas=2), marks=slow),
        pytest.param(2, dmft.FiniteWidth(width=128), marks=slow),
    ],
)
def test_a_phase_ends_at_its_loss(depth, solver):
    training = dmft.GradientDescent(learning_rate=0.2, steps=20, stop_loss=[0.2, 0.1])
    network = dmft.MLP(depth=depth, activation="tanh")
    solution = dmft.solve(network, random_tasks(), training, solver, record=ENDS)
    np.testing.assert_allclose(np.diag(solution.loss_matrix), [0.2, 0.1], rtol=0.02)
    assert np.all((solution.stats["steps_taken"] > 1) & (solution.stats["steps_taken"] < 19))


@slow
def test_gradients_in_the_terms_match_finite_differences():
    with jax.enable_x64():

        def loss(values):
            names = ("momentum", "weight_decay", "pull", "stop_loss")
            terms = dict(zip(names, values[:4], strict=True), layer_rates=values[4:])
            training = dmft.GradientDescent(learning_rate=0.2, steps=20, batch_size=3, **terms)
            solver = SMALL
            problem = dmft.MLP(activation="tanh"), random_tasks(), training
            return dmft.solve(*problem, solver, record=ENDS).loss_matrix[-1].sum()

        point = jnp.array([0.3, 0.02, 0.05, 0.25, 0.9, 1.1])
        expected = [(loss(point + d) - loss(point - d)) / 2e-6 for d in 1e-6 * jnp.eye(6)]
        assert np.abs(expected).min() > 1e-4
        np.testing.assert_allclose(jax.grad(loss)(point), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("depth", "inputs", "solver"),
    [
        pytest.param(1, 10, dmft.Causal(samples=1024, replicas=8), marks=slow),
        pytest.param(1, 5, dmft.FixedPoint(samples=1024, replicas=8), marks=slow),
        pytest.param(2, 3, dmft.Causal(replicas=8), marks=slow),
        pytest.param(2, 3, dmft.FixedPoint(samples=1024, replicas=4), marks=slow),
        pytest.param(2, 10, dmft.FiniteWidth(width=512), marks=slow),
    ],
)
def test_going_on_from_a_checkpoint_is_one_longer_training(depth, inputs, solver):
    """With 5 inputs, the neurons carry fields for one task and weights for two."""
    network, tasks = dmft.MLP(depth=depth, activation="tanh"), random_tasks(inputs=inputs)
    training = dmft.GradientDescent(learning_rate=0.5, steps=8, pull=0.1)
    # Two-time kernels solve the past again, on new noise, so Causal is as good a yardstick.
    anew = depth > 1 and isinstance(solver, dmft.FixedPoint)
    yardstick = dmft.Causal(replicas=8) if anew else solver
    whole = dmft.solve(network, tasks, training, yardstick, record=ENDS)
    first = dmft.solve(network, tasks[0], training, solver, record=KEEP)
    second = dmft.solve(network, tasks[1], training, record=KEEP, start=first)
    found = dmft.predict(second, np.concatenate([task.x for task in tasks]))
    assert rms(found.value[4:], second.outputs[-1]) < (4 * rms(found.stderr) if anew else 1e-4)
    error = np.hypot(rms(found.stderr), rms(whole.outputs_stderr[-1]))
    assert rms(found.value, whole.outputs[-1]) < 3 * error < 0.1

    with pytest.raises(ValueError, match="another `richness`"):
        dmft.solve(dataclasses.replace(network, richness=2), tasks[1], training, start=first)
    with pytest.raises(ValueError, match="checkpoint=True"):
        dmft.predict(whole, tasks[0].x)


@slow
def test_a_checkpoint_crosses_jit_and_carries_the_gradient_in_the_first_inputs():
    with jax.enable_x64():
        (first, second), network = random_tasks(), dmft.MLP(activation="tanh")

        def loss(x):
            return in_two_solves(network, dmft.Task(x, first.y), second, samples=64, replicas=1)

        expected = (loss(first.x * (1 + 1e-6)) - loss(first.x * (1 - 1e-6))) / 2e-6
        assert jnp.vdot(jax.grad(loss)(first.x), first.x) == approx(expected, rel=1e-4)


@slow
def test_a_relu_checkpoint_carries_the_gradient_of_one_longer_training():
    """Forward mode moves the whole checkpoint at once. Entry by entry, it is too large."""
    (first, second), network = random_tasks(), dmft.MLP()

    def apart(scale, key=0):
        return in_two_solves(network, dmft.Task(first.x, scale * first.y), second, key)

    def together(scale, key):
        tasks = [dmft.Task(first.x, scale * first.y), second]
        return dmft.solve(network, tasks, DESCENT, record=ENDS, key=key).loss[-1, 0]

    # One key's slope scatters by 15%, so the mean of these does by 5%.
    slope = jax.jit(jax.jacfwd(apart))
    found = np.mean([slope(1.0, key) for key in range(8)])
    expected = np.mean([(together(1.05, key) - together(0.95, key)) / 0.1 for key in range(8)])
    assert found == approx(expected, rel=0.15)
    with pytest.raises(ValueError, match="by differences"):
        jax.grad(apart)(1.0)


@slow
@pytest.mark.parametrize(
    ("optimizer", "steps"),
    [
        (optax.adamw(0.05, weight_decay=0.1), 10),
        (optax.lbfgs(memory_size=3), 3),  # before it converges
        (optax.chain(optax.adam(0.5), optax.contrib.reduce_on_plateau(patience=1)), 10),
    ],
    ids=["adamw", "lbfgs", "plateau"],
)
def test_an_optax_optimizer_sees_the_raw_weights(optimizer, steps):
    network, (task, _) = dmft.MLP(activation="tanh", richness=0.5), random_tasks()
    training = dmft.GradientDescent(optimizer=optimizer, steps=steps)
    weights = initial = initial_weights(assemble(network, [task], training), 16)

    def outputs(weights):
        return (raw_outputs(weights, task.x) - raw_outputs(initial, task.x)) / 0.5

    def value(weights):
        return 0.25 * 16 * jnp.mean((outputs(weights) - task.y) ** 2) / 2

    @jax.jit
    def step(weights, state):
        now, gradient = jax.value_and_grad(value)(weights)
        updates, state = optimizer.update(
            gradient, state, weights, value=now, grad=gradient, value_fn=value
        )
        return optax.apply_updates(weights, updates), state

    state = optimizer.init(weights)
    for _ in range(steps):
        weights, state = step(weights, state)
    found = dmft.solve(network, task, training, dmft.FiniteWidth(width=16, replicas=1), record=ENDS)
    np.testing.assert_allclose(found.outputs[-1], outputs(weights), atol=1e-4)
    with pytest.raises(ValueError, match="cannot take a bare `optimizer`"):
        dmft.solve(network, task, training)


@pytest.mark.parametrize(
    "options", [dict(parameterization="neural_tangent"), dict(base_width=256)], ids=str
)
def test_parameterizations_are_a_richness(options):
    def loss(richness, **options):
        solver = dmft.FiniteWidth(width=16, replicas=1, **options)
        return dmft.solve(dmft.MLP(richness=richness), random_tasks(), DESCENT, solver).loss[-1, 0]

    assert loss(4, **options) == approx(loss(0.25), rel=1e-5)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (dict(momentum=1), "must be below 1"),
        (dict(pull=[1, 2, 3]), "`pull` has 3 values, but there are 2 phases"),
        (dict(layer_rates=[1, 1, 1]), "needs 2 factors"),
        (dict(epochs=1), "either `steps` or `epochs`"),
    ],
)
def test_bad_terms_are_named(terms, message):
    with pytest.raises(ValueError, match=message):
        dmft.solve(dmft.MLP(), random_tasks(), dataclasses.replace(DESCENT, **terms))

"""Derivatives through `solve`, against finite differences and real networks."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import DESCENT, ENDS, NARROW, approx, random_tasks

import dmft

slow = pytest.mark.slow
SMALL = dict(samples=128, replicas=3)
CAUSAL = dmft.Causal(**SMALL)


def every_setting():
    rng = np.random.default_rng(0)
    scales = dict(richness=0.9, weight_scale=1.1, bias_scale=0.4, output_bias_scale=0.3)
    inits = dict(weight_init=0.9, bias_init=1.2, readout_init=0.8)
    settings = dict(
        network=scales | inits,
        sharpness=1.3,
        x=rng.normal(size=(2, 3, 8)),
        y=rng.normal(size=(2, 3, 2)),
        weights=rng.uniform(0.5, 2, (2, 3)),
        replay=0.3,
        rates=rng.uniform(0.1, 0.3, 12),
        duration=np.array([1.0, 1.5]),
    )
    return jax.tree.map(lambda x: jnp.asarray(x, float), settings)


class Sharp(eqx.Module):
    sharpness: jax.Array

    def __call__(self, h):
        return jnp.tanh(self.sharpness * h) + 0.1 * h**2


def everything(settings, solver, *, flow=False, depth=1, activation=None, key=0, **overrides):
    """One number that depends on the losses, the outputs, the times and the kernels."""
    activation = activation or Sharp(settings["sharpness"])
    network = dmft.MLP(depth=depth, activation=activation, **settings["network"] | overrides)
    parts = zip(settings["x"], settings["y"], settings["weights"], strict=True)
    tasks = [dmft.Task(x, y, weights=w, test=(x[:1] + 0.3, y[:1])) for x, y, w in parts]
    phases = [0, {0: settings["replay"], 1: 1.0}]
    if flow:
        accuracy = dict(rtol=1e-9, atol=1e-9, reverse_only=flow == "reverse")
        training = dmft.GradientFlow(duration=settings["duration"], phases=phases, **accuracy)
    else:
        training = dmft.GradientDescent(learning_rate=settings["rates"], steps=6, phases=phases)
    record = dmft.Record(per_phase=2, kernels=True)
    solution = dmft.solve(network, tasks, training, solver, record=record, key=key)
    recorded = solution.loss, solution.test_outputs, solution.ntk, 0.01 * solution.times
    return sum(jnp.mean(values) for values in recorded)


def directions(settings):
    """A random direction in each setting by itself."""
    leaves, structure = jax.tree.flatten_with_path(settings)
    rng = np.random.default_rng(1)
    for chosen, (path, _) in enumerate(leaves):
        moves = [(n == chosen) * rng.normal(size=leaf.shape) for n, (_, leaf) in enumerate(leaves)]
        yield jax.tree_util.keystr(path), structure.unflatten(map(jnp.asarray, moves))


def dot(a, b):
    return sum(map(jnp.vdot, jax.tree.leaves(a), jax.tree.leaves(b)))


def difference(function, settings, direction, step=1e-6):
    above, below = (
        jax.tree.map(lambda x, d, h=h: x + h * d, settings, direction) for h in (step, -step)
    )
    return (function(above) - function(below)) / (2 * step)


def case(name, *marks, **options):
    return pytest.param(options, id=name, marks=marks)


@pytest.mark.parametrize(
    "options",
    [
        case("Causal", slow, solver=CAUSAL),
        case("FixedPoint", slow, solver=dmft.FixedPoint(residual_tolerance=1e-13, **SMALL)),
        case("FiniteWidth", slow, solver=NARROW, depth=2),
        case("lazy", solver=dmft.Exact(), richness=0),
        case("lazy Causal", slow, solver=CAUSAL, richness=0),
        case("linear", slow, solver=dmft.Exact(), activation="linear", depth=2),
        case("deep Causal", slow, solver=dmft.Causal(rank=40, **SMALL), depth=3, skip=True),
        case(
            "deep FixedPoint",
            pytest.mark.exhaustive,
            solver=dmft.FixedPoint(
                samples=256, replicas=1, residual_tolerance=1e-11, max_iterations=80
            ),
            depth=2,
        ),
        case("Causal flow", slow, solver=CAUSAL, flow="reverse"),
        case("FiniteWidth flow", slow, solver=NARROW, flow="reverse"),
        case("lazy relu flow", slow, solver=dmft.Exact(), richness=0, activation="relu", flow=True),
    ],
)
def test_every_setting_matches_finite_differences(options):
    with jax.enable_x64():
        settings, function = every_setting(), lambda s: everything(s, **options)
        value, gradient = jax.value_and_grad(function)(settings)
        assert value == approx(function(settings), abs=1e-10)
        for name, direction in directions(settings):
            expected = difference(function, settings, direction)
            assert dot(gradient, direction) == approx(expected, rel=1e-4, abs=1e-7), name


@pytest.mark.parametrize(
    ("solver", "depth", "flow"),
    [
        pytest.param(CAUSAL, 1, False, marks=slow),
        pytest.param(dmft.FixedPoint(residual_tolerance=1e-13, **SMALL), 1, False, marks=slow),
        pytest.param(dmft.Causal(rank=40, **SMALL), 2, False, marks=slow),
        pytest.param(CAUSAL, 1, True, marks=slow),
        pytest.param(
            dmft.FixedPoint(samples=256, replicas=1, residual_tolerance=1e-11),
            2,
            False,
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_forward_mode_and_second_derivatives(solver, depth, flow):
    with jax.enable_x64():
        training = dmft.GradientDescent(learning_rate=0.4, steps=5)
        if flow:
            training = dmft.GradientFlow(duration=2, rtol=1e-9, atol=1e-9, max_steps=256)

        def loss(richness):
            network = dmft.MLP(depth=depth, activation="tanh", richness=richness)
            solution = dmft.solve(network, random_tasks((2, 2)), training, solver, record=ENDS)
            return solution.loss_matrix[-1, 0]

        def slope(richness):
            return jax.jvp(loss, (richness,), (1.0,))[1]

        first, second = jax.value_and_grad(slope)(0.8)
        below, middle, above = (loss(0.8 + step) for step in (-1e-3, 0, 1e-3))
        assert first == approx((above - below) / 2e-3, rel=1e-4)
        assert second == approx((above + below - 2 * middle) / 1e-6, rel=1e-3)


@slow
def test_on_two_time_kernels_the_implicit_gradient_is_causals():
    """At one layer they share their draws. The exhaustive tests check it at depth."""

    def loss(richness, solver, record):
        network = dmft.MLP(activation="tanh", richness=richness)
        training = dmft.GradientDescent(learning_rate=0.4, steps=5)
        return dmft.solve(network, random_tasks(), training, solver, record=record).loss[-1, 0]

    iterated = dmft.FixedPoint(residual_tolerance=1e-5, **SMALL)
    found = jax.grad(loss)(0.8, iterated, dmft.Record(per_phase=1, two_time=True))
    assert found == approx((loss(0.82, CAUSAL, ENDS) - loss(0.78, CAUSAL, ENDS)) / 0.04, rel=5e-3)


@slow
def test_singular_and_whitened_inputs_and_richness_zero():
    with jax.enable_x64():
        white = jnp.eye(8).reshape(2, 4, 8) * 8**0.5
        singular = white.at[:, 0].set(0).at[:, 1].set(white[:, 2]).at[1].set(white[0])
        y = jnp.array([1.0, -1, 1, 1])

        def loss(settings):
            network = dmft.MLP(activation="gelu", richness=abs(settings["richness"]))
            tasks = [dmft.Task(x, y) for x in settings["x"]]
            return dmft.solve(network, tasks, DESCENT, CAUSAL, record=ENDS).loss.sum()

        for x, richness in ((white, 1.0), (singular, 1.0), (white, 0.0), (singular, 0.0)):
            settings = dict(x=x, richness=jnp.array(richness))
            gradient = jax.grad(loss)(settings)
            assert np.isfinite(gradient["richness"])
            direction = dict(directions(settings))["['x']"]
            expected = difference(loss, settings, direction)
            assert dot(gradient, direction) == approx(expected, rel=1e-4)


@slow
@pytest.mark.parametrize("solver", [dmft.Exact(), CAUSAL])
def test_the_gradient_in_similarity_equals_the_closed_forms(solver):
    def simulated(similarity):
        tasks, network = dmft.data.similar(similarity=similarity), dmft.MLP(activation="linear")
        flow = dmft.GradientFlow(duration=40)
        loss = dmft.solve(network, tasks, flow, solver, record=ENDS).loss_matrix
        return loss[1, 0] + loss[0, 1]

    def theory(similarity):
        model = dmft.theories.similarity
        forgetting = model.forgetting(similarity=similarity, richness=1)
        return forgetting + model.transfer_loss(similarity=similarity)

    points = jnp.array([0.0, 0.3, 1.0])
    found, expected = (jax.vmap(jax.grad(f))(points) for f in (simulated, theory))
    np.testing.assert_allclose(found, expected, atol=1e-3)


@slow
@pytest.mark.parametrize(
    ("activation", "solver", "derivative"),
    [
        ("relu", CAUSAL, None),
        ("relu", CAUSAL, dmft.Crossings()),
        ("tanh", NARROW, None),
    ],
    ids=["Differences", "Crossings", "FiniteWidth"],
)
def test_a_compiled_sweep_has_its_points_gradients(activation, solver, derivative):
    """The objective reads the tasks' weights, which are the same at every point."""

    def objective(point):
        network = dmft.MLP(activation=activation, richness=point[0])
        training = dmft.GradientDescent(learning_rate=point[1:], steps=2)
        options = dict(record=ENDS, derivative=derivative)
        found = dmft.solve(network, random_tasks(), training, solver, **options)
        return found.loss[-1] @ found.task_weights[0]

    points = jnp.array([[0.5, 0.2, 0.3, 0.4, 0.5], [1.0, 0.6, 0.5, 0.4, 0.3]])
    found = jax.grad(jax.jit(lambda points: jax.vmap(objective)(points).sum()))(points)
    expected = jax.grad(objective)(points[1])
    np.testing.assert_allclose(found[1], expected, rtol=1e-3, atol=1e-5)

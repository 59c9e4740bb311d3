"""A subclass of the equations means one thing to every solver, at every size of data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ENDS, assert_agree, random_tasks, rms

import dmft

TRAINING = dmft.GradientDescent(learning_rate=0.2, steps=15)
SAMPLERS = [dmft.Causal, dmft.FixedPoint]


class Sparse(dmft.SaddlePoint):
    def velocity(self, neurons, signal, gradients):
        free = super().velocity(neurons, signal, gradients)
        return jax.tree.map(lambda v, u: v - 0.05 * jnp.sign(u), free, neurons.parameters)


class Signed(dmft.SaddlePoint):
    def velocity(self, neurons, signal, gradients):
        return jax.tree.map(
            lambda v: jnp.sign(v) / 10, super().velocity(neurons, signal, gradients)
        )


RULES = {Sparse: lambda v, u: v - 0.05 * np.sign(u), Signed: lambda v, u: np.sign(v) / 10}


def plain_network(task, rule, width=200_000):
    """One tanh layer at richness 1, in NumPy."""
    rng = np.random.default_rng(0)
    x, y = np.asarray(task.x) / task.x.shape[1] ** 0.5, np.asarray(task.y[:, 0])
    w0, z0 = (rng.standard_normal((*lead, width), np.float32) for lead in (x.shape[1:], ()))
    w, z, untrained = w0, z0, np.tanh(x @ w0) @ z0
    for _ in range(16):
        features = np.tanh(x @ w)
        outputs = (features @ z - untrained) / width
        signal = (y - outputs) / len(y)
        down = x.T @ (signal[:, None] * (1 - features**2) * z), signal @ features
        w, z = w + 0.2 * rule(down[0], w - w0), z + 0.2 * rule(down[1], z - z0)
    return outputs


@pytest.mark.slow
@pytest.mark.parametrize("equations", RULES)
@pytest.mark.parametrize("solver", [dmft.Causal, dmft.FixedPoint])
@pytest.mark.parametrize("inputs", [16, 3])
def test_a_velocity_sees_weights_whether_examples_or_inputs_are_fewer(equations, solver, inputs):
    (task,) = random_tasks((6,), inputs)
    solver = solver(samples=4096, replicas=8, equations=equations)
    found = dmft.solve(dmft.MLP(activation="tanh"), task, TRAINING, solver, record=ENDS)
    assert rms(found.outputs[-1, :, 0], plain_network(task, RULES[equations])) < 0.005


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 2])
def test_real_networks_check_new_equations(depth):
    class Changed(dmft.SaddlePoint):
        def signal(self, batch, outputs):
            return jnp.clip(super().signal(batch, outputs), -0.15, 0.15)

        def velocity(self, neurons, signal, gradients):
            free = super().velocity(neurons, signal, [2 * g for g in gradients])
            return jax.tree.map(lambda v, u: v - 0.5 * u, free, neurons.parameters)

    network = dmft.MLP(depth=depth, activation="tanh", bias_scale=0.4, output_bias_scale=0.5)
    problem = network, random_tasks(), TRAINING
    limit = dmft.solve(*problem, dmft.Causal(samples=512, equations=Changed), record=ENDS)
    real = dmft.FiniteWidth(width=512, replicas=48, equations=Changed)
    assert_agree(limit, dmft.solve(*problem, real, record=ENDS))


@pytest.mark.slow
def test_at_depth_a_velocity_sees_dense_matrices_whatever_the_rank():
    shapes = set()

    class Watching(dmft.SaddlePoint):
        def velocity(self, neurons, signal, gradients):
            shapes.add((neurons.parameters.input.shape, neurons.parameters.hidden[0].shape))
            return super().velocity(neurons, signal, gradients)

    solver = dmft.Causal(samples=256, replicas=1, rank=16, equations=Watching)
    jax.eval_shape(lambda: dmft.solve(dmft.MLP(depth=2), random_tasks(), TRAINING, solver))
    assert shapes == {((11, 256), (256, 256)), ((11, 64), (64, 64))}  # and for the width's bias


class Raised(dmft.SaddlePoint):
    def __call__(self, order, window):
        new = super().__call__(order, window)
        return dmft.OrderParameters(new.outputs + 0.5, new.kernels)


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 2])
def test_fixed_point_iterates_a_new_map_at_any_depth(depth):
    """Neurons that are told of outputs too high by 0.5 learn targets that are lower by as much."""
    network, (task,) = dmft.MLP(depth=depth, activation="tanh"), random_tasks((3,))
    training = dmft.GradientDescent(learning_rate=0.5, steps=5)
    found = dmft.solve(network, task, training, dmft.FixedPoint(equations=Raised), record=ENDS)
    assert_agree(found, dmft.solve(network, dmft.Task(task.x, task.y - 0.5), training, record=ENDS))


class Damped(dmft.SaddlePoint):
    def __call__(self, order, window):
        return jax.tree.map(lambda a, b: (a + b) / 2, order, super().__call__(order, window))


@pytest.mark.parametrize(
    ("solver", "depth", "terms", "message"),
    [
        (dmft.FixedPoint(equations=Sparse), 2, {}, "cannot apply a new `velocity`"),
        (dmft.Causal(equations=Sparse), 1, dict(weight_decay=0.1), "under `weight_decay`"),
        (dmft.Causal(equations=Damped), 1, {}, "never calls"),
    ],
)
def test_a_term_that_cannot_be_honoured_is_refused(solver, depth, terms, message):
    training = dmft.GradientDescent(learning_rate=0.2, steps=3, **terms)
    with pytest.raises(ValueError, match=message):
        dmft.solve(dmft.MLP(depth=depth), random_tasks(), training, solver)


@pytest.mark.slow
@pytest.mark.parametrize("solver", SAMPLERS)
def test_a_signal_reaches_only_the_examples_in_training(solver):
    """This one ignores the weights. It is plain descent at a rate × the task's examples."""

    class Unweighted(dmft.SaddlePoint):
        def signal(self, batch, outputs):
            return batch.targets - outputs

    network, tasks = dmft.MLP(activation="tanh"), random_tasks((4, 2), test=2)
    record = dmft.Record(per_phase=1, two_time=solver is dmft.FixedPoint)
    slow = dmft.GradientDescent(learning_rate=0.05, steps=6)
    found = dmft.solve(network, tasks, slow, solver(equations=Unweighted), record=record)
    fast = dmft.GradientDescent(learning_rate=[0.2, 0.1], steps=6)
    assert rms(found.outputs, dmft.solve(network, tasks, fast, record=ENDS).outputs) < 0.002

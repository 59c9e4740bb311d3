"""Networks that plain loops train, to check the engine's against: one in μP, and a script's."""

import jax
import jax.numpy as jnp
import numpy as np
from cases import random_tasks

import dmft

WIDTH, RICHNESS, STEPS = 12, 0.7, 6
NETWORK = dmft.MLP(
    depth=2, activation="tanh", richness=RICHNESS, bias_scale=0.3, output_bias_scale=0.5
)
TASKS = random_tasks((4, 3, 4), inputs=5, outputs=2)
REAL = dmft.FiniteWidth(width=WIDTH, replicas=1)
# θ = θ₀ + scale × û, and ĝ = γ² N ∇θ / scale.
SCALES = dict.fromkeys(("weight_1", "bias_1", "bias_2", "readout"), RICHNESS)
SCALES |= dict(weight_2=RICHNESS / WIDTH**0.5, output_bias=RICHNESS * WIDTH**0.5)


def features(w, x):
    first = jnp.tanh(x @ w["weight_1"] / 5**0.5 + 0.3 * w["bias_1"])
    return jnp.tanh(first @ w["weight_2"] / WIDTH**0.5 + 0.3 * w["bias_2"])


def squared(f, y):
    return jnp.mean(jnp.sum((f - y) ** 2, axis=1)) / 2


def assert_trains_alike(training, optimizer, term=None, *, reset=False):
    """`term(outputs, w, ends)` joins the loss, given the weights at each earlier phase's end."""
    record = dmft.Record(per_phase=1, checkpoint=True)
    solution = dmft.solve(NETWORK, TASKS, training, REAL, record=record)
    w = start = dmft.raw_weights(solution, trained=False)

    def outputs(w, x):
        moved = features(w, x) @ w["readout"] - features(start, x) @ start["readout"]
        return (moved / WIDTH + 0.5 * w["output_bias"] / WIDTH**0.5) / RICHNESS

    @jax.jit
    def step(w, state, task, ends):
        def loss(w):
            extra = term(outputs, w, ends) if term and ends else 0
            return squared(outputs(w, task.x), task.y) + extra

        gradient = {n: RICHNESS**2 * WIDTH * g / SCALES[n] for n, g in jax.grad(loss)(w).items()}
        update, state = optimizer.update(gradient, state, {n: w[n] / SCALES[n] for n in w})
        return {n: w[n] + SCALES[n] * update[n] for n in w}, state

    state, ends = optimizer.init(w), []
    for task in TASKS:
        state = optimizer.init(w) if reset else state
        for _ in range(STEPS):
            w, state = step(w, state, task, ends if term else [])
        ends.append(w)
    x = jnp.concatenate([task.x for task in TASKS])
    np.testing.assert_allclose(solution.outputs[1:], [outputs(w, x) for w in ends], atol=2e-4)
    for name, array in dmft.raw_weights(solution).items():
        np.testing.assert_allclose(array, w[name], atol=1e-3)


SCRIPTED = dmft.StandardMLP(width=8, activation="tanh")
OWN_WIDTH = dmft.FiniteWidth(width=8, replicas=1)
KEEP = dmft.Record(per_phase=1, checkpoint=True)


def logits(w, x):
    return jnp.tanh(x @ w["weight_1"] + w["bias_1"]) @ w["readout"] + w["output_bias"]


def head_of(task):
    return np.array(task.outputs or range(task.y.shape[1]))


def cross_entropy(w, task):
    head = head_of(task)
    return -jnp.mean(jnp.sum(task.y[:, head] * jax.nn.log_softmax(logits(w, task.x)[:, head]), 1))


def assert_equals_script(tasks, training, step, solution=None):
    """`step(w, task, ends)` gives a script's next weights, given those that ended earlier tasks."""
    solution = solution or dmft.solve(SCRIPTED, tasks, training, OWN_WIDTH, record=KEEP)
    w, ends = dmft.raw_weights(solution, trained=False), []
    for task in tasks:
        compiled = jax.jit(lambda w, task=task: step(w, task, ends))
        for _ in range(STEPS):
            w = compiled(w)
        ends.append(w)
    for name, array in dmft.raw_weights(solution).items():
        np.testing.assert_allclose(array, w[name], rtol=1e-5, atol=2e-5)
    return solution

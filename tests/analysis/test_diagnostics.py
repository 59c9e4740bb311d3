import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import DESCENT, ENDS, approx, random_tasks, rms

import dmft
from dmft.analysis import alignment, attribution, feature_change, sharpness

LAZY = dmft.MLP(richness=0)


@pytest.fixture(scope="module")
def rich():
    tasks = [dmft.Task(t.x, labels=[0, 1, 2, 1], classes=3) for t in random_tasks()]
    training = dmft.GradientDescent(
        learning_rate=0.05, steps=60, loss="cross_entropy", phases=[0, {0: 0.1, 1: 1}]
    )
    network, solver = dmft.MLP(activation="tanh", richness=2), dmft.Causal(samples=1024, replicas=2)
    return dmft.solve(
        network, tasks, training, solver, record=dmft.Record(every=1, per_output=True)
    )


def test_attribution_sums_to_the_change_in_loss(rich):
    rates = attribution(rich).value
    assert not rates[:60, :, 4:].any()
    change = np.diff(rich.loss, axis=0)
    assert rms(0.05 * rates[:-1].sum(axis=-1), change) < 0.03 * rms(change)


def test_sharpness_is_the_top_of_the_gauss_newton_spectrum(rich):
    p = np.asarray(jax.nn.softmax(rich.outputs[-1, :4]))
    hessian = np.einsum("ij,icd->icjd", np.eye(4), p[..., None] * (np.eye(3) - p[:, None]))
    product = np.reshape(rich.ntk[-1, :4, :, :4], (12, 12)) @ hessian.reshape(12, 12) / 4
    assert sharpness(rich).value[-1, 0] == approx(np.linalg.eigvals(product).real.max(), rel=1e-4)


def test_descent_turns_unstable_at_two_over_the_sharpness():
    task, record = random_tasks()[0], dmft.Record(per_phase=1, kernels=True)

    def run(rate):
        training = dmft.GradientDescent(learning_rate=rate, steps=1000)
        return dmft.solve(LAZY, task, training, dmft.Exact(), record=record, throw=False)

    edge = 2 / sharpness(run(0)).value[0, 0]
    assert run(0.98 * edge).status.ok
    assert not run(1.02 * edge).status.ok


def test_alignment_rises_and_features_move_only_where_learning_is_rich(rich):
    center = np.eye(4) - 1 / 4
    a, b = (
        center @ k @ center
        for k in (rich.feature_kernel[60, 0, :4, :4], rich.targets[:4] @ rich.targets[:4].T)
    )
    found = alignment(rich).value[:, 0]
    assert found[60] == approx(np.sum(a * b) / np.linalg.norm(a) / np.linalg.norm(b), rel=1e-5)
    assert found[60] > found[0] + 0.02
    assert feature_change(rich).value[60, 0, 0] > 0.01
    assert abs(feature_change(rich, since="learned").value[60, 0, 0]) < 1e-6


@pytest.mark.slow
@pytest.mark.optimized
def test_someone_elses_networks_built_from_the_raw_parameters_meet_the_limit():
    network = dmft.MLP(activation="tanh", richness=0.7, bias_scale=0.5, output_bias_scale=0.4)
    tasks = random_tasks()
    x = jnp.concatenate([task.x for task in tasks])

    def train(width, key):
        raw = dmft.raw_parameters(network, width=width, inputs=10, outputs=1, learning_rate=0.4)
        keys = dict(zip(raw, jax.random.split(key, len(raw)), strict=True))
        weights = first = {n: p.init * jax.random.normal(keys[n], p.shape) for n, p in raw.items()}

        def apply(weights):
            w = {name: raw[name].multiplier * array for name, array in weights.items()}
            return jnp.tanh(x @ w["weight_1"] + w["bias_1"]) @ w["readout"] + w["output_bias"]

        outputs = [jnp.zeros((8, 1))]
        for rows, task in zip((slice(4), slice(4, 8)), tasks, strict=True):

            def step(_, weights, rows=rows, y=task.y):
                slope = jax.grad(
                    lambda w: jnp.mean(((apply(w) - apply(first))[rows] - y) ** 2) / 2
                )(weights)
                return {n: weights[n] - raw[n].learning_rate * slope[n] for n in raw}

            weights = jax.lax.fori_loop(0, 20, step, weights)
            outputs.append(apply(weights) - apply(first))
        return jnp.stack(outputs)

    keys = jax.random.split(jax.random.key(0), 32)
    outputs = {width: jax.vmap(lambda k, w=width: train(w, k))(keys) for width in (128, 4096)}
    comparison = dmft.compare(network, tasks, DESCENT, outputs=outputs, record=ENDS)
    assert abs(comparison.rate.value + 0.5) < 3 * comparison.rate.stderr < 0.1
    with pytest.raises(ValueError, match=r"keeps steps \[0, 20, 40\]"):
        dmft.compare(network, tasks, DESCENT, outputs={128: outputs[128][:, 1:]}, record=ENDS)

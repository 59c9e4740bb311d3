"""The continual-learning methods. Those with outside answers are in test_reference.py too."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import plain
import pytest
from cases import ENDS, approx, assert_agree, random_tasks, rms

import dmft
from dmft.methods import AGEM, DER, EWC, MAS, SI, KernelAnchor, LwF

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:.*dense matrices", "ignore:Training did no better")
SMALL = dmft.Causal(samples=128, replicas=2)
REPLAYING = [DER(None, alpha=0.7, beta=0.3), KernelAnchor(20.0)]


def using(method, **more):
    return dmft.GradientDescent(**dict(learning_rate=0.3, steps=plain.STEPS, method=method) | more)


def test_der_and_the_kernel_anchor_equal_a_plain_loop():
    def kernel(w, x):
        return plain.features(w, x) @ plain.features(w, x).T / plain.WIDTH

    def term(outputs, w, ends):
        old = plain.TASKS[: len(ends)]
        x, y = (jnp.concatenate([getattr(task, part) for task in old]) for part in "xy")
        stored = jnp.concatenate([outputs(end, t.x) for end, t in zip(ends, old, strict=True)])
        replay = 0.7 * plain.squared(outputs(w, x), stored) + 0.3 * plain.squared(outputs(w, x), y)
        return replay + 20 / 2 * jnp.mean((kernel(w, x) - kernel(ends[-1], x)) ** 2)

    plain.assert_trains_alike(using(REPLAYING), optax.sgd(0.3), term)


@slow
def test_der_and_the_kernel_anchor_have_the_limit_of_real_networks():
    def run(method, solver):
        return dmft.solve(plain.NETWORK, plain.TASKS, using(method), solver, record=ENDS)

    solver, strong = dmft.Causal(samples=1024), [REPLAYING[0], KernelAnchor(200.0)]
    limit = run(strong, solver)
    assert_agree(limit, run(strong, dmft.FiniteWidth(width=512, replicas=48)))
    assert not limit.notes  # they keep the low rank
    weak = run([REPLAYING[0], KernelAnchor(1e-6)], solver)
    assert rms(limit.outputs, weak.outputs) > 5 * rms(limit.outputs_stderr)


def labelled(heads=((0, 1, 2), (2, 3, 4), (0, 1, 4))):
    rng = np.random.default_rng(0)
    return [
        dmft.Task(rng.normal(size=(6, 5)), labels=[*head] * 2, classes=5, outputs=head)
        for head in heads
    ]


@slow
@pytest.mark.parametrize("fisher", ["exact", "predicted", "empirical"])
def test_online_ewc_with_heads_equals_a_plain_loop_in_raw_weights(fisher):
    tasks, method = labelled(), EWC(3.0, online=True, decay=0.5, fisher=fisher)
    problem = dmft.StandardMLP(width=8), tasks, using(method, loss="cross_entropy")
    record = dmft.Record(per_phase=1, checkpoint=True)
    solution = dmft.solve(*problem, dmft.FiniteWidth(width=8, replicas=1), record=record)
    w = anchor = dmft.raw_weights(solution, trained=False)

    def losses(w, x, head):
        f = jax.nn.relu(x @ w["weight_1"] + w["bias_1"]) @ w["readout"] + w["output_bias"]
        return -jax.nn.log_softmax(f[:, head])

    importance, true = optax.tree.zeros_like(w), np.eye(3)[[0, 1, 2] * 2]
    slopes = jax.jit(jax.jacrev(losses))
    for task in tasks:
        data = task.x, np.array(task.outputs)
        for _ in range(plain.STEPS):
            g = {n: np.einsum("ic,ic...", true, s) / 6 for n, s in slopes(w, *data).items()}
            w = {n: w[n] - 0.3 * (g[n] + 3 * importance[n] * (w[n] - anchor[n])) for n in w}
        chances = np.exp(-losses(w, *data))
        shares = dict(exact=chances, predicted=np.eye(3)[chances.argmax(1)], empirical=true)
        for n, s in slopes(w, *data).items():
            importance[n] = 0.5 * importance[n] + np.einsum("ic,ic...", shares[fisher], s**2) / 6
        anchor = w
    for name, array in dmft.raw_weights(solution).items():
        np.testing.assert_allclose(array, w[name], atol=1e-5)


def every_method(strength):
    penalties = [kind(strength) for kind in (EWC, SI, MAS, LwF)]
    return [*penalties, DER(4, strength, strength), KernelAnchor(strength, buffer=4)]


@slow
def test_strength_zero_equals_no_method():
    def outputs(method):
        training = using(method, loss="cross_entropy", batch_size=3)
        solver = dmft.FiniteWidth(width=8, replicas=1)
        return dmft.solve(dmft.MLP(), labelled(), training, solver, record=ENDS).outputs

    # Traced, the strengths cannot be seen to be 0, so the methods do run.
    np.testing.assert_allclose(
        jax.jit(lambda s: outputs(every_method(s)))(0.0), outputs(None), atol=1e-5
    )
    np.testing.assert_array_equal(outputs(every_method(0.0)), outputs(None))


@slow
def test_two_solves_through_a_file_equal_one(tmp_path):
    tasks, network = labelled(), dmft.StandardMLP(width=8, depth=2)
    whole = dmft.GradientDescent(
        optimizer=optax.adam(0.02),
        steps=5,
        batch_size=3,
        loss="cross_entropy",
        method=[*every_method(0.5), AGEM(4)],
    )
    keep = dmft.Record(per_phase=1, checkpoint=True)
    first, last = (dataclasses.replace(whole, phases=phases) for phases in ([0, 1], [2]))
    dmft.solve(network, tasks, first, SMALL, record=keep).save(tmp_path / "first.nc")
    start = dmft.Solution.load(tmp_path / "first.nc")
    expected = dmft.solve(network, tasks, whole, SMALL, record=ENDS)
    found = dmft.solve(network, tasks, last, start=start, keep_optimizer_state=True, record=ENDS)
    np.testing.assert_allclose(found.outputs[-1], expected.outputs[-1], atol=2e-4)


@slow
def test_strengths_have_gradients():
    def loss(strengths):
        methods = [every_method(strength)[n] for n, strength in enumerate(strengths)]
        training = using(methods, learning_rate=0.1)
        problem = dmft.MLP(activation="tanh"), random_tasks(), training
        return dmft.solve(*problem, SMALL, record=ENDS).loss[-1, 0]

    strengths = jnp.full(6, 0.3)
    for slope, step in zip(jax.grad(loss)(strengths), 0.05 * np.eye(6), strict=True):
        expected = (loss(strengths + step) - loss(strengths - step)) / 0.1
        assert slope == approx(expected, rel=0.02, abs=2e-6)


@slow
def test_a_method_that_diverges_is_named_and_its_remedy_works():
    def run(implicit):
        training = using(EWC(100.0, implicit=implicit), steps=20)
        return dmft.solve(dmft.MLP(), random_tasks(), training, SMALL, record=ENDS)

    with pytest.raises(dmft.SolveError, match=r"EWC is the cause.*`implicit=True`"):
        run(False)
    first, last = run(True).loss_matrix[:, 0]
    assert last == approx(first, rel=0.1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: using(EWC(-1)), "`strength`"),
        (lambda: using(EWC([1, 2, 3])), "`strength`"),
        (lambda: using(EWC(1, decay=0.5)), "only with `online=True`"),
        (lambda: using(EWC(1, fisher="predicted")), "needs cross-entropy"),
        (lambda: using(SI(1, implicit=True), momentum=0.5), "plain descent"),
        (lambda: using([DER(2), AGEM(3)]), "one `buffer`"),
        (lambda: using(LwF(1), loss=lambda f, y: jnp.sum((f - y) ** 4)), "cross-entropy only"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        dmft.solve(dmft.MLP(), random_tasks(), make(), SMALL)

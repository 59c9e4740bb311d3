"""The continual-learning methods. Those with outside answers are in test_reference.py too."""

import dataclasses
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import plain
import pytest
from cases import ENDS, ONE_NETWORK, SMALL, WIDE, approx, assert_agree, random_tasks, rms

import dmft
from dmft.methods import AGEM, DER, EWC, MAS, SI, KernelAnchor, LwF

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:Training did no better")
REPLAYING = [DER(None, alpha=0.7, beta=0.3), KernelAnchor(20.0)]


def using(method, **more):
    return dmft.GradientDescent(**dict(learning_rate=0.3, steps=plain.STEPS, method=method) | more)


@slow
def test_der_and_the_kernel_anchor_equal_a_plain_loop():
    def kernel(w, x):
        return plain.features(w, x) @ plain.features(w, x).T / plain.WIDTH

    def term(outputs, w, ends):
        old = plain.TASKS[: len(ends)]
        x, y = (jnp.concatenate([getattr(task, part) for task in old]) for part in "xy")
        stored = jnp.concatenate([outputs(end, t.x) for end, t in zip(ends, old, strict=True)])
        drift = jnp.mean((outputs(w, x) - stored) ** 2)
        replay = 0.7 * drift + 0.3 * plain.squared(outputs(w, x), y)
        return replay + 20 / 2 * jnp.mean((kernel(w, x) - kernel(ends[-1], x)) ** 2)

    plain.assert_trains_alike(using(REPLAYING), optax.sgd(0.3), term)


@slow
def test_der_and_the_kernel_anchor_have_the_limit_of_real_networks():
    def run(method, solver):
        return dmft.solve(plain.NETWORK, plain.TASKS, using(method), solver, record=ENDS)

    solver, strong = dmft.Causal(samples=1024), [REPLAYING[0], KernelAnchor(200.0)]
    limit = run(strong, solver)
    assert_agree(limit, run(strong, WIDE))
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
    solution = dmft.solve(*problem, ONE_NETWORK, record=record)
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


def descend(w, gradient):
    return optax.tree.add_scale(w, -0.3, gradient)


def classes_of(groups, heads):
    rng = np.random.default_rng(0)
    return [
        dmft.Task(rng.normal(size=(6, 5)), labels=np.resize(group, 6), classes=7, outputs=head)
        for group, head in zip(groups, heads, strict=True)
    ]


def distilling(softmaxes):
    """`softmaxes` lists, for each task, the outputs of each of its terms."""

    def step(w, task, ends):
        def loss(w):
            total = plain.cross_entropy(w, task)
            for own in map(np.array, softmaxes[len(ends)]):
                old, new = (plain.logits(v, task.x)[:, own] / 2 for v in (ends[-1], w))
                total += 3 * optax.softmax_cross_entropy(new, jax.nn.softmax(old)).mean()
            return total

        return descend(w, jax.grad(loss)(w))

    return step


GROUPS = (0, 1), (2, 3), (4, 5, 6)
DISTILLED = using(LwF(3.0), loss="cross_entropy")
AS_ONE, APART = [[], [(0, 1)], [(0, 1, 2, 3)]], [[], [(0, 1)], [(0, 1), (2, 3)]]


@slow
@pytest.mark.parametrize(
    ("groups", "heads", "softmaxes"),
    [
        (GROUPS, [None] * 3, AS_ONE),
        (GROUPS, GROUPS, APART),
        (GROUPS, [range(2), range(4), None], AS_ONE),
        ([(0, 1), (1, 2), (3, 4)], [(0, 1, 6), (2, 1), (3, 4)], [[], [(0, 1)], [(0, 1), (1, 2)]]),
    ],
    ids=["one head", "a head each", "a growing head", "heads that overlap"],
)
def test_lwf_distils_the_seen_classes_of_each_old_head(groups, heads, softmaxes):
    plain.assert_equals_script(classes_of(groups, heads), DISTILLED, distilling(softmaxes))


@slow
@pytest.mark.parametrize(("heads", "softmaxes"), [([None] * 3, AS_ONE), (GROUPS, APART)])
def test_lwf_remembers_heads_and_classes_whose_tasks_are_gone(heads, softmaxes, tmp_path):
    tasks, start = classes_of(GROUPS, heads), None
    for task in tasks:
        problem = plain.SCRIPTED, task, DISTILLED, plain.OWN_WIDTH
        dmft.solve(*problem, record=plain.KEEP, start=start).save(tmp_path / "so_far.nc")
        start = dmft.Solution.load(tmp_path / "so_far.nc")
    plain.assert_equals_script(tasks, None, distilling(softmaxes), start)


@slow
def test_lwf_goes_on_from_a_file_that_holds_no_heads():
    """The file has the first two of these tasks."""
    tasks = classes_of(GROUPS, GROUPS)
    start = dmft.Solution.load(pathlib.Path(__file__).parents[1] / "stored/lwf_without_heads.nc")
    last = dataclasses.replace(DISTILLED, phases=[2])
    with pytest.warns(UserWarning, match="without LwF's heads"):
        solution = dmft.solve(plain.SCRIPTED, tasks, last, start=start, record=plain.KEEP)
    plain.assert_equals_script(tasks, None, distilling(APART), solution)


@slow
@pytest.mark.parametrize("scale", [1, 2], ids=["labels", "other targets"])
def test_lwf_under_the_squared_loss_leaves_only_unseen_classes_free(scale):
    tasks = [dmft.Task(t.x, scale * t.y) for t in classes_of(GROUPS, [None] * 3)]

    def step(w, task, ends):
        def loss(w):
            f, held = plain.logits(w, task.x), 2 * len(ends) if scale == 1 else 7
            old = plain.logits(ends[-1], task.x) if ends else f
            return plain.squared(f, task.y) + 0.5 * plain.squared(f[:, :held], old[:, :held])

        return descend(w, jax.grad(loss)(w))

    plain.assert_equals_script(tasks, using(LwF(0.5)), step)


@slow
def test_ders_alpha_weighs_a_mean_over_each_heads_outputs():
    tasks = classes_of(GROUPS[::-1], GROUPS[::-1])

    def step(w, task, ends):
        def loss(w):
            drifts = [
                jnp.mean((plain.logits(w, t.x) - plain.logits(end, t.x))[:, plain.head_of(t)] ** 2)
                for t, end in zip(tasks, ends, strict=False)
            ]
            return plain.cross_entropy(w, task) + 2 * sum(drifts) / max(len(ends), 1)

        return descend(w, jax.grad(loss)(w))

    plain.assert_equals_script(tasks, using(DER(None, 2.0, 0.0), loss="cross_entropy"), step)


@pytest.mark.parametrize("first_rate", [0.0, pytest.param(0.5, marks=slow)])
def test_agem_projects_no_decay_no_pull_and_no_frozen_layer(first_rate):
    tasks = classes_of(GROUPS, [None] * 3)
    rates = dict(weight_1=first_rate, bias_1=first_rate, readout=1, output_bias=1)

    def step(w, task, ends):
        g = jax.grad(plain.cross_entropy)(w, task)
        if ends:
            old = jax.grad(lambda w: sum(plain.cross_entropy(w, t) for t in tasks[: len(ends)]))(w)
            old = {name: old[name] * (rates[name] > 0) for name in w}
            along = jnp.minimum(optax.tree.vdot(g, old), 0) / optax.tree.vdot(old, old)
            g = {n: g[n] - along * old[n] + 0.4 * (w[n] - ends[-1][n]) for n in w}
        return descend(w, {n: rates[n] * (g[n] + 0.2 * w[n]) for n in w})

    terms = dict(weight_decay=0.2, pull=0.4, layer_rates=[first_rate, 1])
    plain.assert_equals_script(tasks, using(AGEM(), loss="cross_entropy", **terms), step)


@slow
def test_a_penalty_overshoots_exactly_as_in_a_script():
    """The output bias has a Fisher information of 1, so each step multiplies its offset by −1.4."""
    tasks = plain.TASKS[:2]

    def step(w, task, ends):
        g = jax.grad(lambda w: plain.squared(plain.logits(w, task.x), task.y))(w)
        for end in ends:
            slopes = jax.jacrev(plain.logits)(end, tasks[0].x)
            g = {n: g[n] + 8 * (slopes[n] ** 2).sum(1).mean(0) * (w[n] - end[n]) for n in w}
        return descend(w, g)

    plain.assert_equals_script(tasks, using(EWC(8.0)), step)


def every_method(strength):
    penalties = [kind(strength) for kind in (EWC, SI, MAS, LwF)]
    return [*penalties, DER(4, strength, strength), KernelAnchor(strength, buffer=4)]


@slow
def test_strength_zero_equals_no_method():
    def outputs(method):
        training = using(method, loss="cross_entropy", batch_size=3)
        solver = ONE_NETWORK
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

"""`start=`: what carries on, and what the earlier training keeps as it was."""

import dataclasses
import pathlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas
import pytest
import xarray
from cases import ENDS, NARROW, SMALL_ITERATED, random_tasks, rms

import dmft
from dmft.solvers.checkpoints._continuing import checkpoint_of

STORED = pathlib.Path(__file__).parents[1] / "stored"
slow = pytest.mark.slow
KEEP = dmft.Record(per_phase=1, checkpoint=True)


def in_two_solves(network, training, solver, **options):
    tasks = random_tasks()
    first, second = (dataclasses.replace(training, phases=[task]) for task in range(2))
    start = dmft.solve(network, tasks, first, solver, record=KEEP)
    return dmft.solve(network, tasks, second, record=ENDS, start=start, **options)


@pytest.mark.parametrize(
    ("depth", "solver", "terms"),
    [
        (1, NARROW, dict(optimizer=optax.adam(optax.linear_schedule(0.3, 0.1, 12)), batch_size=3)),
        pytest.param(2, NARROW, dict(momentum=0.8), marks=slow),
        pytest.param(1, SMALL_ITERATED, dict(momentum=0.8), marks=slow),
        pytest.param(2, dmft.Causal(samples=512, replicas=2), dict(momentum=0.8), marks=slow),
    ],
)
def test_two_solves_that_keep_the_optimizers_state_equal_one(depth, solver, terms):
    network = dmft.MLP(depth=depth, activation="tanh")
    # Layer rates turn off the lazy correction, which a second solve goes without.
    training = dmft.GradientDescent(
        learning_rate=0.2, steps=6, layer_rates=[1] * (depth + 1), **terms
    )
    one = dmft.solve(network, random_tasks(), training, solver, record=ENDS)
    with warnings.catch_warnings(action="error"):
        kept = in_two_solves(network, training, solver)
    np.testing.assert_allclose(kept.outputs[-1], one.outputs[-1], atol=1e-3)
    afresh = in_two_solves(network, training, solver, keep_optimizer_state=False)
    assert rms(afresh.outputs[-1], one.outputs[-1]) > 0.03


@slow
@pytest.mark.parametrize("seed", [None, 3])
def test_a_phase_cut_in_two_goes_on_through_its_minibatches(seed):
    network, task = dmft.MLP(activation="tanh"), random_tasks((7,))
    half = dmft.GradientDescent(learning_rate=0.3, steps=5, batch_size=2, seed=seed)
    whole = dataclasses.replace(half, steps=10)
    start = dmft.solve(network, task, half, NARROW, record=KEEP)
    found = dmft.solve(network, task, half, record=ENDS, start=start).replicas.outputs
    expected = dmft.solve(network, task, whole, NARROW, record=ENDS).replicas.outputs
    np.testing.assert_allclose(found[:, -1], expected[:, -1], atol=1e-5)


@slow
def test_metrics_and_a_buffer_reach_back_through_several_solves_and_files(tmp_path):
    """Task 0 is trained again, and must not enter the buffer a second time."""
    network, tasks = dmft.MLP(activation="tanh"), random_tasks((5, 4, 6))
    terms = dict(learning_rate=0.3, steps=4, batch_size=3, method=dmft.methods.DER(4))

    def solve(phases, start=None):
        training = dmft.GradientDescent(phases=phases, **terms)
        return dmft.solve(network, tasks, training, NARROW, record=KEEP, start=start)

    one, last = solve([0, 1, 0, 2]), None
    for phases in ([0, 1], [0], [2]):
        last = saved_and_loaded(solve(phases, last), tmp_path)
    np.testing.assert_allclose(last.replicas.outputs[:, -1], one.replicas.outputs[:, -1], atol=1e-5)
    for name in ("learning", "average", "forgetting", "backward_transfer", "forward_transfer"):
        for score in ("loss", "accuracy"):
            found, expected = (getattr(dmft.analysis, name)(s, score) for s in (last, one))
            np.testing.assert_allclose(found.interval(), expected.interval(), atol=1e-4)
    with pytest.raises(ValueError, match="needs those of 'task 0' again"):
        dmft.solve(network, tasks[1], dmft.GradientDescent(**terms), start=last)


@slow
def test_forgetting_after_fine_tuning_is_measured_from_the_start():
    network, tasks = dmft.MLP(activation="tanh"), random_tasks()
    training = dmft.GradientDescent(learning_rate=0.1, steps=2)
    start = dmft.solve(network, tasks[0], training, NARROW, record=KEEP)
    tuning = dataclasses.replace(training, phases=[0])

    def forgetting(rate):
        faster = dataclasses.replace(tuning, learning_rate=rate)
        found = dmft.solve(network, tasks[::-1], faster, record=ENDS, start=start)
        return dmft.analysis.forgetting(found).value, found.loss[-1, 1] - start.loss[-1, 0]

    np.testing.assert_allclose(*jax.vmap(forgetting)(jnp.array([0.1, 0.5])), atol=1e-6)
    for method in (dmft.methods.EWC(1.0), dmft.methods.LwF(1.0), dmft.methods.AGEM(2)):
        with pytest.raises(ValueError, match=f"trained without {type(method).__name__}"):
            dmft.solve(network, tasks, dataclasses.replace(tuning, method=method), start=start)


@slow
def test_columns_and_classes_are_matched_by_name(tmp_path):
    rng = np.random.default_rng(0)
    table = pandas.DataFrame(rng.normal(size=(6, 3)), columns=["a", "b", "c"])
    table["kind"] = ["ant", "bee", "cat"] * 2

    def read(table, **options):
        table.to_csv(tmp_path / "a.csv", index=False)
        return dmft.data.read(tmp_path / "a.csv", target="kind", **options)

    network, training = dmft.MLP(), dmft.GradientDescent(learning_rate=0.3, steps=2)
    start = dmft.solve(network, read(table), training, NARROW, record=KEEP)
    start, part = saved_and_loaded(start, tmp_path), table[table.kind != "ant"]
    plain = dmft.Task(part.to_numpy()[:, :3], labels=part.kind, classes=["ant", "bee", "cat"])
    expected, found = (
        dmft.solve(network, task, training, record=ENDS, start=start).outputs
        for task in (plain, read(part[["kind", "c", "a", "b"]].rename(columns=dict(c="C"))))
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)
    predicted = dmft.predict(start, table[["c", "b", "a"]]).value
    np.testing.assert_allclose(predicted, start.outputs[-1], atol=1e-5)
    with pytest.warns(UserWarning, match="those in training had"):
        dmft.predict(start, 255 * table[["c", "b", "a"]])
    with pytest.raises(ValueError, match="stands for class 'cat'"):
        dmft.solve(network, read(table.replace("cat", "dog")), training, start=start)
    with pytest.raises(ValueError, match="differ in their columns"):
        dmft.solve(network, read(table.rename(columns=dict(a="z"))), training, start=start)


def test_a_state_of_another_kind_is_refused():
    network, tasks = dmft.MLP(activation="tanh"), random_tasks()
    adam, others = optax.adam(0.1), [dict(optimizer=optax.sgd(0.1, 0.9)), dict(momentum=0.9)]
    training = dmft.GradientDescent(optimizer=adam, steps=2)
    start = dmft.solve(network, tasks, training, NARROW, record=KEEP)
    for terms in others:
        other = dmft.GradientDescent(learning_rate=0.1, steps=2, **terms)
        with pytest.raises(ValueError, match="`keep_optimizer_state` needs"):
            dmft.solve(network, tasks, other, start=start, keep_optimizer_state=True)


@slow
def test_two_time_kernels_keep_the_pasts_richness_and_momentum():
    first, second = random_tasks((3, 3))
    network = dmft.MLP(depth=2, activation="tanh")
    training = dmft.GradientDescent(learning_rate=0.2, steps=5, momentum=0.6)
    later = dmft.Task(second.x, second.y, richness=2)

    def outputs(solver):
        start = dmft.solve(network, first, training, solver, record=KEEP)
        return dmft.solve(
            network, later, training, record=ENDS, start=start, keep_optimizer_state=True
        )

    limit, real = outputs(dmft.FixedPoint(replicas=8)), outputs(dmft.FiniteWidth(replicas=16))
    error = np.hypot(rms(limit.outputs_stderr), rms(real.outputs_stderr))
    assert rms(limit.outputs, real.outputs) < 3 * error < 0.03


def saved_and_loaded(solution, tmp_path, **options):
    for _ in range(2):  # the second time from a Solution that was loaded
        solution.save(tmp_path / "a.nc", **options)
        solution = dmft.Solution.load(tmp_path / "a.nc")
    return solution


def holds_any(path, examples):
    """Whether any stretch of an array in the file is a multiple of an example."""
    examples = np.reshape(examples, (len(examples), -1))
    examples = examples / np.linalg.norm(examples, axis=1, keepdims=True)
    for array in xarray.load_dataset(path).values():
        if array.dtype.kind == "f" and array.size >= examples.shape[1]:
            rows = np.lib.stride_tricks.sliding_window_view(array.values.ravel(), examples.shape[1])
            if (abs(rows @ examples.T) > 0.9999 * np.linalg.norm(rows, axis=1)[:, None]).any():
                return True
    return False


SMALL = dmft.Causal(samples=32, replicas=2)


@slow
@pytest.mark.parametrize(
    ("network", "solver", "terms"),
    [
        (dmft.MLP(), SMALL, dict(momentum=0.5)),
        (dmft.CNN(depth=1, batch_norm=True), NARROW, dict(batch_size=2, optimizer=optax.adam(0.1))),
        (dmft.MLP(depth=2), dmft.Causal(samples=1024, replicas=2), {}),
        (dmft.MLP(), SMALL, dict(method=dmft.methods.AGEM(2))),
        (dmft.MLP(depth=2, activation="tanh"), SMALL_ITERATED, {}),
    ],
)
def test_a_file_holds_no_examples_and_its_checkpoint_is_the_same(network, solver, terms, tmp_path):
    x, y = np.random.default_rng(0).normal(size=(6, 4, 4)), [1, -1, 0.5]
    tasks = [dmft.Task(x[:3], y), dmft.Task(x[3:], y)]
    first, second = (
        dmft.GradientDescent(learning_rate=0.2, steps=2, phases=[task], **terms) for task in (0, 1)
    )
    start = dmft.solve(network, tasks, first, solver, record=KEEP)
    loaded = saved_and_loaded(start, tmp_path)
    assert not holds_any(tmp_path / "a.nc", x)
    with pytest.raises(ValueError, match="data=True"):
        loaded.targets  # noqa: B018
    expected, found = (
        dmft.solve(network, tasks, second, record=KEEP, start=one) for one in (start, loaded)
    )
    np.testing.assert_allclose(found.outputs, expected.outputs, atol=1e-5)
    assert rms(found.outputs[-1], start.outputs[-1]) > 0.01
    # Two-time kernels solve all of training again, so only they cannot predict without its data.
    again = saved_and_loaded(found, tmp_path, data=isinstance(solver, dmft.FixedPoint))
    assert holds_any(tmp_path / "a.nc", x) == isinstance(solver, dmft.FixedPoint)
    if not isinstance(solver, dmft.FixedPoint):  # whose noise depends on the examples that it has
        np.testing.assert_allclose(dmft.predict(again, x).value, found.outputs[-1], atol=1e-4)
    assert len(checkpoint_of(again, "").history.trained) == 2


@slow
def test_a_checkpoint_asks_for_the_users_code_again(tmp_path):
    training, (task,) = dmft.GradientDescent(learning_rate=0.1, steps=1), random_tasks((4,))
    network = dmft.MLP(activation=jnp.sin)
    solution = dmft.solve(network, task, training, NARROW, record=KEEP)
    loaded = saved_and_loaded(solution, tmp_path)
    found = dmft.predict(loaded, task.x, network=dmft.MLP(activation=lambda h: jnp.sin(h)))
    np.testing.assert_allclose(found.value, solution.outputs[-1], atol=1e-6)
    for other in (None, dmft.MLP(activation=jnp.cos), dmft.MLP(activation="linear")):
        with pytest.raises(ValueError, match="your own `activation`"):
            dmft.predict(loaded, task.x, network=other)


@slow
def test_format_version_2_predicts_what_it_did():
    """The files are `stored_checkpoints()` as first written. They must never be written again."""
    x = np.concatenate([task.x for task in random_tasks((2, 2), 3)])
    for name in ("causal", "finite"):
        solution = dmft.Solution.load(STORED / f"solution_v2_{name}.nc")
        np.testing.assert_allclose(dmft.predict(solution, x).value, solution.outputs[-1], atol=1e-4)


def stored_checkpoints():
    training = dmft.GradientDescent(learning_rate=0.2, steps=3, momentum=0.5, weight_decay=0.1)
    problem = dmft.MLP(depth=2, activation="tanh"), random_tasks((2, 2), 3), training
    solvers = dict(causal=dmft.Causal(samples=64, replicas=2), finite=NARROW)
    return {name: dmft.solve(*problem, solver, record=KEEP) for name, solver in solvers.items()}


def solved_twice(start=None):
    """Its file is the stored sample of version 3, which must never be written again."""
    tasks, network = random_tasks((3, 3), 6), dmft.MLP(activation="tanh")
    terms = dict(learning_rate=0.2, steps=3, batch_size=2, method=dmft.methods.DER(2))
    for phases in ([0], [1]) if start is None else ([0],):
        training = dmft.GradientDescent(phases=phases, **terms)
        start = dmft.solve(network, tasks, training, SMALL, record=KEEP, start=start)
    return start


@slow
def test_format_version_3_opens_and_goes_on():
    stored = dmft.Solution.load(STORED / "solution_v3.nc")
    rise = stored.loss[-1, 0] - stored.loss[0, 0]
    assert float(dmft.analysis.forgetting(stored)) == pytest.approx(float(rise), abs=1e-6)
    later = solved_twice(stored)
    np.testing.assert_allclose(later.outputs[0], stored.outputs[-1], atol=1e-4)
    assert later.loss[-1, 0] < later.loss[0, 0]

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import DESCENT, ENDS, ONE_NETWORK, random_tasks
from hypothesis import given, settings
from hypothesis import strategies as st

import dmft
from dmft.solvers._budget import cgroup_limits
from dmft.solvers._once import plan

TABLE = jnp.array([1, 1, 0.1, 0.1])


def rates(schedule, steps=4):
    return dmft.GradientDescent(learning_rate=schedule, steps=steps).learning_rate[0]


@pytest.mark.parametrize(
    "schedule",
    [
        lambda t: 10 ** -(t // 2),
        lambda t: 1 if t < 2 else 0.1,
        lambda t: [1, 0.1][t // 2],
        lambda t: math.pow(10, -math.floor(t / 2)),
        lambda t: TABLE[t],
        lambda t: TABLE[t] * (t >= 0).astype(float),
        optax.piecewise_constant_schedule(1, {2: 0.1}),
    ],
)
def test_a_schedule_means_what_it_does_in_python(schedule):
    np.testing.assert_allclose(rates(schedule), TABLE, rtol=1e-6)


def test_a_schedule_does_not_wrap_around_and_keeps_its_gradient():
    assert rates(lambda t: 1 / (1 + t * t), 50_000)[-1] == pytest.approx(1 / 49_999**2)
    assert jax.grad(lambda peak: rates(lambda t: peak if t < 3 else 0.0).sum())(0.5) == 3


NEEDS_A_KEY = optax.GradientTransformation(lambda w: (), lambda g, state, w, *, key: (g, state))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(learning_rate=lambda t: [1, 2][t]), "must give a rate for steps 0 to 3"),
        (dict(optimizer=optax.sgd(lambda t: 1 if t < 2 else 0.1)), "cannot use `if`"),
        (dict(optimizer=NEEDS_A_KEY), "'key'.*It is given a gradient"),
        (dict(learning_rate=1, loss=lambda f, y: f[0] if f[0] > 0 else y[0]), "`loss` is traced"),
    ],
)
def test_what_jax_cannot_trace_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        training = dmft.GradientDescent(steps=4, **options)
        dmft.solve(dmft.MLP(), random_tasks(), training, ONE_NETWORK)


@settings(deadline=None, derandomize=True, database=None)
@given(sizes=st.lists(st.integers(1, 60), min_size=2, max_size=6), buffer=st.integers(1, 80))
def test_a_replay_buffer_is_full_and_as_even_as_it_can_be(sizes, buffer):
    phase = dmft.protocols.replay(len(sizes), buffer=buffer)[-1]
    own, *kept = phase.counts(sizes)
    assert (own, sum(kept)) == (sizes[-1], min(buffer, sum(sizes[:-1])))
    assert all(n == size or size > n >= max(kept) - 1 for n, size in zip(kept, sizes, strict=False))


@pytest.mark.parametrize(("over", "steps"), [("largest", (20, 10)), ("task", (20, 4))])
def test_an_epoch_is_counted_over_the_buffer_or_the_task(over, steps):
    phases = dmft.protocols.replay(2, weight=2, buffer=50)
    training = dmft.GradientDescent(
        learning_rate=1, epochs=2, batch_size=10, phases=phases, epochs_over=over
    )
    assert (
        plan(dmft.MLP(), random_tasks((100, 20)), training, dmft.Causal(), ENDS)[0].steps == steps
    )


def solve(record=ENDS, solver=None, **training):
    training = dmft.GradientDescent(learning_rate=0.1, **training) if training else DESCENT
    dmft.solve(dmft.MLP(), random_tasks(), training, solver, record=record)


@pytest.mark.parametrize(
    "ask",
    [
        lambda: solve(steps=10**9),
        lambda: solve(steps=10**8),
        lambda: solve(epochs=4 * 10**7, batch_size=1),
        lambda: solve(steps=5 * 10**7, batch_size=3),
        lambda: solve(dmft.Record(every=1), steps=10**7),
        lambda: solve(dmft.Record(per_phase=10**6), steps=10**7),
        lambda: dmft.GradientDescent(learning_rate=lambda t: 1, steps=[10**8] * 10),
        lambda: dmft.Record(steps=range(10**9)),
        lambda: dmft.MLP(depth=1000),
        lambda: dmft.CNN(stride=10**30),
        lambda: dmft.data.pad(dmft.Task(np.ones((1, 8, 8)), [1.0]), 10**30),
        lambda: dmft.data.pad(dmft.Task(np.ones((100, 8, 8)), np.ones(100)), 5000),
        lambda: dmft.data.similar(similarity=0.5, examples=10**6),
        lambda: dmft.data.teacher_student(dimension=10**12),
        lambda: dmft.protocols.interleaved(10**4, rounds=10**4),
        lambda: dmft.data.permuted(random_tasks()[0], num_tasks=10**9),
        lambda: dmft.Task([[1]], labels=[0], classes=10**9),
        lambda: dmft.FixedPoint(max_iterations=10**9),
    ],
)
def test_an_absurd_size_is_refused_at_once(ask):
    with pytest.raises(ValueError, match="the limit is"):
        ask()


def test_advice_leaves_out_what_is_already_so(monkeypatch):
    monkeypatch.setattr("dmft.solvers._budget.available_bytes", lambda: 1)
    few = dmft.Causal(samples=1, replicas=1000)
    with pytest.raises(MemoryError, match=r"Record less: no `kernels`\.$"):
        solve(dmft.Record(per_phase=1, kernels=True), few)
    with pytest.raises(MemoryError, match=r"with `Record\(per_phase=1\)`\.$"):
        solve(dmft.Record(), few)
    with pytest.raises(MemoryError, match="Use fewer `replicas`"):
        solve(ENDS, few)
    with jax.enable_x64(), pytest.raises(ValueError, match=r"use at least \S+$"):
        solve(solver=dmft.FixedPoint(residual_tolerance=1e-30))


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/", {"memory.max": "7"}),
        ("0::/slurm/job/task", {"slurm/job/task/memory.max": "max", "slurm/job/memory.max": "7"}),
        ("5:cpu:/a\n4:memory:/slurm/job", {"memory/slurm/memory.limit_in_bytes": "7"}),
        ("4:memory:/docker/hidden", {"memory/memory.limit_in_bytes": "7"}),
    ],
)
def test_a_control_groups_limit_is_found_wherever_it_is(tmp_path, listing, files):
    assert list(cgroup_limits(tmp_path)) == []
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cgroup_limits(tmp_path)) == [7]

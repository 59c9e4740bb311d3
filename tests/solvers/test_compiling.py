"""How much a first solve compiles, and what a later one reuses. These are counts, not timings."""

import dataclasses
import os
import re

import jax
import numpy as np
import optax
import pytest
from cases import ENDS, needs_cpu, random_tasks

import dmft
from dmft.solvers import _compiled
from dmft.solvers._eager import Eager

TASKS = random_tasks((3, 3), inputs=7)
TRAINING = dmft.GradientDescent(learning_rate=0.3, steps=12, batch_size=2)
SOLVER = dmft.Causal(samples=96, replicas=3)
ALL = {"assemble", "design_of", "draw_group", "train_group", "corrected", "score", "conclude"}


@pytest.fixture
def compiled(monkeypatch):
    """The programs that solves have made since it was last cleared, with their arguments."""
    found, call = {}, _compiled.Program.__call__

    def noted(self, *parts):
        if not hasattr(self, "is_noted"):
            self.is_noted, found[self.jitted.__name__] = True, (self, parts)
        return call(self, *parts)

    monkeypatch.setattr(_compiled.Program, "__call__", noted)
    return found


@needs_cpu
def test_a_later_solve_compiles_only_what_has_changed(compiled):
    def anew(solver=SOLVER, record=ENDS, richness=1.0, **changes):
        compiled.clear()
        training = dataclasses.replace(TRAINING, **changes)
        dmft.solve(dmft.MLP(richness=richness), TASKS, training, solver, record=record)
        return set(compiled)

    assert anew() == ALL
    assert anew(richness=0.2, learning_rate=0.1) == set()
    assert anew(steps=[300, 5]) == {"assemble"}
    assert anew(solver=dmft.Causal(samples=96, replicas=2)).isdisjoint(
        {"draw_group", "train_group"}
    )
    assert anew(solver=dmft.Causal(samples=80, replicas=3)) == {
        "design_of",
        "draw_group",
        "train_group",
    }
    assert "draw_group" not in anew(record=dmft.Record(per_phase=2))
    anew(learning_rate=optax.linear_schedule(0.3, 0, 12))
    assert anew(learning_rate=np.full(40, 0.1), steps=40) == {"assemble"}


@pytest.mark.optimized
@needs_cpu
def test_only_the_training_gets_full_effort_and_its_kernels_are_few(compiled):
    training = dmft.GradientDescent(learning_rate=0.3, steps=12)
    dmft.solve(dmft.MLP(), random_tasks((3, 3), inputs=9), training, SOLVER, record=ENDS)
    kernels = {
        name: len(re.findall(r" fusion\(", program.jitted.lower(*parts).compile().as_text()))
        for name, (program, parts) in compiled.items()
    }
    assert {name for name, (p, _) in compiled.items() if p.effort.value is None} == {"train_group"}
    assert 20 < kernels["train_group"] <= 85 and sum(kernels.values()) <= 320


@pytest.mark.slow
def test_the_stages_give_the_answer_of_one_program():
    def solved(key):
        found = dmft.solve(dmft.MLP(), TASKS, TRAINING, SOLVER, record=ENDS, key=key)
        return found.replicas.outputs, found.loss, found.loss_stderr, found.times

    for staged, whole in zip(solved(1), jax.jit(solved)(1), strict=True):
        np.testing.assert_allclose(staged, whole, atol=1e-5)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="it cannot be told here")
@needs_cpu
def test_a_job_takes_no_more_threads_than_it_has_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {4, 5, 6})
    assert Eager(1e10)._threads(1e6) == 3


@pytest.mark.parametrize("is_double", [False, True])
def test_replicas_on_threads_give_the_numbers_of_replicas_in_turn(is_double, monkeypatch):
    def outputs(threads):
        monkeypatch.setattr(Eager, "_threads", lambda self, size: threads)
        return dmft.solve(dmft.MLP(), TASKS, TRAINING, SOLVER, record=ENDS).replicas.outputs

    with jax.enable_x64(is_double):
        together = outputs(2)
        np.testing.assert_array_equal(together, outputs(1))
    assert together.dtype.itemsize == (8 if is_double else 4)

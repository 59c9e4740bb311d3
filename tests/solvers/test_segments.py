"""A long solve runs in segments: with the same answer, a bar, Ctrl-C, and snapshots."""

import os
import signal
import sys
import threading
import time

import jax
import numpy as np
import pytest
from cases import DESCENT, needs_cpu, random_tasks

import dmft
from dmft.solvers import _budget, _segments, _snapshot
from dmft.solvers._eager import Eager

slow = pytest.mark.slow
RECORD = dmft.Record(per_phase=2, checkpoint=True)
SMALL = dmft.Causal(samples=64, replicas=3)


@pytest.fixture
def segmented(monkeypatch):
    """Call it to count every solve as long. It returns the bounds of each segment that ran."""

    def turn_on(stop_at=None):
        def counted(*arguments):
            bounds.append(arguments[-1].tolist())
            if len(bounds) == stop_at:
                raise KeyboardInterrupt
            return advance(*arguments)

        bounds = []
        monkeypatch.setattr(_segments, "_advance", counted)
        monkeypatch.setattr(_segments, "_LONG", 0)
        monkeypatch.setattr(_segments, "_SEGMENT_SECONDS", 0)
        return bounds

    advance = _segments._advance
    return turn_on


@slow
@pytest.mark.parametrize(
    ("solver", "depth", "training", "on_cpu"),
    [
        (SMALL, 1, DESCENT, True),
        (SMALL, 2, DESCENT, False),
        (dmft.FixedPoint(samples=64, replicas=2), 1, DESCENT, True),
        (dmft.FiniteWidth(width=8), 1, dmft.GradientFlow(duration=2), True),
    ],
)
def test_segments_give_the_one_programs_answer(
    solver, depth, training, on_cpu, segmented, monkeypatch
):
    problem = dmft.MLP(depth=depth, activation="tanh"), random_tasks(), training, solver
    expected, bounds = dmft.solve(*problem, record=RECORD), segmented()
    monkeypatch.setattr(_budget, "on_cpu", lambda: on_cpu)
    found = dmft.solve(*problem, record=RECORD)
    assert len(bounds) > 5
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for name in ("outputs", "loss_stderr", *["width_bias"] * (depth > 1)):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=1e-4)
    x = problem[1][0].x
    np.testing.assert_allclose(*(dmft.predict(s, x).value for s in (found, expected)), atol=1e-4)


@slow
@needs_cpu
def test_segments_on_threads_give_the_same_answer(segmented, monkeypatch):
    problem = (
        dmft.MLP(activation="tanh"),
        random_tasks(),
        DESCENT,
        dmft.FiniteWidth(width=8, replicas=4),
    )
    expected, bounds = dmft.solve(*problem, record=RECORD), segmented()
    monkeypatch.setattr(Eager, "_threads", lambda self, size: 2)
    found = dmft.solve(*problem, record=RECORD)
    assert bounds[:4] == [[0, 0], [0, 0], [0, 1], [0, 1]]
    np.testing.assert_allclose(found.replicas.outputs, expected.replicas.outputs, atol=1e-5)


def test_a_bar_shows_on_a_terminal_and_nowhere_else(segmented, capsys, monkeypatch):
    def run(**options):
        network = dmft.MLP(activation="tanh")
        return dmft.solve(network, random_tasks(), DESCENT, SMALL, record=RECORD, **options).loss

    bounds = segmented()
    run()
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    run(progress=False)
    count = len(bounds)
    jax.eval_shape(run)
    assert (capsys.readouterr().err, len(bounds)) == ("", count)
    run()
    assert "Causal:" in capsys.readouterr().err


@slow
def test_ctrl_c_reaches_a_solve_of_hours(monkeypatch):
    """Were the solve one program, this test would never end."""
    advance, previous = _segments._advance, signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))

    def started(*arguments):
        if arguments[-1].tolist() == [0, 1]:
            timer.start()
        return advance(*arguments)

    monkeypatch.setattr(_segments, "_advance", started)
    training = dmft.GradientDescent(learning_rate=0.1, steps=10**7)
    try:
        with pytest.raises(KeyboardInterrupt):
            dmft.solve(dmft.MLP(), random_tasks(), training)
            time.sleep(1)
    finally:
        signal.signal(signal.SIGINT, previous)


@slow
@needs_cpu
def test_a_study_resumes_a_long_point_in_the_middle(segmented, tmp_path, monkeypatch):
    study = dict(
        data=dict(sequence="similar", similarity=0.5),
        training=dict(learning_rate=0.5, steps=8, momentum=0.5),
        solver=dict(samples=64, replicas=3),
        record=dict(per_phase=2),
    )
    monkeypatch.setattr(_snapshot, "_SECONDS", 0)
    whole = segmented()
    expected = dmft.studies.run(study, tmp_path / "whole", progress=False)

    def interrupted(name):
        segmented(stop_at=11)
        with pytest.raises(KeyboardInterrupt):
            dmft.studies.run(study, tmp_path / name, progress=False)
        (snapshot,) = tmp_path.glob(f"{name}/points/*.snapshot")
        return snapshot

    interrupted("resumed")
    rest = segmented()
    assert dmft.studies.run(study, tmp_path / "resumed", progress=False).identical(expected)
    assert rest[1:] == whole[10:]
    assert os.listdir(tmp_path / "resumed/points") == ["00000.nc"]

    snapshot = interrupted("damaged")
    snapshot.write_bytes(snapshot.read_bytes()[:-100])
    again = segmented()
    assert dmft.studies.run(study, tmp_path / "damaged", progress=False).identical(expected)
    assert again == whole

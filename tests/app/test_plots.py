"""What the figures and a Solution's summary show."""

import functools
import itertools

import jax
import numpy as np
import pytest
import xarray
from cases import approx

import dmft
from dmft import plots

NAME = "<b>$x^$\x1b[31m"


@functools.cache
def solved(count, rate=0.5, activation="relu"):
    generator = np.random.default_rng(0)
    x, labels = generator.normal(size=(count, 4, 6)), [0, 1, 0, 1]
    tasks = [
        dmft.Task(own, labels=labels, test=(own + 1, labels), name=None if number else NAME)
        for number, own in enumerate(x)
    ]
    training = dmft.GradientDescent(learning_rate=rate, steps=4)
    record = dmft.Record(per_phase=4, kernels=count < 10, samples=32 * (count < 10))
    network = dmft.MLP(activation=activation)
    return dmft.solve(network, tasks, training, dmft.FiniteWidth(width=32), record=record)


def drawn(figure):
    assert figure._repr_png_().startswith(b"\x89PNG")  # what a notebook shows
    return figure


@pytest.mark.slow
def test_a_hundred_tasks_leave_room_for_the_picture():
    for draw in (plots.loss_curves, plots.accuracy_matrix):
        figure = drawn(draw(solved(100)))
        assert max(figure.get_size_inches()) < 15
        assert figure.axes[0].get_position().height > 0.6
        labels = [t.get_window_extent() for t in figure.axes[0].get_xticklabels() if t.get_text()]
        assert not any(a.overlaps(b) for a, b in itertools.pairwise(labels))


@pytest.mark.parametrize(("x", "end"), [("time", 6), ("steps", 12)])
def test_loss_curves_against_time_or_steps(x, end):
    line = drawn(plots.loss_curves(solved(3), x=x)).axes[0].lines[1]
    assert line.get_xdata()[-1] == approx(end)
    np.testing.assert_allclose(line.get_ydata(), solved(3).loss[:, 1])


@pytest.mark.parametrize(("on", "said"), [(None, "test"), ("training", "training")])
def test_the_accuracy_matrix_says_what_it_scores(on, said):
    axes = drawn(plots.accuracy_matrix(solved(3), on=on)).axes[0]
    assert f"the {said} examples" in axes.get_title("left")
    expected = solved(3).accuracy_matrix if on else solved(3).test_accuracy_matrix
    np.testing.assert_allclose(axes.images[0].get_array(), 100 * expected)
    with pytest.raises(ValueError, match="no validation examples"):
        plots.accuracy_matrix(solved(3), on="validation")


@pytest.mark.slow
def test_only_a_kernel_with_both_signs_has_diverging_colours():
    positive = drawn(plots.kernels(solved(3))).axes[0].images[0]
    assert (positive.cmap.name, positive.norm.vmin) == ("viridis", 0)
    signed = drawn(plots.kernels(solved(3, activation="tanh"))).axes[0].images[0]
    assert signed.norm.vmin == -signed.norm.vmax < signed.get_array().min() < 0


def test_a_density_and_its_share_of_zeros_add_up_to_one():
    axes = drawn(plots.distributions(solved(3))).axes[4]
    density, edges, _ = axes.patches[0].get_data()
    zeros = np.mean(solved(3).gradients[0, 0, :4] == 0)
    assert f"{zeros:.0%} are 0" in axes.get_title("left")
    assert density @ np.diff(edges) + zeros == approx(1, abs=0.01)


def test_methods_and_the_stability_gap():
    both = {NAME: solved(3), "slower": solved(3, 0.1)}
    dots = drawn(plots.methods(both, score="loss")).axes[1].containers
    loss = np.asarray(solved(3).loss)
    rise = (loss[12, 0] - loss[4, 0] + loss[12, 1] - loss[8, 1]) / 2
    assert dots[0].lines[0].get_xdata()[0] == approx(rise, rel=1e-4)
    curve = drawn(plots.stability_gap(both, score="loss")).axes[0].lines[0].get_ydata()
    pairs = [loss[at : at + 5, task] - loss[at, task] for at, task in ((4, 0), (8, 0), (8, 1))]
    np.testing.assert_allclose(curve, np.mean(pairs, axis=0), atol=1e-6)
    with pytest.raises(TypeError, match="dict of Solutions"):
        plots.methods([solved(3)])


def test_a_summary_is_short_and_keeps_names_as_text():
    text, page = repr(solved(3)), solved(3)._repr_html_()
    assert text.startswith("Solution of 3 tasks, 3 phases")
    shown = float(text.splitlines()[-1].split()[2])
    assert shown == approx(solved(3).loss[-1, 2], abs=float(solved(3).loss_stderr[-1, 2]) / 10)
    assert "\x1b" not in text
    assert "<b>" not in page
    assert "&lt;b&gt;$x^$" in page
    assert len(str(solved(100)).splitlines()) < 20


def test_a_summary_of_what_is_traced_batched_or_failed():
    said = []
    jax.eval_shape(lambda solution: said.append(repr(solution)), solved(3))
    assert "not known yet" in said[0]
    assert "batch of shape (2,)" in repr(jax.vmap(lambda _: solved(3))(np.zeros(2)))
    training = dmft.GradientDescent(learning_rate=1e3, steps=4)
    tasks = dmft.data.similar(similarity=0.5)
    failed = dmft.solve(dmft.MLP(), tasks, training, dmft.FiniteWidth(width=8), throw=False)
    assert "diverged" in repr(failed)


def test_a_sweeps_bars_stay_within_a_scores_range():
    def column(*values):
        return "richness", list(values)

    variables = dict(status=column("success", "success"), replicas=column(4, 4))
    for name in ("average_test_accuracy", "average_loss", "forgetting_loss"):
        variables |= {name: column(0.1, 0.95), f"{name}_stderr": column(0.1, 0.1)}
    figure = dmft.plots.sweep(xarray.Dataset(variables, dict(richness=[1.0, 2.0])))
    half = 0.1 * 3.1824  # Student's t on 3 degrees of freedom
    expected = [(0.1 - half, 0.95 + half), (0, 0.95 + half), (0, 1)]
    for axes, reached in zip(figure.axes, expected, strict=True):
        heights = np.array(axes.collections[0].get_segments())[..., 1]
        np.testing.assert_allclose([heights.min(), heights.max()], reached, atol=1e-4)

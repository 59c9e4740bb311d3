"""Answers computed by other codes. Each file's `source` says which."""

import contextlib
import dataclasses

import numpy as np
import pytest
from cases import ENDS, names, needs_mnist, paper_tasks, reference, reference_error, rms

import dmft

slow = pytest.mark.slow
SAMPLERS = [dmft.Causal, dmft.FixedPoint]


def meets(name, solver):
    case, problem = reference(name)
    solution = dmft.solve(*problem, solver, record=ENDS)
    assert reference_error(case, solution) < case["tolerance_rms"]
    return solution


@pytest.mark.parametrize("solver", [dmft.Causal, pytest.param(dmft.FixedPoint, marks=slow)])
@pytest.mark.parametrize("name", names("one_layer"))
def test_one_layer(name, solver):
    meets(name, solver(samples=4096, replicas=16))


@slow
@needs_mnist
@pytest.mark.parametrize("solver", [dmft.Causal, dmft.FixedPoint])
def test_paper(solver):
    meets("paper_mnist", solver(samples=4096, replicas=16))


@slow
@needs_mnist
@pytest.mark.parametrize("richness", [0.001, 0.01, 0.1, 1.0, 3.0])
def test_fixed_point_converges_on_the_papers_setting(richness):
    training = dmft.GradientDescent(learning_rate=0.25, steps=1000)
    problem = dmft.MLP(richness=richness), paper_tasks(), training
    causal, iterated = (dmft.solve(*problem, s(samples=1024, replicas=4)) for s in SAMPLERS)
    assert iterated.stats["residuals"][:, -1].max() <= 1e-4
    # At 3 training oscillates and amplifies rounding, so the two part as independent draws would.
    allowed = 2 * 2**0.5 if richness > 1 else 1
    assert rms(iterated.outputs, causal.outputs) < allowed * rms(causal.outputs_stderr)


@pytest.mark.parametrize("name", ["deep_tanh", pytest.param("deep_relu", marks=slow)])
def test_deep_causal(name):
    solution = meets(name, dmft.Causal(samples=4096, replicas=16))
    assert solution.stats["rank"].max() < 100
    assert 0 < solution.stats["truncated"].max() <= 0.05


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "replicas"), [("deep_tanh", 8), ("deep_relu", 4)])
@pytest.mark.filterwarnings("ignore:.*smoothed relu")
def test_deep_fixed_point(name, replicas):
    """At the files' own tolerances, though on fewer than their 65,000 samples, to save time."""
    solver = dmft.FixedPoint(samples=4096, replicas=replicas, residual_tolerance=0.01)
    solution = meets(name, solver)
    assert any("smoothed" in note for note in solution.notes) == (name == "deep_relu")


ONE_LAYER = ["adam_one_layer", "agem_one_layer", "ewc_one_layer", "mas_one_layer"]
TWO_LAYERS = ["adam_two_layers", "adamw_two_layers", "ewc_two_layers_adam", "lwf_two_layers"]


@slow
@pytest.mark.parametrize(
    "solver",
    [*(kind(samples=2048, replicas=8) for kind in SAMPLERS), dmft.FiniteWidth(width=4096)],
    ids=lambda solver: type(solver).__name__,
)
@pytest.mark.parametrize("name", ONE_LAYER)
def test_adam_and_the_methods_at_one_layer(name, solver):
    meets(name, solver)


@slow
@pytest.mark.parametrize(
    "solver",
    [dmft.Causal(samples=256, replicas=32), dmft.FiniteWidth(width=256, replicas=48)],
    ids=lambda solver: type(solver).__name__,
)
@pytest.mark.parametrize("name", [*TWO_LAYERS, "si_two_layers"])
def test_adam_and_the_methods_at_two_layers(name, solver):
    # In that case's networks SI overshoots on one weight in 10,000, and tanh hides it.
    runaway = pytest.warns(UserWarning, match="weights have run away.*SI.*implicit=True")
    with runaway if name == "si_two_layers" else contextlib.nullcontext():
        meets(name, solver)


@slow
def test_a_standard_network_at_its_own_width_and_in_the_limit():
    meets("standard_adam_ewc", dmft.Causal(samples=256, replicas=48))
    case, problem = reference("standard_adam_ewc")
    own = dmft.solve(*problem, dmft.FiniteWidth(width=32, replicas=1024), record=ENDS)
    assert rms(own.outputs[1:], case["outputs_at_own_width"]) < case["tolerance_rms"]


@pytest.mark.parametrize("name", [*names("lazy"), pytest.param("deep_linear", marks=slow)])
def test_exact(name):
    assert not meets(name, dmft.Exact()).outputs_stderr.any()


@slow
@pytest.mark.parametrize("name", [*names("lazy"), "deep_linear"])
def test_causal_meets_the_exact_cases_within_its_error_bars(name):
    case, (network, tasks, training) = reference(name)
    if isinstance(training, dmft.GradientFlow):  # these cases ask more than the default accuracy
        training = dataclasses.replace(training, rtol=1e-6, atol=1e-6)
    solver = dmft.Causal(samples=4096, replicas=16 if network.richness else 4)
    solution = dmft.solve(network, tasks, training, solver, record=ENDS)
    allowed = case["tolerance_rms"] + 3 * rms(solution.outputs_stderr[1:])
    assert reference_error(case, solution) < allowed < 0.02


@pytest.mark.parametrize("name", names("lazy"))
def test_lazy_kernels(name):
    case, (network, tasks, _) = reference(name)
    kernels = dmft.lazy_kernels(network, tasks)
    np.testing.assert_allclose(kernels.nngp, case["nngp"], rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(kernels.ntk, case["ntk"], rtol=1e-5, atol=1e-5)


@slow
@pytest.mark.parametrize(
    ("name", "width", "replicas"),
    [
        ("one_layer_relu", 16384, 16),
        ("one_layer_cross_entropy", 16384, 16),
        ("deep_tanh", 1024, 48),
        ("deep_relu", 1024, 48),
    ],
)
def test_real_networks(name, width, replicas):
    meets(name, dmft.FiniteWidth(width=width, replicas=replicas))

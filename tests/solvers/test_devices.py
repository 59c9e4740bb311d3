"""Many devices, many processes, and programs lowered for accelerators."""

import pathlib
import re
import socket
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import (
    DESCENT,
    ENDS,
    ONE_NETWORK,
    SMALL,
    SMALL_ITERATED,
    random_tasks,
    reference,
    reference_error,
)
from plain_convolutions import images

import dmft
from dmft.problem._assembly import assemble
from dmft.solvers import _budget
from dmft.solvers._groups import draw_group
from dmft.solvers._once import plan
from dmft.solvers.checkpoints._checkpoint import SamplingDesign

SCRIPT = [sys.executable, str(pathlib.Path(__file__).with_name("on_devices.py"))]


@pytest.mark.slow
def test_virtual_devices_give_the_one_device_answer():
    assert "agreed" in subprocess.run(SCRIPT, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.slow
def test_two_processes_give_the_one_device_answer():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    workers = [
        subprocess.Popen([*SCRIPT, port, n], stdout=subprocess.PIPE, text=True) for n in "01"
    ]
    try:
        assert all("agreed" in worker.communicate(timeout=900)[0] for worker in workers)
    finally:
        for worker in workers:
            worker.kill()


def test_explicit_axes_are_refused():
    tasks, network = random_tasks(), dmft.MLP()
    with jax.set_mesh(jax.make_mesh((1,), ("replicas",))), pytest.raises(ValueError, match="Auto"):
        dmft.solve(network, tasks, DESCENT)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("solver", "depth"),
    [
        (SMALL, 2),
        (SMALL_ITERATED, 1),
        (SMALL_ITERATED, 2),
    ],
)
def test_a_solve_and_its_gradient_lower_for_accelerators(solver, depth, platform, monkeypatch):
    """With no host callback, no float64, and every product at full precision."""
    monkeypatch.setattr("dmft.solvers._budget.on_cpu", lambda: False)
    tasks = random_tasks()

    def loss(richness):
        network = dmft.MLP(depth=depth, activation="tanh", richness=richness)
        return dmft.solve(network, tasks, DESCENT, solver, record=ENDS, throw=False).loss[-1, 0]

    def lowered(function):
        return jax.export.export(jax.jit(function), platforms=[platform])(0.5).mlir_module()

    # On two-time kernels a gradient can fail by itself, and it reports that through the host.
    reports = isinstance(solver, dmft.FixedPoint) and depth > 1
    assert faults(lowered(loss if reports else jax.value_and_grad(loss))) == set()


@pytest.mark.slow
def test_convolutions_lower_for_a_gpu_at_full_precision(monkeypatch):
    monkeypatch.setattr("dmft.networks._convolutions.on_cpu", lambda: False)
    tasks = images((3, 5))

    def loss(richness):
        network = dmft.CNN(depth=2, richness=richness)
        return dmft.solve(network, tasks, DESCENT, ONE_NETWORK, record=ENDS, throw=False).loss

    text = jax.export.export(jax.jit(loss), platforms=["cuda"])(0.5).mlir_module()
    assert "stablehlo.convolution" in text
    assert faults(text) == set()


def faults(text):
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    found = dict(
        callback=re.search(r"custom_call @\w*callback|infeed|outfeed|stablehlo\.(send|recv)", text),
        float64=re.search(r"[x<]f64>", text),
        rounded=not products or not all("HIGHEST" in product for product in products),
    )
    return {name for name, present in found.items() if present}


def test_the_faults_of_a_lowered_program_are_found():
    def faulty(x):
        return jax.pure_callback(np.sin, x, x @ x)

    with jax.enable_x64():
        text = jax.jit(faulty).lower(jnp.eye(2)).as_text()
    assert faults(text) == {"callback", "float64", "rounded"}


@pytest.mark.slow
def test_replicas_side_by_side_as_on_an_accelerator_meet_a_reference(monkeypatch):
    monkeypatch.setattr("dmft.solvers._budget.on_cpu", lambda: False)
    case, problem = reference("one_layer_relu")
    solution = dmft.solve(*problem, dmft.Causal(samples=2048, replicas=32), record=ENDS)
    assert reference_error(case, solution) < case["tolerance_rms"]


@pytest.mark.parametrize(
    ("replicas", "fitting", "group"),
    [(16, 100, 16), (16, 5, 4), (12, 7, 6), (7, 6, 1), (4, 0.1, 1)],
)
def test_an_accelerator_takes_equal_groups_of_replicas(replicas, fitting, group, monkeypatch):
    monkeypatch.setattr(_budget, "on_cpu", lambda: False)
    for memory, room in ((80e9, 2e9), (4e9, 5e8)):
        monkeypatch.setattr("dmft.solvers._budget.available_bytes", lambda memory=memory: memory)
        assert _budget.group_size(replicas, room / fitting) == group


@pytest.mark.parametrize(
    ("replicas", "size", "group"), [(16, 1e4, 1), (256, 2e4, 16), (256, 1e6, 1)]
)
def test_a_cpu_groups_only_many_tiny_replicas(replicas, size, group, monkeypatch):
    monkeypatch.setattr(_budget, "on_cpu", lambda: True)
    assert _budget.group_size(replicas, size) == group


def test_an_accelerator_is_not_refused_replicas_that_fit_one_at_a_time(monkeypatch):
    monkeypatch.setattr(_budget, "on_cpu", lambda: False)
    monkeypatch.setattr("dmft.solvers._budget.available_bytes", lambda: 16e9)
    solver = dmft.FiniteWidth(width=8192, replicas=64)  # whose hidden matrices alone are 17 GB
    assert 1e9 < plan(dmft.MLP(depth=2), random_tasks(), DESCENT, solver, ENDS)[2] < 4e9


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_groups_of_replicas_give_each_its_own_answer(transform, monkeypatch):
    def each():
        solver = dmft.Causal(samples=96, replicas=6)
        return dmft.solve(dmft.MLP(), random_tasks(), DESCENT, solver, record=ENDS).replicas.outputs

    expected = each()
    asked = []
    monkeypatch.setattr("dmft.solvers._solver.group_size", lambda *given: asked.append(given) or 2)
    np.testing.assert_allclose(transform(each)(), expected, atol=1e-4)
    assert asked


def test_a_group_holds_the_data_and_the_settings_once():
    problem = assemble(dmft.MLP(), random_tasks(), DESCENT)
    given = (
        dmft.FiniteWidth(width=8),
        problem,
        SamplingDesign(jax.random.key(0)),
        ENDS,
        np.arange(3),
    )
    (group,) = eqx.filter_eval_shape(draw_group, *given)
    assert group.shared.problem.x.shape == (8, 10)
    assert group.shared.problem.network.richness.shape == ()
    assert group.own.estimators["readout"].values.shape == (3, 8, 1)


def test_exact_says_that_it_leaves_a_mesh_idle():
    mesh = jax.sharding.AbstractMesh((2,), ("replicas",), (jax.sharding.AxisType.Auto,))
    with jax.sharding.use_abstract_mesh(mesh), pytest.warns(UserWarning, match="uses one device"):
        jax.eval_shape(
            lambda: dmft.solve(dmft.MLP(richness=0), random_tasks(), DESCENT, dmft.Exact())
        )


def test_only_the_products_with_weights_follow_the_chosen_precision():
    def program():
        problem = dmft.MLP(depth=2), random_tasks(), DESCENT, dmft.Causal(samples=256, replicas=2)
        return str(jax.make_jaxpr(lambda key: dmft.solve(*problem, key=key, throw=False).loss)(0))

    assert "Precision.HIGH," not in program()
    with dmft.matmul_precision("high"):
        lowered = program()
    assert "Precision.HIGH," in lowered and "Precision.HIGHEST," in lowered
    with pytest.raises(ValueError, match="Unknown precision"):
        dmft.matmul_precision("tf32")

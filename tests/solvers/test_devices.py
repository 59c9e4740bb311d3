"""Many devices, many processes, and programs lowered for accelerators."""

import pathlib
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import DESCENT, ENDS, random_tasks, reference, reference_error

import dmft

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
        (dmft.Causal(samples=256, replicas=2), 2),
        (dmft.FixedPoint(samples=256, replicas=2), 1),
        (dmft.FixedPoint(samples=256, replicas=2), 2),
    ],
)
def test_a_solve_and_its_gradient_lower_for_accelerators(solver, depth, platform, monkeypatch):
    """With no host callback, no float64, and every product at full precision."""
    monkeypatch.setattr("dmft.solvers._sharding.on_cpu", lambda: False)
    tasks = random_tasks()

    def loss(richness):
        network = dmft.MLP(depth=depth, activation="tanh", richness=richness)
        return dmft.solve(network, tasks, DESCENT, solver, record=ENDS, throw=False).loss[-1, 0]

    def lowered(function):
        return jax.export.export(jax.jit(function), platforms=[platform])(0.5).mlir_module()

    # On two-time kernels a gradient can fail by itself, and it reports that through the host.
    reports = isinstance(solver, dmft.FixedPoint) and depth > 1
    assert faults(lowered(loss if reports else jax.value_and_grad(loss))) == set()


def faults(text):
    products = re.findall(r"stablehlo\.dot_general.*", text)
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
    monkeypatch.setattr("dmft.solvers._sharding.on_cpu", lambda: False)
    case, problem = reference("one_layer_relu")
    solution = dmft.solve(*problem, dmft.Causal(samples=2048, replicas=32), record=ENDS)
    assert reference_error(case, solution) < case["tolerance_rms"]


def test_exact_says_that_it_leaves_a_mesh_idle():
    mesh = jax.sharding.AbstractMesh((2,), ("replicas",))
    with jax.sharding.use_abstract_mesh(mesh), pytest.warns(UserWarning, match="uses one device"):
        jax.eval_shape(
            lambda: dmft.solve(dmft.MLP(richness=0), random_tasks(), DESCENT, dmft.Exact())
        )

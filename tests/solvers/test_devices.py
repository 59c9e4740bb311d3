"""Many devices, many processes, and programs lowered for accelerators."""

import pathlib
import re
import socket
import subprocess
import sys

import jax
import pytest
from cases import DESCENT, ENDS, random_tasks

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


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("solver", "depth"),
    [
        (dmft.Causal(samples=256, replicas=2), 2),
        (dmft.FixedPoint(samples=256, replicas=2), 1),
        pytest.param(dmft.FixedPoint(samples=256, replicas=2), 2, marks=pytest.mark.slow),
    ],
)
def test_a_solve_and_its_gradient_lower_for_accelerators(solver, depth, platform, monkeypatch):
    """With no host callback, no float64, and every product at full precision."""
    monkeypatch.setattr("dmft.solvers._sharding._on_cpu", lambda: False)
    tasks = random_tasks()

    def loss(richness):
        network = dmft.MLP(depth=depth, activation="tanh", richness=richness)
        return dmft.solve(network, tasks, DESCENT, solver, record=ENDS, throw=False).loss[-1, 0]

    # On two-time kernels a gradient can fail by itself, and it reports that through the host.
    plain = platform == "tpu" or (isinstance(solver, dmft.FixedPoint) and depth > 1)
    function = jax.jit(loss if plain else jax.value_and_grad(loss))
    text = jax.export.export(function, platforms=[platform])(0.5).mlir_module()
    assert not re.search(r"custom_call @\w*callback|infeed|outfeed|stablehlo\.(send|recv)", text)
    assert not re.search(r"[x<]f64>", text)
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert all("HIGHEST" in product for product in products)

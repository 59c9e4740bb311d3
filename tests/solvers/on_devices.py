"""Run by test_devices.py in processes of their own: a mesh must give the one-device answer.

on_devices.py                  4 virtual devices
on_devices.py PORT NUMBER      one of 2 processes, with a device each
"""

import gc
import re
import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import dmft

distributed = len(sys.argv) > 1
jax.config.update("jax_num_cpu_devices", 1 if distributed else 4)
# These three only save time, as in conftest.py.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000, 50, 50)
if distributed:
    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(sys.argv[2]),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )

rng = np.random.default_rng(0)
arrays = [(rng.normal(size=(4, 10)), rng.choice([-1.0, 1.0], 4)) for _ in range(2)]


def loss(richness, solver, depth=1):
    network = dmft.MLP(depth=depth, activation="tanh", richness=richness)
    tasks = [dmft.Task(x, y) for x, y in arrays]
    training = dmft.GradientDescent(learning_rate=0.4, steps=8)
    solution = dmft.solve(network, tasks, training, solver, record=dmft.Record(per_phase=1))
    return solution.loss_matrix[-1, 0]


def slope_through_crossings(richness):
    def of_rates(rates):
        training = dmft.GradientDescent(learning_rate=rates, steps=8)
        problem = dmft.MLP(richness=richness), [dmft.Task(x, y) for x, y in arrays], training
        return dmft.solve(*problem, causal, derivative=dmft.Crossings()).loss[-1, 0]

    return jax.grad(of_rates)(np.full(16, 0.4, np.float32)).sum()


def mesh_of(**axes):
    return jax.set_mesh(Mesh(np.reshape(jax.devices(), [*axes.values()]), tuple(axes)))


def check(function, **axes):
    alone = np.array(function(0.7))
    with mesh_of(**axes):
        np.testing.assert_allclose(np.array(function(0.7)), alone, rtol=1e-3)


def plain(richness):
    return loss(richness, causal)


causal = dmft.Causal(samples=384, replicas=4)
axes = dict(replicas=2) if distributed else dict(replicas=2, samples=2)
near, far = (plain(0.7 + step) - plain(0.7 - step) for step in (0.05, 0.1))
expected = np.array([plain(0.7), (8 * near - far) / 0.6])  # a difference of fourth order
with mesh_of(**axes):
    compiled = jax.jit(jax.value_and_grad(plain)).lower(0.7).compile()
    np.testing.assert_allclose(np.array(compiled(0.7)), expected, rtol=1e-3)
if distributed:
    check(plain, samples=2)
else:
    # The work is really divided: the loops carry one replica's half of the samples.
    assert re.search(r"f32\[1,4,192\].* while\(", compiled.as_text())
    check(slope_through_crossings, **axes)
    check(lambda richness: loss(richness, causal, 2), **axes)
    check(lambda richness: loss(richness, dmft.FixedPoint(samples=384, replicas=2)), **axes)
    check(lambda richness: loss(richness, dmft.FiniteWidth(width=64, replicas=2), 2), **axes)

values = np.array([0.0, 0.3, 0.6, 1.0], np.float32)
sweep, alone = jax.jit(jax.vmap(plain)), np.array([plain(value) for value in values])
mesh = Mesh(np.reshape(jax.devices(), (2, -1)), ("points", "replicas"))
with jax.set_mesh(mesh):
    found = sweep(jax.device_put(values, NamedSharding(mesh, PartitionSpec("points"))))
for shard in found.addressable_shards:
    assert shard.data.shape == (2,)
    np.testing.assert_allclose(shard.data, alone[shard.index], rtol=1e-3)
print("agreed")

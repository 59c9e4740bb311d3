"""A control variate: the lazy solution shows the sampling error that a population starts with.

    f ← f − β (f_lazy[the population's NTK] − f_lazy[the exact NTK])

It corrects the recorded outputs only. Fed into the dynamics, it makes them diverge.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ...equations._kernels import with_outputs
from ...equations._lazy import initial_kernels
from ...problem._arrays import contract, divide
from ...problem._networks import MLP
from ...problem._problem import Problem
from ...training._driver import drive
from ...training._model import Run
from ...training._record import Record, Timeline
from ._kernel_machine import KernelMachine

# The most examples × outputs for which the kernels cost less than the samples that they save.
_LARGEST = 1280
# The relative distance from the lazy solution at which β is about ½, measured on the test cases.
_HALFWAY = 0.15

Paths = Float[Array, "replica time example output"]


def is_correctable(problem: Problem) -> bool:
    """Whether the correction pays, and lazy training would follow the initial kernel."""
    given = problem.hyperparameters
    changing = given.weight_decay, given.layer_rates, given.stop_loss, problem.start
    usual = all(part is None for part in changing) and not (problem.optimizer or problem.methods)
    known = isinstance(problem.network, MLP) and problem.network._own_layer is None
    return usual and known and problem.y.size <= _LARGEST


def corrected(run: Run, problem: Problem, timeline: Timeline) -> Run:
    """Return all replicas' runs with corrected outputs, and `stats["lazy_correction"]`."""
    ntks, count = run.initial_ntk, len(run.status.code)
    if ntks is None:
        off = dict(lazy_correction=jnp.zeros(count, jnp.int32))
        return dataclasses.replace(run, stats=run.stats | off)
    exact = initial_kernels(problem.network, problem.x, problem.x[: problem.trained]).ntk
    ntks = jnp.concatenate([ntks, with_outputs(exact, problem.num_outputs)[None]])

    def train(ntk: Array) -> tuple[Array, Array]:
        lazy = drive(KernelMachine(problem, ntk), Record(), timeline)
        return lazy.observations.outputs, lazy.status.ok

    # Feature learning can survive a rate at which lazy training diverges. Then nothing is changed.
    lazy, stable = jax.vmap(train)(ntks)
    lazy = jnp.where(stable.all(), lazy, 0)
    outputs, rows = run.observations.outputs, problem.rows("train")
    control = lazy[:-1] - lazy[-1]
    beta = _coefficient(outputs[:, :, rows], lazy[:-1, :, rows], control[:, :, rows], timeline)
    outputs -= beta[:, :, None, None] * control
    stats = run.stats | dict(lazy_correction=jnp.full(count, stable.all(), jnp.int32))
    observations = dataclasses.replace(run.observations, outputs=outputs)
    return dataclasses.replace(run, observations=observations, stats=stats)


def _coefficient(
    outputs: Paths, lazy: Paths, control: Paths, timeline: Timeline
) -> Float[Array, "replica time"]:
    """β by regression over the other replicas, so that a replica's own error cannot steer it.

    A guess from how far training has strayed from the lazy solution counts as one more replica.
    It is all there is with one replica, and it is 1 at richness 0.
    """

    def inner(a: Paths, b: Paths) -> Float[Array, "replica time"]:
        return contract("rtic,rtic->rt", a, b)

    strayed = divide(inner(outputs - lazy, outputs - lazy), inner(lazy, lazy))
    ends = np.isin(np.arange(timeline.size), timeline.phase_ends)
    strayed = jnp.maximum(strayed, jax.lax.cummax(jnp.where(ends, strayed, 0), axis=1))
    guess = 1 / (1 + strayed / _HALFWAY**2)
    count = len(outputs)
    if count < 3:
        return guess

    def others(a: Paths, b: Paths) -> Float[Array, "replica time"]:
        own = inner(a - a.mean(axis=0), b - b.mean(axis=0))
        return own.sum(axis=0) - own * count / (count - 1)

    spread = others(control, control)
    fitted = divide(others(outputs, control), spread)
    return (fitted * (count - 2) + guess) / (count - 1)

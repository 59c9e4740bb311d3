"""A control variate: the lazy solution shows the sampling error that a population starts with.

    f ← f − β (f_lazy[the population's NTK] − f_lazy[the exact NTK])

It corrects the recorded outputs only. Fed into the dynamics, it makes them diverge.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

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


def corrected(run: Run, problem: Problem, timeline: Timeline, keys: PRNGKeyArray) -> Run:
    """Return all replicas' runs with corrected outputs, and `stats["lazy_correction"]`."""
    ntks, count = run.initial_ntk, len(run.status.code)
    if ntks is None:
        off = dict(lazy_correction=jnp.zeros(count, jnp.int32))
        return dataclasses.replace(run, stats=run.stats | off)
    exact = initial_kernels(problem.network, problem.x, problem.x[: problem.trained]).ntk
    exact = with_outputs(exact, problem.num_outputs)

    def train(problem: Problem, ntks: Array) -> tuple[Array, Array]:
        lazy = jax.vmap(lambda ntk: drive(KernelMachine(problem, ntk), Record(), timeline))(ntks)
        return lazy.observations.outputs, lazy.status.ok

    def on_own_draws(key: PRNGKeyArray, ntk: Array) -> tuple[Array, Array]:
        return train(problem.for_replica(key), jnp.stack([ntk, exact]))

    if problem.draws:
        both, stable = jax.vmap(on_own_draws)(keys, ntks)
        lazy, truth = both[:, 0], both[:, 1]
    else:
        both, stable = train(problem, jnp.concatenate([ntks, exact[None]]))
        lazy, truth = both[:-1], both[-1:]
    # Feature learning can survive a rate at which lazy training diverges. Then nothing is changed.
    lazy, truth = (jnp.where(stable.all(), part, 0) for part in (lazy, truth))
    outputs, rows, control = run.observations.outputs, problem.rows("train"), lazy - truth
    beta = _guess(outputs[:, :, rows], lazy[:, :, rows], timeline)
    if count >= 3 and not problem.draws:  # whose scatter would drown the control in a regression
        beta = _fitted(outputs[:, :, rows], control[:, :, rows], beta)
    outputs -= beta[:, :, None, None] * control
    stats = run.stats | dict(lazy_correction=jnp.full(count, stable.all(), jnp.int32))
    observations = dataclasses.replace(run.observations, outputs=outputs)
    return dataclasses.replace(run, observations=observations, stats=stats)


def _inner(a: Paths, b: Paths) -> Float[Array, "replica time"]:
    return contract("rtic,rtic->rt", a, b)


def _guess(outputs: Paths, lazy: Paths, timeline: Timeline) -> Float[Array, "replica time"]:
    """β from how far training has strayed from the lazy solution. It is 1 at richness 0."""
    strayed = divide(_inner(outputs - lazy, outputs - lazy), _inner(lazy, lazy))
    ends = np.isin(np.arange(timeline.size), timeline.phase_ends)
    strayed = jnp.maximum(strayed, jax.lax.cummax(jnp.where(ends, strayed, 0), axis=1))
    return 1 / (1 + strayed / _HALFWAY**2)


def _fitted(
    outputs: Paths, control: Paths, guess: Float[Array, "replica time"]
) -> Float[Array, "replica time"]:
    """β by regression over the other replicas, so that a replica's own error cannot steer it.

    The guess counts as one more replica.
    """
    count = len(outputs)

    def others(a: Paths, b: Paths) -> Float[Array, "replica time"]:
        own = _inner(a - a.mean(axis=0), b - b.mean(axis=0))
        return own.sum(axis=0) - own * count / (count - 1)

    fitted = divide(others(outputs, control), others(control, control))
    return (fitted * (count - 2) + guess) / (count - 1)

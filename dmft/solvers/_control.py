"""A control variate: the lazy solution shows the sampling error that a population starts with.

    f ← f − β (f_lazy[the population's NTK] − f_lazy[the exact NTK])

It corrects the recorded outputs only. Fed into the dynamics, it makes them diverge.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..equations._kernels import sample_kernels, with_outputs
from ..equations._lazy import initial_kernels
from ..problem._arrays import contract, divide
from ..problem._problem import Problem
from ._driver import drive
from ._kernel_machine import KernelMachine
from ._model import Run
from ._population import Population
from ._record import Record, Timeline

# The most examples × outputs for which the kernels cost less than the samples that they save.
_LARGEST = 1280
# The relative distance from the lazy solution at which β is about ½, measured on the test cases.
_HALFWAY = 0.15

Paths = Float[Array, "replica time example output"]


def initial_ntk(population: Population) -> Float[Array, "example output trained output"] | None:
    """The population's own NTK before training, or None where the correction does not pay or
    lazy training would not follow that kernel."""
    problem = population.problem
    terms = problem.terms
    changing = terms.weight_decay, terms.layer_rates, terms.stop_loss, problem.start
    if problem.y.size > _LARGEST or any(part is not None for part in changing):
        return None
    neurons = population.neurons(population.start(), jnp.arange(len(problem.x)))
    features = [layer.features for layer in neurons.layers]
    gradients = neurons.gradients()
    kernels = sample_kernels(problem.network, problem.x, features, gradients, per_output=True)
    return kernels.ntk[:, :, : problem.trained]


def corrected(run: Run, ntks: Array | None, problem: Problem, timeline: Timeline) -> Run:
    if ntks is None:
        return run
    exact = initial_kernels(problem.network, problem.x, problem.x[: problem.trained]).ntk
    ntks = jnp.concatenate([ntks, with_outputs(exact, problem.num_outputs)[None]])

    def train(ntk: Array) -> tuple[Array, Array]:
        machine = KernelMachine(
            ntk, jnp.zeros((problem.trained, problem.num_outputs)), plain=problem.plain
        )
        lazy = drive(machine, problem, Record(), timeline)[0]
        return lazy.observations.outputs, lazy.status.ok

    # Feature learning can survive a rate at which lazy training diverges. Then nothing is changed.
    lazy, stable = jax.vmap(train)(ntks)
    lazy = jnp.where(stable.all(), lazy, 0)
    outputs, rows = run.observations.outputs, problem.rows("train")
    control = lazy[:-1] - lazy[-1]
    beta = _coefficient(outputs[:, :, rows], lazy[:-1, :, rows], control[:, :, rows], timeline)
    outputs -= beta[:, :, None, None] * control
    return eqx.tree_at(lambda run: run.observations.outputs, run, outputs)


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

"""What the driver needs of anything that it trains."""

import abc
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from .._arrays import Outputs, Scalar, divide
from ..equations._kernels import Kernels, sample_kernels
from ..estimators._estimator import Field
from ..interpreters._passes import Activations, BatchNetwork
from ..problem._batch import Batch
from ..problem._problem import Problem
from ..problem._status import Status
from ..rules._optimizer import Optimizer, optimizer_of
from ._probe import Rows
from ._record import Record
from ._state import TrainState
from ._step import BatchStep

_FLAT = 0.01  # a slope at or under which a unit passes on no gradient to speak of


class Plasticity(NamedTuple):
    """Two signs that a network is losing its ability to learn (Dohare et al. 2024)."""

    dead_units: Float[Array, " layer"]
    effective_rank: Float[Array, " layer"]


class Observation(eqx.Module):
    """One record of one replica."""

    outputs: Float[Array, "example output"]
    kernels: Kernels | None = None
    preactivations: Float[Array, "layer example sample"] | None = None
    gradients: Float[Array, "layer example output sample"] | None = None
    code: Int[Array, ""] | None = None  # a failure that showed only now; it is not recorded
    plasticity: Plasticity | None = None


class Run(eqx.Module):
    """What training gave. Once the replicas are joined, every array has a leading axis for them.

    Attributes:
        observations: with a leading time axis.
        state: the last one, where a checkpoint was asked for.
        two_time: a `TwoTime`, where it was asked for.
        initial_ntk: the replica's own, where the lazy correction is to use it.
    """

    observations: Observation
    status: Status
    stats: dict[str, Array]
    state: TrainState | None = None
    two_time: eqx.Module | None = None
    initial_ntk: Float[Array, "example output trained output"] | None = None


class Model(eqx.Module):
    """One replica of a network: the limit's neurons, a kernel machine, or a real network."""

    problem: Problem
    # Whether it is entered on each minibatch, or on the whole phase with weights for each step.
    takes_minibatches: ClassVar[bool] = True

    @property
    def flow_tolerance(self) -> float:
        """The default for gradient flow, which is far below a sampling error."""
        return 1e-4

    @property
    def starts_at_zero(self) -> bool:
        """Whether all outputs are 0 before this training."""
        return self.problem.start is None

    def optimizer(self) -> Optimizer:
        return optimizer_of(self.problem)

    @abc.abstractmethod
    def start(self) -> TrainState:
        """Return the first state. Its optimiser's state is empty, or as a checkpoint kept it."""

    @abc.abstractmethod
    def enter(self, state: TrainState, batch: Batch) -> tuple[BatchStep, TrainState]:
        """Do what all steps on this batch share, and return the state in the form they want."""

    @abc.abstractmethod
    def observe(self, state: TrainState, record: Record, rows: Rows) -> Observation: ...

    def failure(self, state: TrainState) -> Int[Array, ""]:
        """Return the status code of a failure of the solver itself, or 0."""
        return jnp.zeros((), jnp.int32)

    def finish(self, run: Run, state: TrainState, record: Record) -> Run:
        """Add what only this model knows to its run."""
        return run


def in_blocks(
    evaluate: Callable[[Int[Array, " example"]], PyTree], rows: Int[Array, " row"], block: int = 256
) -> PyTree:
    """Call `evaluate` for all `rows`, a block at a time, to bound the memory."""
    examples = len(rows)
    blocks = -(-examples // block)
    if blocks == 1:
        return evaluate(rows)
    size = -(-examples // blocks)
    indices = jnp.minimum(jnp.arange(blocks * size), examples - 1).reshape(blocks, size)
    results = jax.lax.map(jax.checkpoint(evaluate), rows[indices])
    return jax.tree.map(lambda x: x.reshape(blocks * size, *x.shape[2:])[:examples], results)


def inspect(
    batch: BatchNetwork,
    record: Record,
    outputs: Outputs,
    layers: Sequence[Activations],
    inputs: Sequence[Field],
    gradients: Sequence[Float[Array, "output example neuron"]],
) -> Observation:
    """Make an observation from the layers, and from each site's input and g."""
    kernels = kept_h = kept_g = None
    if record.kernels:
        features = [layer.features for layer in layers]
        kernels = sample_kernels(batch, features, inputs, gradients, per_output=record.per_output)
    if record.samples:
        kept_h = jnp.stack([layer.preactivation[:, : record.samples] for layer in layers])
        fed = [(gradients[site], batch.layout.sites[site].size) for site in batch.layout.layers]
        kept_g = jnp.stack([size**0.5 * g[..., : record.samples].swapaxes(0, 1) for g, size in fed])
    signs = _plasticity(layers) if record.plasticity else None
    return Observation(outputs, kernels, kept_h, kept_g, plasticity=signs)


def _plasticity(layers: Sequence[Activations]) -> Plasticity:
    dead = [jnp.all(jnp.abs(layer.slope) <= _FLAT, axis=0).mean(dtype=float) for layer in layers]
    return Plasticity(jnp.stack(dead), jnp.stack([_effective_rank(x.features) for x in layers]))


def _effective_rank(features: Float[Array, "example neuron"]) -> Scalar:
    """The exponential of the entropy of the singular values, scaled to a sum of 1."""
    values = jnp.linalg.svd(features, compute_uv=False)
    shares = divide(values, values.sum())
    return shares.sum() * jnp.exp(-jnp.sum(shares * jnp.log(jnp.where(shares > 0, shares, 1))))

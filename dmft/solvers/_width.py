"""The bias of a population of finite width: its estimate, its removal, and when neither holds."""

import dataclasses
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..problem._arrays import concrete_or_none
from ..problem._status import Status
from ..results._extrapolation import extrapolated
from ..results._solution import Solution
from ..training._model import Run

# The bias is second order in a replica's scatter. In `benchmarks/width.py`, oscillating training
# lies above this share of the outputs' size. Extrapolating adds half as much scatter again.
_LARGEST_SCATTER, _LARGEST_EXTRAPOLATED_SCATTER = 0.1, 0.15


class TwoWidths(NamedTuple):
    """The same replicas' runs with two numbers of samples, the larger first."""

    samples: tuple[int, int]
    wide: Run
    narrow: Run

    def _limit(self) -> Float[Array, "replica time example output"]:
        outputs = self.wide.observations.outputs, self.narrow.observations.outputs
        return extrapolated(self.samples, outputs)

    def bias(self) -> Float[Array, "replica time example output"]:
        return self.wide.observations.outputs - self._limit()

    def unbiased(self) -> Run:
        """Return the wide run with the limit's outputs. It has failed if either run has."""
        wide = self.wide
        status = jax.tree.map(
            lambda a, b: jnp.where(wide.status.ok, b, a), wide.status, self.narrow.status
        )
        observations = dataclasses.replace(wide.observations, outputs=self._limit())
        return dataclasses.replace(wide, observations=observations, status=status)


def with_advice_on_narrow_runs(status: Status) -> Status:
    advice = (
        f"{status._advice or 'Lower `learning_rate`.'} Or raise `samples`: `extrapolate=True` also "
        "trains populations of a quarter of that size, which diverge sooner."
    )
    return dataclasses.replace(status, _advice=advice)


def relative_scatter(solution: Solution) -> float | None:
    """Return a replica's largest RMS deviation at any record, over the outputs' largest RMS."""
    outputs = concrete_or_none(solution.replicas.outputs)
    if outputs is None or len(outputs) < 2 or not np.isfinite(outputs).all():
        return None
    size = np.mean(outputs**2, axis=(0, 2, 3)).max()
    variance = np.var(outputs, axis=0, ddof=1).mean(axis=(1, 2)).max()
    return float(np.sqrt(variance / size)) if size > 0 else 0.0


def warn_if_far_from_the_limit(solution: Solution, *, is_extrapolated: bool) -> None:
    scatter = relative_scatter(solution)
    largest = _LARGEST_EXTRAPOLATED_SCATTER if is_extrapolated else _LARGEST_SCATTER
    if scatter is not None and scatter > largest:
        warnings.warn(
            f"The replicas differ by {scatter:.0%} of the outputs' size, so their mean may be "
            "further from infinite width than its error bar or `width_bias` says. More `replicas` "
            "do not help: raise `samples`. If four times as many do not halve this figure, "
            "training is oscillating and converges slowly in width: lower `learning_rate`.",
            stacklevel=4,
        )

"""The bias of a population of finite width: its estimate, its removal, and when neither holds."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..problem._status import Status
from ..results._extrapolation import extrapolated
from ..training._model import Run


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

    def unbiased(self, *, unless: Bool[Array, ""] | bool) -> Run:
        """Return the wide run with the limit's outputs, `unless` there is no limit.

        It has failed if either run has.
        """
        wide = self.wide
        status = jax.tree.map(
            lambda a, b: jnp.where(wide.status.ok, b, a), wide.status, self.narrow.status
        )
        outputs = jnp.where(unless, wide.observations.outputs, self._limit())
        observations = dataclasses.replace(wide.observations, outputs=outputs)
        return dataclasses.replace(wide, observations=observations, status=status)


def with_advice_on_narrow_runs(status: Status) -> Status:
    advice = (
        f"{status._advice or 'Lower `learning_rate`.'} Or raise `samples`: `extrapolate=True` also "
        "trains populations of a quarter of that size, which diverge sooner."
    )
    return dataclasses.replace(status, _advice=advice)

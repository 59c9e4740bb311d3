"""How real networks approach the limit as they widen."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from .._arrays import as_int, real
from ..networks._network import Network
from ..problem._tasks import Task
from ..problem._training import GradientDescent, Training
from ..results._estimate import Estimate
from ..results._solution import Solution
from ..solvers._finite_width import FiniteWidth
from ..solvers._solve import solve
from ..solvers._solver import Solver
from ..solvers.population._sampling import as_key
from ..training._record import Record


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Real networks beside the limit.

    Attributes:
        gap: at each width, the RMS distance of one network's training outputs from the limit's,
            over all records after the first. The limit's own sampling variance is taken out.
        rate: the exponent of the fit gap ∝ width^rate. Theory says −½. None for a single width.
    """

    widths: tuple[int, ...]
    gap: Estimate
    rate: Estimate | None
    limit: Solution
    finite: tuple[Solution, ...]

    def width_for(self, accuracy: float) -> int:
        """The width at which the fitted gap falls to `accuracy`."""
        if accuracy <= 0:
            raise ValueError(f"`accuracy` must be above 0, not {accuracy}")
        if self.rate is None or float(self.rate) >= 0:
            raise ValueError("The gap does not fall over these widths: compare more, and wider")
        middle = np.mean(np.log(self.widths))
        shortfall = math.log(accuracy) - np.mean(np.log(self.gap.value))
        return math.ceil(math.exp(middle + shortfall / float(self.rate)))

    def __str__(self) -> str:
        assert self.gap.stderr is not None
        rows = zip(self.widths, self.gap.value, self.gap.stderr, strict=True)
        lines = ["  width  RMS gap to the limit"]
        lines += [f"{width:>7,}  {gap:.3g} ± {error:.1g}" for width, gap, error in rows]
        return "\n".join(lines + ([f"gap ∝ width^({self.rate:.2f})"] if self.rate else []))


def compare(
    network: Network,
    tasks: Task | Sequence[Task],
    training: Training,
    *,
    widths: Sequence[int] | None = None,
    replicas: int = 16,
    outputs: Mapping[int, Any] | None = None,
    solver: Solver | None = None,
    record: Record = Record(),  # noqa: B008 (it is immutable)
    key: PRNGKeyArray | int | None = None,
) -> Comparison:
    """Train `replicas` real networks at each width, and measure their distance from the limit.

    All of them and the limit train on the same minibatches and buffers.

    Args:
        network: the network.
        tasks: a Task, or a list of them.
        training: a `GradientDescent` or a `GradientFlow`.
        widths: the widths to try. By default 64, 256 and 1,024; or 1, 4 and 16 times a module's.
        replicas: the networks at each width.
        outputs: your own networks' outputs, in place of those trained here: for each width an
            array [seed, time, example, output], at the times that `record` keeps.
        solver: what solves the limit; `Causal()` by default.
        record: what to keep, and when.
        key: a JAX key or an integer seed.

    Returns:
        The gap at each width, the rate at which it falls, and all the Solutions.
    """
    if widths is None:
        multiple = getattr(network, "width_multiple", 1)
        least = multiple if getattr(network, "_is_code", False) else -(-64 // multiple) * multiple
        widths = least, 4 * least, 16 * least
    widths = tuple(as_int(width, "widths") for width in np.ravel(list(outputs or ()) or widths))
    if not widths or len(set(widths)) < len(widths):
        raise ValueError(f"`widths` must list at least one width, each once, not {widths}")
    replicas, key = as_int(replicas, "replicas", minimum=2), as_key(key)
    if outputs is None and isinstance(training, GradientDescent) and training.seed is None:
        training = dataclasses.replace(training, seed=0)  # other minibatches would hide the gap
    limit = solve(network, tasks, training, solver, record=record, key=key)
    if outputs is not None:
        return comparison(limit, widths, (), [_checked(outputs, width, limit) for width in widths])
    finite = tuple(
        solve(
            network,
            tasks,
            training,
            FiniteWidth(width=width, replicas=replicas),
            record=record,
            key=jax.random.fold_in(key, width),
        )
        for width in widths
    )
    return comparison(limit, widths, finite)


def _checked(outputs: Mapping[int, Any], width: int, limit: Solution) -> jax.Array:
    array, shape = real(outputs.get(width, []), f"outputs[{width}]"), limit.outputs.shape
    array = array[..., None] if array.ndim == 3 else array
    if array.shape[1:] != shape or len(array) < 2:
        raise ValueError(
            f"`outputs[{width}]` has shape {array.shape}, not [seed, time, example, output] "
            f"with at least 2 seeds and then {shape}: `record` keeps steps {limit.steps.tolist()}"
        )
    return array


def comparison(
    limit: Solution, widths: tuple[int, ...], finite: tuple[Solution, ...], outputs: Any = None
) -> Comparison:
    outputs = outputs or [solution.replicas.outputs for solution in finite]
    noise = 0.0 if limit.outputs_stderr is None else np.mean(np.square(limit.outputs_stderr)[1:])
    gaps, errors = [], []
    for width, found in zip(widths, outputs, strict=True):
        apart = np.subtract(found, limit.outputs)[:, 1:]
        squares = np.mean(apart**2, axis=(1, 2, 3)) - noise
        if not squares.mean() > 0:
            raise ValueError(
                f"At width {width} the gap is within the limit's own error bar: "
                "pass a `solver` with more samples, or train for longer"
            )
        gaps.append(np.sqrt(squares.mean()))
        errors.append(squares.std(ddof=1) / np.sqrt(len(squares)) / (2 * gaps[-1]))
    replicas, rate = min(map(len, outputs)), None
    if len(widths) > 1:
        centred = np.log(widths) - np.mean(np.log(widths))
        lever = centred / np.sum(centred**2)
        error = np.linalg.norm(lever * np.divide(errors, gaps))
        rate = Estimate(jnp.asarray(lever @ np.log(gaps)), jnp.asarray(error), replicas)
    gap = Estimate(jnp.asarray(gaps), jnp.asarray(errors), replicas)
    return Comparison(widths, gap, rate, limit, finite)

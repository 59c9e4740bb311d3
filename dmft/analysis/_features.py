"""How features move, read from recorded kernels."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._arrays import Scalar, concrete_or_none, contract, divide, root, unknown_name
from ..results._estimate import Estimate
from ..results._solution import Solution
from ._metrics import own_phases_in

Kernel = Float[Array, "*lead example example"]


def need_kernels(solution: Solution, what: str, *, tangent: bool = False) -> None:
    solution._need_every_task(what)
    if solution.feature_kernel is None:
        raise ValueError(f"{what} needs kernels: solve with `record=dmft.Record(kernels=True)`")
    if tangent and solution.ntk is None:
        raise ValueError(f"{what} needs the NTK, and with convolutions only Exact records it")


def _direction(kernel: Kernel) -> Kernel:
    """The kernel of the centred features, at unit norm."""
    kernel -= kernel.mean(axis=-1, keepdims=True)
    kernel -= kernel.mean(axis=-2, keepdims=True)
    return divide(kernel, root(jnp.sum(kernel**2, axis=(-2, -1), keepdims=True)))


def centered_alignment(a: Kernel, b: Kernel) -> Float[Array, "*lead"]:
    """Linear CKA: the cosine between two kernels once their features are centred."""
    return jnp.sum(_direction(a) * _direction(b), axis=(-2, -1))


def _misalignment(a: Kernel, b: Kernel) -> Float[Array, "*lead"]:
    """1 − CKA as half a squared distance, which keeps its digits where features hardly move."""
    return jnp.sum((_direction(a) - _direction(b)) ** 2, axis=(-2, -1)) / 2


def feature_evolution(solution: Solution) -> Estimate:
    """Measure 1 − linear CKA between a task's features at its own end and later.

    It is averaged over the later records, the layers, and the tasks before the last phase.
    Noise in the kernels counts as movement, so the error bar includes an estimate of that bias.

    Args:
        solution: what `solve` returned.

    Returns:
        The metric, with its standard error.
    """
    need_kernels(solution, "Feature evolution")
    earlier, ends = own_phases_in(solution) < len(solution.phase_ends) - 1, _learned_at(solution)
    if concrete_or_none(~earlier.any()):
        raise ValueError(
            "Feature evolution is undefined for one task: it needs a later phase of another"
        )

    def evolution(solution: Solution) -> Scalar:
        moved = _change(solution, ends).mean(axis=1)
        later = jnp.arange(len(moved))[:, None] > ends
        each = divide(jnp.sum(later * moved, axis=0), later.sum(axis=0))
        return jnp.sum(earlier * each) / earlier.sum()

    return solution._estimate(evolution, with_bias=True)


def feature_change(solution: Solution, *, since: str = "start") -> Estimate:
    """Measure 1 − linear CKA between each task's features and earlier ones.

    Args:
        solution: what `solve` returned.
        since: "start" compares with time 0, and "learned" with the end of the task's own phase.

    Returns:
        An Estimate, [time, layer, task].
    """
    need_kernels(solution, "Feature change")
    if since not in ("start", "learned"):
        raise unknown_name("`since`", since, ("start", "learned"))
    ends = _learned_at(solution) if since == "learned" else jnp.zeros(len(solution.task_sizes), int)
    return solution._estimate(lambda solution: _change(solution, ends), with_bias=True)


def _learned_at(solution: Solution) -> Int[Array, " task"]:
    """The record that ends each task's own phase; or for one that is never trained, the first."""
    own = own_phases_in(solution)
    if concrete_or_none(jnp.any(own < -1)):
        raise ValueError(
            "The features of a task that was learned before the last phase of `start` are not in "
            "this Solution: train all the tasks in one solve"
        )
    return jnp.array([0, *solution.phase_ends, 0])[own + 1]


def _change(solution: Solution, since: Array) -> Float[Array, "time layer task"]:
    if min(solution.task_sizes) < 2:
        raise ValueError("Centred kernels need at least two examples in every task")
    each = []
    for task, record in enumerate(since):
        rows = solution.examples(task)
        kernels = solution.feature_kernel[..., rows, rows]
        each.append(_misalignment(kernels, kernels[record]))
    return jnp.stack(each, axis=-1)


def alignment(solution: Solution, *, kernel: str = "feature") -> Estimate:
    """Measure the CKA between a kernel and y yᵀ, on each task's own examples.

    Args:
        solution: what `solve` returned.
        kernel: "feature", for the last layer's Φ, or "ntk".

    Returns:
        An Estimate, [time, task].
    """
    need_kernels(solution, "Alignment", tangent=kernel == "ntk")
    if kernel not in ("feature", "ntk"):
        raise unknown_name("kernel", kernel, ("feature", "ntk"))

    def each(s: Solution) -> Array:
        kernels = s.feature_kernel[:, -1] if kernel == "feature" else s.ntk
        kernels = jnp.trace(kernels, axis1=2, axis2=4) if kernels.ndim == 5 else kernels
        y = jnp.where(s._context["heads"], s.targets, 0)
        ideal = contract("ic,jc->ij", y, y)
        tasks = map(s.examples, range(len(s.task_sizes)))
        return jnp.stack([centered_alignment(kernels[:, r, r], ideal[r, r]) for r in tasks], axis=1)

    return solution.estimate(each)

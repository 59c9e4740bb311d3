"""How features move, read from recorded kernels."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..problem._arrays import Scalar, divide, root
from ..solvers._estimate import Estimate
from ..solvers._solution import Solution
from ._metrics import earlier_tasks, own_phases

Kernel = Float[Array, "*lead example example"]


def need_kernels(solution: Solution, what: str) -> None:
    if solution.feature_kernel is None:
        raise ValueError(f"{what} needs kernels: solve with `record=dmft.Record(kernels=True)`")


def centered_alignment(a: Kernel, b: Kernel) -> Float[Array, "*lead"]:
    """Linear CKA: the cosine between two kernels once their features are centred."""

    def center(kernel: Kernel) -> Kernel:
        kernel -= kernel.mean(axis=-1, keepdims=True)
        return kernel - kernel.mean(axis=-2, keepdims=True)

    def inner(a: Kernel, b: Kernel) -> Array:
        return jnp.sum(a * b, axis=(-2, -1))

    a, b = center(a), center(b)
    return divide(inner(a, b), root(inner(a, a)) * root(inner(b, b)))


def feature_evolution(solution: Solution) -> Estimate:
    """1 − linear CKA between a task's features at its own end and later.

    It is averaged over the later records, the layers, and the tasks before the last phase.
    """
    need_kernels(solution, "Feature evolution")
    own = own_phases(solution.task_weights)
    earlier = earlier_tasks(own, len(solution.phase_ends), "Feature evolution")
    if min(solution.task_sizes) < 2:
        raise ValueError("Feature evolution needs at least two examples in every task")
    ends = jnp.array(solution.phase_ends)[own]

    def evolution(solution: Solution) -> Scalar:
        each = []
        for task, end in enumerate(ends):
            rows = solution.examples(task)
            kernels = solution.feature_kernel[..., rows, rows]
            moved = 1 - centered_alignment(kernels, kernels[end]).mean(axis=1)
            later = jnp.arange(len(moved)) > end
            each.append(divide(jnp.sum(later * moved), later.sum()))
        return jnp.sum(earlier * jnp.stack(each)) / earlier.sum()

    return solution.estimate(evolution)

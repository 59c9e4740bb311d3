"""Tasks made from a model of their similarity, or from their Gram matrix."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from .._arrays import (
    Numbers,
    Scalar,
    as_int,
    concrete_or_none,
    contract,
    covariance,
    precision,
    root,
    scalar,
)
from .._limits import MOST_MADE_NUMBERS, refuse_above
from ..networks._activations import Elementwise, as_activation
from ..problem._tasks import Task


def _mixture(similarity: ArrayLike) -> tuple[Scalar, Scalar]:
    """ρ and √(1 − ρ²). ρ is held a few roundings inside ±1, where the root has no derivative."""
    rho = scalar(similarity, "similarity", minimum=-1.0)
    seen = concrete_or_none(rho)
    if seen is not None and seen > 1:
        raise ValueError(f"`similarity` must lie between -1 and 1, not {seen:g}")
    edge = 1 - max(8 * precision(), 1e-10)
    rho += jax.lax.stop_gradient(
        jnp.where(abs(rho) <= 1, jnp.clip(rho, -edge, edge) - rho, jnp.nan)
    )
    return rho, root((1 - rho) * (1 + rho))


def similar(
    *,
    similarity: ArrayLike,
    examples: int = 4,
    dimension: int | None = None,
    target_norm: ArrayLike = 1.0,
    seed: int = 0,
) -> list[Task]:
    """Make two tasks with the same targets, with Kˣ = I within each and `similarity` × I between.

    It is differentiable in `similarity`, also at ±1.

    Args:
        similarity: ρ, the overlap of the two tasks' inputs.
        examples: how many each task has.
        dimension: of the inputs; at least, and by default, twice `examples`.
        target_norm: the length of the vector of a task's targets, whose signs are random.
        seed: fixes the random draws.

    Returns:
        The two Tasks.
    """
    least = 2 * as_int(examples, "examples")
    dimension = least if dimension is None else as_int(dimension, "dimension", minimum=least)
    refuse_above(least * dimension, MOST_MADE_NUMBERS, "numbers", "use fewer or smaller examples")
    (shared, own), rng = _mixture(similarity), np.random.default_rng(seed)
    rows = dimension**0.5 * np.linalg.qr(rng.normal(size=(dimension, least)))[0].T
    first, other = np.split(rows, 2)
    y = scalar(target_norm, "target_norm") * rng.choice([-1, 1], examples) / examples**0.5
    return [Task(first, y), Task(shared * first + own * other, y)]


def teacher_student(
    *,
    num_tasks: int = 2,
    examples: int = 32,
    test_examples: int = 128,
    dimension: int = 16,
    hidden: int = 1,
    activation: str | Elementwise = "tanh",
    similarity: ArrayLike = 0.0,
    noise: ArrayLike = 0.0,
    seed: int = 0,
) -> list[Task]:
    """Label Gaussian inputs by a teacher for each task: y = Σ_k φ(w_k·x) / √hidden.

    Args:
        num_tasks: how many tasks there are.
        examples: how many each task has.
        test_examples: how many each task holds out.
        dimension: the number of inputs.
        hidden: a teacher's units, whose weights w have length 1.
        activation: the teachers' φ.
        similarity: the cosine between a unit's weights and the same unit's in the task before.
        noise: the standard deviation that is added to the training targets.
        seed: fixes the random draws.

    Returns:
        A list of Tasks.
    """
    function, (shared, own) = as_activation(activation), _mixture(similarity)
    shape = as_int(hidden, "hidden"), as_int(dimension, "dimension", minimum=2)
    sizes = as_int(examples, "examples"), as_int(test_examples, "test_examples", minimum=0)
    numbers = as_int(num_tasks, "num_tasks") * sum(sizes) * sum(shape) + shape[0] * shape[1]
    refuse_above(
        numbers, MOST_MADE_NUMBERS, "numbers", "use fewer or smaller examples and teachers"
    )
    tasks, teacher = [], jnp.zeros(shape)
    for number, rng in enumerate(np.random.default_rng(seed).spawn(num_tasks)):
        fresh = jnp.asarray(rng.normal(size=shape))
        fresh -= teacher * jnp.sum(fresh * teacher, axis=1, keepdims=True)
        fresh /= jnp.linalg.norm(fresh, axis=1, keepdims=True)
        teacher = shared * teacher + own * fresh if number else fresh
        x = jnp.asarray(rng.normal(size=(sum(sizes), dimension)))
        y = function(contract("id,kd->ik", x, teacher)).sum(axis=1) / hidden**0.5
        noisy = y[:examples] + scalar(noise, "noise") * rng.normal(size=examples)
        test = (x[examples:], y[examples:]) if test_examples else None
        tasks.append(Task(x[:examples], noisy, test=test))
    return tasks


@jax.custom_jvp
def _square_root(gram: Float[Array, "example example"]) -> Float[Array, "example example"]:
    sizes, vectors = _spectrum(gram)
    return contract("ia,a,ja->ij", vectors, sizes, vectors)


def _spectrum(gram: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(gram)
    return root(jnp.maximum(values, max(precision(), 1e-12) * values[-1])), vectors


@_square_root.defjvp
def _square_root_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    # Sylvester's equation, which unlike the derivative of `eigh` is fine at repeated eigenvalues.
    sizes, vectors = _spectrum(primals[0])
    inner = contract("ia,ij,jb->ab", vectors, tangents[0], vectors) / (sizes[:, None] + sizes)
    return _square_root(primals[0]), contract("ia,ab,jb->ij", vectors, inner, vectors)


def from_gram(
    gram: Numbers,
    y: Numbers | None = None,
    *,
    labels: Numbers | None = None,
    classes: int | Sequence[Hashable] | None = None,
    task: Sequence[Hashable] | None = None,
    test: Sequence[bool] | None = None,
) -> list[Task]:
    """Make tasks whose inputs have x xᵀ / D = `gram`, which is all that these networks see.

    Args:
        gram: Kˣ between all examples of all tasks, held-out ones too.
        y, labels, classes: for all those examples, as for `Task`.
        task: each example's task; tasks come in the order that they appear. By default one.
        test: whether each example is held out.

    Returns:
        A list of Tasks.
    """
    gram = covariance(gram, "gram")
    x = len(gram) ** 0.5 * _square_root(gram)
    everything = Task(x, y, labels=labels, classes=classes)
    owners = np.zeros(len(x), int) if task is None else np.asarray(task)
    held = np.zeros(len(x), bool) if test is None else np.asarray(test)
    if owners.shape != (len(x),) or held.shape != (len(x),) or held.dtype != bool:
        raise ValueError(f"`task` needs a name and `test` a bool for each of the {len(x)} examples")

    def part(rows: np.ndarray, **extra: Any) -> Task:
        if everything.classes is None:
            return Task(x[rows], everything.y[rows], **extra)
        return Task(x[rows], labels=np.asarray(labels)[rows], classes=everything.classes, **extra)

    own = [owners == name for name in dict.fromkeys(owners.tolist())]
    return [part(r & ~held, test=part(r & held) if (r & held).any() else None) for r in own]

"""Linear networks from small weights, which first learn to output the mean target for every input.

After Rubruck, Bauer, Saxe and Summerfield (arXiv 2406.17467), and Saxe, McClelland and Ganguli
(2014). Examples are rows, the loss is the mean of ½‖y − f‖², and training is gradient flow.
"""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from .._arrays import (
    Numbers,
    Scalar,
    as_int,
    contract,
    divide,
    frozen,
    precision,
    real,
    root,
    scalar,
)
from ..problem._tasks import Task
from ..results._estimate import Estimate
from ..results._solution import Solution
from ..solvers.population._sampling import normal
from ._time import Times, as_times, integrate, replicated, required

__all__ = [
    "Trajectory",
    "distance",
    "hierarchy",
    "ntk",
    "simulate",
    "trajectory",
    "true_negative_rates",
]

Rows = Float[Array, "example column"]


class Trajectory(eqx.Module):
    """`loss` [time] and `outputs` [time, example, output]. From `simulate` they are Estimates.

    From `trajectory` it also has each mode's s and d, the strongest first: the singular value of
    the input-output correlation, and the inputs' variance along it.
    """

    times: Times
    loss: Any
    outputs: Any
    singular_values: Float[Array, " mode"] | None = None
    input_variances: Float[Array, " mode"] | None = None


def hierarchy(levels: int = 3) -> tuple[Rows, Rows]:
    """Make 2^levels items, with one-hot inputs and an output for every node of a binary tree
    below its root. The outputs come in groups of 2, 4, 8 and so on.

    Args:
        levels: the depth of the tree.

    Returns:
        The pair x and y.
    """
    items = 2 ** as_int(levels, "levels")
    nodes = [np.repeat(np.eye(2**n), items // 2**n, axis=0) for n in range(1, levels + 1)]
    return jnp.eye(items), jnp.asarray(np.hstack(nodes))


def _examples(x: Numbers, y: Numbers, bias: bool) -> tuple[Rows, Rows]:
    task = Task(x, y)
    return jnp.pad(
        task.x.reshape(len(task.x), -1), ((0, 0), (0, int(bias))), constant_values=1
    ), task.y


def _loss(outputs: Array, y: Rows) -> Array:
    return jnp.sum((y - outputs) ** 2, axis=(-2, -1)) / (2 * len(y))


def trajectory(
    x: Numbers,
    y: Numbers,
    times: Numbers,
    bias: bool = True,
    initial_strength: ArrayLike = 1e-4,
    *,
    deep: bool = True,
) -> Trajectory:
    """Solve the dynamics exactly, when x xᵀ and y yᵀ commute. Each mode's strength goes to s/d:

        deep      (s/d) / (1 − (1 − s/(d a₀)) e^(−2st))
        shallow   (s/d) (1 − e^(−dt)) + a₀ e^(−dt)

    Derivatives in `x` and `y` are of first order, and for changes that keep them commuting.

    Args:
        x: the inputs, [example, input].
        y: the targets, [example, output].
        times: when to record.
        bias: whether a constant 1 is appended to each input.
        initial_strength: a₀, of every mode.
        deep: whether the network is W₂ W₁ x, or W x.

    Returns:
        The loss and the outputs at each time, and each mode's s and d.
    """
    start = scalar(initial_strength, "initial_strength", minimum=1e-30 if deep else 0.0)
    found, commute = _modes(*_examples(x, y, bias), as_times(times), start, bool(deep))
    message = (
        "The correlations x xᵀ and y yᵀ do not commute, so the modes are coupled and there is no "
        "closed form: use `simulate`, or `dmft.Exact` at infinite width"
    )
    return required(found, commute, message, ValueError)


@eqx.filter_jit
def _modes(
    x: Rows, y: Rows, times: Times, start: Scalar, deep: bool
) -> tuple[Trajectory, Bool[Array, ""]]:
    grams = jnp.stack([contract("ik,jk->ij", rows, rows) / len(x) for rows in (y, x)])
    sizes = jnp.linalg.norm(frozen(grams), axis=(1, 2))
    units = divide(grams, sizes[:, None, None])
    product = contract("ij,jk->ik", *units)
    commute = jnp.linalg.norm(product - product.T) < 30 * max(precision(), 1e-8)
    # An irrational mixture parts whatever either matrix parts.
    vectors = jnp.linalg.eigh(frozen(units[0] + (3**0.5 - 1) * units[1]))[1]
    turned = contract("ia,nij,jb->nab", vectors, grams, vectors)
    values, targets = jnp.diagonal(turned, axis1=1, axis2=2).T, contract("ia,ic->ac", vectors, y)
    floor = 30 * precision() * sizes

    def share(value: Array, time: Array) -> Scalar:
        """A mode's strength over its final one, from its two eigenvalues."""
        live = jnp.all(value > floor)
        s, d = jnp.sqrt(jnp.where(live, value.prod(), 1)), jnp.where(live, value[1], 1)
        if deep:
            return live / (s / (d * start) * jnp.exp(-2 * s * time) - jnp.expm1(-2 * s * time))
        return live * (start * d / s * jnp.exp(-d * time) - jnp.expm1(-d * time))

    def outputs(time: Array) -> Rows:
        shares, slopes = jax.vmap(jax.value_and_grad(share), (0, None))(values, time)
        # The vectors are frozen, since repeated eigenvalues give them no derivative. Their turning
        # enters as divided differences times off-diagonal entries whose value is 0.
        gap = values[:, None] - values
        slope = (slopes[:, None] + slopes) / 2
        missed = shares[:, None] - shares - jnp.sum(slope * gap, axis=-1)
        square = jnp.sum(gap**2, axis=-1)
        apart = square > 1e3 * jnp.sum(floor**2)
        slope += gap * jnp.where(apart, divide(missed, square), 0)[..., None]
        off = (turned - frozen(turned)) * (1 - jnp.eye(len(x)))
        mixing = jnp.diag(shares) + contract("abn,nab->ab", frozen(slope), off)
        return contract("ia,ab,bc->ic", vectors, mixing, targets)

    found, singular = jax.lax.map(outputs, times), root(values.prod(axis=1))
    order = jnp.argsort(-singular)
    return Trajectory(times, _loss(found, y), found, singular[order], values[order, 1]), commute


def simulate(
    x: Numbers,
    y: Numbers,
    times: Numbers,
    bias: bool = True,
    initial_strength: ArrayLike = 1e-4,
    *,
    deep: bool = True,
    width: int = 256,
    replicas: int = 8,
    key: PRNGKeyArray | int | None = None,
) -> Trajectory:
    """Run gradient flow on real weights, for any data. They start as Gaussian noise, of a size that
    gives each growing mode the strength `initial_strength` on average.

    Args:
        x: the inputs, [example, input].
        y: the targets, [example, output].
        times: when to record.
        bias, initial_strength, deep: as for `trajectory`.
        width: the number of hidden neurons.
        replicas: independent runs, whose scatter gives the error bars.
        key: a JAX key or an integer seed.

    Returns:
        The loss and the outputs at each time, as Estimates.
    """
    start, times = scalar(initial_strength, "initial_strength"), as_times(times)
    sizes = (as_int(width, "width"),) * bool(deep)
    run = eqx.Partial(_train, *_examples(x, y, bias), times, start, sizes)
    return Trajectory(
        times, *replicated(run, replicas, key, "The flow failed: rescale `x` and `y`.")
    )


@eqx.filter_jit
def _train(x: Rows, y: Rows, times: Times, start: Scalar, hidden: Array, key: PRNGKeyArray) -> Any:
    sizes, keys = (x.shape[1], *hidden, y.shape[1]), jax.random.split(key)
    spread = jnp.sqrt(2 * start / hidden[0]) if hidden else start
    weights = [spread * normal(keys[n], *sizes[n : n + 2]) for n in range(len(sizes) - 1)]

    def outputs(weights: list[Array]) -> Rows:
        return contract("ia,ab,bc->ic" if hidden else "ia,ac->ic", x, *weights)

    found = jax.vmap(outputs)(
        integrate(jax.grad(lambda w: -_loss(outputs(w), y)), weights, times)[0]
    )
    return _loss(found, y), found


def true_negative_rates(
    outputs: Numbers, y: Numbers, levels: Sequence[int] = (2, 4, 8)
) -> Float[Array, "*time level"]:
    """Compute Σ (1 − f)(1 − y) / Σ (1 − y) over each level's outputs, averaged over the examples.

    Args:
        outputs: [..., example, output], for targets `y` of 0 and 1.
        y: the targets, [example, output].
        levels: how many outputs each level has.

    Returns:
        The rates, [..., level].
    """
    outputs, absent = real(outputs, "outputs"), 1 - real(y, "y")
    if outputs.shape[-2:] != absent.shape or sum(levels) != absent.shape[-1]:
        raise ValueError(
            f"`outputs` {outputs.shape} must end in the shape of `y`, {absent.shape}, whose "
            f"columns `levels` {tuple(levels)} must add up to"
        )
    member = jnp.asarray(np.repeat(np.eye(len(levels)), levels, axis=0))
    right = contract("...ic,cl->...il", (1 - outputs) * absent, member)
    return jnp.mean(divide(right, contract("ic,cl->il", absent, member)), axis=-2)


def ntk(
    x: Numbers, first: Numbers, bias: Numbers, second: Numbers
) -> Float[Array, "example output example output"]:
    """Compute the NTK of W₂ (W₁ x + b₁) + b₂:

    W₂ W₂ᵀ ⊗ (x xᵀ + 1) + I ⊗ (h hᵀ + 1)

    Args:
        x: the inputs, [example, input].
        first: W₁, [hidden, input].
        bias: b₁.
        second: W₂, [output, hidden].

    Returns:
        The kernel, [example, output, example, output].
    """
    x, second = real(x, "x"), real(second, "second")
    h = contract("id,nd->in", x, real(first, "first")) + real(bias, "bias")
    inputs, hidden = (contract("ik,jk->ij", rows, rows) + 1 for rows in (x, h))
    through = contract("cn,dn,ij->icjd", second, second, inputs)
    return through + contract("cd,ij->icjd", jnp.eye(len(second)), hidden)


def distance(solution: Solution) -> Estimate:
    """Measure the RMS distance of any Solution's outputs from the task's mean target, over
    the length of that mean. It starts at 1, and is 0 at the constant solution.

    Under cross-entropy the outputs are the probabilities, and so it starts elsewhere.

    Args:
        solution: what `solve` returned.

    Returns:
        An Estimate, [time, task].
    """
    heads, targets = solution._context["heads"], solution.targets
    tasks = [solution.examples(task) for task in range(len(solution.task_sizes))]
    lengths = jnp.stack([jnp.sum(targets[rows].mean(axis=0) ** 2) for rows in tasks])

    def each(s: Solution) -> Array:
        f = s.outputs
        if s._loss_name == "cross_entropy":
            f = jax.nn.softmax(f, where=heads)
        gaps = [heads[rows] * (f[:, rows] - targets[rows].mean(axis=0)) ** 2 for rows in tasks]
        return root(jnp.stack([gap.sum(axis=2).mean(axis=1) for gap in gaps], axis=1) / lengths)

    message = "A task's mean target is 0, so its constant solution is the untrained network"
    ok = jnp.all(lengths > precision() * jnp.mean(targets**2))
    return required(solution.estimate(each), ok, message, ValueError)

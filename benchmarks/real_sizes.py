"""Deep networks on 1,000 real images: the time to a total error, against the best ensemble."""

import functools
import math
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dmft
from dmft.problem._assembly import assemble

from ._harness import ENDS, run_parts, show

STEPS, BATCH = 40, 32
RATES = {1: 1.0, 2: 0.5, 4: 0.1}  # by depth. At 4 layers, 0.25 is chaotic on digits and MNIST.
ADAM = optax.adam(0.03, eps=1e-3)


@functools.cache
def tasks_of(name: str) -> list[dmft.Task]:
    """Two permuted tasks of 500 images. MNIST is averaged to 14 × 14, and CIFAR-10 to 16 × 16."""
    data = dmft.data.load(name, subset=name == "cifar10")
    x, labels = np.asarray(data.x[:500]), np.asarray(data.labels[:500])
    if name != "digits":
        x = x.reshape(500, x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1).mean(axis=(2, 4))
    x = x.reshape(500, -1) - x.mean()
    x, order = x / x.std(), np.random.default_rng(0).permutation(x.shape[1])
    return [dmft.Task(own, labels=labels, classes=10) for own in (x, x[:, order])]


def problem(name: str, depth: int, is_adam: bool) -> tuple:
    rule = dict(optimizer=dmft.MuP(ADAM)) if is_adam else dict(learning_rate=RATES[depth])
    training = dmft.GradientDescent(
        steps=STEPS, batch_size=BATCH, seed=0, loss="cross_entropy", **rule
    )
    return dmft.MLP(depth=depth, weight_scale=2**0.5), tasks_of(name), training


def bare_network(setting: tuple, width: int) -> Callable[[jax.Array], jax.Array]:
    """Return a real network's outputs after each task, in plain JAX on dmft's own minibatches."""
    laid_out, depth = assemble(*setting), setting[0].depth
    x, y = laid_out.x, laid_out.y
    rows = jnp.array([[laid_out.minibatch(p, s).indices for s in range(STEPS)] for p in range(2)])
    is_adam = setting[2].optimizer is not None
    optimizer = ADAM if is_adam else optax.sgd(RATES[depth])
    units = [1.0, *[width**-0.5] * (depth - 1), 1.0]  # of a raw weight, in unit coordinates

    def outputs(weights: list, x: jax.Array) -> jax.Array:
        for matrix in weights[:-1]:
            x = jax.nn.relu(x @ matrix * (2 / len(matrix)) ** 0.5)
        return x @ weights[-1] / width

    @jax.jit
    def trained(key: jax.Array) -> jax.Array:
        sizes = [x.shape[1], *[width] * depth, 10]
        keys = jax.random.split(key, depth + 1)
        weights = [jax.random.normal(k, sizes[n : n + 2]) for n, k in enumerate(keys)]
        untrained = outputs(weights, x)

        def step(carry: tuple, rows: jax.Array) -> tuple:
            def loss(weights: list) -> jax.Array:
                logits = outputs(weights, x[rows]) - untrained[rows]
                return optax.softmax_cross_entropy(logits, y[rows]).mean()

            slopes = [width / s * g for s, g in zip(units, jax.grad(loss)(carry[0]), strict=True)]
            updates, state = optimizer.update(slopes, carry[1])
            return (
                [w + s * u for w, s, u in zip(carry[0], units, updates, strict=True)],
                state,
            ), None

        def phase(carry: tuple, rows: jax.Array) -> tuple:
            carry = jax.lax.scan(step, carry, rows)[0]
            return carry, outputs(carry[0], x) - untrained

        return jax.lax.scan(phase, (weights, optimizer.init(weights)), rows)[1]

    return trained


def ensemble(setting: tuple, width: int, count: int) -> tuple[np.ndarray, float]:
    """Return so many networks' outputs, and the warm seconds for each, with both cores at work."""
    trained = bare_network(setting, width)
    trained(jax.random.key(0)).block_until_ready()
    start = time.perf_counter()
    with ThreadPoolExecutor(2) as pool:
        found = [*pool.map(lambda n: np.asarray(trained(jax.random.key(width + n))), range(count))]
    return np.stack(found), (time.perf_counter() - start) / count


def limit(
    setting: tuple, solver: dmft.Causal | dmft.FiniteWidth, key: int
) -> tuple[dmft.Solution, float]:
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        solution = dmft.solve(*setting, solver, record=ENDS, key=key, progress=False)
    return jax.block_until_ready(solution), (time.perf_counter() - start) / solver.replicas


def squared_bias(outputs: np.ndarray, truth: np.ndarray) -> float:
    noise = sum(np.var(one, axis=0, ddof=1).mean() / len(one) for one in (outputs, truth))
    return max(0.0, np.mean((outputs.mean(axis=0) - truth.mean(axis=0)) ** 2) - noise)


def seconds_to(error: float, variance: float, bias: float, seconds: float) -> float:
    return seconds * variance / (error**2 - bias**2) if bias < error else math.inf


def race(name: str, depth: int, is_adam: bool, sizes: dict[float, int]) -> list[str]:
    """`sizes` has Causal's samples for each error.

    Variances and biases fall as 1 / width, so each is measured where it is clear, and then scaled.
    Causal's bias is that of a real network of its width, plus its blocks'. Dense matrices on the
    same draws show the latter. Its time includes the narrower run for its error bar.
    """
    setting = problem(name, depth, is_adam)
    own = np.asarray(limit(setting, dmft.Causal(replicas=12), 0)[0].replicas.outputs[:, 1:])
    dense = limit(setting, dmft.Causal(replicas=3, blocks=1), 0)[0].replicas.outputs[:, 1:]
    blocks = 2048 * squared_bias(own[:3] - np.asarray(dense), 0 * own) ** 0.5
    narrow = ensemble(setting, 128, 96)[0]
    variance = 128 * np.var(narrow, axis=0, ddof=1).mean()
    bias, own_variance = (
        128 * squared_bias(narrow, own) ** 0.5,
        2048 * own.var(axis=0, ddof=1).mean(),
    )
    costs = {
        width: ensemble(setting, width, 2048 // width * 2)[1] for width in (256, 512, 1024, 2048)
    }
    costs |= {2048 * k: costs[2048] * k**2 for k in (2, 4, 8)}  # too slow to time
    row = [name, f"{bias / 2048:.4f}", f"{blocks / 2048:.4f}", f"{own_variance / variance:.2f}"]
    for error, samples in sizes.items():
        times = {w: seconds_to(error, variance / w, bias / w, cost) for w, cost in costs.items()}
        solver, best = dmft.Causal(samples=samples, replicas=4), min(times, key=times.__getitem__)
        seconds = [limit(setting, solver, key)[1] for key in range(2)][-1]
        ours = seconds_to(error, own_variance / samples, (bias + blocks) / samples, seconds)
        row += [f"{best:,}", f"{ours:.0f}", f"{times[best] / ours:.1f}"]
    return row


def table(title: str, depth: int, is_adam: bool, sizes: dict[float, int]) -> None:
    columns = ["data", "bias of width 2,048", "of its blocks", "variance ratio"]
    columns += [f"{error}: {what}" for error in sizes for what in ("width", "s", "sooner by")]
    rows = [race(name, depth, is_adam, sizes) for name in ("digits", "mnist", "cifar10")]
    show(title, columns, rows)


def descent() -> None:
    table("2 layers, descent", 2, False, {0.02: 4096, 0.005: 16384})


def adam() -> None:
    table("2 layers, Adam", 2, True, {0.02: 4096})


def deeper() -> None:
    table("4 layers, descent", 4, False, {0.02: 4096})


def convolutions() -> None:
    """Whether fast filters pay: a channel's cost in each form, beside the bias of a dense one."""
    tasks = [dmft.Task(t.x[:64].reshape(-1, 16, 16, 3), t.y[:64]) for t in tasks_of("cifar10")[:1]]
    network = dmft.CNN(depth=2, batch_norm=False, weight_scale=2**0.5)
    training = dmft.GradientDescent(
        learning_rate=1, steps=20, batch_size=16, seed=0, loss="cross_entropy"
    )
    rows = []
    for samples, blocks in ((128, 1), (256, 1), (512, 1), (1024, 1), (512, 8), (1024, 16)):
        solver = dmft.FiniteWidth(width=samples, replicas=1)
        solver = dmft.Causal(samples=samples, replicas=1, blocks=blocks) if blocks > 1 else solver
        seconds = [limit((network, tasks, training), solver, key)[1] for key in range(2)][-1]
        rows.append([f"{samples:,}", f"{blocks}", f"{1e3 * seconds / samples:.2f}"])
    show("A CNN on CIFAR-10", ["channels", "blocks", "ms for each channel"], rows)
    found = limit((network, tasks, training), dmft.Causal(samples=64, replicas=48), 0)[0]
    square = np.mean(found.width_bias[1:] ** 2) - np.mean(found.width_bias_stderr[1:] ** 2)
    print(f"64 dense channels have a bias of {max(0, square) ** 0.5:.4f}.")


if __name__ == "__main__":
    run_parts(__doc__, descent, adam, deeper, convolutions)

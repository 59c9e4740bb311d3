"""A transformer and a GRU from PyTorch: how real networks approach the limit, and a race."""

import json
import pathlib
import runpy
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import dmft

from ._harness import run_parts, show
from .real_sizes import limit, seconds_to, squared_bias

REFERENCE = pathlib.Path(__file__).parents[1] / "tests" / "reference"
ERROR = 0.02


def transformer_laws(m: int) -> dict[str, tuple[tuple[int, ...], str, float]]:
    """Each array's shape, its law, and that law's bound or value at the module's own width."""
    n = 16 * m
    found = dict(tokens=((5, n), "normal", 1.0), places=((4, n), "normal", 1.0))
    found |= dict(qkv=((n, 3 * n), "hidden", (6 / 64) ** 0.5), qkv_b=((3 * n,), "constant", 0.0))
    found |= dict(out=((n, n), "hidden", 0.25), out_b=((n,), "constant", 0.0))
    found |= dict(up=((n, 2 * n), "hidden", 0.25), up_b=((2 * n,), "uniform", 0.25))
    found |= dict(down=((2 * n, n), "hidden", 32**-0.5), down_b=((n,), "uniform", 32**-0.5))
    found |= dict(gains=((3, n), "constant", 1.0), shifts=((3, n), "constant", 0.0))
    return found | dict(head=((n, 3), "uniform", 0.25))


def transformer_features(w: dict, x: jax.Array) -> jax.Array:
    def norm(h: jax.Array, number: int) -> jax.Array:
        return jax.nn.standardize(h, epsilon=1e-5) * w["gains"][number] + w["shifts"][number]

    h = w["tokens"][x] + w["places"]
    parts = jnp.split(norm(h, 0) @ w["qkv"] + w["qkv_b"], 3, axis=-1)
    mixed = jax.nn.dot_product_attention(*(part.reshape(*x.shape, -1, 8) for part in parts))
    h += mixed.reshape(h.shape) @ w["out"] + w["out_b"]
    h += jax.nn.gelu(norm(h, 1) @ w["up"] + w["up_b"], False) @ w["down"] + w["down_b"]
    return norm(h, 2)[:, -1]


def gru_laws(m: int) -> dict[str, tuple[tuple[int, ...], str, float]]:
    n = 16 * m
    shapes = dict(fed=(3, 3 * n), biases=(2, 3 * n), head=(n, 3))
    found = {name: (shape, "uniform", 0.25) for name, shape in shapes.items()}
    return found | dict(back=((n, 3 * n), "hidden", 0.25))


def gru_features(w: dict, x: jax.Array) -> jax.Array:
    state = jnp.zeros((len(x), len(w["back"])))
    for now in x.swapaxes(0, 1):
        fed = jnp.split(now @ w["fed"] + w["biases"][0], 3, axis=1)
        back = jnp.split(state @ w["back"] + w["biases"][1], 3, axis=1)
        reset, keep = (jax.nn.sigmoid(fed[n] + back[n]) for n in (0, 1))
        state = keep * state + (1 - keep) * jnp.tanh(fed[2] + reset * back[2])
    return state


def bare(case: dict, optimizer: optax.GradientTransformation, m: int) -> Callable:
    """Return the outputs after each task of a network m times as wide, in plain JAX."""
    is_gru = case["module"] == "Recurrent"
    laws, features = (
        (gru_laws, gru_features) if is_gru else (transformer_laws, transformer_features)
    )
    laws = laws(m) | dict(bias=((3,), "uniform", 0.25 / m**0.5))
    x, y = (jnp.array([task[part] for task in case["tasks"]]) for part in ("x", "labels"))

    def outputs(w: dict, x: jax.Array) -> jax.Array:
        return features(w, x) @ w["head"] / m + w["bias"]

    def drawn(key: jax.Array, shape: tuple, law: str, size: float) -> jax.Array:
        if law in ("normal", "constant"):
            return size * (jax.random.normal(key, shape) if law == "normal" else jnp.ones(shape))
        reach = size / m**0.5 if law == "hidden" else size
        return jax.random.uniform(key, shape, minval=-reach, maxval=reach)

    def phase(carry: tuple, task: tuple) -> tuple:
        def loss(w: dict) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(
                outputs(w, task[0]), task[1]
            ).mean()

        def step(carry: tuple, _: None) -> tuple:
            slopes = {n: g * (1 if n == "bias" else m) for n, g in jax.grad(loss)(carry[0]).items()}
            steps, state = optimizer.update(slopes, carry[1])
            steps = {n: u / (m if laws[n][1] == "hidden" else 1) for n, u in steps.items()}
            return (optax.apply_updates(carry[0], steps), state), None

        carry = jax.lax.scan(step, carry, length=case["training"]["steps"])[0]
        return carry, outputs(carry[0], x.reshape(-1, *x.shape[2:]))

    def trained(key: jax.Array) -> jax.Array:
        keys = jax.random.split(key, len(laws))
        w = {name: drawn(own, *law) for own, (name, law) in zip(keys, laws.items(), strict=True)}
        return jax.lax.scan(phase, (w, optimizer.init(w)), (x, y))[1]

    return jax.jit(trained)


def race(name: str, factors: tuple[int, ...]) -> None:
    case = json.loads((REFERENCE / f"module_{name}.json").read_text())
    module = runpy.run_path(str(REFERENCE / "modules.py"))[case["module"]]()
    start = time.perf_counter()
    network = dmft.from_torch(module, torch.tensor(case["tasks"][0]["x"]))
    print(f"Importing took {time.perf_counter() - start:.1f} s.")
    settings = dict(case["optimizer"])
    optimizer = getattr(optax, settings.pop("name"))(**settings)
    training = dmft.GradientDescent(optimizer=optimizer, **case["training"])
    setting = network, [dmft.Task(**task) for task in case["tasks"]], training
    first, *warm = (limit(setting, dmft.Causal(), key) for key in range(7))
    print(f"The first solve took {16 * first[1]:.0f} s.")
    own = np.concatenate([one.replicas.outputs[:, 1:] for one, _ in warm])
    biases = np.concatenate([one.replicas.width_bias[:, 1:] for one, _ in warm])
    ours = own.var(axis=0, ddof=1).mean(), squared_bias(biases, 0 * own) ** 0.5
    seconds = seconds_to(ERROR, *ours, np.median([seconds for _, seconds in warm]))
    rows = [["Causal", f"{ours[0] ** 0.5:.3f}", f"{ours[1]:.4f}", "", f"{seconds:.3g}"]]
    scaled = None
    for m in factors:
        trained, count = bare(case, optimizer, m), max(48, 1024 // m)
        keys = [*jax.random.split(jax.random.key(m), count)]
        trained(keys[0]).block_until_ready()
        start = time.perf_counter()
        with ThreadPoolExecutor(2) as pool:
            found = np.stack([*pool.map(lambda key, f=trained: np.asarray(f(key)), keys)])
        each, variance = (time.perf_counter() - start) / count, found.var(axis=0, ddof=1).mean()
        bias = squared_bias(found, own) ** 0.5
        if scaled is None or (m <= 4 and bias > ERROR):  # wider ones' is lost in their scatter
            scaled = m * bias
        noise = (variance / count + ours[0] / len(own)) ** 0.5
        time_to = seconds_to(ERROR, variance, scaled / m, each)
        cells = f"{variance**0.5:.3f}", f"{bias:.4f}", f"{noise:.4f}", f"{time_to:.3g}"
        rows.append([f"{m} × the width", *cells])
    show(name, ["", "scatter", "bias", "its noise", f"s to {ERROR}"], rows)


def transformer() -> None:
    race("transformer", (1, 4, 16, 24, 32))


def gru() -> None:
    race("gru", (1, 2, 4, 16))


if __name__ == "__main__":
    run_parts(__doc__, transformer, gru)

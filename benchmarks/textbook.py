"""The baseline: one ReLU layer as the papers solve it, under `jax.jit`.

Samples are plain, all examples are stepped, and both kernels are formed at every step to move the
outputs.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray


@functools.partial(jax.jit, static_argnames=("steps", "samples"))
def textbook(
    x: Float[Array, "task example input"],
    y: Float[Array, "task example"],
    richness: float,
    rate: float,
    key: PRNGKeyArray,
    *,
    steps: int,
    samples: int,
) -> Float[Array, "task all_examples"]:
    """The outputs after each task."""
    tasks, examples, inputs = x.shape
    x, y = x.reshape(-1, inputs) / inputs**0.5, y.ravel()
    gram = x @ x.T
    weights = jax.random.normal(key, (samples, inputs + 1))

    def train(state: tuple[Array, ...], mask: Array) -> tuple[tuple[Array, ...], Array]:
        def step(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            h, z, f = state
            features, g, signal = jax.nn.relu(h), (h > 0) * z[:, None], mask * (y - f)
            ntk = (features.T @ features + gram * (g.T @ g)) / samples
            return (
                h + rate * richness * (g * signal) @ gram,
                z + rate * richness * features @ signal,
                f + rate * ntk @ signal,
            )

        state = jax.lax.fori_loop(0, steps, step, state)
        return state, state[2]

    start = weights[:, 1:] @ x.T, weights[:, 0], jnp.zeros_like(y)
    return jax.lax.scan(train, start, jnp.repeat(jnp.eye(tasks), examples, axis=1) / examples)[1]

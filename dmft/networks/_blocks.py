"""The usual layers, as functions for a `forward` to call. `name` is part of their arrays' names."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._arrays import concrete_or_none, contract, unknown_name
from ._activations import Elementwise
from ._convolutions import VARIANCE_FLOOR
from ._operations import Operations, Vector, Weights

Tokens = Float[Array, "example *position"]
CELLS = dict(plain=1, gru=3, lstm=4)  # and their gates


def embedding(ops: Operations, name: str, tokens: Tokens, vocabulary: int) -> Vector:
    """Return a learned vector for each token, a whole number under `vocabulary`."""
    return ops.input(embedding_weights(name, vocabulary), one_hot(tokens, vocabulary))


def embedding_weights(name: str, vocabulary: int) -> Weights:
    """Return an embedding's `Weights`. Give them to `ops.project` to tie the outputs to it."""
    return Weights(name, scale=vocabulary**0.5)


def one_hot(tokens: Array, vocabulary: int) -> Float[Array, "... token"]:
    """A token that is out of range gives NaN, so that the solve reports it."""
    rows = tokens[..., None] == jnp.arange(vocabulary, dtype=tokens.dtype)
    return jnp.where(rows.any(axis=-1, keepdims=True), rows.astype(float), jnp.nan)


def check_tokens(x: Array, vocabulary: int | None) -> None:
    if (seen := concrete_or_none(x)) is None:
        return
    wrong = seen % 1 != 0
    if vocabulary is not None:
        wrong |= (seen < 0) | (seen >= vocabulary)
    if wrong.any():
        bounds = "" if vocabulary is None else f" from 0 to {vocabulary - 1}"
        raise ValueError(f"The network takes whole numbers{bounds}, and `x` has {seen[wrong][0]:g}")


def positions(ops: Operations, name: str, examples: int, length: int) -> Vector:
    """Return a learned vector for each position of so many sequences."""
    return embedding(ops, name, jnp.broadcast_to(jnp.arange(length), (examples, length)), length)


def normalized(
    ops: Operations, name: str, x: Vector, mean: Callable[[Vector], Vector], *, centre: bool = True
) -> Vector:
    """Return x at unit variance under this `mean`, with a learned gain and, if centred, a shift."""
    centred = ops.linear(jnp.subtract, x, mean(x)) if centre else x
    variance = mean(ops.pointwise(jnp.square, centred))
    gain = ops.vector(Weights(f"gain_{name}", init=1.0, law="constant"), x)
    scaled = ops.pointwise(_scaled, centred, variance, gain)
    if not centre:
        return scaled
    shift = ops.vector(Weights(f"shift_{name}", init=0.0, law="constant"), x)
    return ops.linear(jnp.add, scaled, shift)


def _scaled(x: Array, variance: Array, gain: Array) -> Array:
    return x * (gain * jax.lax.rsqrt(variance + VARIANCE_FLOOR))


def layer_norm(ops: Operations, name: str, x: Vector) -> Vector:
    """Normalise over the neurons."""
    return normalized(ops, name, x, ops.mean)


def rms_norm(ops: Operations, name: str, x: Vector) -> Vector:
    """Divide by the RMS over the neurons."""
    return normalized(ops, name, x, ops.mean, centre=False)


def batch_norm(ops: Operations, name: str, x: Vector) -> Vector:
    """Normalise each neuron over the examples and positions, as `Operations.batch_mean` has it."""
    return normalized(ops, name, x, ops.batch_mean)


def group_norm(ops: Operations, name: str, x: Vector, group_size: int) -> Vector:
    """Normalise over the positions and over groups of neurons. A wider network has more groups."""

    def over_groups(x: Array) -> Array:
        groups = _grouped(x, group_size)
        means = groups.mean(axis=(*range(1, x.ndim - 1), -1), keepdims=True)
        return jnp.broadcast_to(means, groups.shape).reshape(x.shape)

    return normalized(ops, name, x, lambda x: ops.linear(over_groups, x))


def _grouped(x: Array, size: int) -> Array:
    if x.shape[-1] % size:
        raise ValueError(f"Neurons act in groups of {size}: give the network that `width_multiple`")
    return x.reshape(*x.shape[:-1], -1, size)


def gated(
    ops: Operations, name: str, x: Vector, activation: str | Elementwise = "silu", size: int = 1
) -> Vector:
    """Return φ(x W) × x V, of `size` times the width."""
    gate = ops.activate(activation, ops.hidden(f"{name}_gate", x, size=size))
    return ops.pointwise(jnp.multiply, gate, ops.hidden(f"{name}_value", x, size=size))


def attention(
    ops: Operations,
    name: str,
    x: Vector,
    head_size: int,
    mask: Bool[Array, "*example query key"] | None = None,
) -> Vector:
    """Return multi-head self-attention over the keys that `mask` allows, after its last matrix.

    A wider network has more heads of the same size.
    """

    def attended(*given: Array) -> Array:
        queries, keys, values = (_grouped(part, head_size) for part in given)
        scores = contract("iqhd,ikhd->hiqk", queries, keys) * head_size**-0.5
        chances = jax.nn.softmax(scores, where=mask)
        return contract("hiqk,ikhd->iqhd", chances, values).reshape(given[0].shape)

    parts = [ops.hidden(f"{name}_{part}", x) for part in ("queries", "keys", "values")]
    return ops.hidden(f"{name}_out", ops.pointwise(attended, *parts))


def recurrent(
    ops: Operations, name: str, inputs: Vector, length: int, cell: str = "gru"
) -> list[Vector]:
    """Return the state after each of so many positions, starting from 0.

    Args:
        ops, name: as for the other layers.
        inputs: what each position feeds the gates. Its `size` is their number: 1 for a "plain"
            cell with tanh, 3 for a "gru" and 4 for an "lstm".
        length: the number of positions.
        cell: one of those three.
    """
    if cell not in CELLS:
        raise unknown_name("`cell`", cell, CELLS)
    gates = CELLS[cell]

    def apart(x: Array) -> Array:
        return jnp.moveaxis(_grouped(x, gates), -1, 0)

    def gru(fed: Array, back: Array, state: Array) -> Array:
        reset, keep = jax.nn.sigmoid(apart(fed + back)[:2])
        return (1 - keep) * jnp.tanh(apart(fed)[2] + reset * apart(back)[2]) + keep * state

    def stored(total: Array, memory: Array) -> Array:
        take, keep, new, _ = apart(total)
        return jax.nn.sigmoid(keep) * memory + jax.nn.sigmoid(take) * jnp.tanh(new)

    def shown(total: Array, memory: Array) -> Array:
        return jax.nn.sigmoid(apart(total)[3]) * jnp.tanh(memory)

    state = memory = ops.linear(lambda x: 0 * apart(x[:, 0])[0], inputs)
    states = []
    for position in range(length):
        fed = ops.linear(lambda x, position=position: x[:, position], inputs)
        back = ops.hidden(name, state, size=gates)
        total = ops.linear(jnp.add, fed, back)
        if cell == "lstm":
            memory = ops.pointwise(stored, total, memory)
            state = ops.pointwise(shown, total, memory)
        elif cell == "gru":
            state = ops.pointwise(gru, fed, back, state)
        else:
            state = ops.pointwise(jnp.tanh, total)
        states.append(state)
    return states

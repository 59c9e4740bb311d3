"""The ready-made networks for sequences."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._arrays import as_int, flag, scalar, unknown_name
from . import _blocks
from ._activations import Activation, Elementwise, as_activation
from ._network import Network
from ._operations import Operations, Vector, Weights


class _SequenceNetwork(Network):
    """Its examples are tokens, or else arrays whose first axis is the position."""

    depth: int = eqx.field(static=True)
    vocabulary: int | None = eqx.field(static=True)
    every_position: bool = eqx.field(static=True)

    def __init__(
        self, depth: int, vocabulary: int | None, every_position: bool, richness: ArrayLike
    ):
        self.depth, self.richness = as_int(depth, "depth"), scalar(richness, "richness")
        self.vocabulary = None if vocabulary is None else as_int(vocabulary, "vocabulary")
        self.every_position = flag(every_position, "every_position")

    def _example_shape(self, given: tuple[int, ...], channels_first: bool) -> tuple[int, ...]:
        if not given or (self.vocabulary and len(given) > 1):
            raise ValueError(f"A sequence must be [position] or [position, input], not {given}")
        return given if self.vocabulary else (given[0], math.prod(given[1:]))

    @property
    def _takes_tokens(self) -> bool:
        return self.vocabulary is not None

    def _check_examples(self, x: Float[Array, "example ..."]) -> None:
        if self.vocabulary is not None:
            _blocks.check_tokens(x, self.vocabulary)

    @property
    def _embedding(self) -> Weights:
        return _blocks.embedding_weights("embedding", self.vocabulary or 1)

    def _embedded(self, ops: Operations, x: Array, size: int = 1) -> Vector:
        x = x if self.vocabulary is None else _blocks.one_hot(x, self.vocabulary)
        return ops.input(self._embedding, x, size=size)

    def _outputs(self, ops: Operations, features: Vector, weights: Weights | str) -> Any:
        if not self.every_position:
            features = ops.linear(lambda x: x[:, -1], features)
        return ops.project(weights, ops.activate("linear", features))


class Transformer(_SequenceNetwork):
    """Learned positions, `depth` blocks that normalise first, and a last layer norm.

    Its width is that of the residual stream, and a wider one has more heads. Its outputs and
    learning rates scale as an `MLP`'s do.

    Args:
        depth: the number of blocks, each with attention and a feed-forward layer.
        vocabulary: the number of tokens. Without it, each position is a vector of inputs.
        head_size: the neurons of one attention head.
        expansion: the feed-forward layer's size, over the width.
        activation: the feed-forward layer's, as for `MLP`.
        causal: whether a position sees only those up to itself.
        every_position: give outputs at every position, and not only at the last.
        tied: read out through the embedding, with an output for each token.
        dropout: its rate, on each block's two branches.
        richness: γ.
    """

    head_size: int = eqx.field(static=True)
    expansion: int = eqx.field(static=True)
    activation: Activation
    causal: bool = eqx.field(static=True)
    tied: bool = eqx.field(static=True)
    dropout: float = eqx.field(static=True)

    def __init__(
        self,
        *,
        depth: int = 1,
        vocabulary: int | None = None,
        head_size: int = 8,
        expansion: int = 2,
        activation: str | Elementwise = "gelu",
        causal: bool = False,
        every_position: bool = False,
        tied: bool = False,
        dropout: float = 0.0,
        richness: ArrayLike = 1.0,
    ):
        _SequenceNetwork.__init__(self, depth, vocabulary, every_position, richness)
        self.head_size = as_int(head_size, "head_size")
        self.expansion, self.activation = as_int(expansion, "expansion"), as_activation(activation)
        self.causal, self.tied = flag(causal, "causal"), flag(tied, "tied")
        if self.tied and vocabulary is None:
            raise ValueError("`tied` needs a `vocabulary`, whose embedding it reads out through")
        self.dropout = float(scalar(dropout, "dropout"))
        if self.dropout >= 1:
            raise ValueError(f"`dropout` must be below 1, not {dropout}")

    @property
    def width_multiple(self) -> int:
        return self.head_size

    @property
    def _is_kinked(self) -> bool:
        return self.activation.kinked

    def forward(self, ops: Operations, x: Float[Array, "example position ..."]) -> Any:
        def added(stream: Vector, branch: Vector) -> Vector:
            kept = ops.dropout(branch, self.dropout) if self.dropout else branch
            return ops.linear(jnp.add, stream, kept)

        mask = jnp.asarray(np.tri(x.shape[1], dtype=bool)) if self.causal else None
        stream = self._embedded(ops, x)
        stream = ops.linear(jnp.add, stream, _blocks.positions(ops, "positions", *x.shape[:2]))
        for number in range(1, self.depth + 1):
            seen = _blocks.layer_norm(ops, f"attention_{number}", stream)
            mixed = _blocks.attention(ops, f"attention_{number}", seen, self.head_size, mask)
            stream = added(stream, mixed)
            seen = _blocks.layer_norm(ops, f"up_{number}", stream)
            h = ops.hidden(f"up_{number}", seen, size=self.expansion)
            stream = added(stream, ops.hidden(f"down_{number}", ops.activate(self.activation, h)))
        features = _blocks.layer_norm(ops, "readout", stream)
        return self._outputs(ops, features, self._embedding if self.tied else "readout")


class RNN(_SequenceNetwork):
    """A recurrent network without biases. Its outputs and learning rates scale as an `MLP`'s do.

    Args:
        cell: "gru", "lstm", or "plain" for a tanh.
        depth: the number of recurrent layers.
        vocabulary, every_position, richness: as for `Transformer`.
    """

    cell: str = eqx.field(static=True)

    def __init__(
        self,
        *,
        cell: str = "gru",
        depth: int = 1,
        vocabulary: int | None = None,
        every_position: bool = False,
        richness: ArrayLike = 1.0,
    ):
        _SequenceNetwork.__init__(self, depth, vocabulary, every_position, richness)
        if not isinstance(cell, str) or cell not in _blocks.CELLS:
            raise unknown_name("`cell`", cell, _blocks.CELLS)
        self.cell = cell

    @property
    def _is_kinked(self) -> bool:
        return False

    def forward(self, ops: Operations, x: Float[Array, "example position ..."]) -> Any:
        gates = _blocks.CELLS[self.cell]
        fed = self._embedded(ops, x, gates)
        for number in range(1, self.depth + 1):
            states = _blocks.recurrent(ops, f"recurrent_{number}", fed, x.shape[1], self.cell)
            features = ops.linear(lambda *states: jnp.stack(states, axis=1), *states)
            if number < self.depth:
                fed = ops.hidden(
                    f"weight_{number + 1}", ops.activate("linear", features), size=gates
                )
        return self._outputs(ops, features, "readout")

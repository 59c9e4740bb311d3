"""The operations that a `dmft.Network` is written in, and the layers that are made of them."""

from .networks._blocks import (
    attention,
    batch_norm,
    embedding,
    embedding_weights,
    gated,
    group_norm,
    layer_norm,
    positions,
    recurrent,
    rms_norm,
)
from .networks._convolutions import Convolution
from .networks._layers import Dense, Layer, Residual
from .networks._operations import Operations, Weights

__all__ = [
    "Convolution",
    "Dense",
    "Layer",
    "Operations",
    "Residual",
    "Weights",
    "attention",
    "batch_norm",
    "embedding",
    "embedding_weights",
    "gated",
    "group_norm",
    "layer_norm",
    "positions",
    "recurrent",
    "rms_norm",
]

"""The operations that a `dmft.Network` is written in, and the kinds of hidden layer of an `MLP`."""

from .networks._convolutions import Convolution
from .networks._layers import Dense, Layer, Residual
from .networks._operations import Operations, Weights

__all__ = ["Convolution", "Dense", "Layer", "Operations", "Residual", "Weights"]

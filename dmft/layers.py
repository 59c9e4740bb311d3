"""The kinds of hidden layer of an `MLP`. Subclass `Layer` for a new one."""

from .problem._layers import Dense, Layer, Residual

__all__ = ["Dense", "Layer", "Residual"]

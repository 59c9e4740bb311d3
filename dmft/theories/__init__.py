"""Closed forms and low-dimensional theories, one module each."""

from . import similarity, small_richness

__all__ = ["similarity", "small_richness"]

"""Closed forms and low-dimensional theories, one module each."""

from . import committee, constant_solution, similarity, small_richness, unlearning

__all__ = ["committee", "constant_solution", "similarity", "small_richness", "unlearning"]

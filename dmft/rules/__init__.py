"""Update rules turn a gradient into a step. `Optimizer` joins one rule with its methods."""

from ._base import UpdateRule

__all__ = ["UpdateRule"]

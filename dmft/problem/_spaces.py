"""The ways in which the limit can hold its learned weights."""

import enum


class Space(enum.IntEnum):
    """A parameter space, from the cheapest to the most general.

    A rule or a method declares the cheapest one in which it is right. A solve then uses the
    cheapest that serves them all.

    Attributes:
        COEFFICIENTS: the first layer may hold a coefficient for each example in place of its
            weights, and the matrices between hidden layers may have low rank. This serves whatever
            is linear in the gradient and the parameters and treats all entries alike, such as
            momentum.
        LOW_RANK: the first layer, the biases and the readout hold single weights. Only the
            matrices between hidden layers must still be treated linearly.
        EXPLICIT: every weight is held by itself, so anything goes. At depth the limit then has a
            bias of order 1 / samples, which `Solution.width_bias` estimates.
    """

    COEFFICIENTS = 0
    LOW_RANK = 1
    EXPLICIT = 2

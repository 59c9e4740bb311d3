"""Richardson extrapolation to an infinite size, such as the width or the depth."""

import math
from collections.abc import Sequence

from jaxtyping import Array, Float


def extrapolated(
    sizes: Sequence[int], values: Sequence[Float[Array, "*shape"]]
) -> Float[Array, "*shape"]:
    """Return the value at 1 / size = 0 of the polynomial in 1 / size through these points.

    It is written in differences, so that values which agree come back unchanged.
    """
    total = values[0]
    for size, value in zip(sizes[1:], values[1:], strict=True):
        weight = math.prod(size / (size - other) for other in sizes if other != size)
        total += weight * (value - values[0])
    return total

"""The geometry of a convolutional layer: what each position sees, and how positions are pooled."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arrays import contract, on_cpu, product_precision

Images = Float[Array, "example row column channel"]

POOLINGS = ("max", "average", "none")
VARIANCE_FLOOR = 1e-5  # under the square root of batch norm and layer norm


def image_shape(example_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return [row, column, channel], where a grey image has one channel."""
    return (*example_shape, 1)[:3]


class Convolution(NamedTuple):
    """A square filter over an image padded with zeros, and the pooling after its activation."""

    size: int
    stride: int
    pooling: str = "none"

    def extents(self, rows: int, columns: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return the rows and columns that it makes of these, before pooling and after."""
        rows, columns = -(-rows // self.stride), -(-columns // self.stride)
        window = 1 if self.pooling == "none" else 2
        return (rows, columns), (-(-rows // window), -(-columns // window))

    def offsets(self, length: int) -> list[slice]:
        """Return what each of the filter's entries sees of a padded axis, once of this length."""
        return [slice(start, start + length, self.stride) for start in range(self.size)]

    def patches(self, x: Images) -> Float[Array, "example row column fan_in"]:
        """Return what each output position sees, so that a convolution is a matrix product."""
        _, rows, columns, _ = x.shape
        x = jnp.pad(x, [(0, 0), *[(self.size // 2,) * 2] * 2, (0, 0)])
        x = jnp.concatenate([x[:, :, seen] for seen in self.offsets(columns)], -1)
        return jnp.concatenate([x[:, seen] for seen in self.offsets(rows)], -1)

    def convolve(self, x: Images, matrix: Float[Array, "fan_in channel"]) -> Images:
        """Return the product of the patches with `matrix`."""
        if on_cpu():  # where, inside a loop, that is ten times as fast as XLA's own convolution
            return contract("ircj,jn->ircn", self.patches(x), matrix)
        filters = matrix.reshape(self.size, self.size, x.shape[-1], -1)
        return jax.lax.conv_general_dilated(
            x,
            filters,
            (self.stride,) * 2,
            [(self.size // 2, (self.size - 1) // 2)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision=product_precision(),
        )

    def pool(self, x: Images) -> Images:
        """Pool 2 × 2 windows. One that overhangs the edge uses only what is inside."""
        if self.pooling == "none":
            return x
        x = jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0)], "edge")
        examples, rows, columns, channels = x.shape
        windows = x.reshape(examples, rows // 2, 2, columns // 2, 2, channels)
        if self.pooling == "average":
            return windows.mean(axis=(2, 4))
        by_column = _larger(windows[:, :, 0], windows[:, :, 1])
        return _larger(by_column[:, :, :, 0], by_column[:, :, :, 1])


def _larger(a: Array, b: Array) -> Array:
    """The derivative of `jnp.max` goes to the entries that equal its result. Where XLA computes
    them twice, rounding differently, none does."""
    return jnp.where(a > b, a, jnp.where(a < b, b, (a + b) / 2))

"""Unit coordinates, in which optimisers and methods see any solver's parameters."""

import abc

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ._arrays import Scalar, contract
from ._networks import Network

# By name: weight_1, bias_1, weight_2, …, readout and output_bias. Matrices are [fan in, fan out].
Arrays = dict[str, Float[Array, "..."]]


def is_hidden(name: str) -> bool:
    """Whether this array is a matrix between two hidden layers."""
    return name.startswith("weight_") and name != "weight_1"


class UnitCoordinates(eqx.Module):
    """The linear map from a model's parameters, gradients or updates to û, and its inverse."""

    network: Network
    width: int = eqx.field(static=True)

    @abc.abstractmethod
    def _named(self, own: PyTree) -> Arrays:
        """Return (θ − θ₀) / γ by name, but c itself for the output bias."""

    @abc.abstractmethod
    def _unnamed(self, arrays: Arrays) -> PyTree: ...

    def factor(self, name: str) -> float:
        if name == "output_bias":
            return 1.0
        base = self.network._base_width
        return self.width**0.5 / base if is_hidden(name) else base**-0.5

    def to_unit(self, own: PyTree) -> Arrays:
        return {name: self.factor(name) * array for name, array in self._named(own).items()}

    def from_unit(self, unit: Arrays) -> PyTree:
        return self._unnamed(
            {name: array * (1 / self.factor(name)) for name, array in unit.items()}
        )

    def measure(self, name: str) -> float:
        """Return the weight of this array's entries in a sum over all parameters."""
        power = 0 if name == "output_bias" else 1 + is_hidden(name)
        return (self.network._base_width / self.width) ** power

    def inner(self, a: Arrays, b: Arrays) -> Scalar:
        """Return the inner product of two gradients: the one that the NTK is made of."""
        terms = [self.measure(n) * contract("i,i->", a[n].ravel(), b[n].ravel()) for n in a]
        return jnp.stack(terms).sum()


def layer_arrays(matrices: tuple[Array, ...], biases: tuple[Array | None, ...]) -> Arrays:
    """Name the hidden layers' arrays."""
    found = {f"weight_{number}": matrix for number, matrix in enumerate(matrices, 1)}
    return found | {f"bias_{n}": bias for n, bias in enumerate(biases, 1) if bias is not None}


def numbered(arrays: Arrays, kind: str) -> tuple[Array, ...]:
    """Return the hidden layers' "weight" or "bias" arrays, from the first layer up."""
    return tuple(arrays[name] for n in range(len(arrays)) if (name := f"{kind}_{n}") in arrays)

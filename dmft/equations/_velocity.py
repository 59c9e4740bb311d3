"""An MLP's neurons and parameters by their roles, as a new `velocity` reads and returns them."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arrays import Arrays, Outputs, Scalar, divide
from ..estimators._dense import Bias
from ..estimators._estimator import Field
from ..interpreters._passes import Activations, ForwardPass
from ..networks._network import Network


class Parameters(eqx.Module):
    """What a population has learned, (θ − θ₀) / γ, or the rate at which it learns.

    The last row of `input` is the first layer's bias. `output_bias` is what the outputs gain.
    """

    input: Float[Array, "input+1 sample"]
    hidden: tuple[Float[Array, "sample sample"], ...]
    biases: tuple[Float[Array, " sample"], ...]
    readout: Float[Array, "output sample"]
    output_bias: Float[Array, " output"]


class Neurons(eqx.Module):
    """A population at one moment, on one batch, after the forward pass."""

    _pass: ForwardPass

    @property
    def network(self) -> Network:
        return self._pass.batch.network

    @property
    def layers(self) -> tuple[Activations, ...]:
        return self._pass.layers

    @property
    def parameters(self) -> Parameters:
        return self._by_role(self._pass.parameters)

    @property
    def readout(self) -> Float[Array, "output sample"]:
        """The readout's present weights."""
        initial = self._pass.batch.estimators["readout"].entries()
        return (initial + self.network.richness * self._pass.parameters["readout"]).T

    def outputs(self) -> Outputs:
        return self._pass.outputs

    @property
    def _factors(self) -> tuple[float, Scalar]:
        """From unit coordinates to a hidden matrix's entries, and to the outputs' constant."""
        estimators = self._pass.batch.estimators
        return estimators["readout"].measure ** 0.5, estimators["output_bias"].scale

    def _by_role(self, arrays: Arrays) -> Parameters:
        (entry, constant), later = self._factors, self._pass.batch.layout.hidden
        return Parameters(
            jnp.concatenate([arrays["weight_1"], arrays["bias_1"][None]]),
            tuple(entry * arrays[site.name] for site in later),
            tuple(arrays[site.names[1]] for site in later),
            arrays["readout"].T,
            constant * arrays["output_bias"],
        )

    def _by_name(self, roles: Parameters) -> Arrays:
        (entry, constant), later = self._factors, self._pass.batch.layout.hidden
        found = dict(weight_1=roles.input[:-1], bias_1=roles.input[-1], readout=roles.readout.T)
        for site, matrix, bias in zip(later, roles.hidden, roles.biases, strict=True):
            found |= zip(site.names, (matrix / entry, bias), strict=True)
        return found | dict(output_bias=divide(roles.output_bias, constant))


class FreeBias(Bias):
    """An output bias that a new `velocity` can move even where its scale keeps descent from it."""

    def learned(self, learned: Array, x: Field) -> Field:
        return jnp.where(self.scale == 0, 1, self.scale) * learned

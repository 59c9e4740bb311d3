"""A convolutional network's limit, in which a sample is a channel."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from .._sampling import SOBOL_DIMENSIONS, normal, quasi_normal
from .._sharding import over_samples
from ..finite._architecture import Weights
from ..finite._convolutional import Convolutional


class SampledChannels(Convolutional):
    """A wide network whose channels get Sobol points for their first filter, bias and readout."""

    is_limit: ClassVar[bool] = True

    def initialize(self, width: int, key: PRNGKeyArray) -> Weights:
        weights_key, sobol_key, plain_key = jax.random.split(key, 3)
        network, weights = self.network, super().initialize(width, weights_key)
        fan, hidden = len(weights.matrices[0]), weights.matrices[1:]
        count = fan + 1 + len(weights.readout)
        points = quasi_normal(sobol_key, min(count, SOBOL_DIMENSIONS), width)
        noise = over_samples(
            jnp.concatenate([points, normal(plain_key, count - len(points), width)])
        )
        return dataclasses.replace(
            weights,
            matrices=(network.weight_init * noise[:fan], *hidden),
            biases=weights.biases.at[0].set(network.bias_init * noise[fan]),
            readout=network.readout_init * noise[fan + 1 :],
        )

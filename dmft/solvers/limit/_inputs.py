"""The parts of a population that have no matrix between hidden layers: its first layer on every
example, its biases and its readout."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ...equations._couplings import Field, InputCoupling
from ...equations._dynamics import Parameters
from ...problem._arrays import contract
from ...problem._networks import ScaledNetwork
from ...problem._problem import Problem
from ...problem._spaces import Space
from .._sampling import SOBOL_DIMENSIONS, normal, quasi_normal, recycled_normal
from .._sharding import over_samples

Indices = Int[Array, " example"]


def carried_examples(problem: Problem) -> int | None:
    """The examples on which a neuron carries fields, or None where its weights are fewer."""
    start = problem.start
    if problem.space > Space.COEFFICIENTS or (start is not None and start.carried is None):
        return None
    count = problem.trained + (0 if start is None else len(start.carried))
    return count if count <= problem.x.shape[1] + 1 else None


def scaled_inputs(problem: Problem, rows: Indices | None = None) -> Float[Array, "example input+1"]:
    network, x = problem.network, problem.x if rows is None else problem.x[rows]
    constant = jnp.full((len(x), 1), network.bias_scale)
    return jnp.concatenate([network.weight_scale * x.shape[1] ** -0.5 * x, constant], axis=1)


def carried_inputs(problem: Problem) -> Float[Array, "carried input+1"] | None:
    """This problem's training examples, and then those of the training that it goes on from."""
    if carried_examples(problem) is None:
        return None
    x = scaled_inputs(problem)[: problem.trained]
    return x if problem.start is None else jnp.concatenate([x, problem.start.carried])


class InputOutputLayers(eqx.Module):
    """The first bias is one more input, and `x` holds the scales, so that h¹ = x W.

    With a `kernel` x xᵀ, neurons carry fields; without one, weights.
    """

    x: Float[Array, "example input"]
    kernel: Float[Array, "example trained"] | None
    weights: Float[Array, "input sample"] | None
    fields: Float[Array, "example sample"] | None  # x W, in place of W where it is no larger
    biases: tuple[Float[Array, " sample"], ...]
    readout: Float[Array, "output sample"]

    @property
    def samples(self) -> int:
        return self.readout.shape[1]

    def unlearned(self, rank: int, decays: bool) -> Parameters:
        carried = (self.x if self.kernel is None else self.kernel).shape[1]
        return Parameters(
            input=jnp.zeros((carried, self.samples)),
            hidden=(jnp.zeros((rank, self.samples)),) * len(self.biases),
            biases=(jnp.zeros(self.samples),) * len(self.biases),
            readout=jnp.zeros_like(self.readout),
            output_bias=jnp.zeros(len(self.readout)),
            retained=jnp.ones(len(self.biases) + 2) if decays else None,
        )

    def initial(self, indices: Indices) -> Field:
        if self.weights is None:
            assert self.fields is not None
            return self.fields[indices]
        return contract("id,ds->is", self.x[indices], self.weights)

    def coupling(self, indices: Indices) -> InputCoupling:
        if self.kernel is None:
            return InputCoupling(self.x[indices], self.x[indices])
        return InputCoupling(self.kernel[indices], jax.nn.one_hot(indices, self.kernel.shape[1]))

    def focused(self, indices: Indices, learned: Float[Array, "trained sample"]) -> InputCoupling:
        """The coupling for steps that change only the batch's own rows, from 0."""
        rows = self.coupling(indices)
        return InputCoupling(rows.left[:, indices], None, rows.forward(learned))


def make_outer_layers(
    problem: Problem, times_weights: Callable[[Array | None], Array], biases: Array, readout: Array
) -> InputOutputLayers:
    """From unit-variance weights, `biases` [layer, sample] and `readout`.

    `times_weights(x)` is x W, and `times_weights(None)` is W [input, sample] itself.
    """
    network = problem.network
    examples, inputs = problem.x.shape
    x, carried = scaled_inputs(problem), carried_inputs(problem)
    biases, factor = network.bias_init * network._from_normal(biases), network._input_factor(inputs)
    kernel = None if carried is None else contract("id,jd->ij", x, carried)
    weights = fields = None
    gaussian = isinstance(network, ScaledNetwork)  # then x W can be drawn without W
    if examples <= 2 * inputs and gaussian and problem.space < Space.EXPLICIT:
        fields = times_weights(network.weight_init * x[:, :-1]) + x[:, -1:] * biases[0]
    else:
        weights = network.weight_init * network._from_normal(times_weights(None))
        weights = jnp.concatenate([weights, biases[:1]]) / factor
    readout = network.readout_init * network._from_normal(readout)
    return InputOutputLayers(x, kernel, weights, fields, tuple(biases[1:]), readout)


def draw_outer_layers(
    problem: Problem, directions: Float[Array, "direction input"], samples: int, key: PRNGKeyArray
) -> InputOutputLayers:
    """Sobol points go to the readout, the first bias and the inputs' `directions`, in that order.

    Plain noise fills the other directions, so that the draw is right for any x near this one.
    """
    sobol_key, weight_key, bias_key, readout_key = jax.random.split(key, 4)
    outputs = min(problem.num_outputs, SOBOL_DIMENSIONS)
    points = quasi_normal(sobol_key, outputs + 1 + len(directions), samples)
    readout, bias, along = jnp.split(points, [outputs, outputs + 1])
    inputs = problem.x.shape[1]

    def times_weights(x: Array | None) -> Array:
        overlap = directions.T if x is None else contract("id,kd->ik", x, directions)
        fields = contract("ik,ks->is", overlap, along)
        if len(directions) == inputs:
            return fields
        plain = recycled_normal(weight_key, inputs, samples)
        if x is None:
            inside = contract("ik,ks->is", overlap, contract("kd,ds->ks", directions, plain))
            return fields + plain - inside
        rest = x - contract("ik,kd->id", overlap, directions)
        return fields + contract("id,ds->is", rest, plain)

    biases = jnp.concatenate([bias, normal(bias_key, problem.network.depth - 1, samples)])
    readout = jnp.concatenate(
        [readout, normal(readout_key, problem.num_outputs - outputs, samples)]
    )
    return make_outer_layers(
        problem, lambda x: over_samples(times_weights(x)), *over_samples((biases, readout))
    )

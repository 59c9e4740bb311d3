"""What an estimator must do, and what rules and methods may ask of it."""

import abc
import dataclasses
import enum

import equinox as eqx
import jax
from jaxtyping import Array, Float, Int

from .._arrays import Scalar

Field = Float[Array, "example *position neuron"]


class Estimator(eqx.Module):
    """One array of a network, θ₀ + γ û, known by its action on a batch x.

    The learned part û is a parameter, so the estimator is given it. It has the shape of `zeros`,
    and rules may combine such arrays linearly. Each result includes the array's `scale`, and the
    power of the width that keeps it of order 1.

    Attributes:
        init: what multiplies θ₀. Weight decay lowers it.
    """

    scale: Scalar
    init: Scalar

    @abc.abstractmethod
    def zeros(self) -> Array:
        """Return û before training."""

    @abc.abstractmethod
    def initial(self, x: Field) -> Field:
        """Return x θ₀."""

    @abc.abstractmethod
    def learned(self, learned: Array, x: Field) -> Field:
        """Return x û."""

    @abc.abstractmethod
    def increment(self, x: Field, gradient: Field) -> Array:
        """Return Σ xᵀ g over examples and positions, in the form of û."""

    @property
    @abc.abstractmethod
    def measure(self) -> float:
        """The weight of each entry of û in a sum over all parameters, as the NTK has it."""

    def entries(self) -> Array:
        """Return θ₀ in the form of û, which only an estimator that holds single weights can."""
        raise NotImplementedError

    def present(self, learned: Array, x: Field, richness: Scalar) -> Field:
        """Return x (θ₀ + γ û)."""
        return self.initial(x) + richness * self.learned(learned, x)

    def change(self, learned: Array, x: Field, moved: Field) -> Field:
        """Return how far the product has moved, over γ, given how far x has."""
        return self.initial(moved) + self.learned(learned, x)

    def transpose(self, learned: Array, x: Field, richness: Scalar, gradient: Field) -> Field:
        """Return g (θ₀ + γ û)ᵀ, the gradient that goes back to x."""
        return jax.linear_transpose(lambda x: self.present(learned, x, richness), x)(gradient)[0]

    def on(self, examples: Int[Array, " example"]) -> "Estimator":
        """Return the estimator for a batch of the problem's examples, by their numbers."""
        return self

    def for_output(self, output: Int[Array, ""]) -> "Estimator":
        """Return the estimator for the backward pass of one output."""
        return self

    def shrunk(self, retained: Scalar) -> "Estimator":
        return dataclasses.replace(self, init=retained * self.init)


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
        ENTRYWISE: the matrices between hidden layers hold single weights too, but only a sample
            of them. This serves whatever treats each weight by itself, such as Adam or EWC, and
            takes sums only through `Evaluator.inner`.
        EXPLICIT: every weight is held, so anything goes. At depth the cost then grows as the
            square of the samples.
    """

    COEFFICIENTS = 0
    LOW_RANK = 1
    ENTRYWISE = 2
    EXPLICIT = 3

"""Users' rules and methods see unit coordinates, however a solver scales its parameters.

The built-in ones are linear and treat all entries alike, so they need no conversion.
"""

import abc

import equinox as eqx
from jaxtyping import PyTree

from ..methods._base import Method
from ..problem._arrays import Scalar
from ..problem._batch import Batch
from ..problem._losses import Outputs
from ..problem._protocol import StepInfo
from ._base import UpdateRule


class UnitCoordinates(eqx.Module):
    """The linear map from a model's parameters, gradients or updates to û, and its inverse."""

    @abc.abstractmethod
    def to_unit(self, own: PyTree) -> PyTree: ...

    @abc.abstractmethod
    def from_unit(self, unit: PyTree) -> PyTree: ...


class RuleInUnits(UpdateRule):
    rule: UpdateRule
    units: UnitCoordinates

    def init(self, parameters: PyTree) -> PyTree:
        return self.rule.init(self.units.to_unit(parameters))

    def update(
        self, state: PyTree, gradient: PyTree, parameters: PyTree, info: StepInfo
    ) -> tuple[PyTree, PyTree]:
        gradient, parameters = map(self.units.to_unit, (gradient, parameters))
        update, state = self.rule.update(state, gradient, parameters, info)
        return self.units.from_unit(update), state


class MethodInUnits(Method):
    method: Method
    units: UnitCoordinates

    def init(self, parameters: PyTree) -> PyTree:
        return self.method.init(self.units.to_unit(parameters))

    def batch(self, state: PyTree, batch: Batch, info: StepInfo) -> Batch:
        new = self.method.batch(state, batch, info)
        if new.indices is not batch.indices:
            raise ValueError(
                "A method's `batch` hook cannot change the examples: give some weight 0 instead"
            )
        return new

    def loss(self, state: PyTree, batch: Batch, outputs: Outputs, info: StepInfo) -> Scalar:
        return self.method.loss(state, batch, outputs, info)

    def gradient(
        self, state: PyTree, gradient: PyTree, parameters: PyTree, info: StepInfo
    ) -> PyTree:
        gradient, parameters = map(self.units.to_unit, (gradient, parameters))
        return self.units.from_unit(self.method.gradient(state, gradient, parameters, info))

    def update(
        self, state: PyTree, update: PyTree, gradient: PyTree, parameters: PyTree, info: StepInfo
    ) -> tuple[PyTree, PyTree]:
        update, gradient, parameters = map(self.units.to_unit, (update, gradient, parameters))
        update, state = self.method.update(state, update, gradient, parameters, info)
        return self.units.from_unit(update), state

    def end_phase(self, state: PyTree, parameters: PyTree, info: StepInfo) -> PyTree:
        return self.method.end_phase(state, self.units.to_unit(parameters), info)

    def _overrides(self, hook: str) -> bool:
        return self.method._overrides(hook)

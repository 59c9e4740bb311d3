"""Users' rules and methods see unit coordinates, however a solver scales its parameters.

The built-in ones are linear and treat all entries alike, so they need no conversion.
"""

from jaxtyping import PyTree

from ..methods._base import Method
from ..problem._arrays import Scalar
from ..problem._batch import Batch
from ..problem._losses import Outputs
from ..problem._problem import Problem
from ..problem._protocol import StepInfo
from ..problem._units import UnitCoordinates
from ._base import UpdateRule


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
    problem: Problem

    def init(self, parameters: PyTree) -> PyTree:
        return self.method._start(self.units.to_unit(parameters), self.problem)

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
        unit, parameters = map(self.units.to_unit, (gradient, parameters))
        new = self.method.gradient(state, unit, parameters, info)
        return gradient if new is unit else self.units.from_unit(new)

    def update(
        self, state: PyTree, update: PyTree, gradient: PyTree, parameters: PyTree, info: StepInfo
    ) -> tuple[PyTree, PyTree]:
        unit, gradient, parameters = map(self.units.to_unit, (update, gradient, parameters))
        new, state = self.method.update(state, unit, gradient, parameters, info)
        return update if new is unit else self.units.from_unit(new), state

    def end_phase(self, state: PyTree, parameters: PyTree, info: StepInfo) -> PyTree:
        return self.method.end_phase(state, self.units.to_unit(parameters), info)

    def _overrides(self, hook: str) -> bool:
        return self.method._overrides(hook)

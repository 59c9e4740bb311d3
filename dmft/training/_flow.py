"""Gradient flow: diffrax integrates the velocity that gradient descent steps along."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._arrays import Scalar, root
from ..problem._protocol import StepInfo
from ..problem._status import Code, Status, code_if, note
from ..problem._training import GradientFlow
from ..rules._optimizer import Optimizer
from ._model import Model
from ._state import TrainState
from ._step import BatchStep, flow_gradient, train_step

_SCOUTING_STEPS = 3


class _Scouting(diffrax.AbstractWrappedSolver, diffrax.AbstractAdaptiveSolver):
    """Before each step, a few steps of descent go ahead to grow the bases that it will need.

    Bases cannot grow inside a vector field, so they travel in the solver's state.
    """

    solver: diffrax.AbstractERK  # type: ignore[misc]
    scan_kind: ClassVar[str] = "bounded"

    @property
    def term_structure(self) -> Any:  # type: ignore[override]
        return self.solver.term_structure

    @property
    def interpolation_cls(self) -> Any:  # type: ignore[override]
        return self.solver.interpolation_cls

    @property
    def term_compatible_contr_kwargs(self) -> Any:  # type: ignore[override]
        return self.solver.term_compatible_contr_kwargs

    def order(self, terms: diffrax.AbstractTerm) -> int | None:
        return self.solver.order(terms)

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return self.solver.func(terms, t0, y0, args)

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        return self.solver.init(terms, t0, t1, y0, args), args.model_state

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        inner, model_state = solver_state
        ahead = dataclasses.replace(
            args, duration=args.duration * (t1 - t0), model_state=model_state
        )
        scout = _with_finite_derivative((y0, ahead), function=_scout)
        args = dataclasses.replace(args, model_state=scout.model_state)
        y1, error, dense, inner, result = self.solver.step(terms, t0, t1, y0, args, inner, True)
        return y1, error, dense, (inner, scout.model_state), result


class _Stretch(eqx.Module):
    """Time runs from 0 to 1, so the duration is an ordinary factor with an ordinary gradient.

    diffrax gets the parameters as a flat list, since its buffers reject empty tuples.
    """

    batch_step: BatchStep
    duration: Scalar
    model_state: Any
    phase: Array
    structure: Any = eqx.field(static=True)

    def parameters(self, leaves: list[Array]) -> Any:
        return jax.tree.unflatten(self.structure, leaves)


def _scout(leaves: list[Array], stretch: _Stretch) -> TrainState:
    info = StepInfo(
        stretch.phase, jnp.int32(0), stretch.duration / _SCOUTING_STEPS, jnp.array(False)
    )
    return jax.lax.fori_loop(
        0,
        _SCOUTING_STEPS + 1,
        lambda _, state: train_step(stretch.batch_step, Optimizer(), state, info)[0],
        TrainState(stretch.parameters(leaves), stretch.model_state),
    )


def _velocity(leaves: list[Array], stretch: _Stretch) -> list[Array]:
    state = TrainState(stretch.parameters(leaves), stretch.model_state)
    return [
        -stretch.duration * g for g in jax.tree.leaves(flow_gradient(stretch.batch_step, state))
    ]


@eqx.filter_custom_jvp
def _with_finite_derivative(
    point: tuple[list[Array], _Stretch], *, function: Callable[..., PyTree]
) -> Any:
    """`function(*point)`, with a finite derivative where it overflows.

    The integrator rejects such a step, but reverse mode would still multiply its infinities by 0.
    """
    return function(*point)


@_with_finite_derivative.def_jvp
def _with_finite_derivative_jvp(
    primals: PyTree, tangents: PyTree, *, function: Callable[..., PyTree]
) -> Any:
    value = _with_finite_derivative(*primals, function=function)
    calm = jnp.stack([jnp.all(abs(leaf) < 1e12) for leaf in jax.tree.leaves(value)]).all()

    def safely(point: tuple[list[Array], _Stretch]) -> Any:
        leaves, stretch = point
        duration = jnp.where(calm, stretch.duration, 0)
        leaves = [jnp.where(calm, leaf, 0) for leaf in leaves]
        return function(leaves, dataclasses.replace(stretch, duration=duration))

    return value, eqx.filter_jvp(safely, primals, tangents)[1]


def _worst_rms(error: PyTree) -> Scalar:
    leaves = [leaf for leaf in jax.tree.leaves(error) if leaf.size]
    worst = root(jnp.max(jnp.stack([jnp.mean(leaf**2) for leaf in leaves])))
    return jnp.where(jnp.isnan(worst), jnp.inf, worst)  # an overflow must shrink the step


def flow(
    model: Model,
    state: TrainState,
    status: Status,
    phase: Array,
    fraction: Array,
    is_differentiable: bool,
) -> tuple[TrainState, Status, Array]:
    """Advance by a `fraction` of a phase. Also returns the number of steps tried."""
    problem, accuracy = model.problem, model.flow_tolerance
    training = problem.training
    assert isinstance(training, GradientFlow)
    batch_step, state = model.enter(state, problem.batch(phase))
    kinked = problem.network._is_kinked and isinstance(state.parameters, dict)
    scouting = bool(jax.tree.leaves(state.model_state))
    method = (diffrax.Bosh3 if kinked else diffrax.Tsit5)(
        scan_kind="bounded" if is_differentiable else "lax"
    )
    adjoint = diffrax.RecursiveCheckpointAdjoint if training.reverse_only else diffrax.DirectAdjoint
    leaves, structure = jax.tree.flatten(state.parameters)

    def norm(error: list[Array]) -> Scalar:
        # At a kink some neuron's velocity is always jumping, and no step is small enough for it.
        # The readout's velocity stays continuous, and it feels any error in the outputs.
        readout = problem.layout.sites[problem.layout.last].name
        return _worst_rms(jax.tree.unflatten(structure, error)[readout] if kinked else error)

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda _, *point: _with_finite_derivative(point, function=_velocity)),
        _Scouting(method) if scouting else method,
        t0=0.0,
        t1=jnp.where(status.ok & (fraction > 0), 1.0, 0.0),
        dt0=1.0,
        y0=leaves,
        args=_Stretch(
            batch_step, fraction * problem.durations[phase], state.model_state, phase, structure
        ),
        saveat=diffrax.SaveAt(t1=True, solver_state=scouting),
        stepsize_controller=diffrax.PIDController(
            rtol=training.rtol or accuracy,
            atol=(training.atol or accuracy) * problem.target_scale,
            norm=norm,
        ),
        adjoint=adjoint() if is_differentiable else diffrax.ForwardMode(),  # a plain loop
        max_steps=training.max_steps,
        throw=False,
    )
    model_state = solution.solver_state[1] if scouting else state.model_state  # type: ignore[index]
    parameters = jax.tree.unflatten(structure, jax.tree.map(lambda y: y[0], solution.ys))
    state = batch_step.leave(TrainState(parameters, model_state))
    status = note(status, model.failure(state), phase)
    failed = solution.result != diffrax.RESULTS.successful
    status = note(status, code_if(failed, Code.INTEGRATION_FAILED), phase)
    return state, status, solution.stats["num_steps"].astype(jnp.int32)

"""Gradient flow: diffrax integrates the velocity that gradient descent steps along."""

from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..problem._arrays import Scalar, root
from ..problem._problem import Problem
from ..problem._status import Code, Status, code_if, note
from ..problem._training import GradientFlow
from ._model import Clock, Model, Stage, State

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

    def order(self, terms: Any) -> int | None:
        return self.solver.order(terms)

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return self.solver.func(terms, t0, y0, args)

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        return self.solver.init(terms, t0, t1, y0, args), args[2]

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        (stage, duration, _), (inner, memory) = args, solver_state
        rate = duration * (t1 - t0) / _SCOUTING_STEPS
        clock = Clock(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))
        scout = jax.lax.fori_loop(
            0, _SCOUTING_STEPS + 1, lambda _, s: stage.step(s, rate, clock)[0], State(y0, memory)
        )
        args = stage, duration, scout.memory
        y1, error, dense, inner, result = self.solver.step(terms, t0, t1, y0, args, inner, True)
        return y1, error, dense, (inner, scout.memory), result


def _field(time: Any, parameters: Any, args: tuple[Stage, Scalar, Any]) -> Any:
    """Time runs from 0 to 1, so the duration is an ordinary factor with an ordinary gradient."""
    stage, duration, memory = args
    return jax.tree.map(lambda v: duration * v, stage.velocity(State(parameters, memory))[0])


def _worst_rms(error: Any) -> Scalar:
    leaves = [leaf for leaf in jax.tree.leaves(error) if leaf.size]
    return root(jnp.max(jnp.stack([jnp.mean(leaf**2) for leaf in leaves])))


def _readout_rms(error: Any) -> Scalar:
    """At a kink some neuron's velocity is always jumping, and no step is small enough for it.
    The readout's velocity stays continuous, and it feels any error in the outputs."""
    return _worst_rms(error.readout)


def flow(
    model: Model,
    problem: Problem,
    state: State,
    status: Status,
    phase: Array,
    fraction: Array,
    accuracy: float,
) -> tuple[State, Status, Array]:
    """Advance by a `fraction` of a phase. Also returns the number of steps tried."""
    training = problem.training
    assert isinstance(training, GradientFlow)
    stage, state = model.enter(state, problem.batch(phase))
    kinked = problem.network.activation.kinked and hasattr(state.parameters, "readout")
    scouting = bool(jax.tree.leaves(state.memory))
    method = (diffrax.Bosh3 if kinked else diffrax.Tsit5)(scan_kind="bounded")
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(_field),
        _Scouting(method) if scouting else method,
        t0=0.0,
        t1=jnp.where(status.ok & (fraction > 0), 1.0, 0.0),
        dt0=1.0,
        y0=state.parameters,
        args=(stage, fraction * problem.durations[phase], state.memory),
        saveat=diffrax.SaveAt(t1=True, solver_state=scouting),
        stepsize_controller=diffrax.PIDController(
            rtol=training.rtol or accuracy,
            atol=(training.atol or accuracy) * problem.target_scale,
            norm=_readout_rms if kinked else _worst_rms,
        ),
        adjoint=diffrax.DirectAdjoint(),  # the only one with both forward and reverse mode
        max_steps=training.max_steps,
        throw=False,
    )
    memory = solution.solver_state[1] if scouting else state.memory  # type: ignore[index]
    state = stage.leave(State(jax.tree.map(lambda y: y[0], solution.ys), memory))
    status = note(status, model.failure(state), phase)
    failed = solution.result != diffrax.RESULTS.successful
    status = note(status, code_if(failed, Code.INTEGRATION_FAILED), phase)
    return state, status, solution.stats["num_steps"].astype(jnp.int32)

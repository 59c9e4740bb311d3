"""How the theories move through time: equations by diffrax, and simulations by steps."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from .._arrays import Numbers, as_int, concrete_or_none, precision, real
from ..problem._status import SolveError, Tree, guarded
from ..results._estimate import mean_of
from ..solvers._compiled import make_room_to_compile
from ..solvers.population._sampling import as_key

Times = Float[Array, " time"]


def as_times(value: Numbers) -> Times:
    times = jnp.atleast_1d(real(value, "times", minimum=0.0))
    if times.ndim > 1 or not times.size or concrete_or_none(jnp.any(jnp.diff(times) < 0)):
        raise ValueError("`times` must be a list of times that never falls, such as [0, 1, 10]")
    return times


def integrate(
    velocity: Callable[[Any], Any], state: Tree, times: Times, *, stiff: bool = False
) -> tuple[Tree, Bool[Array, ""]]:
    """The state at `times`, counted from 0, and whether it got there. It is NaN where it did not.

    The accuracy is near what the float type allows, since plateaus amplify an early error.
    """
    import diffrax  # it is slow to import
    import optimistix

    make_room_to_compile()
    accuracy = max(20 * precision(), 1e-10)
    # diffrax's own root finder takes a stage that starts within rounding of its root to diverge.
    newton: Any = optimistix.Newton(rtol=accuracy, atol=accuracy)
    implicit = diffrax.Kvaerno5(scan_kind="bounded", root_finder=newton)
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda _, state, __: velocity(state)),
        implicit if stiff else diffrax.Tsit5(scan_kind="bounded"),
        t0=0.0,
        t1=times[-1],
        dt0=1e-3,
        y0=state,
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.PIDController(rtol=accuracy, atol=accuracy / 100),
        adjoint=diffrax.DirectAdjoint(),
        max_steps=16**4,
        throw=False,
    )
    path = jax.tree.map(lambda y: jnp.where(jnp.isinf(y), jnp.nan, y), solution.ys)
    finite = jnp.stack([jnp.isfinite(y).all() for y in jax.tree.leaves(path)]).all()
    return path, finite & (solution.result == diffrax.RESULTS.successful)


def required(result: Tree, ok: Bool[Array, ""], message: str, error: type = SolveError) -> Tree:
    def check(ok: Array) -> None:
        if not np.all(ok):
            raise error(message)

    return guarded(result, ok, check, ok)


def stepped(
    step: Callable[[Any, Array], Any],
    observe: Callable[[Any], Any],
    state: PyTree,
    counts: Int[Array, " time"],
) -> Any:
    """`observe(state)` after each of `counts` calls of `step(state, number)`."""

    def advance(state: PyTree, span: Array) -> tuple[Any, Any]:
        state = jax.lax.fori_loop(span[0], span[1], lambda n, state: step(state, n), state)
        return state, observe(state)

    counts = jnp.round(counts).astype(jnp.int32)
    return jax.lax.scan(advance, state, jnp.stack([jnp.pad(counts[:-1], (1, 0)), counts], 1))[1]


def replicated(
    run: Callable[[PRNGKeyArray], Any], replicas: int, key: PRNGKeyArray | int | None, message: str
) -> Any:
    """What `run` returns, with an Estimate over independent runs in place of each array."""
    keys = jax.random.split(as_key(key), as_int(replicas, "replicas"))
    found = jax.lax.map(run, keys)
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(found)]).all()
    return jax.tree.map(mean_of, required(found, finite, message))

"""A real network's weights, as a script written elsewhere would hold them."""

import jax
import jax.numpy as jnp
import numpy as np

from ..problem._arrays import as_int
from ..problem._assembly import assemble
from ..problem._networks import fully_connected
from ..problem._standard import StandardMLP
from ..problem._tasks import Task
from ..problem._training import GradientDescent
from ..problem._units import is_hidden, layer_arrays
from ..results._solution import Solution
from ..solvers._checkpoint import SamplingDesign
from ..solvers._continuing import checkpoint_of
from ..solvers._sharding import replica_key
from ..solvers.finite._solver import FiniteWidth
from ..training._record import Record


def raw_weights(
    solution: Solution, replica: int = 0, *, trained: bool = True
) -> dict[str, np.ndarray]:
    """Return the arrays of one of `FiniteWidth`'s networks, as `raw_parameters` describes them.

    Args:
        solution: solved with `FiniteWidth` and `Record(checkpoint=True)`.
        replica: which of its networks.
        trained: False gives the initial weights.

    Returns:
        weight_1, bias_1, …, readout and output_bias. Matrices are [fan in, fan out].
    """
    checkpoint = checkpoint_of(solution, "`solution`")
    solver, replica = checkpoint.solver, as_int(replica, "replica", minimum=0)
    if not isinstance(solver, FiniteWidth):
        raise ValueError("Only real networks have raw weights: solve with dmft.FiniteWidth")
    if replica >= solver.replicas:
        raise ValueError(f"`replica` is {replica}, but the solution has {solver.replicas}, from 0")
    network, width = solver._network(checkpoint.network), solver.width
    if not isinstance(network, StandardMLP):
        fully_connected(network, "`raw_weights`")
    task = Task(jnp.ones((1, checkpoint.inputs)), jnp.ones((1, checkpoint.outputs)))
    problem = assemble(network, [task], GradientDescent(learning_rate=0, steps=0))
    key = replica_key(checkpoint.key, jnp.asarray(replica))
    model = solver._model(problem, Record(), SamplingDesign(key), key, None)
    assert checkpoint.states is not None
    learned = jax.tree.map(lambda array: array[replica], checkpoint.states.parameters)
    weights = model.weights(learned, float(trained))
    found = layer_arrays(weights.matrices, tuple(weights.biases))
    found |= dict(readout=weights.readout.T, output_bias=weights.output_bias)

    def multiplier(name: str) -> float:
        if not isinstance(network, StandardMLP):
            return 1.0
        if name == "readout":
            return network.width**0.5 / width
        return (width if is_hidden(name) or name == "output_bias" else network.width) ** -0.5

    return {name: multiplier(name) * np.asarray(array) for name, array in found.items()}

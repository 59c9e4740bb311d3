"""The `StandardMLP` that a user's module is, if it is one.

The order of its layers and its activation are found by trial, so it does not matter how the forward
pass is written. Trials use generic weights: a module's own can hide anything behind a zero.
"""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..networks._activations import ACTIVATIONS, values_and_slopes
from ..networks._mlp import StandardMLP
from ._initial_laws import Linear, law_of

# A module's outputs, and the function from a signal at them to each array's gradient.
Pass = tuple[Any, Callable[[np.ndarray], Sequence[Any]]]
# From each layer's weight and bias in turn, a batch, and whether the module is training.
Run = Callable[[Sequence[np.ndarray], np.ndarray, bool], Pass]

_MOST_ORDERS = 24
_EXAMPLES = 16
_BIAS_SIZES = 0.5, 5.0  # the larger reaches an activation's caps, even in a narrow, deep network
_TOLERANCE = 1e-4  # relative, and far above the rounding of float32


class UnmappedError(ValueError):
    """The module is not a StandardMLP."""

    @classmethod
    def random(cls, training: bool) -> "UnmappedError":
        return cls(
            f"Cannot map the forward pass: it draws random numbers {_in_mode(training)}, as "
            "dropout and noise do, and a StandardMLP has neither"
        )


class _CallError(ValueError):
    """The module's own code raised."""


class _Trial(NamedTuple):
    layers: Sequence[Linear]  # in the reader's order
    x: np.ndarray
    training: bool
    outputs: np.ndarray
    gradients: Callable[[np.ndarray], Sequence[Any]]


def one_array(outputs: Any, kind: type) -> Any:
    if not isinstance(outputs, kind):
        raise UnmappedError(
            f"Cannot map a module that returns a {type(outputs).__name__}: a StandardMLP returns "
            "one array, its last layer's outputs. Pass a module that returns only those."
        )
    return outputs


@contextlib.contextmanager
def explained(x: Any) -> Iterator[None]:
    try:
        yield
    except UnmappedError:
        raise
    except Exception as error:  # a user's code can raise anything
        raise _CallError(
            f"Cannot map the module: running a copy of it on one float32 array, of shape "
            f"{x.shape}, raised {type(error).__name__}: {error}"
        ) from error


def matched(layers: Sequence[Linear], run: Run, init: str | None, usual: str) -> StandardMLP:
    """`usual` is the initialisation that the module's library has by default."""
    if len(layers) < 2:
        raise ValueError(f"An MLP has at least 2 linear layers, and this module has {len(layers)}")
    with jax.default_matmul_precision("highest"):
        order, activation, trials = _search(layers, run)
        chain = [layers[number] for number in order]
        network = StandardMLP(
            width=len(chain[0].bias),
            depth=len(chain) - 1,
            activation=activation,
            init=law_of(chain, usual) if init is None else init,
        )
        x = trials[0].x
        trials += [_tried(run, trial.layers, x, False) for trial in trials]
        if init is None:
            trials += [_tried(run, layers, x, training) for training in (True, False)]
        for trial in trials:
            if not _mismatch(trial, order, activation) < _TOLERANCE:
                raise _other_outputs(chain, trial.training)
            _check_gradients(trial, order, activation)
    return network


def _search(layers: Sequence[Linear], run: Run) -> tuple[Sequence[int], str, list[_Trial]]:
    orders = list(itertools.islice(_orders(layers), _MOST_ORDERS))
    if not orders:
        width = len(layers[0].bias)
        odd = next((one for one in layers[1:-1] if set(one.weight.shape) != {width}), layers[-1])
        raise UnmappedError(
            f"Cannot map `{odd.name}`, of shape {odd.weight.shape}: a StandardMLP is one chain of "
            f"layers with one hidden width, and `{layers[0].name}` has {width} outputs"
        )
    rng = np.random.default_rng(0)
    draws = [[_generic(layer, size, rng) for layer in layers] for size in _BIAS_SIZES]
    trials: dict[int, list[_Trial]] = {}
    failures = []
    for inputs in dict.fromkeys(len(layers[order[0]].weight) for order in orders):
        x = np.geomspace(0.1, 10, _EXAMPLES)[:, None] * rng.normal(size=(_EXAMPLES, inputs))
        try:
            trials[inputs] = [_tried(run, draw, x.astype(np.float32), True) for draw in draws]
        except _CallError as error:  # a wrong order gives the module inputs of a wrong size
            failures.append(error)
    if not trials:
        raise failures[0]
    for order in orders:
        if found := trials.get(len(layers[order[0]].weight)):
            errors = {a: max(_mismatch(trial, order, a) for trial in found) for a in ACTIVATIONS}
            activation = min(errors, key=errors.__getitem__)
            if errors[activation] < _TOLERANCE:
                return order, activation, found
    raise _other_outputs(layers, True)


def _orders(layers: Sequence[Linear]) -> Iterator[tuple[int, ...]]:
    """Yield the orders in which all hidden layers have one width, the given order first."""
    numbers = range(len(layers))
    for first, last in itertools.product(numbers, reversed(numbers)):
        middle = [number for number in numbers if number not in (first, last)]
        sizes = {len(layers[first].bias), len(layers[last].weight)}
        if first != last and len(sizes.union(*(layers[n].weight.shape for n in middle))) == 1:
            for between in itertools.permutations(middle):
                yield first, *between, last


def _generic(layer: Linear, bias_size: float, rng: np.random.Generator) -> Linear:
    weight = rng.standard_normal(layer.weight.shape, np.float32) / len(layer.weight) ** 0.5
    weight[0, 0] += 2  # so that a clamp on the weights shows
    bias = bias_size * rng.standard_normal(layer.bias.shape, np.float32)
    return Linear(layer.name, weight, bias)


def _tried(run: Run, layers: Sequence[Linear], x: np.ndarray, training: bool) -> _Trial:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with explained(x):
            arrays = [array for layer in layers for array in (layer.weight, layer.bias)]
            outputs, gradients = run(arrays, x, training)
        if python != random.getstate() or not all(
            map(np.array_equal, numpy, np.random.get_state())
        ):
            raise UnmappedError.random(training)
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
    return _Trial(layers, x, training, np.asarray(outputs, float), gradients)


def _forward(chain: Sequence[Linear], activation: str, x: np.ndarray) -> list[np.ndarray]:
    """Each layer's outputs, before the activation."""
    fields = [x @ chain[0].weight + chain[0].bias]
    for layer in chain[1:]:
        fields.append(values_and_slopes(activation, fields[-1])[0] @ layer.weight + layer.bias)
    return fields


def _mismatch(trial: _Trial, order: Sequence[int], activation: str) -> float:
    chain = [trial.layers[number] for number in order]
    ours = _forward(chain, activation, trial.x)[-1].astype(float)
    if trial.outputs.shape[:1] != ours.shape[:1] or trial.outputs.size != ours.size:
        return np.inf
    # With the bias, the scale cannot vanish where the terms of an output cancel.
    scale = np.linalg.norm(abs(ours) + abs(chain[-1].bias)) + 1e-30
    error = np.linalg.norm(ours - trial.outputs.reshape(ours.shape)) / scale
    return float(np.nan_to_num(error, nan=np.inf))


def _check_gradients(trial: _Trial, order: Sequence[int], activation: str) -> None:
    chain = [trial.layers[number] for number in order]
    *hidden, outputs = _forward(chain, activation, trial.x)
    features = [trial.x, *(values_and_slopes(activation, h)[0] for h in hidden)]
    # It is large, so that a clipped gradient shows.
    signal = 1e3 * np.random.default_rng(1).standard_normal(outputs.shape, np.float32)

    def backward(nudge: float) -> list[np.ndarray]:
        g, found = signal.astype(float), []
        for depth in reversed(range(len(chain))):
            found += [g.sum(axis=0), features[depth].T @ g]
            if depth:
                h = hidden[depth - 1]
                moved = h + nudge * abs(h).max(axis=1, keepdims=True)
                g = g @ chain[depth].weight.T * values_and_slopes(activation, moved)[1]
        return found

    # Rounding can put a neuron on the other side of a kink, so what a nudge changes is allowed.
    ours, above, below = backward(0), backward(3e-6), backward(-3e-6)
    floor = 1e-6 * max(map(np.linalg.norm, ours))
    with explained(trial.x):
        theirs = trial.gradients(signal)
    places = [(number, role) for number in reversed(order) for role in (1, 0)]
    for (number, role), own, up, down in zip(places, ours, above, below, strict=True):
        found = np.asarray(theirs[2 * number + role], float)
        allowed = _TOLERANCE * np.linalg.norm(own) + 3 * np.linalg.norm(up - down) + floor
        if not np.linalg.norm(found - own) <= allowed:
            raise UnmappedError(
                f"Cannot map `{trial.layers[number].name}`: {_in_mode(trial.training)}, the "
                f"gradient of its {('weights', 'biases')[role]} is "
                f"{'not that of backpropagation' if found.any() else 'zero'}. Look there and after "
                "it for `detach`, `no_grad`, `stop_gradient`, a hook or a custom derivative."
            )


def _other_outputs(layers: Sequence[Linear], training: bool) -> UnmappedError:
    return UnmappedError(
        f"Cannot map the forward pass between `{layers[0].name}` and `{layers[-1].name}` or after "
        f"it: {_in_mode(training)}, it is not these layers with one named activation between them. "
        "Look for a skip connection, a final softmax, a scale, a mask, noise, a hook, a layer that "
        f"is used twice or never, or an activation that is mixed or not {', '.join(ACTIVATIONS)}."
    )


def _in_mode(training: bool) -> str:
    return "in training mode" if training else "in evaluation mode"

"""A `StandardMLP` from a module of PyTorch, Equinox or Flax.

Each reader lists the module's linear layers. Their order and the activation are then found by
trial, as those with which the layers give the module's own outputs. So the answer is checked, and
it does not matter how the forward pass is written.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ._activations import ACTIVATIONS, Elementwise, as_activation
from ._arrays import as_int
from ._standard import INITS, StandardMLP

# torch.nn's layers that hold no weights, and that a StandardMLP may have.
_PLAIN = (
    "Identity",
    "Flatten",
    "ReLU",
    "LeakyReLU",
    "Tanh",
    "GELU",
    "Softplus",
    "Sigmoid",
    "SiLU",
    "ELU",
)
_MOST_ORDERS = 24


class _Linear(NamedTuple):
    name: str
    weight: np.ndarray  # [fan in, fan out]
    bias: np.ndarray


def from_torch(module: Any, *, init: str | None = None) -> StandardMLP:
    """Describe a PyTorch MLP, or name the first layer that a `StandardMLP` cannot have.

    Args:
        module: a `torch.nn.Module` of `Linear` layers with biases, one hidden width, and one
            activation between them.
        init: as for `StandardMLP`. By default it is told from the weights, which must be untrained.

    Returns:
        The StandardMLP of the same width, depth, activation and initialisation.
    """
    import torch

    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"`module` must be a torch.nn.Module, not {type(module).__name__}")
    module, layers = copy.deepcopy(module).cpu().float(), []
    for name, part in module.named_modules():
        kind, is_leaf = type(part).__name__, not [*part.children()]
        if isinstance(part, torch.nn.Linear):
            bias = None if part.bias is None else part.bias.detach()
            layers.append(_linear(name, part.weight.detach().T, bias))
        elif [*part.parameters(recurse=False)] or (
            is_leaf
            and type(part).__module__.startswith("torch.")
            and kind not in _PLAIN
            and getattr(part, "p", 1) != 0  # dropout that drops nothing
        ):
            raise _unmapped(name, kind)
    return _matched(layers, lambda x: module(torch.tensor(x)).detach(), init)


def from_equinox(module: eqx.Module, *, init: str | None = None) -> StandardMLP:
    """Describe an Equinox MLP, or name the first layer that a `StandardMLP` cannot have.

    Args:
        module: such as `eqx.nn.MLP`. It takes one example at a time.
        init: as for `from_torch`.

    Returns:
        The StandardMLP of the same width, depth, activation and initialisation.
    """
    if not isinstance(module, eqx.Module):
        raise TypeError(f"`module` must be an equinox.Module, not {type(module).__name__}")
    containers = eqx.nn.MLP, eqx.nn.Sequential, eqx.nn.Lambda, eqx.nn.Identity

    def is_layer(part: object) -> bool:
        return type(part).__module__.startswith("equinox.nn") and not isinstance(part, containers)

    layers = []
    for path, part in jax.tree.leaves_with_path(module, is_layer):
        name = jax.tree_util.keystr(path).lstrip(".")
        if isinstance(part, eqx.nn.Linear):
            layers.append(_linear(name, part.weight.T, part.bias))
        elif is_layer(part) or eqx.is_inexact_array(part):
            raise _unmapped(name, type(part).__name__ if is_layer(part) else "array")
    return _matched(layers, jax.vmap(module), init)  # type: ignore[type-var, arg-type]


def from_flax(module: Any, *, inputs: int | None = None, init: str | None = None) -> StandardMLP:
    """Describe a Flax MLP, or name the first layer that a `StandardMLP` cannot have.

    Args:
        module: an `nnx.Module` or a `linen.Module`, which takes a batch.
        inputs: the number of inputs, which a Linen module does not know.
        init: as for `from_torch`.

    Returns:
        The StandardMLP of the same width, depth, activation and initialisation.
    """
    from flax import linen, nnx

    layers, containers = [], (nnx.Sequential, linen.Sequential, nnx.List, nnx.Dict)

    def check(name: str, part: object) -> None:
        known = isinstance(part, (nnx.Linear, linen.Dense, *containers))
        if type(part).__module__.startswith("flax.") and not known:
            raise _unmapped(name, type(part).__name__)

    if isinstance(module, nnx.Module):
        for path, part in nnx.iter_graph(module):
            name = ".".join(map(str, path))
            if isinstance(part, nnx.Module):
                check(name, part)
            if isinstance(part, nnx.Linear):
                bias = part.bias[...] if part.use_bias and part.bias is not None else None
                layers.append(_linear(name, part.kernel[...], bias))
        return _matched(layers, module, init)  # type: ignore[arg-type]
    if not isinstance(module, linen.Module):
        raise TypeError(f"`module` must be a Flax module, not {type(module).__name__}")
    if inputs is None:
        raise ValueError("A Linen module does not know its inputs' size: pass `inputs=784`, say")

    def watch(call: Callable[..., Any], arguments: tuple, keywords: dict, context: Any) -> Any:
        part = context.module
        if context.method_name != "__call__":
            return call(*arguments, **keywords)
        check(".".join(part.path), part)
        result = call(*arguments, **keywords)
        if isinstance(part, linen.Dense):
            arrays = part.variables["params"]
            layers.append(_linear(".".join(part.path), arrays["kernel"], arrays.get("bias")))
        return result

    with linen.intercept_methods(watch):
        variables = module.init(jax.random.key(0), jnp.zeros((1, as_int(inputs, "inputs"))))
    return _matched(layers, lambda x: module.apply(variables, x), init)


def _unmapped(name: str, kind: str) -> ValueError:
    return ValueError(
        f"Cannot map `{name}` ({kind}): a StandardMLP has linear layers with biases, and one "
        "activation between them"
    )


def _linear(name: str, weight: Any, bias: Any) -> _Linear:
    if bias is None:
        raise _unmapped(name, "it has no bias")
    return _Linear(name, np.asarray(weight, float), np.asarray(bias, float))


def _orders(layers: Sequence[_Linear]) -> Iterator[tuple[_Linear, ...]]:
    """Yield the orders in which all hidden layers have one width, the given order first."""
    for first, last in itertools.permutations(range(len(layers)), 2):
        middle = [layer for number, layer in enumerate(layers) if number not in (first, last)]
        sizes = {len(layers[first].bias), len(layers[last].weight)}
        if len(sizes.union(*(layer.weight.shape for layer in middle))) == 1:
            for between in itertools.permutations(middle):
                yield layers[first], *between, layers[last]


def _matched(
    layers: Sequence[_Linear], forward: Callable[[np.ndarray], Any], init: str | None
) -> StandardMLP:
    if len(layers) < 2:
        raise ValueError(f"An MLP has at least 2 linear layers, and this module has {len(layers)}")
    if next(_orders(layers), None) is None:
        width = len(layers[0].bias)
        odd = next((one for one in layers[1:-1] if set(one.weight.shape) != {width}), layers[-1])
        raise ValueError(
            f"Cannot map `{odd.name}`, of shape {odd.weight.shape}: a StandardMLP is one chain of "
            f"layers with one hidden width, and `{layers[0].name}` has {width} outputs"
        )
    # Flax's GELU is the approximate one.
    activations: list[str | Elementwise] = [*ACTIVATIONS, jax.nn.gelu]
    for order in itertools.islice(_orders(layers), _MOST_ORDERS):
        x = 3 * np.random.default_rng(0).standard_normal((16, len(order[0].weight)), np.float32)
        expected = np.zeros((0, 0))  # a wrong order may give the module inputs of a wrong size
        with jax.default_matmul_precision("highest"), contextlib.suppress(RuntimeError, TypeError):
            expected = np.asarray(forward(x), float).reshape(len(x), -1)
        errors = [_mismatch(order, activation, x, expected) for activation in activations]
        if min(errors) < 2e-5:
            return StandardMLP(
                width=len(order[0].bias),
                depth=len(order) - 1,
                activation=activations[int(np.argmin(errors))],
                init=init or _init_of(order),
            )
    raise ValueError(
        f"Cannot map the forward pass between `{layers[0].name}` and `{layers[-1].name}` or after "
        f"it: it is not these layers with one activation of {', '.join(ACTIVATIONS)} between them. "
        "Look for a skip connection, a final softmax, a scale, or mixed activations."
    )


def _mismatch(
    layers: Sequence[_Linear], activation: str | Elementwise, x: np.ndarray, expected: np.ndarray
) -> float:
    function = as_activation(activation) if isinstance(activation, str) else activation
    for layer in layers[:-1]:
        x = np.asarray(function(jnp.asarray(x @ layer.weight + layer.bias)))
    outputs = x @ layers[-1].weight + layers[-1].bias
    if outputs.shape != expected.shape:
        return np.inf
    return float(np.linalg.norm(outputs - expected) / np.linalg.norm(expected))


def _init_of(layers: Sequence[_Linear]) -> str:
    def misfit(layer: _Linear, init: str) -> float:
        """The distance of the weights' size from that of `init`, in standard errors."""
        weight, bias = INITS[init]
        if layer.bias.any() != (bias > 0):
            return np.inf
        size = np.sqrt(np.mean(layer.weight**2) * len(layer.weight))
        return abs(size / weight - 1) * np.sqrt(2 * layer.weight.size)

    nearest = min(INITS, key=lambda init: sum(misfit(layer, init) ** 2 for layer in layers))
    for layer in layers:
        if misfit(layer, nearest) > 5:
            raise ValueError(
                f"The weights of `{layer.name}` do not look like any of the initialisations "
                f"{', '.join(INITS)}. If the module has been trained, pass its `init=`."
            )
    return nearest

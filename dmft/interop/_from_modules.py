"""A `StandardMLP` from a module of PyTorch, Equinox or Flax.

Each reader lists the module's linear layers, refuses by name what it can see is no part of an MLP,
and says how to run a copy of the module on other weights. `matched` does the rest.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import as_int
from ..networks._mlp import StandardMLP
from ._initial_laws import Linear, not_fresh
from ._matching import Pass, UnmappedError, explained, matched, one_array

# torch.nn's layers that hold no weights, and that a StandardMLP may have.
_PLAIN = (
    *("Identity", "Flatten", "ReLU", "LeakyReLU", "Tanh", "GELU", "Softplus", "Sigmoid", "SiLU"),
    *("ELU", "CELU", "SELU", "Mish", "Softsign", "LogSigmoid", "ReLU6", "Hardtanh"),
    *("Hardsigmoid", "Hardswish"),
)
_FROZEN = "it is frozen"
_CHANGING = "calling the module changes it"


def from_torch(module: Any, *, init: str | None = None) -> StandardMLP:
    """Describe a PyTorch MLP, or say where it differs from every `StandardMLP`.

    A copy of the module must have the answer's outputs and gradients, in training and in evaluation
    mode. dmft draws its own initial weights, so the module's must be fresh.

    Args:
        module: a `torch.nn.Module` of `Linear` layers with biases, one hidden width, and one
            activation between them.
        init: as for `StandardMLP`. By default it is told from the weights. Giving it takes the
            architecture alone, and sets the module's weights aside.

    Returns:
        The StandardMLP of the same width, depth, activation and initialisation.
    """
    import torch

    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"`module` must be a torch.nn.Module, not {type(module).__name__}")
    names: list[str] = []
    owners: dict[object, str] = {}
    for name, part in module.named_modules(remove_duplicate=False):
        kind, own = type(part).__name__, dict(part.named_parameters(remove_duplicate=False))
        if isinstance(part, torch.nn.Linear):
            if extra := sorted(own.keys() - {"weight", "bias"}):
                raise _unmapped(name, f"it is pruned or reparametrised, with `{extra[0]}`")
            for role in ("weight", "bias"):
                array, label = getattr(part, role), f"{name}.{role}"
                if array is None:
                    raise _unmapped(name, "it has no bias")
                if torch.nn.parameter.is_lazy(array) or array.is_meta:
                    raise _unmapped(label, "it has no values yet")
                if role not in own:
                    raise _unmapped(label, _FROZEN)
                # A copy has neither the hooks of a tensor nor its shared memory.
                if array._backward_hooks or array._post_accumulate_grad_hooks:
                    raise _unmapped(label, "it has a hook on its gradient")
                _claim(owners, array.data_ptr(), label)
            names.append(name)
        elif [*part.parameters(recurse=False)] or (
            not [*part.children()]
            and type(part).__module__.startswith("torch.")
            and kind not in _PLAIN
            and getattr(part, "p", 1) != 0  # dropout that drops nothing
        ):
            raise _unmapped(name, kind)

    def run(arrays: Sequence[np.ndarray], x: np.ndarray, training: bool) -> Pass:
        twin = copy.deepcopy(module).cpu().float()
        twin.train(training)
        labels = [f"{name}.{role}" for name in names for role in ("weight", "bias")]
        own = [twin.get_parameter(label) for label in labels]
        for label, parameter, array in zip(labels, own, arrays, strict=True):
            if not parameter.requires_grad:  # only now, since `train` may freeze it
                raise _unmapped(label, _FROZEN)
            parameter.data = torch.tensor(array.T).contiguous()
        state = {n: t.clone() for n, t in (*twin.named_parameters(), *twin.named_buffers())}
        stream = torch.get_rng_state()
        outputs = one_array(twin(torch.tensor(x), **_mode(twin.forward, training)), torch.Tensor)
        if not torch.equal(stream, torch.get_rng_state()):
            raise UnmappedError.random(training)
        for name, array in (*twin.named_parameters(), *twin.named_buffers()):
            if name in state and not torch.equal(array, state[name]):
                raise _unmapped(name, _CHANGING)

        def gradients(signal: np.ndarray) -> list[np.ndarray]:
            if not outputs.requires_grad:
                return [np.zeros_like(array) for array in arrays]
            at_outputs = torch.tensor(signal).view(outputs.shape)
            found = torch.autograd.grad(outputs, own, at_outputs, materialize_grads=True)
            return [array.numpy().T for array in found]

        return outputs.detach().float().numpy(), gradients

    layers = []
    for name in names:
        part = module.get_submodule(name)
        arrays = (array.detach().cpu().float() for array in (part.weight.T, part.bias))
        layers.append(_linear(name, *arrays))
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        network = matched(layers, run, init, usual="pytorch")
    for name, array in module.named_parameters():
        # Short steps hide from any test of the values, but PyTorch counts the writes to a tensor.
        if init is None and array.grad is not None and array._version > 1:
            raise not_fresh(
                f"`{name}` holds a gradient and has changed since it was made, so it looks trained "
                "(if it is not, call `zero_grad()`)"
            )
    return network


def from_equinox(module: eqx.Module, *, init: str | None = None) -> StandardMLP:
    """Describe an Equinox MLP, with the checks of `from_torch`.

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
            if not all(one is None or eqx.is_array(one) for one in (part.weight, part.bias)):
                raise _unmapped(name, "its arrays are wrapped, to freeze or reparametrise them")
            layers.append(_linear(name, part.weight.T, part.bias))
        elif is_layer(part) or eqx.is_inexact_array(part):
            raise _unmapped(name, type(part).__name__ if is_layer(part) else "array")

    def places(tree: eqx.Module) -> list[Any]:
        parts = [part for part in jax.tree.leaves(tree, is_layer) if is_layer(part)]
        return [array for part in parts for array in (part.weight, part.bias)]

    def forward(arrays: Sequence[jax.Array], x: jax.Array, training: bool) -> Any:
        twin = eqx.tree_at(places, module, [array.T for array in arrays])
        twin = eqx.nn.inference_mode(twin, not training)
        options = _mode(twin.__call__, training, key=jax.random.key(0))
        return jax.vmap(lambda row: one_array(twin(row, **options), jax.Array))(x)

    return matched(layers, _differentiated(forward), init, usual="pytorch")


def from_flax(module: Any, *, inputs: int | None = None, init: str | None = None) -> StandardMLP:
    """Describe a Flax MLP, with the checks of `from_torch`.

    Args:
        module: an `nnx.Module` or a `linen.Module`, which takes a batch.
        inputs: the number of inputs, which a Linen module does not know.
        init: as for `from_torch`.

    Returns:
        The StandardMLP of the same width, depth, activation and initialisation.
    """
    from flax import linen

    layers, forward = _linen(module, inputs) if isinstance(module, linen.Module) else _nnx(module)
    return matched(layers, _differentiated(forward), init, usual="flax")


def _nnx(module: Any) -> tuple[list[Linear], Callable[..., Any]]:
    from flax import nnx  # only here: it fails to import on some JAX releases where Linen works

    if not isinstance(module, nnx.Module):
        raise TypeError(f"`module` must be a Flax module, not {type(module).__name__}")
    layers: list[Linear] = []
    owners: dict[object, str] = {}
    parts = [(".".join(map(str, path)), part) for path, part in nnx.iter_graph(module)]
    for name, part in parts:
        if isinstance(part, nnx.Module):
            _check_flax_layer(name, part, (nnx.Linear, nnx.Sequential, nnx.List, nnx.Dict))
        if isinstance(part, nnx.Linear):
            if not part.use_bias or part.bias is None:
                raise _unmapped(name, "it has no bias")
            for label, array in (f"{name}.kernel", part.kernel), (f"{name}.bias", part.bias):
                if not isinstance(array, nnx.Param):
                    raise _unmapped(label, _FROZEN)
                _claim(owners, id(array), label)
            layers.append(_linear(name, part.kernel[...], part.bias[...]))
    for name, part in parts:
        if isinstance(part, nnx.Param) and id(part) not in owners:
            raise _unmapped(name, "a parameter outside the linear layers")

    def forward(arrays: Sequence[jax.Array], x: jax.Array, training: bool) -> Any:
        twin = nnx.clone(module)
        twin.train() if training else twin.eval()
        parts = list(nnx.iter_graph(twin))
        own = [v for _, p in parts if isinstance(p, nnx.Linear) for v in (p.kernel, p.bias)]
        for variable, array in zip(own, arrays, strict=True):
            variable.set_value(array)
        state = [(path, v, v.get_raw_value()) for path, v in parts if isinstance(v, nnx.Variable)]
        outputs = twin(x, **_mode(twin.__call__, training))
        for path, variable, before in state:
            if variable.get_raw_value() is not before:
                if isinstance(variable, nnx.RngState):
                    raise UnmappedError.random(training)
                raise _unmapped(".".join(map(str, path)), _CHANGING)
        return outputs

    return layers, forward


def _linen(module: Any, inputs: int | None) -> tuple[list[Linear], Callable[..., Any]]:
    from flax import linen
    from flax.traverse_util import flatten_dict, unflatten_dict

    if inputs is None:
        raise ValueError("A Linen module does not know its inputs' size: pass `inputs=784`, say")
    module, bound = (module, None) if module.scope is None else module.unbind()
    example = jnp.zeros((1, as_int(inputs, "inputs")))
    paths: list[tuple[str, ...]] = []

    def watch(call: Callable[..., Any], arguments: tuple, keywords: dict, context: Any) -> Any:
        part = context.module
        if context.method_name == "__call__":
            _check_flax_layer(".".join(part.path), part, (linen.Dense, linen.Sequential))
            if isinstance(part, linen.Dense):
                if part.path in paths:
                    raise _unmapped(".".join(part.path), "it is used twice")
                paths.append(part.path)
        return call(*arguments, **keywords)

    with linen.intercept_methods(watch), explained(example):
        fresh = module.init(jax.random.key(0), example, **_mode(module.__call__, True))
    variables = flatten_dict(linen.meta.unbox(bound or fresh))
    places = [("params", *path, role) for path in paths for role in ("kernel", "bias")]
    for place in sorted(variables.keys() - places):
        raise _unmapped(".".join(place[1:]), f"a variable in `{place[0]}`, of no linear layer")
    layers = [
        _linear(".".join(path), variables.get(kernel), variables.get(bias))
        for path, kernel, bias in zip(paths, places[::2], places[1::2], strict=True)
    ]

    def forward(arrays: Sequence[jax.Array], x: jax.Array, training: bool) -> Any:
        tree = unflatten_dict(dict(zip(places, arrays, strict=True)))
        return module.apply(tree, x, **_mode(module.__call__, training))

    return layers, forward


def _differentiated(forward: Callable[..., Any]) -> Callable[..., Pass]:
    def run(arrays: Sequence[np.ndarray], x: np.ndarray, training: bool) -> Pass:
        outputs, backward = jax.vjp(
            lambda own: one_array(forward(own, jnp.asarray(x), training), jax.Array).astype(float),
            [jnp.asarray(array) for array in arrays],
        )
        return outputs, lambda signal: backward(
            signal.reshape(outputs.shape).astype(outputs.dtype)
        )[0]

    return run


def _mode(call: Callable[..., Any], training: bool, **others: Any) -> dict[str, Any]:
    """The arguments by which a forward pass, if it has them, is told that it is training."""
    usual = dict.fromkeys(("train", "training", "is_training"), training) | others
    usual |= dict.fromkeys(("deterministic", "inference"), not training)
    return {name: usual[name] for name in inspect.signature(call).parameters if name in usual}


def _claim(owners: dict[object, str], identity: object, name: str) -> None:
    if owners.setdefault(identity, name) != name:
        raise _unmapped(name, f"it is tied to `{owners[identity]}`")


def _check_flax_layer(name: str, part: object, known: tuple[type, ...]) -> None:
    if type(part).__module__.startswith("flax.") and not isinstance(part, known):
        raise _unmapped(name, type(part).__name__)


def _unmapped(name: str, cause: str) -> UnmappedError:
    return UnmappedError(
        f"Cannot map `{name}` ({cause}): a StandardMLP has only linear layers, each with its own "
        "trained weights and biases, and one activation between them"
    )


def _linear(name: str, weight: Any, bias: Any) -> Linear:
    if bias is None:
        raise _unmapped(name, "it has no bias")
    return Linear(name, np.asarray(weight, np.float32), np.asarray(bias, np.float32))

"""A module is imported as the network that it is, or refused with the cause."""

import copy
import random
import sys

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from scipy import stats

import dmft
from dmft.interop._initial_laws import Linear, law_of

SIZES = (5, 16), (16, 16), (16, 3)


def described(network):
    return network.width, network.depth, network.activation.name, network.init


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield torch


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=Exception)


def torch_mlp(torch, between=None, last=None, sizes=SIZES):
    """Its layers are declared out of order. `between` and `last` are given the module."""

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.c, self.a, self.b = (torch.nn.Linear(*sizes[n]) for n in (2, 0, 1))

        def forward(self, x):
            h = self.a(x.view(-1, sizes[0][0])).tanh()
            f = self.c(self.b(between(self, h) if between else h).tanh())
            return last(self, f) if last else f

    return Net()


def sequential(nn, between, width=16, depth=2):
    hidden = [(nn.Linear(width if n else 5, width), between()) for n in range(depth)]
    return nn.Sequential(*sum(hidden, ()), nn.Linear(width, 3))


@pytest.mark.torch
@pytest.mark.parametrize(
    ("layer", "name"),
    dict(
        Identity="linear",
        ReLU="relu",
        LeakyReLU="leaky_relu",
        GELU="gelu",
        Softplus="softplus",
        Sigmoid="sigmoid",
        SiLU="silu",
        ELU="elu",
        SELU="selu",
        Mish="mish",
        Softsign="soft_sign",
        LogSigmoid="log_sigmoid",
        ReLU6="relu6",
        Hardtanh="hard_tanh",
        Hardsigmoid="hard_sigmoid",
        Hardswish="hard_silu",
    ).items(),
)
def test_pytorchs_activations_are_told_apart(torch, layer, name):
    model = sequential(torch.nn, getattr(torch.nn, layer))
    assert described(dmft.from_torch(model)) == (16, 2, name, "pytorch")


@pytest.mark.torch
def test_harmless_ways_to_write_a_pytorch_mlp_are_read(torch):
    nn = torch.nn
    watched = torch_mlp(torch, lambda m, h: nn.functional.dropout(h, 0.0, m.training))
    watched.a.register_forward_hook(lambda *_: None)
    watched(torch.ones(5)).sum().backward()
    watched.register_buffer("fisher", torch.ones(3))
    for model in (watched, *(torch_mlp(torch).to(t) for t in (torch.bfloat16, torch.float64))):
        with torch.inference_mode():
            assert described(dmft.from_torch(model.eval())) == (16, 2, "tanh", "pytorch")
    he = sequential(nn, lambda: nn.GELU("tanh"), width=64)
    for layer in he[::2]:
        nn.init.kaiming_normal_(layer.weight), nn.init.zeros_(layer.bias)
    assert described(dmft.from_torch(he)) == (64, 2, "gelu_tanh", "he")
    for width, depth in (1, 1), (4, 20), (5000, 1):
        model = sequential(nn, lambda: nn.ReLU(inplace=True), width, depth)
        assert described(dmft.from_torch(model)) == (width, depth, "relu", "pytorch")


def train(model, torch, rate=0.01):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(3):
        model(torch.randn(8, 5)).square().mean().backward()
        optimizer.step()


def prune(layer):
    from torch.nn.utils import prune

    return prune.l1_unstructured(layer, "weight", 0.3)


def halve_backward(layer):
    layer.register_full_backward_hook(lambda _, below, above: (below[0] / 2,))


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, t: m.a.requires_grad_(False), "`a.weight` .it is frozen"),
        (lambda m, t: m.c.bias.requires_grad_(False), "`c.bias` .it is frozen"),
        (lambda m, t: setattr(m, "again", m.b), "`again.weight` .it is tied to `b.weight`"),
        (lambda m, t: setattr(m.b, "bias", m.a.bias), "`b.bias` .it is tied to `a.bias`"),
        (lambda m, t: setattr(m.b.bias, "data", m.a.bias.data), "`b.bias` .it is tied"),
        (lambda m, t: setattr(m.b, "bias", None), "`b` .it has no bias"),
        (lambda m, t: setattr(m, "gain", t.nn.Parameter(t.ones(1))), r"\(Net\)"),
        (lambda m, t: setattr(m, "drop", t.nn.Dropout()), r"`drop` \(Dropout\)"),
        (lambda m, t: setattr(m, "norm", t.nn.LayerNorm(16)), r"`norm` \(LayerNorm\)"),
        (lambda m, t: setattr(m, "b", t.nn.Linear(16, 8)), "one hidden width"),
        (lambda m, t: setattr(m, "b", t.nn.LazyLinear(16)), "`b.weight` .it has no values"),
        (lambda m, t: prune(m.b), "`b` .it is pruned"),
        (lambda m, t: t.nn.utils.weight_norm(m.b), "`b` .* reparametrised"),
        (lambda m, t: t.nn.utils.parametrizations.weight_norm(m.b), "`b` .* reparametrised"),
        (lambda m, t: m.b.weight.register_hook(lambda g: g / 2), "`b.weight` .it has a hook"),
        (lambda m, t: halve_backward(m.b), "`a`: .* not that of backpropagation"),
        (lambda m, t: m.b.register_forward_hook(lambda _, x, h: h + x[0]), "a hook"),
        (train, "do not look like a fresh draw"),
        (lambda m, t: train(m, t, 1e-7), "looks trained"),
        (lambda m, t: t.nn.init.ones_(m.b.bias), "biases of `b`"),
        (lambda m, t: t.nn.init.constant_(m.c.bias, 0.01), "biases of `c` .* are equal"),
        (lambda m, t: t.nn.init.zeros_(m.c.weight), "weights of `c` .* 48 of the 48 are 0"),
        (lambda m, t: t.nn.init.xavier_uniform_(m.b.weight), "weights of `b` .* too large"),
        (lambda m, t: m.b.weight.data.mul_(0.9), "weights of `b` .* too small"),
        (lambda m, t: m.b.weight.data.abs_(), "weights of `b` .* distribution"),
        (lambda m, t: m.b.weight.data[3].zero_(), "weights of `b` .* 16 of the 256 are 0"),
    ],
)
def test_a_changed_pytorch_module_is_refused(torch, change, message):
    model = torch_mlp(torch)
    change(model, torch)
    with pytest.raises(ValueError, match=message):
        dmft.from_torch(model)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("where", "code", "message"),
    [
        ("between", lambda m, h, t: h.detach(), "`a`: .* is zero"),
        ("between", lambda m, h, t: h.detach() if m.training else h, "`a`: in training"),
        ("between", lambda m, h, t: 0.99 * h + 0.01 * h.detach(), "`a`: .* not that of"),
        ("between", lambda m, h, t: t.nn.functional.dropout(h, 1e-6, m.training), "random"),
        ("between", lambda m, h, t: h * (np.random.rand() < 2), "random"),
        ("between", lambda m, h, t: h * (random.random() < 2), "random"),
        ("between", lambda m, h, t: h if m.training else h / 2, "in evaluation mode"),
        ("between", lambda m, h, t: m.b(h).tanh(), "used twice"),
        ("between", lambda m, h, t: (m.b.weight.data.clamp_(-1, 1), h)[1], "`b.weight` .calling"),
        ("last", lambda m, f, t: f.detach(), "`c`: .* is zero"),
        ("last", lambda m, f, t: f.log_softmax(1), "a final softmax"),
        ("last", lambda m, f, t: f.mean(), "not these layers"),
        ("last", lambda m, f, t: (f, f), "returns a tuple"),
        ("last", lambda m, f, t: dict(logits=f), "returns a dict"),
        ("last", lambda m, f, t: None, "returns a NoneType"),
        ("last", lambda m, f, t: m.heads[0](f), "raised AttributeError"),
    ],
)
@pytest.mark.parametrize("init", [None, "pytorch"])
def test_another_pytorch_forward_pass_is_refused(torch, where, code, message, init):
    model = torch_mlp(torch, **{where: lambda m, h: code(m, h, torch)}).eval()
    with pytest.raises(ValueError, match=message):
        dmft.from_torch(model, init=init)


@pytest.mark.torch
def test_init_takes_the_architecture_whatever_the_weights_hide(torch):
    model = torch_mlp(torch)
    torch.nn.init.zeros_(model.c.weight)
    assert described(dmft.from_torch(model, init="he")) == (16, 2, "tanh", "he")


@pytest.mark.torch
def test_the_module_and_the_random_streams_are_left_alone(torch):
    noisy = torch_mlp(torch, lambda m, h: h + torch.rand(1) + np.random.rand() + random.random())
    model = torch_mlp(torch).double().eval()

    def state():
        streams = torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()
        arrays = [(p.detach().numpy(), p.grad) for p in model.parameters()]
        return copy.deepcopy((streams, arrays, model.training))

    before = state()
    dmft.from_torch(model)
    with pytest.raises(ValueError, match="random"):
        dmft.from_torch(noisy)
    np.testing.assert_equal(state(), before)


class Compact(linen.Module):
    between: object = lambda self, h, train: h
    last: object = lambda f: f
    bias_init: object = linen.initializers.zeros

    @linen.compact
    def __call__(self, x, train=False):
        h = self.between(self, linen.gelu(linen.Dense(16, bias_init=self.bias_init)(x)), train)
        return self.last(linen.Dense(3)(h))


def test_a_linen_module_is_read_without_nnx(monkeypatch):
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    monkeypatch.delattr(flax, "nnx", raising=False)
    assert described(dmft.from_flax(Compact(), inputs=5)) == (16, 1, "gelu_tanh", "flax")
    with pytest.raises(ValueError, match="pass `inputs="):
        dmft.from_flax(Compact())


def counted(module, h, train):
    module.variable("counts", "calls", jnp.zeros, ())
    return h


def twice(module, h, train):
    layer = linen.Dense(16, name="shared")
    return layer(linen.gelu(layer(h)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(between=lambda m, h, t: jax.lax.stop_gradient(h)), "`Dense_0`: .* is zero"),
        (dict(between=lambda m, h, t: linen.LayerNorm()(h)), r"`LayerNorm_0` \(LayerNorm"),
        (dict(between=lambda m, h, t: linen.Dropout(0.1)(h, False) if t else h), r"\(Dropout"),
        (dict(between=lambda m, h, t: h * m.param("gain", linen.ones_init(), ())), "`gain`"),
        (dict(between=counted), "`calls` .a variable in `counts`"),
        (dict(between=twice), "`shared` .it is used twice"),
        (dict(bias_init=linen.initializers.ones), "biases of `Dense_0`"),
        (dict(last=lambda f: (f, f)), "returns a tuple"),
    ],
)
def test_another_linen_module_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        dmft.from_flax(Compact(**options), inputs=5)


def test_a_bound_linen_module_is_judged_by_its_own_weights():
    fresh = Compact().init(jax.random.key(1), jnp.zeros((1, 5)))
    assert dmft.from_flax(Compact().bind(fresh), inputs=5).init == "flax"
    with pytest.raises(ValueError, match="fresh draw"):
        dmft.from_flax(Compact().bind(jax.tree.map(lambda a: a + 1e-3, fresh)), inputs=5)


def nnx_mlp(nnx, between=lambda module, h: h):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.c, self.a, self.b = (nnx.Linear(*SIZES[n], rngs=rngs) for n in (2, 0, 1))
            self.rngs, self.calls = rngs, nnx.Variable(jnp.zeros(()))

        def __call__(self, x):
            return self.c(nnx.gelu(self.b(between(self, nnx.gelu(self.a(x))))))

    return Net(nnx.Rngs(0))


def test_an_nnx_module_is_read_and_left_alone(nnx):
    model = nnx_mlp(nnx)
    before = np.array(model.b.kernel[...])
    assert described(dmft.from_flax(model)) == (16, 2, "gelu_tanh", "flax")
    np.testing.assert_array_equal(model.b.kernel[...], before)


def count(module, h):
    module.calls[...] += 1
    return h


def test_another_nnx_module_is_refused(nnx):
    for between, message in (
        (lambda m, h: jax.lax.stop_gradient(h), "`a`: .* is zero"),
        (lambda m, h: h + 0 * jax.random.normal(m.rngs(), h.shape), "random"),
        (count, "`calls` .calling the module changes it"),
    ):
        with pytest.raises(ValueError, match=message):
            dmft.from_flax(nnx_mlp(nnx, between))
    for change, message in (
        (lambda m: setattr(m.a, "kernel", nnx.Variable(m.a.kernel[...])), "`a.kernel` .* frozen"),
        (lambda m: setattr(m.b, "bias", m.a.bias), "`b.bias` .it is tied to `a.bias`"),
        (lambda m: setattr(m, "gain", nnx.Param(jnp.ones(()))), "`gain`"),
        (lambda m: setattr(m, "drop", nnx.Dropout(0.1, deterministic=True)), r"`drop` \(Dropout"),
        (lambda m: m.c.bias.set_value(jnp.full(3, 1e-4)), "biases of `c`"),
    ):
        model = nnx_mlp(nnx)
        change(model)
        with pytest.raises(ValueError, match=message):
            dmft.from_flax(model)


def test_equinox_modules_are_read_or_refused():
    key = jax.random.key(0)
    mlp = eqx.nn.MLP(5, 3, 16, 3, jax.nn.softplus, key=key)
    assert described(dmft.from_equinox(mlp)) == (16, 3, "softplus", "pytorch")

    def ending(function):
        return eqx.tree_at(lambda m: m.final_activation, mlp, function)

    for model, message in (
        (eqx.nn.Sequential([eqx.nn.Dropout()]), r"layers\[0\].*Dropout"),
        (eqx.tree_at(lambda m: m.layers[2], mlp, mlp.layers[1]), r"\[1\]` and `layers\[2\]` are"),
        (ending(jax.lax.stop_gradient), r"`layers\[3\]`: .* is zero"),
        (ending(lambda f: dict(logits=f)), "returns a dict"),
    ):
        with pytest.raises(ValueError, match=message):
            dmft.from_equinox(model)


def drawn(init, sizes, rng):
    """Each law as its library documents it."""
    layers = []
    for number, shape in enumerate(sizes):
        reach, bias = shape[0] ** -0.5, np.zeros(shape[1])
        if init == "pytorch":
            weight, bias = (rng.uniform(-reach, reach, size) for size in (shape, shape[1]))
        elif init == "he":
            weight = rng.normal(0, 2**0.5 * reach, shape)
        else:
            cut = stats.truncnorm(-2, 2)
            weight = cut.rvs(shape, rng) * reach / cut.std()
        layers.append(Linear(str(number), np.float32(weight), np.float32(bias)))
    return layers


@pytest.mark.parametrize("init", ["pytorch", "flax", "he"])
def test_fresh_weights_of_any_size_pass(init):
    rng = np.random.default_rng(0)
    for inputs, width, outputs in [(1, 1, 1), (2, 3, 1), (7, 30, 2)] * 5 + [(784, 300, 10)]:
        layers = drawn(init, [(inputs, width), (width, width), (width, outputs)], rng)
        assert law_of(layers, usual=init) == init
    assert law_of(layers, usual="flax" if init == "pytorch" else "pytorch") == init


def test_a_matrix_with_structure_is_refused_although_its_entries_look_right():
    rng = np.random.default_rng(0)
    first, last = drawn("he", [(100, 100), (100, 1)], rng)
    spike = np.outer(*rng.choice([-1, 1], (2, 100))) * 0.05
    for weight, message in (
        (2**0.5 * stats.ortho_group.rvs(100, random_state=rng), "orthogonal"),
        (first.weight * 0.875**0.5 + spike, "correlated"),
        (np.tile(first.weight[:, :50], 2), "equal"),
    ):
        with pytest.raises(ValueError, match=message):
            law_of([first._replace(weight=np.float32(weight)), last], usual="he")

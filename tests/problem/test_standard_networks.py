"""A StandardMLP is the network of a user's own script."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
import torch
from cases import assert_agree
from flax import linen, nnx
from torch import nn

import dmft
from dmft.problem._protocol import minibatches

slow = pytest.mark.slow
RNG = np.random.default_rng(0)
TASKS = [dmft.Task(RNG.normal(size=(12, 5)), labels=RNG.permutation(12) % 3) for _ in range(2)]
LAYERS = ("weight_1", "bias_1", "weight_2", "bias_2", "readout", "output_bias")


def sequential(width=16, between=nn.ReLU):
    layers = nn.Linear(5, width), between(), nn.Linear(width, width), between()
    return nn.Sequential(*layers, nn.Linear(width, 3))


def adamw(model, width):
    """What the docs tell a user to write, for a rate of 0.01 and a decay of 0.5."""
    sizes = dict(width=width, inputs=5, outputs=3, learning_rate=0.01, eps=1e-3)
    raw = dmft.raw_parameters(dmft.from_torch(sequential()), optimizer="adam", **sizes)
    groups = [
        dict(params=[p], lr=r.learning_rate, eps=r.eps, weight_decay=0.5 * 0.01 / r.learning_rate)
        for p, r in zip(model.parameters(), raw.values(), strict=True)
    ]
    return torch.optim.AdamW(groups)


def sgd(model, width):
    sizes = dict(width=width, inputs=5, outputs=3, learning_rate=0.2)
    raw = dmft.raw_parameters(dmft.from_torch(sequential()), **sizes).values()
    pairs = zip(model.parameters(), raw, strict=True)
    return torch.optim.SGD([dict(params=[p], lr=r.learning_rate) for p, r in pairs])


@pytest.mark.parametrize(
    ("width", "ours", "theirs"),
    [
        (16, dict(optimizer=optax.adam(0.01)), lambda m, _: torch.optim.Adam(m.parameters(), 0.01)),
        (16, dict(learning_rate=0.2), lambda m, _: torch.optim.SGD(m.parameters(), 0.2)),
        pytest.param(
            48, dict(optimizer=optax.adamw(0.01, eps=1e-3, weight_decay=0.5)), adamw, marks=slow
        ),
        pytest.param(48, dict(learning_rate=0.2), sgd, marks=slow),
    ],
    ids=["Adam", "SGD", "wider AdamW", "wider SGD"],
)
def test_a_pytorch_script_agrees_step_by_step(width, ours, theirs):
    training = dmft.GradientDescent(steps=9, batch_size=4, loss="cross_entropy", **ours)
    solver, record = dmft.FiniteWidth(width=width, replicas=1), dmft.Record(checkpoint=True)
    network = dmft.StandardMLP(width=16, depth=2)
    solution = dmft.solve(network, TASKS, training, solver, record=record)

    model, start = sequential(width), dmft.raw_weights(solution, trained=False)
    for parameter, name in zip(model.parameters(), LAYERS, strict=True):
        parameter.data = torch.tensor(start[name].T)
    x = torch.tensor(np.concatenate([task.x for task in TASKS]))
    labels = torch.tensor(np.concatenate([task.labels for task in TASKS])).long()
    optimizer, outputs = theirs(model, width), [model(x).detach()]
    for step, places in enumerate(minibatches([[12], [12]], (9, 9), 4, 0, 0).places[:-1]):
        rows = 12 * (step // 9) + np.array(places)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), labels[rows]).backward()
        optimizer.step()
        outputs.append(model(x).detach())
    np.testing.assert_allclose(solution.outputs, torch.stack(outputs), atol=2e-5)


@pytest.mark.parametrize(
    ("init", "largest"), [("pytorch", 3**0.5), ("flax", 2 / 0.87962566), ("he", np.inf)]
)
def test_the_initial_weights_are_those_that_are_exported(init, largest):
    network = dmft.StandardMLP(width=64, depth=2, init=init)
    task, idle = dmft.Task(np.eye(5), np.eye(5, 256)), dict(learning_rate=0, steps=0)
    solver, record = dmft.FiniteWidth(width=256, replicas=1), dmft.Record(checkpoint=True)
    solution = dmft.solve(network, task, dmft.GradientDescent(**idle), solver, record=record)
    raw = dmft.raw_parameters(network, width=256, inputs=5, outputs=256, learning_rate=1)
    for name, array in dmft.raw_weights(solution).items():
        assert array.shape == raw[name].shape
        assert array.std() == pytest.approx(raw[name].init, rel=3 / array.size**0.5), name
        assert not raw[name].init or np.abs(array).max() <= 1.0001 * largest * raw[name].init


@slow
@pytest.mark.parametrize("solver", [dmft.Causal, dmft.FixedPoint])
def test_wider_networks_meet_the_limit_under_plain_descent(solver):
    training = dmft.GradientDescent(learning_rate=0.2, steps=10, loss="cross_entropy")
    problem = dmft.StandardMLP(width=16), TASKS, training
    wide = dmft.solve(*problem, dmft.FiniteWidth(width=4096, replicas=32))
    assert_agree(dmft.solve(*problem, solver(samples=1024)), wide)


class Functional(nn.Module):
    def __init__(self, last=lambda f: f):
        super().__init__()
        self.out, self.hidden, self.last = nn.Linear(32, 3), nn.Linear(6, 32), last

    def forward(self, x):
        return self.last(self.out(torch.tanh(self.hidden(x.view(-1, 6)))))


class Compact(linen.Module):
    between: object = linen.silu

    @linen.compact
    def __call__(self, x):
        return linen.Dense(3)(self.between(linen.Dense(32)(x)))


def test_each_librarys_modules_are_read():
    torch.manual_seed(0)
    he, rngs = sequential(64), nnx.Rngs(0)
    for layer in he[::2]:
        nn.init.kaiming_normal_(layer.weight), nn.init.zeros_(layer.bias)
    layers = nnx.Linear(5, 32, rngs=rngs), nnx.relu, nnx.Linear(32, 2, rngs=rngs)
    mlp = eqx.nn.MLP(5, 2, 24, 3, jax.nn.softplus, key=jax.random.key(0))
    for found, expected in (
        (dmft.from_torch(sequential(between=nn.GELU)), (16, 2, "gelu", "pytorch")),
        (dmft.from_torch(sequential(between=nn.LeakyReLU)), (16, 2, "leaky_relu", "pytorch")),
        (dmft.from_torch(Functional()), (32, 1, "tanh", "pytorch")),
        (dmft.from_torch(he), (64, 2, "relu", "he")),
        (dmft.from_equinox(mlp), (24, 3, "softplus", "pytorch")),
        (dmft.from_flax(nnx.Sequential(*layers)), (32, 1, "relu", "flax")),
        (dmft.from_flax(Compact(), inputs=7), (32, 1, "silu", "flax")),
    ):
        assert (found.width, found.depth, found.activation.name, found.init) == expected


def scaled_up():
    model = sequential()
    model[2].weight.data *= 3
    return model


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda: dmft.from_torch(sequential(between=nn.Dropout)), r"`1` \(Dropout\)"),
        (lambda: dmft.from_torch(sequential(between=lambda: nn.LayerNorm(16))), "`1` .LayerNorm"),
        (lambda: dmft.from_torch(nn.Sequential(nn.Linear(2, 2, bias=False))), "`0` .* no bias"),
        (lambda: dmft.from_torch(nn.Sequential(*map(nn.Linear, (5, 8, 4), (8, 4, 2)))), "map `1`"),
        (lambda: dmft.from_torch(Functional(lambda f: f.log_softmax(1))), "a final softmax"),
        (lambda: dmft.from_torch(scaled_up()), "`2` do not look like"),
        (lambda: dmft.from_equinox(eqx.nn.Sequential([eqx.nn.Dropout()])), r"layers\[0\].*Dropout"),
        (lambda: dmft.from_flax(Compact(linen.LayerNorm()), inputs=4), "`between` .LayerNorm"),
        (lambda: dmft.from_flax(Compact()), "pass `inputs="),
    ],
)
def test_the_first_layer_that_cannot_be_mapped_is_named(read, message):
    with pytest.raises(ValueError, match=message):
        read()

"""Models that others have published, as their own packages define them."""

from unittest import mock

import numpy as np
import pytest
from cases import rms

import dmft

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:Training did no better")]


@pytest.fixture
def models(torch):
    # Its compiled operators, which no model here uses, do not load beside a CPU build of PyTorch.
    with mock.patch("torch.library.register_fake", lambda *_, **__: lambda function: function):
        return pytest.importorskip("torchvision.models")


def test_resnet_18_is_read(torch, models):
    """The import itself compares outputs and gradients with the module's."""
    network = dmft.from_torch(models.resnet18(num_classes=10), torch.randn(4, 3, 32, 32))
    laws = {name: (law, std) for name, law, std in network.laws}
    roles = [network._role_of(name) for name in laws]
    assert [roles.count(role) for role in ("input", "hidden", "readout", "fixed")] == [1, 19, 1, 1]
    assert laws["layer2.0.conv1.weight"] == ("normal", pytest.approx((2 / (128 * 9)) ** 0.5))
    assert network.width == 512 and len(network._traced.layout.running) == 20


@pytest.mark.usefixtures("models")  # transformers imports torchvision
def test_a_small_gpt_2_trains_as_it_does_in_pytorch(torch):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=11, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    fixed = dict(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **fixed, use_cache=False))
    tokens = torch.randint(11, (4, 6))
    network = dmft.from_torch(model, tokens, output="logits")
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
    labels = np.c_[tokens[:, 1:], [-100] * 4]
    solution = dmft.solve(
        network,
        dmft.Task(tokens, labels=labels, classes=11),
        dmft.GradientDescent(optimizer=optimizer, steps=4, loss="cross_entropy"),
        dmft.FiniteWidth(replicas=1),
        record=dmft.Record(per_phase=1, checkpoint=True),
    )
    for name, array in dmft.raw_weights(solution, trained=False).items():
        model.get_parameter(name).data.copy_(torch.tensor(array))
    for _ in range(4):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    expected = model(tokens, labels=tokens)
    assert rms(solution.outputs[-1], solution.outputs[0]) > 0.1
    np.testing.assert_allclose(solution.outputs[-1], expected.logits.flatten(1).detach(), atol=2e-4)
    assert float(solution.loss[-1, 0]) == pytest.approx(expected.loss.item(), rel=1e-4)

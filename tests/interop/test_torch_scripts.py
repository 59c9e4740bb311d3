"""The rest of a PyTorch script: its data, optimiser, scheduler and loss."""

import jax.numpy as jnp
import numpy as np
import pytest
from cases import rms

import dmft
from dmft.problem._losses import as_loss

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:Training did no better")]
KEEP = dmft.Record(per_phase=1, checkpoint=True)
NAMES = {"0.weight": "weight_1", "0.bias": "bias_1", "2.weight": "readout", "2.bias": "output_bias"}


@pytest.fixture
def script(torch):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2))
    return model, dmft.from_torch(model), torch.randn(6, 5), torch.randn(6, 2)


@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [
        ("SGD(all, 0.1, momentum=0.8, dampening=0.3, weight_decay=0.1)", "StepLR(o, 2, 0.5)"),
        ("SGD([dict(params=last, lr=0.3), dict(params=first)], 0.1, 0.5, nesterov=True)", None),
        ("Adam(all, weight_decay=0.1, amsgrad=True)", "OneCycleLR(o, 0.1, total_steps=6)"),
        (
            "AdamW([dict(params=last, weight_decay=0), dict(params=first)], 0.05)",
            "CosineAnnealingLR(o, 6, 0.01)",
        ),
        ("RMSprop(all, momentum=0.5, centered=True)", "LambdaLR(o, lambda n: 1 / (1 + n))"),
        ("Adagrad(last, 0.1, lr_decay=0.2, initial_accumulator_value=0.1)", None),
    ],
)
def test_optimisers_and_schedulers_take_pytorchs_steps(torch, script, optimizer, scheduler):
    model, network, x, y = script
    parts = dict(all=model.parameters(), first=model[0].parameters(), last=model[2].parameters())
    optimizer = eval(optimizer, vars(torch.optim) | parts)
    scheduler = scheduler and eval(scheduler, vars(torch.optim.lr_scheduler) | dict(o=optimizer))
    loss = torch.nn.MSELoss()
    training = dmft.GradientDescent(optimizer=optimizer, scheduler=scheduler, steps=6, loss=loss)
    solution = dmft.solve(
        network, dmft.Task(x, y), training, dmft.FiniteWidth(replicas=1), record=KEEP
    )
    drawn = dmft.raw_weights(solution, trained=False)
    model.load_state_dict({name: torch.tensor(drawn[own].T) for name, own in NAMES.items()})
    for _ in range(6):
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
        scheduler and scheduler.step()
    assert rms(solution.outputs[-1], solution.outputs[0]) > 0.02
    np.testing.assert_allclose(solution.outputs[-1], model(x).detach(), atol=2e-5)
    np.testing.assert_allclose(solution.loss[-1, 0], loss(model(x), y).item(), rtol=1e-4)


def test_a_scheduler_follows_the_epochs_of_a_loader(torch, script):
    from dmft.problem._checks import check

    model, network, x, y = script
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 2, shuffle=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD(model.parameters(), 1), 0.5)
    for every, halvings in (None, [0, 0, 0, 1, 1, 1]), ("step", range(6)):
        training = dmft.GradientDescent(scheduler=scheduler, scheduler_every=every, epochs=2)
        settled = check(network, [dmft.Task(loader)] * 2, training)[1]
        assert settled.batch_size == 2 and scheduler.last_epoch == 0
        np.testing.assert_allclose(
            settled.optimizer.table[:, :, 0, 0], [0.5 ** np.array(halvings)] * 2
        )


def test_what_a_script_has_and_dmft_cannot_follow_is_refused(torch, script):
    model, network, x, y = script
    optim, nn, schedulers = torch.optim, torch.nn, torch.optim.lr_scheduler
    sgd, other = optim.SGD(model.parameters()), optim.SGD(nn.Linear(5, 2).parameters())
    for options, message in (
        (dict(optimizer=optim.LBFGS(model.parameters())), "PyTorch optimiser 'LBFGS'"),
        (dict(optimizer=optim.SGD(model.parameters(), maximize=True)), "`maximize`"),
        (dict(scheduler=schedulers.ReduceLROnPlateau(sgd)), "fixed schedule"),
        (dict(optimizer=sgd, scheduler=schedulers.StepLR(other, 1)), "another optimiser"),
        (dict(optimizer=other), "other parameters than this network's"),
        (dict(optimizer=sgd, loss=nn.MSELoss(reduction="sum")), "mean over the batch"),
        (dict(optimizer=sgd, loss=nn.CrossEntropyLoss(torch.ones(2))), r"`Task\(weights=\)`"),
        (dict(optimizer=sgd, loss=nn.NLLLoss()), "ends in `log_softmax`"),
        (dict(optimizer=sgd, loss=nn.CTCLoss()), "PyTorch loss 'CTCLoss'"),
    ):
        with pytest.raises(ValueError, match=message):
            dmft.solve(network, dmft.Task(x, y), dmft.GradientDescent(steps=1, **options))
    with pytest.raises(ValueError, match="that of a module"):
        dmft.solve(dmft.MLP(), dmft.Task(x, y), dmft.GradientDescent(steps=1, optimizer=sgd))


def test_the_losses_have_pytorchs_values(torch):
    nn, f, y = torch.nn, torch.randn(7, 3), torch.randn(7, 3).softmax(1)
    for loss in (
        *(nn.MSELoss(), nn.L1Loss(), nn.HuberLoss(delta=0.4), nn.SmoothL1Loss(beta=0.4)),
        *(nn.BCEWithLogitsLoss(), nn.BCELoss(), nn.CrossEntropyLoss(label_smoothing=0.2)),
        *(nn.functional.cross_entropy, nn.functional.mse_loss),
    ):
        given = f.sigmoid() if isinstance(loss, nn.BCELoss) else f
        padded = [jnp.pad(jnp.asarray(x), ((0, 0), (0, 2))) for x in (given, y)]
        found = as_loss(loss)(*padded, jnp.arange(5) < 3).mean()
        assert float(found) == pytest.approx(loss(given, y).item(), rel=1e-5), loss


def test_datasets_subsets_and_loaders_give_their_examples(torch):
    data, x, labels = torch.utils.data, torch.randn(600, 1, 2, 2), torch.randint(3, (600,))
    whole, rows = data.TensorDataset(x, labels), [5, 2, 9, 11]
    sampled = data.DataLoader(whole, 3, sampler=data.SubsetRandomSampler(rows))
    stream = torch.get_rng_state()
    for given, own in (whole, slice(None)), (data.Subset(whole, rows), rows), (sampled, rows):
        task = dmft.Task(given, classes=3, test=data.DataLoader(whole, 7, shuffle=True))
        np.testing.assert_array_equal(task.x, x[own])
        np.testing.assert_array_equal(task.labels, labels[own])
        np.testing.assert_array_equal(task.test.labels, labels)
    assert torch.equal(stream, torch.get_rng_state())

    class Augmented(data.TensorDataset):
        def __getitem__(self, row):
            return x[row] + torch.rand(1), labels[row]

    for given, message in (
        (Augmented(x), "random transforms"),
        (data.TensorDataset(x, labels, labels), "must be a pair"),
        (
            data.DataLoader(whole, sampler=data.WeightedRandomSampler([1.0] * 600, 600)),
            "`weights=`",
        ),
        (data.DataLoader([(torch.ones(n), 0) for n in (1, 2)]), "one shape"),
        (data.Subset(whole, []), "empty"),
    ):
        with pytest.raises(ValueError, match=message):
            dmft.Task(given)

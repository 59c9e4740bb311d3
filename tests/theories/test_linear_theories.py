import jax
import numpy as np
import pytest
from cases import DESCENT, ENDS, SMALL, approx, random_tasks

import dmft
from dmft.theories import similarity, small_richness


def test_the_published_and_the_known_values():
    assert similarity.residual(similarity=0.5, richness=1) == approx(-0.29070, abs=1e-5)
    rho = np.linspace(-1, 1, 9)
    lazy = similarity.residual(similarity=rho, richness=0, target_norm=2)
    np.testing.assert_allclose(lazy, -2 * rho * (1 - rho), atol=1e-6)


@pytest.mark.parametrize("solver", [dmft.Exact(), SMALL])
@pytest.mark.parametrize(("rho", "richness"), [(0.5, 1), (0.2, 3), (-0.6, 0.5), (0, 2), (1, 1)])
def test_the_similarity_model_equals_training(solver, rho, richness):
    model = dict(similarity=rho, examples=3, target_norm=1.5)
    network = dmft.MLP(activation="linear", richness=richness)
    flow = dmft.GradientFlow(duration=30)
    loss = dmft.solve(network, dmft.data.similar(**model), flow, solver, record=ENDS).loss_matrix
    assert loss[1, 0] == approx(similarity.forgetting(richness=richness, **model), abs=1e-4)
    assert loss[0, 1] == approx(similarity.transfer_loss(**model), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 2])
def test_the_expansion_errs_at_fourth_order(depth):
    with jax.enable_x64():
        tasks = random_tasks()
        training = dmft.GradientDescent(learning_rate=0.2, steps=20)
        expansion = small_richness.expand(
            dmft.MLP(depth=depth, activation="linear"), tasks, training
        )

        def error(richness):
            network = dmft.MLP(depth=depth, activation="linear", richness=richness)
            solution = dmft.solve(network, tasks, training, dmft.Exact(), record=ENDS)
            return float(dmft.analysis.forgetting(solution).value - expansion(richness))

        assert np.log2(error(0.02) / error(0.01)) == approx(4, abs=0.05)


def test_the_expansion_needs_a_linear_network():
    with pytest.raises(ValueError, match="linear network"):
        small_richness.expand(dmft.MLP(), random_tasks(), DESCENT)

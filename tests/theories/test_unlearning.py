"""The fast-slow equations, against known values and real SGD."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import approx
from scipy.integrate import solve_ivp

from dmft.theories import unlearning

pytestmark = pytest.mark.optimized

slow = pytest.mark.slow


@slow
def test_a_student_that_learns_and_one_that_unlearns():
    learns = unlearning.trajectory((1, 0.5), (1, 1), 1, [0, 1.6, 1.63, 1.66, 2, 100])
    np.testing.assert_allclose(learns.alignment[4:], [0.957395, 1], rtol=1e-4)
    np.testing.assert_allclose(learns.scale[4:], [1.410247, 4 / 3], rtol=1e-4)
    loses = unlearning.trajectory((1, 0.5), (1, -0.5), 1, learns.times)
    assert np.argmax(loses.alignment) == 2
    np.testing.assert_allclose(loses.alignment[np.array([2, 5])], [0.415333, 0.176554], rtol=1e-4)
    assert loses.scale[-1] == approx(4.523691, rel=1e-4)
    assert (np.diff(loses.loss) < 0).all()
    at = (1, 0.5), (1, -0.5), loses.alignment[-1]
    assert unlearning.critical_manifold(*at) == approx(loses.scale[-1], rel=1e-3)
    assert unlearning.slow_flow(*at) == approx(
        unlearning.velocity(*at, loses.scale[-1])[1], rel=0.01
    )


@slow
@pytest.mark.parametrize(
    ("student", "teacher", "exponent"),
    [
        ((1, 0.5, 0, 0), (1, -0.5), 1 / 3),
        ((1, 0.5, 0, 0), (1, 0), 1 / 4),
        ((1, 0, 0, 0.1), (1, 0, 0, -0.1), 1 / 5),
        ((1, 0, 0.2, 0), (1, 0, 0), 1 / 6),
    ],
)
def test_the_predicted_and_the_fitted_exponent(student, teacher, exponent):
    with jax.enable_x64():
        predicted = unlearning.asymptote(student, teacher)
        path = unlearning.trajectory(student, teacher, 2, np.geomspace(1e7, 1e8, 5))
        assert predicted.exponent == approx(exponent)
        assert path.exponent() == approx(exponent, rel=0.01)
        assert path.scale[-1] == approx(predicted.prefactor * 1e8**exponent, rel=0.01)


@slow
def test_the_verdict_changes_at_the_known_scale():
    def verdict(teacher, scale):
        return bool(unlearning.unlearns((1, 0.5, 0.2), teacher, scale))

    assert [verdict((1, -0.5, 1), scale) for scale in (0.01, 3.49, 3.51, 100)] == [0, 0, 1, 1]
    assert [verdict((-1, -0.5, -1), scale) for scale in (3.49, 3.51)] == [0, 1]
    assert not verdict((1, 1), 100)


@slow
def test_gradients_match_finite_differences():
    def final(point):
        return unlearning.trajectory((1, point[0]), (1, -0.5), point[1], [20.0]).alignment[0]

    with jax.enable_x64():
        point, moves = jnp.array([0.5, 1.0]), 1e-4 * jnp.eye(2)
        expected = [(final(point + move) - final(point - move)) / 2e-4 for move in moves]
        np.testing.assert_allclose(jax.jit(jax.grad(final))(point), expected, rtol=1e-4)


def test_a_function_is_expanded_and_a_constant_term_is_refused():
    found = unlearning.hermite(lambda x: x + 0.5 * (x**2 - 1), order=4)
    np.testing.assert_allclose(found, [1, 0.5, 0, 0], rtol=1e-5)
    relu = unlearning.hermite("relu", center=True, order=24)
    np.testing.assert_allclose(relu[:3], [0.5, (8 * np.pi) ** -0.5, 0], rtol=1e-5)
    with pytest.warns(UserWarning, match="miss"):
        unlearning.hermite("relu", center=True, order=2)
    with pytest.raises(ValueError, match="constant Hermite term"):
        unlearning.trajectory("relu", (1,), 1, [1])
    with pytest.raises(ValueError, match="He₁ term"):
        unlearning.unlearns((0, 1), (1, 1), 1)


@slow
@pytest.mark.parametrize(
    ("teacher", "times", "alignment"),
    [((1, 1), [2, 5], [0.957395, 1]), ((1, -0.5), [1.63], [0.415333])],
)
def test_real_sgd_reaches_the_published_alignment(teacher, times, alignment):
    real = unlearning.simulate((1, 0.5), teacher, 1, times, replicas=3).alignment
    np.testing.assert_allclose(real.value, alignment, atol=0.02)


@slow
def test_real_sgd_unlearns_as_the_equations_integrated_here_do():
    def velocity(_, state):
        r, a = state  # S = R − R²/2 and T = R² + R⁴/2
        pull = 2 * (1 - r) - a * (2 * r + 2 * r**3)
        return a * (1 - r * r) * pull / 2, r - r * r / 2 - a * (r * r + r**4 / 2)

    expected = solve_ivp(velocity, (0, 20), (0, 1), t_eval=[5, 20], rtol=1e-8).y[0]
    real = unlearning.simulate((1, 0.5), (1, -0.5), 1, [5, 20], replicas=3).alignment
    np.testing.assert_allclose(real.value, expected, atol=0.02)

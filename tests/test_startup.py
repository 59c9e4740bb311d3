"""What `import dmft` and a first solve leave until it is needed."""

import subprocess
import sys

import numpy as np
import pytest
from scipy.stats import qmc

from dmft.solvers.population._sampling import SOBOL_DIMENSIONS, direction_numbers

FIRST_SOLVE = """
import sys, dmft
heavy = {"diffrax", "matplotlib", "pandas", "xarray", "scipy.stats", "dmft.theories"}
print(sorted(heavy & set(sys.modules)))
training = dmft.GradientDescent(learning_rate=0.1, steps=2)
dmft.solve(dmft.MLP(), dmft.Task([[1.0]], [1.0]), training, dmft.Causal(samples=16, replicas=2))
print(sorted(heavy & set(sys.modules)), "theories" in dir(dmft))
"""


@pytest.mark.slow
def test_a_first_solve_loads_no_library_that_it_does_not_use():
    printed = subprocess.check_output([sys.executable, "-c", FIRST_SOLVE], text=True)
    assert printed.splitlines() == ["[]", "[] True"]


def test_the_stored_direction_numbers_give_scipys_sobol_points():
    dimensions, bits = 2 * SOBOL_DIMENSIONS + 1, 12  # the readout, the bias and the inputs
    index = np.arange(2**bits)
    digits = ((index ^ index >> 1)[:, None] >> np.arange(bits)) & 1  # SciPy's order is Gray's
    points = np.bitwise_xor.reduce(digits[..., None] * direction_numbers(dimensions, bits), axis=1)
    expected = qmc.Sobol(dimensions, scramble=False).random_base2(bits) * 2**bits
    np.testing.assert_array_equal(points, expected)

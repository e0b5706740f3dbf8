"""NIST's certified regressions, written as a plain squared loss, under default settings."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import reference_entries
from numpy.testing import assert_allclose

import mest_jax as mx

NONLINEAR = reference_entries("nist/nist.json")
LINEAR = reference_entries("nist/linear.json")
pytestmark = pytest.mark.skipif(not NONLINEAR, reason="../shared/reference is not here")


def fit(problem, start):
    curve = eval(f"lambda b, x: {problem['model']}", {"jnp": jnp})
    data = np.array(problem["x"]), np.array(problem["y"])
    return mx.fit(lambda b, row: (row[1] - curve(b, row[0])) ** 2, start, data)


@pytest.mark.parametrize("name", NONLINEAR)
def test_nonlinear_from_both_starts(name):
    problem = NONLINEAR[name]
    for start in ("start1", "start2"):
        res = fit(problem, problem[start])
        assert res.status == "regular"
        assert_allclose(res.estimate, problem["certified_values"], rtol=1e-7)
        assert np.isfinite(res.se).all()


@pytest.mark.parametrize(("name", "digits"), [("Longley", 9), ("Filip", 6)])
def test_linear_from_zeros(name, digits):
    certified = LINEAR[name]["certified_values"]
    res = fit(LINEAR[name], np.zeros(len(certified)))
    assert res.status == "regular"
    assert_allclose(res.estimate, certified, rtol=10.0**-digits)

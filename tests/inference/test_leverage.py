"""Leverage corrections where the units' shares of the Jacobian cancel."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from helpers import assert_cov, least_squares, linear_data
from numpy.testing import assert_allclose

import mest_jax as mx
from mest_jax.inference.covariances import damping

N = 60
RNG = np.random.default_rng(3)
Z = np.c_[np.ones(N), RNG.normal(size=N)]
NOISE, ERROR = RNG.normal(size=(2, N))
NOISE -= Z @ np.linalg.lstsq(Z, NOISE)[0]
IV = mx.equations(lambda b, row: row[1] * (row[2] - row[0] @ b))


def weak(strength):
    """The first stage's slope is exactly `strength`."""
    X = np.c_[np.ones(N), strength * Z[:, 1] + NOISE]
    return X, Z, X[:, 1] + NOISE + ERROR


def leverages(X, Z, _):
    return np.sum(X @ np.linalg.inv(Z.T @ X) * Z, axis=1)


@pytest.mark.parametrize("kind", ["HC2", "HC3", "CR2", "CR3"])
def test_weak_instruments_get_a_finite_correction_that_is_continuous(kind):
    options = {"cluster": np.arange(N) % 4, "cov": "CR0"} if kind[0] == "C" else {}
    assert leverages(*weak(0.02)).max() > 1 > 2 * leverages(*weak(0.3)).max()

    def ratios(strength):
        res = mx.fit(IV, [0, 0], weak(strength), **options)
        return res.with_cov(kind).se / res.se

    # A jump would keep its size as the grid closes in on the largest step.
    strengths, largest = np.geomspace(0.02, 0.3, 9), []
    for _ in range(2):
        found = np.array([ratios(strength) for strength in strengths])
        assert ((found > 0.9) & (found < 2.5)).all()
        steps = np.abs(np.diff(found, axis=0)).max(1)
        strengths = np.geomspace(*strengths[steps.argmax() :][:2], 9)
        largest.append(steps.max())
    assert largest[1] < largest[0] / 2


def test_others_that_cancel_exactly_are_not_leverage_one():
    from scipy.optimize import brentq

    strength = brentq(lambda s: leverages(*weak(s)).max() - 1, 0.02, 0.3, xtol=1e-15)
    res = mx.fit(IV, [0, 0], weak(strength))
    assert (res.with_cov("HC3").se < 2.5 * res.se).all()
    assert_allclose(res.jackknife(exact=False).se, res.with_cov("HC3").se, rtol=0.05)


def test_moderate_leverage_of_either_sign_has_the_plain_formula():
    X, _, y = data = weak(0.4)
    h, res = leverages(*data), mx.fit(IV, [0, 0], data, cov="HC3")
    assert -0.5 < h.min() < 0 < h.max() < 0.5
    steps = np.linalg.solve(Z.T @ X, Z.T * (y - X @ res.estimate) / (1 - h))
    assert_cov(res.cov, steps @ steps.T, 1e-9)


def test_a_row_that_alone_determines_a_coefficient_of_weak_instruments_still_costs_it():
    X, _, y = weak(0.05)
    lone = np.arange(N) == 7
    res = mx.fit(IV, np.zeros(3), (np.c_[X, lone], np.c_[Z, lone], y), cov="HC3")
    assert np.isnan(res.se).tolist() == [False, False, True]


def test_a_loss_that_is_not_convex():
    """The Cauchy loss of two groups, whose curvatures nearly cancel in the middle."""
    y = np.r_[-1.2, -1.15, -1.1, 1.1, 1.15, 1.2, 0.0]
    curvature = (1 - y**2) / (1 + y**2) ** 2
    assert curvature[-1] / curvature.sum() > 1
    res = mx.fit(lambda m, y: jax.numpy.log1p((y - m) ** 2), 0.0, y)
    # The row of high leverage has no score, and the others' leverage is moderate.
    steps = y / (1 + y**2) / (curvature.sum() - curvature)
    assert_allclose(res.with_cov("HC3").se, np.linalg.norm(steps), rtol=1e-6)


@pytest.mark.parametrize("model", [least_squares, mx.equations(jax.grad(least_squares))])
def test_least_squares_keeps_the_textbook_value_at_any_leverage(model):
    X, y = linear_data(N)
    X[0, 1], X[1, 2] = 300, 9
    res = mx.fit(model, np.zeros(3), (X, y), cov="HC3")
    assert_cov(res.cov, sm.OLS(y, X).fit(cov_type="HC3").cov_params(), 1e-8)


def test_damping_is_continuous_where_real_eigenvalues_turn_complex():
    shares = [np.array([[0.52, 1.0], [gap, 0.52]]) for gap in (-1e-6, 0.0, 1e-6)]
    first, *rest = (damping.damped(share, np.zeros((0, 2, 2)), lambda _: 9.0) for share in shares)
    assert_allclose(rest, [first, first], atol=1e-3)
    assert 0.5 < first[0, 0] < 0.52

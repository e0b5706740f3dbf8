"""Bias, the jackknife, and the rows that a conclusion rests on."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    Y4,
    assert_within_se,
    irls,
    least_squares,
    linear_data,
    logit,
    logit_data,
    ols,
    squared,
)
from numpy.testing import assert_allclose, assert_array_equal

import mest_jax as mx

MOMENTS = mx.equations(lambda t, y: (y - t[0], (y - t[0]) ** 2 - t[1]))


def test_bias_of_a_variance():
    res = mx.fit(MOMENTS, [0, 1], Y4)
    assert_allclose(res.bias(), [0, -2.375], atol=1e-12)
    assert_allclose(res.reduced_bias().estimate, [4, 11.875])
    assert_allclose(res.reduced_bias().transform(lambda t: t[1] / 2).params, 11.875 / 2)
    repeated = mx.fit(MOMENTS, [0, 1], Y4, freq_weights=[3] * 4)
    assert_allclose(repeated.bias()[1], -2.375 / 3)
    clustered = mx.fit(MOMENTS, [0, 1], np.repeat(Y4, 3), cluster=np.arange(12) // 3)
    assert_allclose(clustered.bias(), res.bias(), atol=1e-12)


def adjustment(X, y, beta):
    """Kosmidis and Lunardon's a(theta) and j for a logit, from their formulas."""
    mu = 1 / (1 + np.exp(-X @ beta))
    psi, v = X * (y - mu)[:, None], mu * (1 - mu)
    j = (X.T * v) @ X
    inverse, e = np.linalg.inv(j), psi.T @ psi
    d = -np.einsum("i,ir,ij,ik->rjk", v, X, X, psi)
    u = -np.einsum("i,ir,ij,ik->rjk", v * (1 - 2 * mu), X, X, X)
    a = -np.einsum("jk,rkj->r", inverse, d) - np.einsum("jk,rkj->r", inverse @ e @ inverse, u) / 2
    return psi.sum(0), a, j


def test_bias_and_the_implicit_estimator_against_the_formulas():
    X, y = logit_data(60)
    res = mx.fit(logit, np.zeros(3), (X, y))
    _, a, j = adjustment(X, y, res.estimate)
    assert_allclose(res.bias(), -np.linalg.solve(j, a), rtol=1e-6)
    score, a, _ = adjustment(X, y, res.reduced_bias("implicit").estimate)
    assert_allclose(score + a, 0, atol=1e-7)


def test_bias_with_200_parameters():
    X, y = linear_data(1000, 200)
    res = mx.fit(least_squares, np.zeros(200), (X, y))
    inverse = np.linalg.inv(X.T @ X)
    leverage = np.sum(X @ inverse * X, axis=1)
    assert_allclose(res.bias(), -inverse @ X.T @ (leverage * (y - X @ res.estimate)), atol=1e-10)


def test_jackknife_is_exact_and_its_one_step_form_is_close():
    X, y = logit_data(300, 4)
    res = mx.fit(logit, np.zeros(4), (X, y))
    exact, quick = res.jackknife(), res.jackknife(exact=False)
    want = [irls(X, y, np.arange(300) != i) for i in range(300)]
    assert_within_se(exact.replicates, want, res.se, 1e-9)
    assert_within_se(quick.replicates, want, res.se, 0.01)
    assert_allclose(exact.bias, res.bias(), rtol=0.1, atol=2e-4)
    assert_allclose(res.transform(jnp.exp).jackknife().replicates, np.exp(want))
    assert "bias" in exact.summary()


def test_jackknife_with_counts_repeats_rows():
    counts = [2, 1, 3, 1]
    got = mx.fit(MOMENTS, [0, 1], Y4, freq_weights=counts).jackknife()
    y = np.repeat(Y4, counts)
    assert_allclose(got.estimate - got.bias, [y.mean(), y.var(ddof=1)])
    assert_allclose(got.se[0], y.std(ddof=1) / np.sqrt(7))


@pytest.mark.parametrize("exact", [True, False])
def test_a_row_that_cannot_be_left_out_is_flagged(exact):
    X, y = linear_data(30)
    X[:, 2] = np.arange(30) == 4
    jackknife = mx.fit(least_squares, np.zeros(3), (X, y)).jackknife(exact=exact)
    assert_array_equal(np.flatnonzero(~jackknife.ok), [4])
    assert np.isnan(jackknife.se).all()
    assert "without unit 4" in jackknife.summary()


def test_jackknife_refuses_what_it_gets_wrong():
    with pytest.raises(mx.InputError, match="not consistent"):
        mx.fit(lambda m, y: jnp.abs(y - m), 0, Y4).jackknife()
    with pytest.raises(mx.InputError, match="independent rows"):
        mx.fit(squared, 0, Y4, cov=mx.HAC(1)).jackknife()


def test_fewest_rows_that_flip_a_mean():
    y = np.r_[np.nan, np.random.default_rng(0).normal(0.1, 1, 200)]
    res = mx.fit(squared, 0, y, missing="drop")
    flip, largest = res.fewest_to_flip("theta"), np.argsort(-y[1:]) + 1
    needed = np.argmax(np.cumsum(y[largest]) > np.nansum(y)) + 1
    assert_array_equal(flip.rows, largest[:needed])
    assert_allclose(flip.estimate, np.nanmean(np.delete(y, flip.rows)))
    assert mx.fit(squared, 0, Y4).fewest_to_flip(0).rows is None


@pytest.mark.parametrize("j", [1, 2])
def test_fewest_rows_that_flip_significance(j):
    X, y = linear_data()
    res = mx.fit(least_squares, np.zeros(3), (X, y))

    def is_significant(rows):
        beta, cov = ols(np.delete(X, rows, 0), np.delete(y, rows))
        return abs(beta[j]) > 1.959964 * np.sqrt(cov[j, j])

    rows = res.fewest_to_flip(j, "significance").rows
    assert is_significant(rows) != is_significant([]) == is_significant(rows[:-1])

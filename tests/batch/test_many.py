"""Many fits in one call, against closed forms, statsmodels and single fits."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import (
    assert_cov,
    assert_within_se,
    coin,
    compilations,
    gaussian,
    irls,
    least_squares,
    linear_data,
    logit,
    logit_data,
    logit_loglik,
    logit_score,
    ols,
    squared,
)
from numpy.testing import assert_allclose

import mest_jax as mx


def singles(fits):
    return [m for m, route in enumerate(fits.routes) if not route.startswith("vectorised")]


def stacked(make, members, n=200):
    return tuple(map(np.array, zip(*(make(n, 3, seed) for seed in range(members)), strict=True)))


@pytest.mark.parametrize(
    ("model", "cov", "theirs"),
    [
        (logit, None, "HC0"),
        (mx.equations(logit_score), None, "HC0"),
        (mx.loglik(logit_loglik), "model", "nonrobust"),
    ],
)
def test_logits_match_statsmodels(model, cov, theirs):
    X, y = stacked(logit_data, 30)
    fits = mx.fit_many(model, np.zeros(3), (X, y), cov=cov)
    assert fits.ok.all() and not singles(fits)
    for m in range(len(fits)):
        peer = sm.Logit(y[m], X[m]).fit(disp=0, cov_type=theirs, tol=1e-12)
        assert_within_se(fits.estimate[m], peer.params, peer.bse, 1e-8)
        assert_cov(fits.cov[m], peer.cov_params(), 1e-7)
        np.testing.assert_allclose(fits.conf_int(0.9)[m], peer.conf_int(0.1), atol=1e-7)


def test_other_sizes_and_counts_compile_nothing():
    mx.fit_many(logit, np.zeros(3), stacked(logit_data, 3))
    X, y = stacked(logit_data, 700, 130)
    with compilations() as seen:
        fits = mx.fit_many(logit, np.zeros(3), (X, y))
    assert not seen and fits.ok.all()
    for m in (0, 349, 350, 699):
        assert_within_se(fits.estimate[m], irls(X[m], y[m]), fits.se[m])


def test_bad_members_get_a_status_and_leave_the_rest_alone():
    X, y = stacked(logit_data, 8)
    clean = mx.fit_many(logit, np.zeros(3), (X, y))
    y[1] = X[1, :, 1] > 0
    X[3, :, 2] = 2 * X[3, :, 1]
    X[6, 17, 1] = np.nan
    fits = mx.fit_many(logit, np.zeros(3), (X, y))
    assert fits.status[[1, 3, 6]].tolist() == ["failed", "singular", "invalid"]
    assert fits.ok.sum() == 5 and len(singles(fits)) == 3
    np.testing.assert_allclose(fits.estimate[fits.ok], clean.estimate[fits.ok], atol=1e-10)
    assert np.isnan(fits.estimate[[1, 6]]).all() and np.isnan(fits.se[3]).tolist() == [0, 1, 1]
    assert "theta[1]" in fits.messages[1] and "row 17" in fits.messages[6]
    assert "5 regular" in str(fits) and "row 17" in fits._repr_html_()

    dropped = mx.fit_many(logit, np.zeros(3), (X[5:], y[5:]), missing="drop")
    assert dropped.n_obs.tolist() == [200, 199, 200]
    want = irls(np.delete(X[6], 17, 0), np.delete(y[6], 17))
    assert_within_se(dropped.estimate[1], want, dropped.se[1])


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_groups_of_a_table_with_unequal_sizes_and_weights(frame):
    rng, (X, y) = np.random.default_rng(0), linear_data(1000)
    labels = rng.permutation(np.repeat(["d", "a", "c", "b"], [702, 230, 60, 8]))
    w = rng.exponential(size=1000)
    table = frame({"one": X[:, 0], "u": X[:, 1], "v": X[:, 2], "y": y, "g": labels, "w": w})

    def loss(beta, row):
        return least_squares(beta, (row[["one", "u", "v"]], row["y"]))

    fits = mx.fit_many(loss, np.zeros(3), table, by="g", weights="w", names=["c", "u", "v"])
    assert fits.groups.tolist() == list("abcd") and not singles(fits)
    assert fits.n_obs.tolist() == [230, 8, 60, 702]
    for m, label in enumerate(fits.groups):
        beta, cov = ols(X[labels == label], y[labels == label], w[labels == label])
        assert_within_se(fits.estimate[m], beta, fits.se[m])
        assert_cov(fits.cov[m], cov, 1e-7)
    assert fits.to_frame().loc[("c", "u"), "se"] == fits.se[2, 1]


def test_counts_fixed_values_and_units():
    X, y = stacked(linear_data, 4)
    X[1] *= [1e8, 1e-6, 1]
    y[2] *= 1e-9
    counts = np.random.default_rng(0).integers(0, 4, y.shape)
    options = {"freq_weights": counts, "fixed": {"theta[2]": 0.0}, "cov": "HC1"}
    fits = mx.fit_many(least_squares, np.zeros(3), (X, y), **options)
    assert not singles(fits) and not fits.estimate[:, 2].any() and not fits.se[:, 2].any()
    for m, repeats in enumerate(counts):
        beta, cov = ols(np.repeat(X[m, :, :2], repeats, 0), np.repeat(y[m], repeats))
        assert_within_se(fits.estimate[m, :2], beta, fits.se[m, :2])
        assert_cov(fits.cov[m, :2, :2], cov * repeats.sum() / (repeats.sum() - 2), 1e-7)


def test_no_standard_error_without_variation():
    y = np.array([1.0, 2, 4, 9, 7, 0.1, 0.1, 0.1])
    fits = mx.fit_many(squared, 0.0, y, by=[0, 0, 0, 0, 1, 2, 2, 2])
    np.testing.assert_allclose(fits.params, [4, 7, 0.1])
    np.testing.assert_allclose(fits.se, [2.375**0.5, np.nan, np.nan])
    assert not fits.estimate.flags.writeable


def test_a_start_where_the_function_is_not_convex():
    y = np.random.default_rng(0).normal(5, 0.2, (40, 50))
    fits = mx.fit_many(mx.loglik(gaussian), {"sigma": 1.0, "mu": 0.0}, y, cov="opg")
    assert not singles(fits) and list(fits.params) == ["sigma", "mu"]
    assert_within_se(fits.params["mu"], y.mean(1), fits.se["mu"])
    assert_within_se(fits.params["sigma"], y.std(1), fits.se["sigma"])
    z = (y[7] - y[7].mean()) / y[7].std()
    scores = np.array([z**2 - 1, z]) / y[7].std()
    assert_cov(fits.cov[7], np.linalg.inv(scores @ scores.T), 1e-6)


def test_a_member_on_a_bound():
    x = np.array([[1, 1, 0, 1], [1, 1, 1, 1]])
    fits = mx.fit_many(mx.loglik(coin), 0.5, x, bounds=(0, 1))
    assert fits.status.tolist() == ["regular", "boundary"] and len(singles(fits)) == 1
    np.testing.assert_allclose(fits.params, [0.75, 1])
    np.testing.assert_allclose(fits.se, [np.sqrt(0.75 * 0.25 / 4), np.nan])


def test_a_kink_in_one_member_only():
    def loss(m, row):
        return (row["y"] - m) ** 2 + row["share"] * jnp.abs(row["y"] - m)

    y, share = np.random.default_rng(0).normal(size=(2, 300, 101))
    share = np.where(np.arange(300)[:, None] == 123, 3.0, 0 * share)
    fits = mx.fit_many(loss, 0.0, {"y": y, "share": share})
    assert len(singles(fits)) == 1 and fits.status[123] == "nonsmooth"
    alone = mx.fit(loss, 0.0, {"y": y[123], "share": share[123]})
    assert (fits.params[123], fits.se[123]) == (alone.params, alone.se)
    np.testing.assert_allclose(fits.se[:123], y[:123].std(1) / np.sqrt(101), rtol=1e-7)


def test_clusters_and_ready_made_models():
    X, y = linear_data(400)
    g, school = np.arange(400) % 2, np.arange(400) // 20
    fits = mx.fit_many(least_squares, np.zeros(3), (X, y), by=g, cluster=school, cov="CR1S")
    peer = sm.OLS(y[1::2], X[1::2]).fit(
        cov_type="cluster", cov_kwds={"groups": school[1::2]}, use_t=True
    )
    np.testing.assert_allclose(fits.conf_int()[1], peer.conf_int(), rtol=1e-7)

    table = pd.DataFrame({"y": y, "u": X[:, 1], "v": X[:, 2], "g": g})
    fits = mx.fit_many(mx.models.linear("y ~ u + v"), data=table, by="g")
    assert fits.names[1:] == ["u", "v"]
    np.testing.assert_allclose(fits.estimate[1], peer.params, rtol=1e-7)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.ones(5), {}, "two leading axes"),
        ((np.ones((2, 5)), np.ones((2, 4))), {}, "two leading axes"),
        (pd.DataFrame({"y": [1.0]}), {}, "by="),
        (np.ones((2, 5)), {"weights": np.ones(2)}, "weights must have the shape"),
        (np.ones((2, 5)), {"weights": -np.ones(5)}, "negative"),
        (np.ones((2, 5)), {"cov": "HC9"}, "cov must be"),
        (np.ones((2, 5)), {"clusters": 1}, "no option clusters"),
        (np.ones((2, 5)), {"solver": "newton"}, "solver must be"),
        (np.ones(3), {"by": ["a", None, "b"]}, "by is missing in row 1"),
        (np.ones(3), {"by": [1, 2]}, "one value for each"),
    ],
)
def test_bad_input(data, options, message):
    with pytest.raises(mx.InputError, match=message):
        mx.fit_many(squared, 0.0, data, **options)


def test_an_equation_on_one_row_is_not_taken_for_a_constant_one():
    def psi(b, row):
        x, y = row
        return x * (y - x @ b[:3]), b[3] - b[1] - b[2]

    X, y = stacked(linear_data, 4)
    X[2, :, 1] = np.arange(200) == 7
    fits = mx.fit_many(mx.equations(psi), np.zeros(4), (X, y))
    assert np.argwhere(np.isnan(fits.se)).tolist() == [[2, 1], [2, 3]]
    assert len(singles(fits)) == 1


def test_groups_may_be_a_pandas_array_of_text():
    fits = mx.fit_many(squared, 0.0, [1.0, 2, 4, 8], by=pd.Series([*"abab"]).values)
    assert_allclose(fits.estimate[:, 0], [2.5, 5])

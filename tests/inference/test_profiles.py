"""How profile intervals are calibrated, on a bound and off it."""

import numpy as np
import pytest
import statsmodels.api as sm
from helpers import coin, poisson
from numpy.testing import assert_allclose
from scipy import stats

import mest_jax as mx

CHI_SQUARE = stats.chi2.ppf(0.95, 1)
POISSON = mx.loglik(lambda b, row: -poisson(b, row))


def overdispersed(correlation=0.0):
    rng = np.random.default_rng(1)
    a, b = rng.normal(size=(2, 1000))
    X = np.c_[np.ones(1000), a, correlation * a + np.sqrt(1 - correlation**2) * b]
    return X, rng.poisson(np.exp(X @ [2, 0.1, -0.1]) * rng.gamma(0.4, 2.5, 1000))


def on_a_bound(data, **options):
    res = mx.fit(POISSON, np.zeros(3), data, bounds={"theta[2]": (0, None)}, **options)
    assert res.status == "boundary"
    return res


def deviance(y, X, offset=None):
    return sm.GLM(y, X, sm.families.Poisson(), offset=offset).fit(tol=1e-13).deviance


def test_default_intervals_on_a_bound_follow_the_covariance():
    X, y = overdispersed()
    res = on_a_bound((X, y))
    peer = sm.GLM(y, X[:, :2], sm.families.Poisson()).fit(cov_type="HC0")
    assert_allclose(np.ptp(res.conf_int()[:2], axis=1), np.ptp(peer.conf_int(), axis=1), rtol=2e-3)
    assert_allclose(res.conf_int(), res.conf_int(method="robust-profile"))
    curve = res.profile(1, res.conf_int()[1], robust=True)
    assert_allclose(curve.statistics, CHI_SQUARE, rtol=1e-5)

    # The parameter on the bound is calibrated by its variance had it been free.
    free = sm.GLM(y, X, sm.families.Poisson())
    ratio = (free.fit(cov_type="HC0").bse[2] / free.fit().bse[2]) ** 2
    rise = deviance(y, X[:, :2], res.conf_int()[2, 1] * X[:, 2]) - peer.deviance
    assert_allclose(rise, ratio * CHI_SQUARE, rtol=0.1)


def test_the_classical_interval_is_given_when_it_is_asked_for():
    X, y = overdispersed()
    res = on_a_bound((X, y))
    classical = res.conf_int(method="profile")
    assert_allclose(res.with_cov("model").conf_int(), classical)
    rises = [deviance(y, X[:, :1], end * X[:, 1]) - deviance(y, X[:, :2]) for end in classical[1]]
    assert_allclose(rises, CHI_SQUARE, rtol=1e-5)


def test_p_values_on_a_bound_invert_the_intervals():
    res = on_a_bound(overdispersed(0.9))
    pvalue = res.to_frame()["pvalue"].iloc[1]
    assert_allclose(np.abs(res.conf_int(1 - pvalue)[1]).min(), 0, atol=1e-6)
    assert "on a bound as known" in res.transform(lambda b: b[1]).notes[0]


@pytest.mark.parametrize("design", ["trials", "weights", "clusters"])
def test_only_heads_count_as_their_effective_number(design):
    """The end is exp(-q^2 / 2n), with Kish's n for weights and the clusters' number for those."""
    sizes, quantile = 9.0 + np.arange(30) % 3, CHI_SQUARE
    model, options, count = coin, {"weights": sizes}, sizes.sum() ** 2 / (sizes @ sizes)
    if design == "trials":
        model, options, count = lambda w, row: row[1] * coin(w, row[0]), {}, sizes.sum()
    if design == "clusters":
        options, count, quantile = {"cluster": np.arange(30) // 3}, 10, stats.f.ppf(0.95, 1, 9)
    data = (np.ones(30), sizes) if design == "trials" else np.ones(30)
    res = mx.fit(mx.loglik(model), 0.5, data, bounds=(0, 1), **options)
    assert_allclose(res.conf_int(), [[np.exp(-quantile / 2 / count), 1]], rtol=1e-7)

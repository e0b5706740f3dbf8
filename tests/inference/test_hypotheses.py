"""Tests, profiles and information criteria."""

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from helpers import coin, gaussian, least_squares, linear_data, logit_data, logit_loglik, squared
from numpy.testing import assert_allclose
from scipy import integrate, stats

import mest_jax as mx
from mest_jax.inference.testing.distributions import weighted_chi_square_tail


def test_forms_of_a_wald_hypothesis_against_statsmodels():
    (X, y), groups = linear_data(), np.arange(200) % 15
    res = mx.fit(least_squares, np.zeros(3), (X, y), cluster=groups, cov="CR1S")
    peer = sm.OLS(y, X).fit(cov_type="cluster", cov_kwds={"groups": groups}, use_t=True)
    want = peer.f_test((np.eye(3)[1:], [0.1, -0.5]))
    for test in (
        res.wald_test({"theta[1]": 0.1, "theta[2]": -0.5}),
        res.wald_test(np.eye(3)[1:], [0.1, -0.5]),
        res.wald_test(lambda b: [b[1] - 0.1, b[2] + 0.5, b[1] + b[2] + 0.4]),
    ):
        assert_allclose([test.statistic / 2, test.df, test.pvalue], [want.fvalue, 2, want.pvalue])
    ratio = res.transform(lambda b: b[1] / b[2])
    assert_allclose(
        res.wald_test(lambda b: b[1] / b[2], 1).statistic, ((ratio.params - 1) / ratio.se) ** 2
    )
    assert "chi-square(2) with 14 denominator df" in repr(test)


def test_hypotheses_that_cannot_be_tested():
    X, y = linear_data()
    res = mx.fit(least_squares, np.zeros(3), (X, y), cluster=np.arange(200) % 3)
    with pytest.raises(mx.InputError, match="too few clusters"):
        res.wald_test("theta")
    with pytest.raises(mx.InputError, match="contradict"):
        res.wald_test(lambda b: [b[0], b[0] - 1])
    with pytest.raises(mx.InputError, match="classical test needs"):
        res.lr_test("theta[1]", classical=True)
    singular = mx.fit(least_squares, np.zeros(4), (X[:, [0, 1, 2, 2]], y))
    for test in (singular.wald_test, singular.lr_test, singular.score_test):
        with pytest.raises(mx.InputError):
            test("theta[2]")


@pytest.mark.parametrize("weights", [[2.0], [3, 3, 3], [1, 0.2], [5, 0.004]])
@pytest.mark.parametrize("x", [0.5, 12, 200])
def test_weighted_chi_square(weights, x):
    if len(set(weights)) == 1:
        want = stats.chi2.sf(x / weights[0], len(weights))
        assert_allclose(
            weighted_chi_square_tail(x, np.array(weights), 7),
            stats.f.sf(x / sum(weights), len(weights), 7),
        )
    else:
        # In polar coordinates the squared radius is exponential.
        def along(angle):
            return np.exp(-x / 2 / np.dot(weights, [np.cos(angle) ** 2, np.sin(angle) ** 2]))

        want = integrate.quad(along, 0, np.pi / 2, epsabs=0)[0] / (np.pi / 2)
    assert_allclose(weighted_chi_square_tail(x, np.array(weights, float)), want, rtol=1e-5)


@pytest.mark.parametrize("cluster", [None, np.arange(200) // 5])
def test_for_a_quadratic_loss_of_any_scale_the_ratio_test_of_one_parameter_is_walds(cluster):
    res = mx.fit(lambda b, r: 50 * least_squares(b, r), np.zeros(3), linear_data(), cluster=cluster)
    assert_allclose(res.lr_test({"theta[1]": 0.1}).pvalue, res.wald_test({"theta[1]": 0.1}).pvalue)


@pytest.mark.slow
def test_levels_under_misspecification():
    rng, rejections = np.random.default_rng(0), np.zeros(3)
    poisson = mx.loglik(lambda b, r: r[1] * (r[0] @ b) - jnp.exp(r[0] @ b))
    for _ in range(200):
        X = np.column_stack([np.ones(400), rng.uniform(-1, 1, (400, 2))])
        res = mx.fit(poisson, np.zeros(3), (X, rng.negative_binomial(2, 0.25, 400)))
        null = ["theta[1]", "theta[2]"]
        tests = res.lr_test(null), res.score_test(null), res.lr_test(null, classical=True)
        rejections += [test.pvalue < 0.05 for test in tests]
    assert (rejections[:2] > 2).all()
    assert (rejections[:2] < 20).all()
    assert rejections[2] > 60


def test_a_single_parameter_has_the_textbook_tests():
    res = mx.fit(mx.loglik(coin), 0.5, np.arange(50) < 32, bounds=(0, 1))
    assert_allclose(res.with_cov("model").score_test({"theta": 0.5}).statistic, 7**2 / 12.5)
    ratio = 2 * (32 * np.log(1.28) + 18 * np.log(0.72))
    assert_allclose(res.lr_test({"theta": 0.5}, classical=True).statistic, ratio)
    assert_allclose(res.fisher_information(), 1 / (0.64 * 0.36))
    assert_allclose(res.cramer_rao(lambda w: 2 * w - 1), 4 * 0.64 * 0.36 / 50)
    curve = res.profile("theta", [0.5, 0.64])
    assert_allclose(curve.statistics, [ratio, 0], atol=1e-10)
    assert_allclose(curve.objectives, [np.log(0.5), res.objective])
    with pytest.raises(mx.InputError, match="not finite"):
        res.score_test({"theta": 0})
    with pytest.raises(mx.InputError, match="nothing to test"):
        res.information_test()


def test_a_null_on_the_bound_halves_the_pvalue():
    y = np.random.default_rng(0).normal(0.2, 1, 100)
    free, bounded = (mx.fit(squared, 1, y, bounds=b).lr_test("theta") for b in (None, (0, None)))
    assert_allclose(bounded.pvalue, free.pvalue / 2)


def test_score_test_of_a_median_is_the_sign_test():
    y = np.random.default_rng(0).normal(0.2, 1, 101)
    test = mx.fit(lambda m, y: jnp.abs(y - m), 0, y).score_test({"theta": 0})
    assert_allclose(test.statistic, np.sign(y).sum() ** 2 / 101)


def test_profile_curve_meets_the_profile_interval():
    res = mx.fit(mx.loglik(logit_loglik), np.zeros(3), logit_data())
    ends = res.conf_int(method="profile")[1]
    assert_allclose(res.profile("theta[1]", ends).statistics, stats.chi2.ppf(0.95, 1))
    curve = res.profile(1)
    assert curve.estimates.shape == (41, 3)
    assert_allclose(curve.estimates[20], res.estimate)


def test_information_criteria():
    X, y = logit_data()
    res, peer = mx.fit(mx.loglik(logit_loglik), np.zeros(3), (X, y)), sm.Logit(y, X).fit(disp=0)
    scores = peer.model.score_obs(peer.params)
    tic = 2 * np.trace(peer.cov_params() @ scores.T @ scores) - 2 * peer.llf
    assert_allclose([res.aic, res.bic, res.tic], [peer.aic, peer.bic, tic])
    assert np.isnan(mx.fit(least_squares, np.zeros(3), (X, y)).aic)


def test_information_test_of_a_gaussian_checks_skewness_and_kurtosis():
    y = np.random.default_rng(0).gamma(20.0, size=2000)
    test = mx.fit(mx.loglik(gaussian), {"mu": 0, "sigma": 1}, y).information_test()
    z = (y - y.mean()) / y.std()
    skew, kurtosis = np.mean(z**3), np.mean(z**4)
    # Two entries of the difference, less what estimating mu and sigma explains of each.
    third = z**3 - 3 * z - 2.5 * skew * (z**2 - 1)
    fourth = z**4 - 5 * z**2 + 2 - 4 * skew * z + (8 - 3 * kurtosis) * (z**2 - 1)
    terms, mean = np.array([third, fourth]), np.array([skew, kurtosis - 3])
    assert test.df == 2
    assert_allclose(test.statistic, 2000**2 * mean @ np.linalg.solve(terms @ terms.T, mean), 1e-6)
    assert test.pvalue < 1e-6
    normal = np.random.default_rng(0).normal(size=2000)
    assert (
        mx.fit(mx.loglik(gaussian), {"mu": 0, "sigma": 1}, normal).information_test().pvalue > 0.05
    )

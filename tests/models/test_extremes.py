"""Ready-made models on huge counts, rounded counts, and rows that say nothing."""

from decimal import Decimal, localcontext

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from small_table import T12

import mest_jax as mx
from mest_jax.models.recipes import log_densities as densities
from mest_jax.models.stages.prepare import prepare

M = mx.models
X = np.column_stack([np.ones(12), T12.x])


def test_the_negative_binomial_matches_r_at_extremes():
    # R 4.2.2: dnbinom(y, mu = mu, size = theta, log = TRUE)
    y, mu, theta, want = np.transpose(
        [
            (3, 2.5, 1e20, -1.54288727360559),
            (0, 2.5, 1e-3, -0.00782444593087762),
            (1e12, 1.1e12, 13, -27.3311081202343),
            (7, 1e-12, 2, -196.189736533744),
            (2, 1e14, 0.5, -17.44549849425),
            (120, 100, 95, -4.60856486785181),
        ]
    )
    with jax.enable_x64():
        got = jax.jit(densities.negative_binomial_excess)(y, np.log(mu), np.log(theta))
    assert_allclose(np.asarray(got) + densities.saturated(y), want, 1e-12)


def test_its_slope_in_log_theta_keeps_its_digits():
    def exact(y, mu, theta):
        """For a whole y, the difference of digamma functions is a finite sum."""
        with localcontext(prec=150):
            mu, theta = Decimal(mu), Decimal(theta)
            digammas = sum(1 / (theta + k) for k in range(y))
            return float(theta * (digammas - (1 + mu / theta).ln() + (mu - y) / (mu + theta)))

    cases = [(y, 2.5, np.exp(t)) for y in (0, 3, 150) for t in (-8, 0, 4.6, 9, 20, 35, 100)]
    y, mu, theta = np.transpose(cases)
    with jax.enable_x64():
        slope = jax.jit(jax.vmap(jax.grad(densities.negative_binomial_excess, 2)))
        assert_allclose(slope(y, np.log(mu), np.log(theta)), [exact(*c) for c in cases], 1e-10)


def test_huge_counts_and_counts_that_are_not_overdispersed():
    model = M.negative_binomial("k ~ x")
    res = mx.fit(model, data=T12.assign(k=np.round(1e12 * T12.y)))
    # The limit is a gamma regression. R: glm(k ~ x, Gamma("log")), then optimize() dgamma.
    assert_allclose(res.estimate, [28.34382, 0.193255, 2.599368], atol=1e-6)
    binomials = np.random.default_rng(0).binomial(10, 0.6, (1, 12))
    for k in ([2, 3, 2, 3, 3, 2, 3, 3, 4, 3, 3, 4], *binomials, np.round(np.exp(27 + T12.x / 5))):
        with pytest.raises(mx.EstimationError, match=r"log_theta to \+inf.*use Poisson"):
            mx.fit(model, data=T12.assign(k=k))


def test_likelihoods_of_huge_counts_are_those_of_their_normal_limits():
    rng, n = np.random.default_rng(0), 1e14
    k = rng.binomial(int(n), special.expit(T12.x / 5 - 1))
    res = mx.fit(M.logistic("k ~ x", trials="n"), data=T12.assign(k=k, n=n))
    p = res.predict().estimate
    assert_allclose(res.loglik, stats.norm.logpdf(k, n * p, np.sqrt(n * p * (1 - p))).sum(), 1e-7)
    k = rng.poisson(n * np.exp(T12.x / 5))
    res = mx.fit(M.poisson("k ~ x"), data=T12.assign(k=k))
    mu = res.predict().estimate
    assert_allclose(res.loglik, stats.norm.logpdf(k, mu, np.sqrt(mu)).sum(), 1e-7)


@pytest.mark.parametrize("name", ["gamma", "beta"])
def test_a_precision_of_1e14_is_that_of_the_normal_limit(name):
    eta = T12.x / 5 - 1 + 1e-7 * np.random.default_rng(0).normal(size=12)
    y = np.exp(eta) if name == "gamma" else special.expit(eta)
    res = mx.fit(getattr(M, name)("y ~ x"), data=T12.assign(y=y))
    peer = sm.WLS(eta, X, 1 if name == "gamma" else y * (1 - y)).fit()
    assert_allclose(res.estimate[:2], peer.params, atol=1e-12)
    assert_allclose(res.estimate[2], -np.log(peer.ssr / 12), atol=1e-5)


def test_whole_up_to_rounding_is_whole():
    k = np.array([15, 0, 22, 1, 7, 15, 3, 9, 15, 20, 11, 2])
    table = T12.assign(k=k, n=22, rate=k / 22, single=(k / 22).astype("float32"))
    for model in (
        M.logistic("I(rate * n) ~ x", trials="n / 49 * 49"),
        M.probit("I(single * n) ~ x", trials="n"),
        M.poisson("I(rate * n + 0.1 + 0.2 - 0.3) ~ x"),
        M.negative_binomial("I(rate * n) ~ x"),
        M.zero_inflated("I(rate * n - 1e-15) ~ x"),
    ):
        prepared = prepare({"": model.stage}, table, {})
        assert prepared.stages[""].plan.model.kind == "loglik"
        assert_array_equal(prepared.data.column(prepared.stages[""].key("y", ())), k)
    assert_allclose(mx.fit(M.bernoulli("a / 49 * 49"), data=table).params, 0.5)
    assert mx.fit(M.mean("y"), data=table, freq_weights=table.rate * 22).n_obs == k.sum()
    tiny = prepare({"": M.poisson("I(k * 1e-12) ~ x").stage}, table, {})
    assert tiny.stages[""].plan.title.startswith("quasi")
    with pytest.raises(mx.InputError, match=r"first value is 15\.0001"):
        mx.fit(M.negative_binomial("I(k + 1e-4) ~ x"), data=table)


SIZED = T12.assign(t=np.arange(12.0) % 4 * 10, k=lambda t: np.rint(t.y) * (t.t > 0))


@pytest.mark.parametrize(
    "model",
    [
        M.poisson("k ~ scale(x)", exposure="t"),
        M.poisson("k ~ scale(x) + offset(log(t))"),
        M.logistic("I(rate * t) ~ x", trials="t"),
    ],
)
def test_rows_of_no_trials_or_exposure_add_nothing(model):
    table = SIZED.assign(rate=SIZED.k / SIZED.t, id=np.minimum(SIZED.index, 7))
    for options in ({"cov": "HC1"}, {"cluster": "id", "cov": "CR1S"}):
        got, want = (mx.fit(model, data=own, **options) for own in (table, table[table.t > 0]))
        assert got.n_obs == 9
        assert_allclose(got.conf_int(), want.conf_int(), 1e-10)
        assert_allclose(got.aic, want.aic)


def test_other_stages_keep_a_row_of_no_exposure():
    rate = M.poisson("k ~ x", exposure="t")
    res = mx.fit(mx.stack(rate=rate, mean=M.mean("x")), data=SIZED)
    alone = mx.fit(rate, data=SIZED[SIZED.t > 0])
    assert_allclose([res.params["rate"], res.se["rate"]], [alone.params, alone.se])
    assert_allclose(res.params["mean"], T12.x.mean())
    assert_array_equal(alone.predict({"x": 1, "t": 0}).to_frame(), [[0, 0, 0, 0]])
    with pytest.raises(mx.InputError, match="or 0 where the response is 0"):
        mx.fit(rate, data=SIZED.assign(k=1))


@pytest.mark.parametrize("options", [{}, {"cov": "CR2", "cluster": np.arange(12) // 2}])
def test_survival_at_the_ends_of_time_is_certain(options):
    res = mx.fit(M.accelerated_failure_time("y ~ x", event="a"), data=T12, **options)
    found = res.predict({"x": 2}, "survival", time=[0, np.inf])
    assert_array_equal(found.to_frame(), [[1, 0, 1, 1], [0, 0, 0, 0]])
    assert not found.notes


def test_a_time_may_be_computed_and_differentiated():
    res = mx.fit(M.accelerated_failure_time("y ~ x", event="a"), data=T12)

    def computed(params, row):
        hazard = jax.grad(lambda t: -jnp.log(row.at(y=t).predict(params, "survival")))(3.0)
        return jnp.array([hazard, row.predict(params, "survival", time=row["x"] - 0.5)])

    shape, scale = np.exp(-res.estimate[2]), np.exp(X @ res.estimate[:2])
    want = shape / 3 * (3 / scale) ** shape, stats.weibull_min.sf(T12.x - 0.5, shape, 0, scale)
    found = res.predict(kind=computed)
    assert_allclose(found.estimate.T, want)
    assert found.se[0, 1] == 0


def test_binomial_gee_takes_the_trials_that_it_advises():
    rng = np.random.default_rng(0)
    group, n, x = np.arange(60) // 3, rng.integers(1, 9, 60), rng.normal(size=60)
    k = rng.binomial(n, special.expit(x + rng.normal(size=20)[group]))
    table = pd.DataFrame({"k": k, "n": n, "x": x, "id": group})
    with pytest.raises(mx.InputError, match="trials="):
        mx.fit(M.gee("k ~ x", family="binomial"), data=table, cluster="id")
    model = M.gee("k ~ x", family="binomial", trials="n", correlation="exchangeable")
    res = mx.fit(model, data=table, cluster="id")
    p, alpha = res.predict().estimate, res.estimate[-1]
    sd, correlation = np.sqrt(n * p * (1 - p)), np.where(group == group[:, None], alpha, 0)
    np.fill_diagonal(correlation, 1)
    # Liang and Zeger's D' V^-1 (y - mu), with the variance's roots taken out of V.
    score = (np.array([sd, sd * x])) @ np.linalg.solve(correlation, (k - n * p) / sd)
    assert_allclose([*score, res.estimate[-2]], [0, 0, np.mean(((k - n * p) / sd) ** 2)], atol=1e-6)

"""Estimates and covariances against R, all from a start of zeros."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_cov, least_squares, logit_loglik, reference_case, reference_path
from jax.scipy.special import gammaln, log_ndtr
from numpy.testing import assert_allclose

import mest_jax as mx


def probit(b, r):
    return log_ndtr((2 * r["y"] - 1) * (r["x"] @ b))


def poisson(b, r):
    eta = r["x"] @ b + r["offset"]
    return r["y"] * eta - jnp.exp(eta) - gammaln(r["y"] + 1)


def negbin(b, r):
    mu, size, y = jnp.exp(r["x"] @ b[:-1]), jnp.exp(b[-1]), r["y"]
    constant = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
    return constant + size * jnp.log(size / (size + mu)) + y * jnp.log(mu / (size + mu))


def gamma(b, r):
    return r["y"] * jnp.exp(-r["x"] @ b) + r["x"] @ b


def gamma_shape(b, r):
    shape, ratio = jnp.exp(b[-1]), r["y"] * jnp.exp(-r["x"] @ b[:-1])
    return shape * jnp.log(shape * ratio) - shape * ratio - jnp.log(r["y"]) - gammaln(shape)


def mlogit(b, r):
    return jax.nn.log_softmax(jnp.append(0.0, b.reshape(2, -1) @ r["x"]))[r["y"]]


def ologit(b, r):
    below = jax.nn.sigmoid(b[-2:] - r["x"] @ b[:-2])
    return jnp.log(jnp.diff(below, prepend=0.0, append=1.0)[r["y"]])


def tobit(b, r):
    z = (r["y"] - r["x"] @ b[:-1]) * jnp.exp(-b[-1])
    return jnp.where(r["y"] > 0, jax.scipy.stats.norm.logpdf(z) - b[-1], log_ndtr(z))


def weibull(b, r):
    z = (jnp.log(r["y"]) - r["x"] @ b[:-1]) * jnp.exp(-b[-1])
    return r["event"] * (z - b[-1] - jnp.log(r["y"])) - jnp.exp(z)


def zero_inflated(b, r):
    eta, zeta = b.reshape(2, -1) @ r["x"]
    count = jnp.exp(r["y"] * eta - jnp.exp(eta) - gammaln(r["y"] + 1))
    return jnp.log(jax.nn.sigmoid(zeta) * (r["y"] == 0) + jax.nn.sigmoid(-zeta) * count)


def huber(b, r):
    u, k = jnp.abs(r["y"] - r["x"] @ b) / r["scale"], r["k"]
    return jnp.where(u <= k, u**2 / 2, k * u - k**2 / 2)


def ipw(hajek):
    def psi(t, r):
        (ate, mu1, mu0), a, y = t[:3], r["treatment"], r["y"]
        pi = jax.nn.sigmoid(r["x"] @ t[3:])
        if hajek:
            means = a * (y - mu1) / pi, (1 - a) * (y - mu0) / (1 - pi)
        else:
            means = a * y / pi - mu1, (1 - a) * y / (1 - pi) - mu0
        return mu1 - mu0 - ate, *means, (a - pi) * r["x"]

    return mx.equations(psi)


@mx.equations
def aipw(t, r):
    x, a, y = r["x"], r["treatment"], r["y"]
    (ate, mu1, mu0), alpha, beta = t[:3], t[3 : 3 + len(x)], t[3 + len(x) :]
    pi, m0 = jax.nn.sigmoid(x @ alpha), x @ beta[:-1]
    m1, v = m0 + beta[-1], jnp.append(x, a)
    means = a * (y - m1) / pi + m1 - mu1, (1 - a) * (y - m0) / (1 - pi) + m0 - mu0
    return mu1 - mu0 - ate, *means, (a - pi) * x, (y - v @ beta) * v


MODELS = {
    "ols": lambda b, r: least_squares(b, (r["x"], r["y"])),
    "logit": mx.loglik(lambda b, r: logit_loglik(b, (r["x"], r["y"]))),
    "probit": mx.loglik(probit),
    "poisson": mx.loglik(poisson),
    "negbin": mx.loglik(negbin),
    "gamma": gamma,
    "gamma_shape": mx.loglik(gamma_shape),
    "mlogit": mx.loglik(mlogit),
    "ologit": mx.loglik(ologit),
    "tobit": mx.loglik(tobit),
    "weibull_aft": mx.loglik(weibull),
    "zip": mx.loglik(zero_inflated),
    "huber": huber,
    "iv": mx.equations(lambda b, r: r["z"] * (r["y"] - r["x"] @ b)),
    "ipw_ht": ipw(hajek=False),
    "ipw_hajek": ipw(hajek=True),
    "aipw": aipw,
}
MODELS["gee_logit"] = MODELS["logit"]
COVARIANCES = {"model_observed": "model", "sandwich_observed": "HC0"}
COVARIANCES |= {
    kind: kind for kind in ("HC0", "HC1", "HC2", "HC3", "CR0", "CR1", "CR1S", "CR2", "CR3")
}


def fit_case(name, start=0.0):
    case, table, X, y = reference_case(name)
    data = {"x": X, "y": y}
    data |= {k: table[case[k]] for k in ("offset", "event", "treatment") if k in case}
    data |= {k: np.full(len(y), v) for k, v in case.get("settings", {}).items() if np.isscalar(v)}
    if "z" in case:
        Z = np.column_stack([np.ones(len(y)), table[case["z"]]])
        data["z"] = Z if Z.shape == X.shape else Z @ np.linalg.lstsq(Z, X)[0]
    options = {}
    if "weights" in case:
        kind = "weights" if case["weight_type"] == "sampling" else "freq_weights"
        options[kind] = table[case["weights"]]
    if "cluster" in case:
        options["cluster"] = table[case["cluster"]]
    init = np.full(len(case["params"]), start)
    if case["family"] == "ologit":
        init[-1] = 1.0
    return case, mx.fit(MODELS[case["family"]], init, data, names=case["params"], **options)


@pytest.mark.parametrize(
    "name",
    [
        "ols_publicschools",
        "wls_caschools",
        "logit_swisslabor",
        "probit_swisslabor",
        "poisson_offset_insurance",
        "negbin_quine",
        "gamma_log_cps1985",
        "gamma_shape_cps1985",
        "mlogit_bankwages",
        "ologit_bankwages",
        "ologit_freqweights_housing",
        "tobit_affairs",
        "weibull_aft_lung",
        "zip_biochemists",
        "huber_stackloss",
        "cluster_firm_petersen",
        "cluster_year_petersen",
        "cluster_twoway_petersen",
        "cluster_unbalanced_caschools",
        "gee_independence_ohio",
        "iv_2sls_just_mroz",
        "iv_2sls_over_mroz",
        "ate_ipw_ht_nhefs",
        "ate_ipw_hajek_nhefs",
        "ate_aipw_nhefs",
    ],
)
def test_estimate_and_covariances(name):
    case, res = fit_case(name)
    expected, rtol = case["expected"], case["rtol"]
    assert res.status == "regular"
    assert_allclose(res.estimate, expected["estimate"], rtol=rtol)
    kinds = expected["cov"].keys() & COVARIANCES.keys()
    assert kinds
    for key in kinds:
        assert_cov(res.with_cov(COVARIANCES[key]).cov, np.array(expected["cov"][key]), rtol)
    for kind, want in expected.get("df_satterthwaite", {}).items():
        assert_allclose(res.with_cov(kind).df, want, rtol=rtol)
    if "loglik" in expected and case["family"] != "ols":
        assert_allclose(res.loglik, expected["loglik"], rtol=rtol)


@pytest.mark.parametrize("start", [0.1, -0.5])
def test_zero_inflated_poisson_does_not_stop_on_a_plateau(start):
    case, res = fit_case("zip_biochemists", start)
    assert_allclose(res.loglik, case["expected"]["loglik"], rtol=1e-9)


@pytest.mark.parametrize("name", ["profile_logit_birthwt", "profile_weibull_lung"])
def test_profile_intervals(name):
    case, res = fit_case(name)
    assert_allclose(res.conf_int(method="profile"), case["expected"]["profile_ci"], case["rtol"])


def test_delta_method():
    case, res = fit_case("delta_logit_swisslabor")
    X = reference_case("delta_logit_swisslabor")[2]

    def g(b):
        p = jax.nn.sigmoid(X @ b)
        return [-b[2] / (2 * b[3]), jnp.exp(b[7]), b[1] * jnp.mean(p * (1 - p))]

    out = res.transform(g)
    assert_allclose(out.estimate, case["expected"]["delta_value"], rtol=case["rtol"])
    for key, want in case["expected"]["delta_cov"].items():
        assert_cov(out.with_cov(COVARIANCES[key]).cov, np.array(want), case["rtol"])


def test_separation_names_the_diverging_slope_only():
    with pytest.raises(mx.EstimationError, match=r"sends NV to \+inf\.") as raised:
        fit_case("separation_endometrial")
    limits = reference_case("separation_endometrial")[0]["expected"]["finite_limits"]
    assert_allclose(raised.value.estimate[[0, 2, 3]], limits, rtol=1e-6)


def test_refits_on_stored_resamples():
    case, _, X, y = reference_case("bootstrap_fixed_resamples_birthwt")
    counts = pd.read_csv(reference_path(case["resamples"])).to_numpy().T
    for count, want in zip(counts, case["expected"]["replicates"], strict=True):
        res = mx.fit(mx.loglik(logit_loglik), np.zeros(8), (X, y), freq_weights=count)
        assert_allclose(res.estimate, want, rtol=case["rtol"])


@pytest.mark.parametrize("method", ["normal", "percentile", "basic", "bca"])
def test_bootstrap_intervals_on_stored_replicates(method):
    from mest_jax.resample import intervals

    case, res = fit_case("bootstrap_ci_engel")
    slopes = pd.read_csv(reference_path(case["replicates"]))[["t"]].to_numpy()
    acceleration = intervals.acceleration(res.influence()[:, 1:], np.ones(res.n_obs))
    wanted = case["expected"]["ci"]["bca_infinitesimal" if method == "bca" else method]
    for level, want in zip(case["settings"]["levels"], wanted, strict=True):
        tail = (1 - level) / 2
        got = intervals.interval(method, res.estimate[1:], slopes, tail, lambda: acceleration)
        assert_allclose(got[0], want, rtol=case["rtol"])


@pytest.mark.parametrize(
    ("name", "key", "cov"),
    [
        ("fixed_lag", "newey_west", mx.HAC(7)),
        ("fixed_lag", "newey_west_adjusted", mx.HAC(7, adjust=True)),
        ("auto_bandwidth", "newey_west_auto", mx.HAC()),
        ("auto_bandwidth", "andrews_qs", mx.HAC(kernel="quadratic-spectral")),
    ],
)
def test_hac(name, key, cov):
    case, res = fit_case(f"hac_{name}_frozenjuice")
    assert_cov(res.with_cov(cov).cov, np.array(case["expected"]["cov"][key]), case["rtol"])


def test_tests():
    case, res = fit_case("tests_logit_birthwt")
    null, model = {"black": 0, "other": 0}, res.with_cov("model")
    got = {
        "wald": model.wald_test(null),
        "wald_robust": res.wald_test(["black", "other"]),
        "lr": res.lr_test(null, classical=True),
        "score": model.score_test(null),
        "score_robust": res.score_test(null),
    }
    for key, test in got.items():
        want = case["expected"]["statistic"][key], 2, case["expected"]["pvalue"][key]
        assert_allclose([test.statistic, test.df, test.pvalue], want, rtol=case["rtol"])


@pytest.mark.parametrize("name", ["jackknife_logit_birthwt", "jackknife_cluster_caschools"])
def test_jackknife(name):
    case, res = fit_case(name)
    jackknife, expected, rtol = res.jackknife(), case["expected"], case["rtol"]
    assert_allclose(jackknife.replicates, expected["leave_out_estimates"], rtol=rtol)
    assert_allclose(jackknife.bias, expected["jackknife_bias"], rtol=rtol)
    assert_cov(jackknife.cov, np.array(expected["cov"]["jackknife"]), rtol)
    assert_cov(
        jackknife.cov_about_estimate, np.array(expected["cov"]["jackknife_about_estimate"]), rtol
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("twostep", {}),
        ("twostep_centered", {"centered": True}),
        ("iterated", {"weighting": "iterated"}),
        ("cue", {"weighting": "cue"}),
        ("nonlinear_twostep", {}),
    ],
)
def test_gmm(name, options):
    case, table, X, y = reference_case(f"gmm_{name}_mroz")
    Z, expected, rtol = (
        np.column_stack([np.ones(len(y)), table[case["z"]]]),
        case["expected"],
        case["rtol"],
    )

    @mx.moments(**options)
    def moments(b, row):
        x, z, y = row
        return z * (y - x @ b if case["family"] == "gmm_linear" else y * jnp.exp(-x @ b) - 1)

    res = mx.fit(moments, np.zeros(4), (X, Z, y))
    assert_allclose(res.estimate, expected["estimate"], rtol=rtol)
    for key, want in expected["cov"].items():
        assert_cov(res.with_cov("HC0" if key == "sandwich" else key).cov, np.array(want), rtol)
    test = res.j_test()
    for key, want in expected["j_test"].items():
        assert_allclose(getattr(test, key), want, rtol=rtol)

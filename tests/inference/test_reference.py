"""The ready-made models' estimates and covariances, against R."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_cov, reference_case, reference_path
from numpy.testing import assert_allclose

import mest_jax as mx

M = mx.models


def terms(case, key="x"):
    return " + ".join(case[key])


def propensity(case):
    return f"{case['treatment']} ~ {terms(case)}"


MODELS = {
    "ols": lambda f, case: M.linear(f),
    "logit": lambda f, case: M.logistic(f),
    "gee_logit": lambda f, case: M.gee(f, family="binomial"),
    "probit": lambda f, case: M.probit(f),
    "poisson": lambda f, case: M.poisson(f, offset=case["offset"]),
    "negbin": lambda f, case: M.negative_binomial(f),
    "gamma": lambda f, case: M.tweedie(f, power=2),
    "gamma_shape": lambda f, case: M.gamma(f),
    "mlogit": lambda f, case: M.multinomial(f),
    "ologit": lambda f, case: M.ordered(f),
    "tobit": lambda f, case: M.tobit(f),
    "weibull_aft": lambda f, case: M.accelerated_failure_time(f, event=case["event"]),
    "zip": lambda f, case: M.zero_inflated(f, zero=terms(case)),
    "huber": lambda f, case: M.huber(f, **case["settings"]),
    "iv": lambda f, case: M.two_stage_least_squares(f"{f} | {terms(case, 'z')}"),
    "ipw_ht": lambda f, case: M.ipw(case["y"], propensity(case), normalized=False),
    "ipw_hajek": lambda f, case: M.ipw(case["y"], propensity(case)),
    "aipw": lambda f, case: M.aipw(f"{f} + {case['treatment']}", propensity(case)),
}
COVARIANCES = {"model_observed": "model", "sandwich_observed": "HC0"}
COVARIANCES |= {
    kind: kind for kind in ("HC0", "HC1", "HC2", "HC3", "CR0", "CR1", "CR1S", "CR2", "CR3")
}


def fit_case(name, start=None):
    case, table, _, _ = reference_case(name)
    options = {}
    if "weights" in case:
        options["weights" if case["weight_type"] == "sampling" else "freq_weights"] = case[
            "weights"
        ]
    if "cluster" in case:
        options["cluster"] = case["cluster"]
    init = None if start is None else np.full(len(case["params"]), start)
    if init is not None and case["family"] == "ologit":
        init[-1] = 1.0
    model = MODELS[case["family"]](f"{case['y']} ~ {terms(case)}", case)
    return case, mx.fit(model, init, table, **options)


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
    assert_allclose(fit_case(name, start=0.0)[1].estimate, expected["estimate"], rtol=rtol)


@pytest.mark.parametrize("name", ["ipw_ht", "ipw_hajek", "aipw"])
def test_treatment_effects(name):
    case, res = fit_case(f"ate_{name}_nhefs")
    assert res.names[-3:] == ["mean1", "mean0", "ate"]
    order = [-1, -3, -2, *range(len(res.names) - 3)]
    want = np.array(case["expected"]["cov"]["sandwich_observed"])
    assert_allclose(res.estimate[order], case["expected"]["estimate"], rtol=case["rtol"])
    assert_cov(res.cov[np.ix_(order, order)], want, case["rtol"])


@pytest.mark.parametrize(("name", "family"), [("ohio", "binomial"), ("dietox", "gaussian")])
def test_exchangeable_gee(name, family):
    case, table, X, y = reference_case(f"gee_exchangeable_{name}")
    expected, rtol, (cluster,) = case["expected"], case["rtol"], case["cluster"]
    model = M.gee(f"{case['y']} ~ {terms(case)}", family=family, correlation="exchangeable")
    res = mx.fit(model, data=table.sample(frac=1, random_state=0), cluster=cluster, cov="CR0")
    want = [*expected["estimate"], expected["scale"], expected["alpha"]]
    assert_allclose(res.estimate, want, rtol=rtol)
    assert res.n_obs == case["n"]

    def cluster_scores(theta):
        beta, scale, alpha = theta[:-2], *theta[-2:]
        for rows in table.groupby(cluster).indices.values():
            mu = X[rows] @ beta if family == "gaussian" else 1 / (1 + np.exp(-X[rows] @ beta))
            sd = np.sqrt(mu * (1 - mu)) if family == "binomial" else np.ones(len(rows))
            e, correlation = (y[rows] - mu) / sd, alpha + (1 - alpha) * np.eye(len(rows))
            products = np.outer(e, e)[np.triu_indices(len(rows), 1)]
            score = (X[rows].T * sd) @ np.linalg.solve(correlation, e)
            yield [*score, np.sum(e**2 - scale), np.sum(products - scale * alpha)]

    steps = 1e-30j * np.eye(len(want))
    slopes = [np.sum([*cluster_scores(res.estimate + step)], 0).imag / 1e-30 for step in steps]
    influence = np.linalg.solve(np.transpose(slopes), np.transpose([*cluster_scores(res.estimate)]))
    assert_cov(res.cov, influence @ influence.T, rtol)
    # geepack holds the correlation fixed, and its expected bread is the observed one if linear.
    if family == "gaussian":
        fixed = {"scale": expected["scale"], "alpha": expected["alpha"]}
        held = mx.fit(model, data=table, cluster=cluster, cov="CR0", fixed=fixed)
        assert_cov(held.cov[:-2, :-2], np.array(expected["cov"]["robust"]), rtol)


def test_quantile_regression():
    for name in ("25", "50", "90"):
        case, table, _, _ = reference_case(f"quantile_engel_tau{name}")
        res = mx.fit(M.quantile("foodexp ~ income", case["settings"]["tau"]), data=table)
        assert_allclose(res.estimate, case["expected"]["estimate"], rtol=case["rtol"])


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
        res = mx.fit(M.logistic(), data=(X, y), freq_weights=count)
        assert_allclose(res.estimate, want, rtol=case["rtol"])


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

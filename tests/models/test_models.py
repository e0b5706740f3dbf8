"""The ready-made models that have no reference case, against peers and closed forms."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import Y4, assert_cov, flat_se, ols
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import mest_jax as mx

M = mx.models
N = 300


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, N))
    eta, time, trials = 0.3 + 0.5 * x - 0.4 * w, rng.uniform(0.5, 2, N), rng.integers(1, 9, N)
    mu, life, end = special.expit(eta), np.exp(eta) * rng.weibull(1.5, N), rng.exponential(3, N)
    counts = rng.poisson(3 * np.exp(eta) * rng.gamma(2, 1 / 2, N))
    return pd.DataFrame(
        {
            "x": x,
            "w": w,
            "y": eta + rng.standard_t(3, N),
            "a": rng.binomial(1, mu),
            "time": time,
            "trials": trials,
            "wins": rng.binomial(trials, mu),
            "share": rng.beta(8 * mu, 8 * (1 - mu)),
            "count": rng.poisson(time * np.exp(eta)),
            "inflated": counts * (rng.random(N) > 0.3),
            "amount": rng.gamma(rng.poisson(np.exp(eta))),
            "life": np.minimum(life, end),
            "status": 1 + (life < end),
            "grade": np.array(["low", "mid", "high"])[
                np.digitize(eta + rng.normal(size=N), [0, 1])
            ],
            "dose": rng.choice([0, 1, 3, 10, 30, 100], N),
            "group": rng.integers(0, 60, N),
        }
    )


@pytest.fixture(scope="module")
def X(table):
    return np.column_stack([np.ones(N), table[["x", "w"]]])


def assert_maximises(res, log_density):
    """The log-likelihood is that of an independent formula, and no step from it is better."""
    assert_allclose(res.loglik, log_density(res.estimate).sum(), rtol=1e-10)
    for step in np.diag(1e-3 * flat_se(res)):
        up, down = (log_density(res.estimate + s).sum() for s in (step, -step))
        assert abs(up - down) < 1e-8


def test_location_and_scale(table):
    res = mx.fit(M.mean(), data=Y4)
    assert (res.names, res.params) == (["mean"], pytest.approx(4))
    assert_allclose(res.cov, [[2.375]])
    res = mx.fit(M.variance(Y4))
    assert_allclose(
        [res.params["variance"], res.se["variance"] ** 2], [9.5, np.var((Y4 - 4) ** 2) / 4]
    )
    res = mx.fit(M.gaussian("y"), data=table)
    assert_allclose(res.estimate, [table.y.mean(), np.log(table.y.std(ddof=0))])
    assert_maximises(res, lambda t: stats.norm.logpdf(table.y, t[0], np.exp(t[1])))


def test_ratio_and_correlation(table):
    res, ratio = (
        mx.fit(M.ratio("count", "time"), data=table),
        table["count"].sum() / table.time.sum(),
    )
    errors = table["count"] - ratio * table.time
    assert_allclose([res.params, res.se], [ratio, np.linalg.norm(errors) / table.time.sum()])
    res, r = mx.fit(M.correlation(), data=(table.x, table.y)), table.x.corr(table.y)
    u, v = stats.zscore(table[["x", "y"]].to_numpy()).T
    influence = u * v - r * (u**2 + v**2) / 2
    assert_allclose([res.estimate[0], flat_se(res)[0]], [r, np.linalg.norm(influence) / N])


def test_bernoulli_reaches_its_bound():
    res = mx.fit(M.bernoulli(), data=np.arange(50) < 30)
    assert_allclose([res.params, res.se**2], [0.6, 0.24 / 50])
    res = mx.fit(M.bernoulli(), data=np.ones(50))
    assert res.status == "boundary"
    assert_allclose(res.conf_int(), [[np.exp(-stats.chi2.ppf(0.95, 1) / 100), 1]], rtol=1e-5)


def test_mode_is_the_highest_of_several_peaks():
    rng = np.random.default_rng(1)
    y = np.r_[rng.normal(0, 1, 200), rng.normal(6, 0.3, 90), 1e9]
    grid = np.linspace(-3, 8, 22_001)
    density = stats.norm.pdf(grid[:, None], y, 0.3).sum(1)
    assert_allclose(mx.fit(M.mode(y, bandwidth=0.3)).params, grid[density.argmax()], atol=5e-4)


def test_binomial_counts_and_fractions(table, X):
    res = mx.fit(M.logistic("wins ~ x + w", trials="trials"), data=table, cov="model")
    both = np.column_stack([table.wins, table.trials - table.wins])
    peer = sm.GLM(both, X, sm.families.Binomial()).fit(tol=1e-13)
    assert_allclose([*res.estimate, res.loglik], [*peer.params, peer.llf], rtol=1e-7)
    assert_cov(res.cov, peer.cov_params(), 1e-6)
    res = mx.fit(M.probit("wins ~ x + w", trials="trials"), data=table)
    assert_maximises(
        res, lambda b: stats.binom.logpmf(table.wins, table.trials, special.ndtr(X @ b))
    )
    res = mx.fit(M.logistic("share ~ x + w"), data=table)
    peer = sm.GLM(table.share, X, sm.families.Binomial()).fit(cov_type="HC0", tol=1e-13)
    assert_cov(res.cov, peer.cov_params().to_numpy(), 1e-6)
    assert np.isnan(res.loglik)


def test_exposure_and_its_predictions(table, X):
    res = mx.fit(M.poisson("count ~ x + w", exposure="time"), data=table)
    peer = sm.GLM(table["count"], X, sm.families.Poisson(), exposure=table.time)
    peer = peer.fit(cov_type="HC0", tol=1e-13)
    assert_allclose([*res.estimate, res.loglik], [*peer.params, peer.llf], rtol=1e-7)
    want = peer.get_prediction(X[:5], exposure=table.time[:5].to_numpy()).summary_frame(0.1)
    assert_allclose(res.predict(table[:5]).to_frame(0.9), want, rtol=1e-6)
    assert_allclose(res.predict(table[:5], exposure=1).estimate, np.exp(X[:5] @ res.estimate))


def test_tweedie(table, X):
    res = mx.fit(M.tweedie("amount ~ x + w", power=1.5), data=table)
    peer = sm.GLM(table.amount, X, sm.families.Tweedie(var_power=1.5)).fit(
        cov_type="HC0", tol=1e-14
    )
    assert_allclose(res.estimate, peer.params, rtol=1e-6)
    assert_cov(res.cov, peer.cov_params().to_numpy(), 1e-6)


def test_beta(table, X):
    def log_density(t):
        mu, phi = special.expit(X @ t[:3]), np.exp(t[3])
        return stats.beta.logpdf(table.share, mu * phi, (1 - mu) * phi)

    assert_maximises(mx.fit(M.beta("share ~ x + w"), data=table), log_density)


def test_zero_inflated_negative_binomial(table, X):
    res = mx.fit(M.zero_inflated("inflated ~ x + w", count="negative_binomial"), data=table)
    assert res.names[3:] == ["zero:Intercept", "log_theta"]

    def log_density(t):
        mu, zero, theta = np.exp(X @ t[:3]), special.expit(t[3]), np.exp(t[4])
        counted = stats.nbinom.pmf(table.inflated, theta, theta / (theta + mu))
        return np.log(zero * (table.inflated == 0) + (1 - zero) * counted)

    assert_maximises(res, log_density)
    mean = np.exp(X @ res.estimate[:3]) * special.expit(-res.estimate[3])
    assert_allclose(res.predict().estimate, mean)


def test_negative_binomial_refuses_counts_that_are_not_overdispersed(table):
    with pytest.raises(mx.EstimationError, match="use Poisson"):
        mx.fit(M.negative_binomial("trials ~ x + w"), data=table.assign(trials=table.a + 4))


def test_ordered_probit_of_text(table, X):
    levels = ["low", "mid", "high"]
    res = mx.fit(M.ordered("grade ~ x + w", link="probit", levels=levels), data=table)
    assert res.names == ["x", "w", "low|mid", "mid|high"]

    def probabilities(t):
        return np.diff(special.ndtr(np.r_[-np.inf, t[2:], np.inf] - (X[:, 1:] @ t[:2])[:, None]))

    ranks = table.grade.map(levels.index).to_numpy(int)
    assert_maximises(res, lambda t: np.log(probabilities(t)[np.arange(N), ranks]))
    slopes = optimize.approx_fprime(res.estimate, lambda t: probabilities(t)[7], 1e-8)
    predicted = res.predict(table.drop(columns="grade"))
    assert_allclose(predicted.estimate, probabilities(res.estimate), rtol=1e-9)
    assert_allclose(predicted.se[7], np.sqrt(np.diag(slopes @ res.cov @ slopes.T)), rtol=1e-5)
    declared = table.assign(grade=pd.Categorical(table.grade, ["none", *levels], ordered=True))
    assert_allclose(mx.fit(M.ordered("grade ~ x + w", link="probit"), data=declared).cov, res.cov)


def test_multinomial_with_a_base(table, X):
    res = mx.fit(M.multinomial("grade ~ x + w", base="low"), data=table)
    peer = sm.MNLogit(table.grade.map(["low", "high", "mid"].index), X).fit(disp=False)
    assert res.names[2:4] == ["high:w", "mid:Intercept"]
    assert_allclose(res.estimate, peer.params.to_numpy().T.ravel(), rtol=1e-6)
    assert_allclose(res.predict().estimate, peer.predict()[:, [1, 0, 2]], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("weibull", lambda sigma: stats.weibull_min(1 / sigma)),
        ("exponential", lambda sigma: stats.expon()),
        ("lognormal", stats.lognorm),
        ("loglogistic", lambda sigma: stats.fisk(1 / sigma)),
    ],
)
def test_accelerated_failure_time(table, X, name, family):
    model = M.accelerated_failure_time("life ~ x + w", event="status == 2", distribution=name)
    res = mx.fit(model, data=table)

    def log_density(t):
        unit, time = family(np.exp(t[-1])), table.life * np.exp(-X @ t[:3])
        return np.where(table.status == 2, unit.logpdf(time) - X @ t[:3], unit.logsf(time))

    assert_maximises(res, log_density)
    unit, scale = family(np.exp(res.estimate[-1])), np.exp(X @ res.estimate[:3])
    assert_allclose(res.predict(table, "survival", time=2).estimate, unit.sf(2 / scale))

    def times(params, row):
        return [row.predict(params, kind) for kind in ("median", "mean")[: 1 + has_mean]]

    has_mean = name != "loglogistic"
    want = np.outer(scale, [unit.median(), unit.mean()][: 1 + has_mean]).squeeze()
    assert_allclose(res.predict(kind=times).estimate, want)
    curve = res.predict(table[:1], "survival", time=np.linspace(1, 5, N))
    assert_allclose(curve.estimate, unit.sf(np.linspace(1, 5, N) / scale[0]))


def test_tobit_with_two_limits(table, X):
    y = table.y.clip(-1, 2).to_numpy()
    res = mx.fit(M.tobit((X, y), lower=-1, upper=2))

    def log_density(t):
        normal = stats.norm(X @ t[:3], np.exp(t[3]))
        return np.select([y == -1, y == 2], [normal.logcdf(y), normal.logsf(y)], normal.logpdf(y))

    assert_maximises(res, log_density)
    normal = stats.norm(X[0] @ res.estimate[:3], np.exp(res.estimate[3]))
    mean = normal.expect(lb=-1, ub=2) - normal.cdf(-1) + 2 * normal.sf(2)
    assert_allclose(res.predict(X[:1]).estimate, [mean])


@pytest.mark.parametrize("limit", [float(np.float32(0.1)), np.nextafter(0.1, 1)])
def test_tobit_finds_a_limit_that_the_data_hold_rounded(table, X, limit):
    want = mx.fit(M.tobit((X, table.y.clip(0.1)), lower=0.1))
    got = mx.fit(M.tobit((X, table.y.clip(limit)), lower=0.1))
    assert_allclose(got.estimate, want.estimate, atol=1e-6)


def test_huber_and_tukey(table, X):
    res = mx.fit(M.tukey("y ~ x + w"), data=table)
    huber, scale = res.params["huber"][:3], np.exp(res.params["huber"][3])
    inner = np.clip((table.y - X @ huber) / scale, -1.345, 1.345)
    normal = stats.norm.expect(lambda z: min(z**2, 1.345**2), lb=-12, ub=12, points=[-1.345, 1.345])
    assert_allclose([*inner @ X / N, np.mean(inner**2)], [0, 0, 0, normal], atol=1e-8)
    beta, norm = huber, sm.robust.norms.TukeyBiweight(4.685)
    for _ in range(100):
        beta, _ = ols(X, table.y.to_numpy(), norm.weights((table.y - X @ beta) / scale))
    assert_allclose(res.params["tukey"], beta, rtol=1e-6)
    assert (res.status, res.names[-3:]) == ("regular", ["Intercept", "x", "w"])
    moved = mx.fit(M.tukey("y ~ x + w"), data=table.assign(x=table.x + 2000))
    assert_allclose(moved.params["tukey"][1:], beta[1:], rtol=1e-6)


def test_expectile(table, X):
    res, y = mx.fit(M.expectile("y ~ x + w", 0.8), data=table), table.y.to_numpy()
    beta, cov = ols(X, y, np.where(y < X @ res.estimate, 0.2, 0.8))
    assert_allclose(res.estimate, beta, rtol=1e-7)
    assert_cov(res.cov, cov, 1e-7)


def test_ridge_spares_the_intercept_and_counts_repeated_rows(table, X):
    res = mx.fit(M.linear("y ~ x + w", ridge=40), data=table, freq_weights="trials")
    weighted = X.T * table.trials.to_numpy()
    assert_allclose(
        res.estimate, np.linalg.solve(weighted @ X + np.diag([0, 40, 40]), weighted @ table.y)
    )
    res = mx.fit(M.logistic("a ~ x + w", ridge=5), data=table)
    score = X.T @ (table.a - special.expit(X @ res.estimate))
    assert_allclose(score, [0, 5, 5] * res.estimate, atol=1e-6)
    assert np.isnan(res.loglik)


@pytest.mark.parametrize("name", ["emax", "log_logistic", "nonlinear"])
def test_curves(table, name):
    def curve(dose, e0, emax, ed50, hill=1.0):
        return e0 + emax * dose**hill / (ed50**hill + dose**hill)

    y = curve(table.dose, 90, -60, 8) + 4 * table.y
    start = [80, -50, 5, 1][: 3 + (name == "log_logistic")]
    own = M.nonlinear(lambda p, dose: curve(dose, *p), "y ~ dose", start=start)
    res = mx.fit(
        own if name == "nonlinear" else getattr(M, name)("y ~ dose"), data=table.assign(y=y)
    )
    want, _ = optimize.curve_fit(curve, table.dose, y, start, xtol=1e-14, ftol=1e-14)
    assert_allclose(res.estimate, want, rtol=1e-6)
    assert_allclose(
        res.predict({"dose": [0, 5]}).estimate, curve(np.array([0, 5]), *want), rtol=1e-6
    )


def test_setting_the_response_sets_the_time_of_a_survival_probability(table, X):
    def psi(share, row, earlier):
        return earlier.predict("life", "survival", time=2) - share

    life = M.accelerated_failure_time("time ~ x + w", event=None, distribution="exponential")
    res = mx.fit(mx.stack(life=life, share=(mx.equations(psi), 0.5)), data=table)
    rate = np.exp(-X @ res.params["life"])
    assert_allclose(res.params["share"], np.exp(-2 * rate).mean())
    assert_allclose(res.predict(kind="survival").estimate, np.exp(-table.time * rate))


@pytest.mark.parametrize("family", ["poisson", "gamma"])
def test_exchangeable_gee_with_unequal_clusters_and_gaps(table, X, family):
    y = table["count"] + (family == "gamma")
    model = M.gee("y ~ x + w", family=family, correlation="exchangeable", exposure="time")
    init = {"alpha": 0.1} if family == "gamma" else None
    res = mx.fit(
        model, init, table.assign(y=y.where(table.index > 9)), cluster="group", missing="drop"
    )
    kind = (
        sm.families.Poisson() if family == "poisson" else sm.families.Gamma(sm.families.links.Log())
    )
    rest = table[10:]
    peer = sm.GEE(
        y[10:],
        X[10:],
        rest.group,
        None,
        kind,
        sm.cov_struct.Exchangeable(),
        offset=np.log(rest.time),
    )
    fitted = peer.fit(ctol=1e-12, ddof_scale=0)
    scale = np.mean(fitted.resid_pearson**2)
    assert_allclose(res.estimate, [*fitted.params, scale, peer.cov_struct.dep_params], 1e-6)
    assert_allclose(res.predict().estimate, fitted.fittedvalues, rtol=1e-6)
    counted = f"290 in {rest.group.nunique()} clusters (10 left out"
    assert counted in res.summary()
    assert counted in res.select("x").summary()
    if family == "poisson":
        mean = res.average(lambda _, row: {"x": row["x"]})
        assert counted in mean.summary()
        assert counted in res.bootstrap(20).summary()
        totals = (rest.x - rest.x.mean()).groupby(rest.group).sum()
        variance = np.sum(totals**2) / 290**2 * len(totals) / (len(totals) - 1)
        assert_allclose([mean.params["x"], mean.se["x"] ** 2], [rest.x.mean(), variance])


def test_resampling_and_tests_work_on_a_result(table, X):
    res = mx.fit(M.linear("y ~ x + w"), data=table, cluster="group")
    boot, y = res.bootstrap(20), table.y.to_numpy()
    assert_allclose(boot.replicates[3], ols(X, y, boot.weights(3))[0], atol=1e-5)
    assert_allclose(
        res.jackknife().replicates[0], ols(X, y, table.group.to_numpy() > 0)[0], atol=1e-6
    )
    assert_allclose(res.wald_test("w").pvalue, res.to_frame().pvalue["w"])
    effect = res.average(lambda beta, row: (row.at(x=2).x - row.at(x=0).x) @ beta)
    assert_allclose([effect.params, effect.se], [2 * res.params[1], 2 * res.se[1]])
    mean = res.average(lambda _, row: jnp.log(row["time"]), data=table)
    assert_allclose(mean.params, np.log(table.time).mean())
    other, origin = res.with_cov("CR2"), {"x": [0], "w": [0]}
    assert_allclose(other.predict(origin).conf_int(), other.conf_int()[:1])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: M.logistic("status ~ x"), "'status' must lie between 0 and 1.*first value is 2"),
        (lambda: M.logistic("trials ~ x", trials="wins + 1"), "must count the successes"),
        (lambda: M.logistic("grade ~ x"), "must hold numbers"),
        (lambda: M.poisson("y ~ x"), "must be zero or positive"),
        (lambda: M.poisson("count ~ x", exposure="w"), "exposure 'w' must be positive"),
        (lambda: M.negative_binomial("amount ~ x"), "must be a count"),
        (lambda: M.zero_inflated("trials ~ x"), "has no zeros"),
        (lambda: M.gamma("amount ~ x"), "must be positive"),
        (lambda: M.tweedie("amount ~ x", power=0.5), "power must be"),
        (lambda: M.beta("a ~ x"), "strictly between"),
        (lambda: M.tobit("y ~ x"), "between the limits"),
        (lambda: M.ordered("grade ~ x"), "Give their order"),
        (lambda: M.multinomial("grade ~ x", base="top"), "base must be"),
        (lambda: M.accelerated_failure_time("life ~ x", event="status"), "must be 0 or 1"),
        (lambda: M.accelerated_failure_time("y ~ x", event="a"), "positive time"),
        (lambda: M.quantile("y", 50), "tau must be"),
        (lambda: M.linear("y ~ x", ridge=-1), "ridge must be"),
        (lambda: M.emax("y ~ x"), "dose is negative"),
        (lambda: M.bernoulli("count"), "must be 0 or 1"),
        (lambda: M.gee("y ~ x"), "needs its clusters"),
        (lambda: M.linear(), "Give the model a formula"),
        (lambda: M.linear, "Call the model"),
    ],
)
def test_bad_input(table, model, message):
    with pytest.raises(mx.InputError, match=message):
        mx.fit(model(), data=table)


def clustered_table(seed, spread):
    rng = np.random.default_rng(seed)
    group, (x, noise) = rng.integers(0, 15, 100), rng.normal(size=(2, 100))
    return {"group": group, "x": x, "y": noise + spread * rng.normal(size=15)[group]}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*replicates failed")
def test_gee_replicates_find_no_false_root_at_a_correlation_of_one():
    model = M.gee("y ~ x", correlation="exchangeable")
    res = mx.fit(model, data=clustered_table(13, 0.4), cluster="group")
    boot = res.bootstrap(500)
    assert np.nanmax(boot.replicates[:, -1]) < 0.9
    assert_allclose(boot.se, res.se, rtol=0.25)


@pytest.mark.slow
def test_gee_says_when_alpha_is_no_correlation():
    model = M.gee("y ~ x", correlation="exchangeable")
    with pytest.raises(mx.EstimationError, match="alpha must lie between"):
        mx.fit(model, data=clustered_table(25, 0), cluster="group")

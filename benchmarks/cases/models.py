"""Ready-made models and other kinds of function, each with its standard errors."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from glum import GeneralizedLinearRegressor
from scipy.optimize import curve_fit
from scipy.special import expit
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.othermod.betareg import BetaModel
from statsmodels.sandbox.regression.gmm import IV2SLS, LinearIVGMM

import mest_jax as mx
from benchmarks import problems
from benchmarks.harness import versus


def coefficients(res, theirs, count=None):
    theirs = np.ravel(theirs, "F")[:count]
    return (res.estimate[: len(theirs)] - theirs) / np.sqrt(np.diag(res.cov))[: len(theirs)]


def newton(model, **options):
    return lambda y, X: model(y, X, **options).fit(disp=0, cov_type="HC0", method="newton").params


def glum(family):
    learner = GeneralizedLinearRegressor(family=family, alpha=0, fit_intercept=False, link="log")
    return lambda y, X: learner.fit(X, y).coef_


def counts(rng, eta):
    return rng.negative_binomial(3, 3 / (3 + np.exp(eta)))


def levels(rng, eta):
    return np.digitize(eta + rng.logistic(size=len(eta)), [-1, 0, 1])


def amounts(rng, eta):
    return rng.gamma(2, np.exp(eta) / 2)


def noisy(rng, eta):
    return eta + rng.standard_t(4, len(eta))


# The sizes, a response given the linear predictor, and the fastest peer found.
REGRESSIONS = {
    "linear": (
        700_000,
        18,
        noisy,
        "statsmodels",
        lambda y, X: sm.OLS(y, X).fit(cov_type="HC0").params,
    ),
    "gaussian": (
        480_000,
        12,
        noisy,
        "statsmodels",
        lambda y, X: sm.OLS(y, X).fit(cov_type="HC0").params,
    ),
    "probit": (
        250_000,
        9,
        lambda rng, eta: noisy(rng, eta) > 0,
        "statsmodels",
        newton(sm.Probit, check_rank=False),
    ),
    "poisson": (800_000, 22, counts, "glum, no SEs", glum("poisson")),
    "gamma": (350_000, 11, amounts, "glum, no SEs", glum("gamma")),
    "tweedie": (
        450_000,
        16,
        lambda rng, eta: rng.gamma(rng.poisson(np.exp(eta)), 1),
        "glum, no SEs",
        glum("tweedie (1.5)"),
    ),
    "negative_binomial": (
        90_000,
        7,
        counts,
        "statsmodels",
        lambda y, X: newton(sm.NegativeBinomial)(y, X)[:-1],
    ),
    "zero_inflated": (
        70_000,
        6,
        lambda rng, eta: rng.poisson(2 * np.exp(eta)) * (rng.random(len(eta)) < 0.7),
        "statsmodels",
        lambda y, X: sm.ZeroInflatedPoisson(y, X).fit(disp=0, maxiter=200).params[1:],
    ),
    "beta": (
        60_000,
        8,
        lambda rng, eta: rng.beta(9 * expit(eta), 9 * expit(-eta)),
        "statsmodels",
        lambda y, X: BetaModel(y, X).fit(disp=0).params[:-1],
    ),
    "multinomial": (120_000, 8, levels, "statsmodels", newton(sm.MNLogit, check_rank=False)),
    "ordered": (
        40_000,
        6,
        levels,
        "statsmodels",
        lambda y, X: OrderedModel(y, X, distr="logit").fit(disp=0, method="lbfgs").params[:-3],
    ),
    "huber": (
        150_000,
        10,
        noisy,
        "statsmodels RLM, with another scale",
        lambda y, X: sm.RLM(y, X).fit().params,
    ),
    "tukey": (
        95_000,
        7,
        noisy,
        "statsmodels RLM, with another scale",
        lambda y, X: sm.RLM(y, X, sm.robust.norms.TukeyBiweight()).fit().params,
    ),
}


def regression(name):
    n, p, response, peer, theirs = REGRESSIONS[name]
    rng, X = np.random.default_rng(3), problems.simulate("linear", n, p, seed=3)[0]
    X = X[:, 1:].copy() if name == "ordered" else X
    y = response(rng, X @ rng.normal(size=X.shape[1]) / 2 / np.sqrt(p)).astype(float)
    ours = partial(mx.fit, getattr(mx.models, name)(), data=(X, y))
    gap = (lambda res, b: coefficients(res.select(name), b)) if name == "tukey" else coefficients
    yield versus(f"`{name}`, n = {n:,}, p = {p}", peer, ours, lambda: theirs(y, X), gap)


def table(n):
    rng = np.random.default_rng(4)
    df = pd.DataFrame(
        {"x": rng.normal(size=n), "g": rng.choice([*"abcd"], n), "id": np.arange(n) // 6}
    )
    return df.assign(y=counts(rng, 0.3 * df.x + 0.2 * (df.g == "b")))


def formula(n):
    df, model = table(n), mx.models.poisson("y ~ x * g")

    def theirs():
        return smf.poisson("y ~ x * g", df).fit(disp=0, cov_type="HC0").params

    work = f"Poisson formula on a table, n = {n:,}, p = 8"
    yield versus(
        work,
        "statsmodels",
        lambda: mx.fit(model, data=df),
        theirs,
        lambda res, b: coefficients(res, b[res.names]),
    )


def gee(n):
    df = table(n)
    model = mx.models.gee("y ~ x + g", family="poisson", correlation="exchangeable")

    def theirs():
        return (
            smf.gee(
                "y ~ x + g",
                "id",
                df,
                family=sm.families.Poisson(),
                cov_struct=sm.cov_struct.Exchangeable(),
            )
            .fit()
            .params
        )

    yield versus(
        f"Exchangeable GEE, n = {n:,}, p = 5",
        "statsmodels",
        lambda: mx.fit(model, data=df, cluster="id"),
        theirs,
        lambda res, b: coefficients(res, b[res.names[:5]]),
    )


def group_effects(n, groups):
    rng, X = np.random.default_rng(5), problems.simulate("linear", n, 4)[0][:, 1:].copy()
    g = rng.integers(groups, size=n)
    y = rng.poisson(np.exp(X @ [0.1, 0.2, -0.1] + rng.normal(size=groups)[g] / 3)).astype(float)

    def loss(params, row):
        eta = row[0] @ params["b"] + params["a"][row[1]]
        return jnp.exp(eta) - row[2] * eta

    frame = pd.DataFrame(X, columns=[*"xyz"]).assign(g=pd.Categorical(g))
    ours = partial(mx.fit, loss, {"b": np.zeros(3), "a": np.zeros(groups)}, (X, g, y))
    work = f"Poisson with {groups:,} group effects, n = {n:,}"
    yield versus(work, "glum, no SEs", ours, lambda: glum("poisson")(y, frame), coefficients)

    def with_errors():
        learner = GeneralizedLinearRegressor(family="poisson", alpha=0, fit_intercept=False)
        return learner.fit(frame, y).std_errors(frame, y, robust=True)

    yield versus(work, "glum, HC1", ours, with_errors, lambda res, se: se[:3] / res.se["b"] - 1)


def instrumented(n, p):
    rng, Z = np.random.default_rng(6), problems.simulate("linear", n, p + 3)[0]
    error = rng.normal(size=n)
    X = np.column_stack([Z[:, : p - 1], Z[:, p - 1 :].sum(1) + error])
    y = X.sum(1) + error + rng.normal(size=n)
    ours = partial(
        mx.fit, mx.moments(lambda b, r: r[1] * (r[2] - r[0] @ b)), np.zeros(p), (X, Z, y)
    )

    def theirs():
        fitted = LinearIVGMM(y, X, Z).fit(maxiter=2, wargs={"centered": False})
        return fitted.params, fitted.bse

    yield versus(
        f"Two-step GMM, n = {n:,}, p = {p}",
        "statsmodels",
        ours,
        theirs,
        lambda res, t: coefficients(res, t[0]),
    )
    peer = LinearIVGMM(y, X, Z).fit(maxiter=2, wargs={"centered": False})
    yield versus(
        f"J test, n = {n:,}, p = {p}",
        "statsmodels",
        ours().j_test,
        peer.jtest,
        lambda test, other: np.sqrt(test.statistic) - np.sqrt(other[0]),
    )
    ours = partial(mx.fit, mx.models.two_stage_least_squares(instruments=Z), data=(X, y))
    yield versus(
        f"Two-stage least squares, n = {n:,}, p = {p}",
        "statsmodels",
        ours,
        lambda: IV2SLS(y, X, Z).fit().params,
        coefficients,
    )


def curve(n):
    x, y = problems.decay_data(n)
    ours = partial(mx.fit, problems.decay_loss, np.ones(3), (x, y))
    yield versus(
        f"Three-parameter curve, n = {n:,}",
        "scipy curve_fit",
        ours,
        lambda: curve_fit(problems.decay, x, y, np.ones(3))[0],
        coefficients,
    )


JOBS = {name: partial(regression, name) for name in REGRESSIONS} | {
    "formula": lambda: formula(300_000),
    "gee": lambda: gee(18_000),
    "group-effects": lambda: group_effects(500_000, 1000),
    "instruments": lambda: instrumented(400_000, 7),
    "curve": lambda: curve(600_000),
}

"""Models of several stages beside delicatessen, with the standard errors of the whole."""

import jax
import numpy as np
import pandas as pd
from delicatessen import MEstimator
from delicatessen import estimating_equations as ee
from scipy.special import expit

import mest_jax as mx
from benchmarks.harness import versus

COVARIATES = "u + v + w + z"


def observational(n):
    rng = np.random.default_rng(13)
    df = pd.DataFrame(rng.normal(size=(n, 4)), columns=[*"uvwz"])
    df["a"] = 1.0 * (rng.random(n) < expit(0.3 + 0.5 * df.u - 0.4 * df.v))
    df["y"] = df.a * (1 + df.u / 2) + df.u + df.w + rng.normal(size=n)
    return df, np.column_stack([np.ones(n), df[[*"uvwz"]]]), df.a.to_numpy(), df.y.to_numpy()


def against(work, model, df, name, psi, start):
    """The first of the peer's parameters is our `name`. Both it and its error are compared."""

    def theirs():
        estimator = MEstimator(psi, list(start))
        estimator.estimate()
        return np.array([estimator.theta[0], np.sqrt(estimator.variance[0, 0])])

    def gap(res, found):
        own = res.select(name)
        return (found - [own.params, own.se]) / own.se

    work = f"{work}, n = {len(df):,}, p = {len(start)}"
    return versus(work, "delicatessen", lambda: mx.fit(model, data=df), theirs, gap)


def weighting(n):
    df, W, a, y = observational(n)
    yield against(
        "`ipw`",
        mx.models.ipw("y", f"a ~ {COVARIATES}"),
        df,
        "ate",
        lambda theta: ee.ee_ipw(theta, y, a, W, weight_type="hajek"),
        np.zeros(8),
    )

    def psi(theta):
        own = a * y / expit(W @ theta[1:]) - theta[0]
        return np.vstack([own, ee.ee_regression(theta[1:], W, a, "logistic")])

    model = mx.models.horvitz_thompson("y", f"a ~ {COVARIATES}")
    yield against("`horvitz_thompson`", model, df, "mean", psi, np.zeros(6))


def standardisation(n):
    df, W, a, y = observational(n)
    designs = [np.column_stack([W, t, t * df.u]) for t in (a, np.ones(n), np.zeros(n))]
    outcome = f"y ~ {COVARIATES} + a + a:u"
    yield against(
        "`g_formula`",
        mx.models.g_formula(outcome, "a"),
        df,
        "ate",
        lambda theta: ee.ee_gformula(theta, y, *designs),
        np.zeros(10),
    )
    yield against(
        "`aipw`",
        mx.models.aipw(outcome, f"a ~ {COVARIATES}"),
        df,
        "ate",
        lambda theta: ee.ee_aipw(theta, y, a, W, *designs),
        np.zeros(15),
    )


def misclassification(n):
    rng = np.random.default_rng(14)
    truth, is_main = 1.0 * (rng.random(n) < 0.3), 1.0 * (rng.random(n) < 0.8)
    test = np.where(rng.random(n) < 0.88, truth, 1 - truth)
    yield against(
        "`misclassification`",
        mx.models.misclassification("test", "truth"),
        pd.DataFrame({"test": test, "truth": np.where(is_main, np.nan, truth)}),
        "prevalence",
        lambda theta: ee.ee_rogan_gladen(theta, truth, test, is_main),
        [0.5, 0.5, 0.75, 0.75],
    )


def calibration(n):
    df, W, _, y = observational(n)
    rng, x = np.random.default_rng(15), W[:, 1].copy()
    W[:, 1], known = x + rng.normal(size=n) / 2, rng.random(n) < 0.2

    def psi(theta):
        expected = np.column_stack([W @ theta[5:], W[:, [0, 2, 3, 4]]])
        outcome = ee.ee_regression(theta[:5], expected, y, "linear")
        return np.vstack([outcome, known * ee.ee_regression(theta[5:], W, x, "linear")])

    yield against(
        "`regression_calibration`",
        mx.models.regression_calibration(f"y ~ {COVARIATES}", "u ~ proxy + v + w + z"),
        df.assign(u=np.where(known, x, np.nan), proxy=W[:, 1]),
        "u",
        psi,
        np.eye(10)[6],
    )


def own_stage(n):
    df, W, a, y = observational(n)

    def effect(slope, row, earlier):
        residual = row["a"] - earlier.predict("treated")
        return residual * (row["y"] - slope * row["a"])

    def psi(theta):
        own = (a - expit(W @ theta[1:])) * (y - theta[0] * a)
        return np.vstack([own, ee.ee_regression(theta[1:], W, a, "logistic")])

    def loss(beta, row):
        return jax.nn.softplus(row.x @ beta) - row.y * (row.x @ beta)

    treated = mx.formula(loss, f"a ~ {COVARIATES}", predict=lambda b, r: jax.nn.sigmoid(r.x @ b))
    model = mx.stack(treated=treated, effect=(mx.equations(effect), 0.0))
    yield against("`stack` of a `formula` and a function", model, df, "effect", psi, np.zeros(6))


JOBS = {
    "weighting": lambda: weighting(65_000),
    "standardisation": lambda: standardisation(45_000),
    "misclassification": lambda: misclassification(240_000),
    "calibration": lambda: calibration(55_000),
    "stack": lambda: own_stage(85_000),
}

"""Formulas on pandas and Polars tables, and what is asked of a ready-made model's result."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import statsmodels.api as sm
import statsmodels.formula.api as smf
from glum import GeneralizedLinearRegressor
from scipy.special import expit

import mest_jax as mx
from benchmarks import problems
from benchmarks.cases.models import coefficients
from benchmarks.harness import versus

FORMULA = "y ~ age + income + dose + region + sex"


def survey(n):
    rng = np.random.default_rng(18)
    df = pd.DataFrame(rng.normal(size=(n, 3)), columns=["age", "income", "dose"])
    df["region"] = rng.choice(["centre", "east", "north", "south", "west"], n)
    df["sex"] = rng.choice(["female", "male"], n)
    return df.assign(y=1.0 * (rng.random(n) < expit(df.age / 2 + (df.region == "east") - df.dose)))


def formulas(n):
    df, model = survey(n), mx.models.logistic(FORMULA)
    tables = {"pandas": df, "Polars": pl.DataFrame({k: df[k].tolist() for k in df})}
    learner = GeneralizedLinearRegressor(
        family="binomial", alpha=0, formula=FORMULA, drop_first=True, gradient_tol=1e-6
    )

    def theirs():
        learner.fit(df)
        return np.r_[learner.intercept_, learner.coef_]

    for name, table in tables.items():
        work = f"`logistic` formula with text columns, {name}, n = {n:,}, p = 9"
        ours = partial(mx.fit, model, data=table)
        yield versus(work, "glum on pandas, no SEs", ours, theirs, coefficients)


def predictions(n):
    df = survey(n)
    res = mx.fit(mx.models.logistic(FORMULA), data=df[:20_000], cov="model")
    whole = smf.logit(FORMULA, df[:20_000]).fit(disp=0)
    yield versus(
        f"Predictions with intervals from a formula, n = {n:,}, p = 9",
        "statsmodels",
        lambda: res.predict(df).conf_int(),
        lambda: whole.get_prediction(df).conf_int(),
        lambda ours, theirs: 4 * (ours - theirs) / np.diff(ours),
    )


def flips(n, p):
    X, y = problems.simulate("linear", n, p, seed=19)
    y -= (sm.OLS(y, X).fit().params[1] - 0.03) * X[:, 1]
    res = mx.fit(mx.models.linear(), data=(X, y))

    def theirs():
        """The same search: rank by influence, then bisect on the number removed."""
        beta = np.linalg.solve(X.T @ X, X.T @ y)
        order = np.argsort(-(X @ np.linalg.inv(X.T @ X)[1]) * (y - X @ beta))
        low, high = 0, n // 100
        while high - low > 1:
            middle = (low + high) // 2
            kept = np.sort(order[middle:])
            has_flipped = sm.OLS(y[kept], X[kept]).fit(cov_type="HC0").params[1] < 0
            low, high = (low, middle) if has_flipped else (middle, high)
        return high

    yield versus(
        f"`fewest_to_flip`, least squares, n = {n:,}, p = {p}",
        "statsmodels, bisected",
        lambda: res.fewest_to_flip("x1"),
        theirs,
        lambda ours, count: len(ours.rows) - count,
    )


JOBS = {
    "tables": lambda: formulas(380_000),
    "predictions": lambda: predictions(270_000),
    "flips": lambda: flips(75_000, 8),
}

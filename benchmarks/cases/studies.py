"""Thousands of small logits with sandwich standard errors, beside a statsmodels loop."""

import jax
import numpy as np
import statsmodels.api as sm

import mest_jax as mx
from benchmarks.harness import measured, row, timed_peer, versus
from benchmarks.problems import logit, simulate


def loop(samples):
    models = (sm.Logit(y, X, check_rank=False) for X, y in samples)
    fits = [model.fit(disp=0, cov_type="HC0") for model in models]
    return np.array([fit.params for fit in fits]), np.array([fit.bse for fit in fits])


def many_fits(members, n, p, target=""):
    X, y = simulate("logit", members * n, p)
    X, y = X.reshape(members, n, p), y.reshape(members, n)
    ours = measured(lambda: mx.fit_many(logit, np.zeros(p), (X, y)), repeats=9)
    (estimate, se), seconds = timed_peer(lambda: loop(zip(X, y, strict=True)))
    gap = np.maximum(np.abs(ours[0].estimate - estimate), np.abs(ours[0].se - se)) / se
    work = f"`fit_many`, {members:,} logits, n = {n:,}, p = {p}"
    yield row(work, "statsmodels loop", target, ours, seconds, gap.max())


def simulation(reps, n, p):
    """Each side draws its own data, so the answers differ by their Monte Carlo error."""
    truth, rng = np.linspace(-0.5, 0.5, p), np.random.default_rng(0)

    def draw(key, n):
        for_x, for_y = jax.random.split(key)
        X = jax.random.normal(for_x, (n, p))
        return X, jax.random.bernoulli(for_y, jax.nn.sigmoid(X @ truth))

    def theirs():
        designs = (rng.normal(size=(n, p)) for _ in range(reps))
        return loop((X, X @ truth + rng.logistic(size=n) > 0) for X in designs)[0] - truth

    yield versus(
        f"`studies.simulate`, {reps:,} logits, n = {n:,}, p = {p}",
        "statsmodels loop, other draws",
        lambda: mx.studies.simulate(logit, np.zeros(p), draw, n=n, truth=truth, reps=reps),
        theirs,
        lambda study, errors: (study.bias - errors.mean(0)) / errors.std(0),
    )


JOBS = {
    "many-fits": lambda: many_fits(2000, 300, 4, target=15),
    "many-fits-longer": lambda: many_fits(500, 1000, 8),
    "simulate": lambda: simulation(3000, 450, 3),
}

"""What is asked of a fit: covariances, tests, intervals, bias, predictions and resampling."""

import jax
import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm
from scipy.optimize import brentq, curve_fit
from scipy.stats import chi2

import mest_jax as mx
from benchmarks import problems
from benchmarks.cases.core import LOOPED, refit_loop, resamples
from benchmarks.harness import measured, row, timed_peer, versus


def logit(n, p):
    X, y = problems.simulate("logit", n, p, seed=8)
    return X, y, mx.fit(mx.models.logistic(), data=(X, y))


def newton(y, X, start=None, **options):
    return sm.Logit(y, X, check_rank=False, **options).fit(start, disp=0)


def covariances(n, p):
    X, y = problems.simulate("linear", n, p, seed=8)
    groups = np.random.default_rng(8).integers(n // 40, size=n)
    kinds = {
        "HC2": ({"cov": "HC2"}, {"cov_type": "HC2"}),
        "HC3": ({"cov": "HC3"}, {"cov_type": "HC3"}),
        "CR1S": (
            {"cov": "CR1S", "cluster": groups},
            {"cov_type": "cluster", "cov_kwds": {"groups": groups}},
        ),
    }
    for name, (ours, theirs) in kinds.items():
        yield versus(
            f"Least squares with {name}, n = {n:,}, p = {p}",
            "statsmodels",
            lambda ours=ours: mx.fit(problems.least_squares, np.zeros(p), (X, y), **ours).se,
            lambda theirs=theirs: sm.OLS(y, X).fit(**theirs).bse,
            lambda se, other: se / other - 1,
        )


def tests(n, p):
    X, y, res = logit(n, p)
    size, null, whole = f"logit, n = {n:,}, p = {p}", res.names[-2:], newton(y, X)
    classical, rest = res.with_cov("model"), X[:, :-2].copy()

    def gap(test, statistic):
        return np.sqrt(test.statistic) - np.sqrt(statistic)

    def ratio():
        return 2 * (whole.llf - newton(y, rest, res.estimate[:-2]).llf)

    def score():
        return newton(y, rest, res.estimate[:-2]).score_test(X[:, -2:])[0]

    yield versus(
        f"Likelihood-ratio test, {size}",
        "statsmodels refit",
        lambda: classical.lr_test(null),
        ratio,
        gap,
    )
    yield versus(
        f"Score test, {size}", "statsmodels", lambda: classical.score_test(null), score, gap
    )

    def effects(beta, row):
        mu = jax.nn.sigmoid(row.x @ beta)
        return mu * (1 - mu) * beta[1:]

    yield versus(
        f"Average marginal effects, {size}",
        "statsmodels",
        lambda: res.average(effects),
        lambda: whole.get_margeff().margeff,
        lambda ours, theirs: (ours.estimate - theirs) / ours.se,
    )
    yield versus(
        f"Predictions with intervals, {size}",
        "statsmodels",
        lambda: classical.predict(X).conf_int(),
        lambda: whole.get_prediction(X).conf_int(),
        lambda ours, theirs: 4 * (ours - theirs) / np.diff(ours),
    )


def profile(n, p):
    X, y, res = logit(n, p)

    def end(j, side):
        def excess(value):
            others = newton(
                y, np.delete(X, j, 1), np.delete(res.estimate, j), offset=value * X[:, j]
            )
            return 2 * (res.loglik - others.llf) - chi2.ppf(0.95, 1)

        return brentq(
            excess,
            *res.estimate[j] + side * res.se[j] * np.array([1.5, 2.5]),
            xtol=1e-5 * res.se[j],
        )

    yield versus(
        f"Profile intervals, logit, n = {n:,}, p = {p}",
        "statsmodels and brentq",
        lambda: res.conf_int(method="profile"),
        lambda: [[end(j, -1), end(j, 1)] for j in range(p)],
        lambda ours, theirs: (ours - theirs) / res.se[:, None],
    )


def bias(n, p):
    X, y, res = logit(n, p)

    @jax.jit
    def plain(theta, X, y):
        def scores(t):
            return jax.vmap(jax.grad(problems.logit), (None, 0))(t, (X, y))

        psi, slopes = scores(theta), jax.jacfwd(scores)(theta)
        inverse = jnp.linalg.inv(slopes.sum(0))
        steps, third = psi @ inverse, jax.hessian(lambda t: scores(t).sum(0))(theta)
        return inverse @ (
            jnp.einsum("nij,nj->i", slopes, steps) - jnp.tensordot(third, steps.T @ steps) / 2
        )

    def theirs():
        with jax.enable_x64(True):
            return np.asarray(plain(res.estimate, X, y))

    yield versus(
        f"Bias, logit, n = {n:,}, p = {p}",
        "plain JAX",
        res.bias,
        theirs,
        lambda a, b: (a - b) / res.se,
    )


def against_loop(work, peer, target, res, refits, reps=2000, **options):
    ours = measured(lambda: res.bootstrap(reps, progress=False, **options), 3)
    samples = resamples(ours[0])[1]
    theirs, seconds = timed_peer(lambda: refits(samples), 1)
    gap = np.abs(theirs - ours[0].replicates[:LOOPED]) / np.sqrt(np.diag(res.cov))
    return row(
        f"{work}, {reps:,} replicates", peer, target, ours, seconds * reps / LOOPED, gap.max()
    )


def poisson_bootstrap(n, p):
    X, y = problems.simulate("poisson", n, p, seed=9)

    def loss(params, row):
        eta = params["a"] + row[0] @ params["b"]
        return jnp.exp(eta) - row[1] * eta

    res = mx.fit(loss, {"a": 0.0, "b": np.zeros(p - 1)}, (X[:, 1:], y))
    work = f"Bootstrap, Poisson with dict parameters, n = {n:,}, p = {p}"
    yield against_loop(
        work,
        "statsmodels loop",
        20,
        res,
        lambda samples: refit_loop(sm.Poisson, X, y, samples, res.estimate),
    )


def curve_bootstrap(n):
    x, y = problems.decay_data(n)
    res = mx.fit(problems.decay_loss, np.ones(3), (x, y))
    yield against_loop(
        f"Bootstrap, three-parameter curve, n = {n:,}",
        "scipy curve_fit loop",
        5,
        res,
        lambda samples: [curve_fit(problems.decay, x[i], y[i], res.estimate)[0] for i in samples],
    )


def schemes(n, p):
    X, y = problems.simulate("logit", n, p, seed=9)
    designs = {"Cluster": {"cluster": np.arange(n) % 150}, "Stationary": {"cov": mx.HAC()}}
    for name, design in designs.items():
        res = mx.fit(problems.logit, np.zeros(p), (X, y), **design)
        yield against_loop(
            f"{name} bootstrap, logit, n = {n:,}, p = {p}",
            "statsmodels loop",
            25,
            res,
            lambda samples, res=res: refit_loop(sm.Logit, X, y, samples, res.estimate),
        )


JOBS = {
    "covariances": lambda: covariances(600_000, 13),
    "tests": lambda: tests(400_000, 9),
    "profile": lambda: profile(25_000, 7),
    "bias": lambda: bias(200_000, 11),
    "bootstrap-dict": lambda: poisson_bootstrap(7000, 7),
    "bootstrap-curve": lambda: curve_bootstrap(1500),
    "bootstrap-schemes": lambda: schemes(13_000, 9),
}

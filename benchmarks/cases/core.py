"""The headline jobs, and their neighbours at other sizes."""

import jax
import numpy as np
import statsmodels.api as sm
from delicatessen import MEstimator
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import mest_jax as mx
from benchmarks import problems
from benchmarks.harness import measured, row, timed_peer

LOOPED = 100


def resamples(boot):
    weights = np.array([boot.weights(b) for b in range(LOOPED)])
    return weights, [np.repeat(np.arange(weights.shape[1]), w.astype(int)) for w in weights]


def refit_loop(model, X, y, samples, start):
    return [model(y[i], X[i], check_rank=False).fit(start, disp=0).params for i in samples]


def bootstrap(family, n, p, reps=2000, targets=("", "")):
    loss, (X, y) = getattr(problems, family), problems.simulate(family, n, p)
    res = mx.fit(loss, np.zeros(p), (X, y))
    ours = measured(lambda: res.bootstrap(reps, progress=False))
    weights, samples = resamples(ours[0])
    model = {"logit": sm.Logit, "poisson": sm.Poisson}[family]

    peers = {
        "statsmodels loop": lambda: refit_loop(model, X, y, samples, res.estimate),
        "plain vmap of Newton": lambda: problems.plain_vmap(
            loss, res.estimate, (X, y), weights, 20
        ),
    }
    work = f"Bootstrap, {family}, n = {n:,}, p = {p}, {reps:,} replicates"
    for (name, run), target in zip(peers.items(), targets, strict=True):
        theirs, seconds = timed_peer(run, 1)
        difference = np.abs((theirs - ours[0].replicates[:LOOPED]) / res.se).max()
        yield row(work, name, target, ours, seconds * reps / LOOPED, difference)


def large_fit(n, p, targets=("", "")):
    X, y = problems.simulate("logit", n, p)
    ours = measured(lambda: mx.fit(problems.logit, np.zeros(p), (X, y)))
    res, work = ours[0], f"Logit with sandwich, n = {n:,}, p = {p}"
    peer, seconds = timed_peer(
        lambda: sm.Logit(y, X, check_rank=False).fit(disp=0, cov_type="HC0"), 1
    )
    difference = np.abs(np.array([peer.params - res.estimate, peer.bse - res.se]) / res.se).max()
    yield row(work, "statsmodels, HC0", targets[0], ours, seconds, difference)
    learner = LogisticRegression(C=np.inf, solver="newton-cholesky", fit_intercept=False)
    coefficients, seconds = timed_peer(lambda: learner.fit(X, y).coef_[0])
    difference = np.abs((coefficients - res.estimate) / res.se).max()
    yield row(work, "scikit-learn newton-cholesky, no SEs", targets[1], ours, seconds, difference)


def stacked(n, p, target=""):
    """Augmented inverse probability weighting: an effect, a propensity and an outcome model."""
    k = (p - 2) // 2
    X, a = problems.simulate("logit", n, p - 2 - k)
    y = X.sum(1) / 3 + a + np.random.default_rng(1).normal(size=n)

    def terms(theta, x, a, y, expit):
        pi, m0 = expit(x[..., :k] @ theta[2 : 2 + k]), x @ theta[2 + k :]
        m1 = m0 + theta[1]
        residual = y - m0 - a * theta[1]
        effect = a * (y - m1) / pi + m1 - (1 - a) * (y - m0) / (1 - pi) - m0
        return effect - theta[0], residual * a, (a - pi) * x.T[:k], residual * x.T

    model = mx.equations(lambda theta, row: terms(theta, *row, jax.nn.sigmoid))
    ours = measured(lambda: mx.fit(model, np.zeros(p), (X, a, y)), 15)

    def peer():
        estimator = MEstimator(
            lambda theta: np.vstack(terms(np.asarray(theta), X, a, y, expit)), [0.0] * p
        )
        estimator.estimate()
        return estimator

    theirs, seconds = timed_peer(peer, 1)
    res, se = ours[0], np.sqrt(np.diag(theirs.variance))
    difference = np.abs(np.array([theirs.theta - res.estimate, se - res.se]) / res.se).max()
    work = f"Stacked equations, n = {n:,}, p = {p}"
    yield row(work, "delicatessen", target, ours, seconds, difference)


def quantile(n, p, tau, target=""):
    X, y = problems.simulate("linear", n, p)
    ours = measured(lambda: mx.fit(problems.check(tau), np.zeros(p), (X, y)))
    peer, seconds = timed_peer(lambda: sm.QuantReg(y, X).fit(tau))
    difference = np.abs((peer.params - ours[0].estimate) / ours[0].se).max()
    work = f"Quantile regression at {tau}, n = {n:,}, p = {p}"
    yield row(work, "statsmodels QuantReg", target, ours, seconds, difference)


def quantile_bootstrap(n, p, tau, reps=1000, target=""):
    X, y = problems.simulate("linear", n, p)
    res = mx.fit(problems.check(tau), np.zeros(p), (X, y))
    ours = measured(lambda: res.bootstrap(reps, progress=False), 3)
    _, samples = resamples(ours[0])
    theirs, seconds = timed_peer(
        lambda: [sm.QuantReg(y[i], X[i]).fit(tau).params for i in samples], 1
    )
    difference = np.abs((theirs - ours[0].replicates[:LOOPED]) / res.se).max()
    work = f"Bootstrap, quantile regression at {tau}, n = {n:,}, p = {p}, {reps:,} replicates"
    yield row(work, "QuantReg loop", target, ours, seconds * reps / LOOPED, difference)


def robust_least_squares(kind, n, p, target=""):
    X, y = problems.simulate("linear", n, p)
    groups = np.random.default_rng(1).integers(0, [n // 10, 500], (n, 2))
    ours_options, name, theirs_options = {
        "two-way clusters": ({"cluster": groups, "cov": "CR1S"}, "cluster", {"groups": groups}),
        "HAC, lag 30": ({"cov": mx.HAC(30)}, "HAC", {"maxlags": 30}),
    }[kind]
    ours = measured(lambda: mx.fit(problems.least_squares, np.zeros(p), (X, y), **ours_options))
    se, seconds = timed_peer(
        lambda: sm.OLS(y, X).fit(cov_type=name, cov_kwds=theirs_options).bse, 2
    )
    work = f"Least squares with {kind}, n = {n:,}, p = {p}"
    yield row(work, "statsmodels", target, ours, seconds, np.abs(se / ours[0].se - 1).max())


def jackknife(n, p, target=""):
    X, y = problems.simulate("logit", n, p)
    res = mx.fit(problems.logit, np.zeros(p), (X, y))
    ours = measured(lambda: res.jackknife(progress=False))
    samples = [np.delete(np.arange(n), i) for i in range(LOOPED)]
    theirs, seconds = timed_peer(lambda: refit_loop(sm.Logit, X, y, samples, res.estimate), 1)
    difference = np.abs((theirs - ours[0].replicates[:LOOPED]) / res.se).max()
    work = f"Jackknife, logit, n = {n:,}, p = {p}"
    yield row(work, "statsmodels loop", target, ours, seconds * n / LOOPED, difference)


JOBS = {
    "bootstrap": lambda: bootstrap("logit", 10_000, 10, targets=(25, 10)),
    "fit": lambda: large_fit(1_000_000, 50, targets=(4, 2)),
    "stacked": lambda: stacked(30_000, 15, target=15),
    "quantile": lambda: quantile(50_000, 10, 0.5, target=2),
    "quantile-bootstrap": lambda: quantile_bootstrap(2000, 10, 0.5, target=10),
    "two-way": lambda: robust_least_squares("two-way clusters", 1_000_000, 10, target=2),
    "hac": lambda: robust_least_squares("HAC, lag 30", 1_000_000, 10, target=2),
    "jackknife": lambda: jackknife(5000, 10, target=25),
    "bootstrap-smaller": lambda: bootstrap("logit", 3000, 6),
    "bootstrap-larger": lambda: bootstrap("logit", 40_000, 20, reps=1000),
    "bootstrap-poisson": lambda: bootstrap("poisson", 15_000, 8),
    "bootstrap-200-rows": lambda: bootstrap("logit", 200, 4, targets=(10, "")),
    "bootstrap-100-wide": lambda: bootstrap("logit", 6000, 100, reps=500, targets=(10, "")),
    "fit-100-rows": lambda: large_fit(100, 3),
    "fit-medium": lambda: large_fit(60_000, 12),
    "fit-one-parameter": lambda: large_fit(3_000_000, 1),
    "fit-long": lambda: large_fit(1_000_000, 5),
    "fit-longest": lambda: large_fit(10_000_000, 5),
    "fit-widest": lambda: large_fit(30_000, 1000),
    "fit-narrow": lambda: large_fit(2_000_000, 15),
    "fit-wide": lambda: large_fit(300_000, 100),
    "stacked-larger": lambda: stacked(100_000, 24),
    "quantile-tail": lambda: quantile(20_000, 5, 0.9),
}

"""The bootstrap's other schemes, intervals and tests, and the jackknife of clusters."""

import jax
import numpy as np
import statsmodels.api as sm
from scipy.special import expit

import mest_jax as mx
from benchmarks import problems
from benchmarks.cases.core import LOOPED, refit_loop, resamples
from benchmarks.cases.inference import against_loop
from benchmarks.harness import measured, row, timed_peer, versus

REPS = 2000


def logit(n, p, **design):
    X, y = problems.simulate("logit", n, p, seed=5)
    return X, y, mx.fit(problems.logit, np.zeros(p), (X, y), **design)


def smaller(n, p):
    X, y, res = logit(n, p)
    for scheme in ("m-out-of-n", "subsampling"):
        yield against_loop(
            f"Bootstrap, {scheme}, logit, n = {n:,}, p = {p}",
            "statsmodels loop",
            "",
            res,
            lambda samples: refit_loop(sm.Logit, X, y, samples, res.estimate),
            scheme=scheme,
        )


def parametric(n, p):
    """Each side draws its own data, so the answers differ by their Monte Carlo error."""
    X, _, res = logit(n, p)

    def sampler(key, beta, row):
        return row[0], jax.random.bernoulli(key, jax.nn.sigmoid(row[0] @ beta))

    def theirs():
        rng, mu = np.random.default_rng(0), expit(X @ res.estimate)
        models = (sm.Logit(rng.random(n) < mu, X, check_rank=False) for _ in range(LOOPED))
        return np.std([model.fit(res.estimate, disp=0).params for model in models], axis=0)

    ours = measured(lambda: res.bootstrap(REPS, sampler=sampler, progress=False), 3)
    se, seconds = timed_peer(theirs, 1)
    work = f"Parametric bootstrap, logit, n = {n:,}, p = {p}, {REPS:,} replicates"
    gap = np.abs(se / ours[0].se - 1).max()
    yield row(work, "statsmodels loop, other draws", 25, ours, seconds * REPS / LOOPED, gap)


def intervals(n, p, clusters):
    """The loops include their refits, and for BCa the closed form of the influence values."""
    groups = np.arange(n) % clusters

    def refits(samples, options):
        models = ((sm.Logit(y[i], X[i], check_rank=False), options(i)) for i in samples)
        return [model.fit(res.estimate, disp=0, **more) for model, more in models]

    def clustered(i):
        # Each draw of a cluster is a cluster of its own.
        draws = np.arange(len(i)) - np.searchsorted(i, i)
        settings = {"groups": groups[i] + clusters * draws, "use_correction": False}
        return {"cov_type": "cluster", "cov_kwds": settings}

    jobs = {
        "BCa interval": ({}, "bca", lambda _: {}),
        "Studentized interval": ({}, "studentized", lambda _: {"cov_type": "HC0"}),
        f"Studentized interval, {clusters} clusters": (
            {"cluster": groups},
            "studentized",
            clustered,
        ),
    }
    for name, (design, method, options) in jobs.items():
        X, y, res = logit(n, p, **design)

        def run(res=res, method=method):
            boot = res.bootstrap(REPS, progress=False)
            boot.conf_int(method=method)
            return boot

        ours = measured(run, 3)
        samples = resamples(ours[0])[1]
        fits, seconds = timed_peer(lambda s=samples, o=options: refits(s, o), 1)
        gap = np.abs([fit.params for fit in fits] - ours[0].replicates[:LOOPED]) / res.se
        work = f"{name}, logit, n = {n:,}, p = {p}, {REPS:,} replicates"
        yield row(work, "statsmodels loop", 25, ours, seconds * REPS / LOOPED, gap.max())


def wild(n, p, clusters, reps=9999):
    """Least squares, by Roodman and others' algebra on the clusters' sums. The draws differ."""
    X, y = problems.simulate("linear", n, p, seed=5)
    rng = np.random.default_rng(5)
    X[:, -1], groups = rng.normal(size=n), rng.integers(clusters, size=n)
    size = f"least squares, n = {n:,}, p = {p}"

    def signs(count, units):
        bits = np.unpackbits(rng.integers(256, size=(count, -(-units // 8)), dtype=np.uint8), 1)
        return 2.0 * bits[:, :units] - 1

    def sums(values):
        return np.array([np.bincount(groups, values * column) for column in X.T])

    def test():
        gram, moments = X.T @ X, y @ X
        bread = np.linalg.inv(gram)
        scores = bread @ sums(y - X[:, :-1] @ np.linalg.solve(gram[:-1, :-1], moments[:-1]))
        v = np.vstack([np.ones(clusters), signs(reps, clusters)])
        moves = v @ scores.T
        squares = np.sum((v * scores[-1] - moves @ sums(X @ bread[-1])) ** 2, axis=1)
        statistics = moves[:, -1] ** 2 / squares
        return np.mean(statistics >= statistics[0])

    clustered = mx.fit(problems.least_squares, np.zeros(p), (X, y), cluster=groups)
    yield versus(
        f"`wild_test`, {clusters} clusters, {size}",
        "plain NumPy, other draws",
        lambda: clustered.wild_test(clustered.names[-1], reps).pvalue,
        test,
        np.subtract,
    )

    X, y = X[: n // 10], y[: n // 10]
    res = mx.fit(problems.least_squares, np.zeros(p), (X, y))

    def bootstrap():
        steps = X @ np.linalg.inv(X.T @ X) * (y - X @ res.estimate)[:, None]
        return np.vstack([signs(10, len(y)) @ steps for _ in range(REPS // 10)]).std(0)

    yield versus(
        f"Wild bootstrap, least squares, n = {len(y):,}, p = {p}, {REPS:,} replicates",
        "plain NumPy, other draws",
        lambda: res.bootstrap(REPS, scheme="wild", progress=False).se,
        bootstrap,
        lambda a, b: a / b - 1,
    )


def cluster_jackknife(n, p, clusters):
    groups = np.random.default_rng(5).integers(clusters, size=n)
    X, y, res = logit(n, p, cluster=groups)
    ours = measured(lambda: res.jackknife(progress=False), 3)
    samples = [np.flatnonzero(groups != g) for g in range(LOOPED)]
    theirs, seconds = timed_peer(lambda: refit_loop(sm.Logit, X, y, samples, res.estimate), 1)
    gap = np.abs((theirs - ours[0].replicates[:LOOPED]) / res.se).max()
    work = f"Jackknife, {clusters} clusters, logit, n = {n:,}, p = {p}"
    yield row(work, "statsmodels loop", "", ours, seconds * clusters / LOOPED, gap)


def replicate_figures(n, p, reps):
    boot = logit(n, p)[2].bootstrap(reps, progress=False)

    def theirs():
        rng, replicates = np.random.default_rng(1), boot.replicates
        draws = (replicates[rng.integers(reps, size=reps)] for _ in range(200))
        figures = [(*np.quantile(d, [0.025, 0.975], 0), d.std(0), d.mean(0)) for d in draws]
        return np.std(figures, axis=0)[:2].T

    yield versus(
        f"`monte_carlo_error`, p = {p}, {reps:,} replicates",
        "plain NumPy, other draws",
        lambda: boot.monte_carlo_error().conf_int,
        theirs,
        lambda a, b: (a - b) / boot.se[:, None],
    )


JOBS = {
    "bootstrap-subsamples": lambda: smaller(30_000, 6),
    "bootstrap-parametric": lambda: parametric(7000, 7),
    "bootstrap-intervals": lambda: intervals(9000, 8, 360),
    "wild": lambda: wild(350_000, 9, 70),
    "jackknife-clusters": lambda: cluster_jackknife(17_000, 9, 330),
    "monte-carlo-error": lambda: replicate_figures(800, 9, 3500),
}

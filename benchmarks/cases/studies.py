"""Thousands of small logits beside a statsmodels loop, and the studies that simulate."""

import jax
import jax.numpy as jnp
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
    ours = measured(lambda: mx.fit_many(logit, np.zeros(p), (X, y)), 9)
    (estimate, se), seconds = timed_peer(lambda: loop(zip(X, y, strict=True)))
    gap = np.maximum(np.abs(ours[0].estimate - estimate), np.abs(ours[0].se - se)) / se
    work = f"`fit_many`, {members:,} logits, n = {n:,}, p = {p}"
    yield row(work, "statsmodels loop", target, ours, seconds, gap.max())


def groups(members, n, p):
    X, y = simulate("logit", members * n, p, seed=3)
    by = np.random.default_rng(3).integers(members, size=len(y))

    def theirs():
        parts = np.split(np.argsort(by), np.cumsum(np.bincount(by))[:-1])
        return loop((X[rows], y[rows]) for rows in parts)

    yield versus(
        f"`fit_many` by group, {members:,} logits, n near {n:,}, p = {p}",
        "statsmodels loop",
        lambda: mx.fit_many(logit, np.zeros(p), (X, y), by=by),
        theirs,
        lambda fits, other: (np.array([fits.estimate, fits.se]) - other) / fits.se,
    )


def sampler(truth):
    def draw(key, n):
        for_x, for_y = jax.random.split(key)
        X = jax.random.normal(for_x, (n, len(truth)))
        return X, jax.random.bernoulli(for_y, jax.nn.sigmoid(X @ truth))

    return draw


def looped_errors(truth, n, reps):
    """The peers draw their own data, so the answers differ by their Monte Carlo error."""
    rng = np.random.default_rng(0)
    designs = (rng.normal(size=(n, len(truth))) for _ in range(reps))
    return loop((X, X @ truth + rng.logistic(size=n) > 0) for X in designs)[0] - truth


def simulation(reps, n, p):
    truth = np.linspace(-0.5, 0.5, p)
    draw = sampler(truth)
    yield versus(
        f"`studies.simulate`, {reps:,} logits, n = {n:,}, p = {p}",
        "statsmodels loop, other draws",
        lambda: mx.studies.simulate(logit, np.zeros(p), draw, n=n, truth=truth, reps=reps),
        lambda: looped_errors(truth, n, reps),
        lambda study, errors: (study.bias - errors.mean(0)) / errors.std(0),
    )


def rate(reps, sizes, p):
    truth = np.linspace(-0.5, 0.5, p)
    draw = sampler(truth)
    yield versus(
        f"`studies.rate`, {reps} logits at each of {len(sizes)} sizes to {sizes[-1]:,}, p = {p}",
        "statsmodels loop, other draws",
        lambda: mx.studies.rate(logit, np.zeros(p), draw, sizes=sizes, truth=truth, reps=reps),
        lambda: [np.linalg.norm(looped_errors(truth, n, reps)) / np.sqrt(reps) for n in sizes],
        lambda study, errors: study.errors / errors - 1,
    )


def regularity(draws):
    """A normal family. The peers draw their own data."""
    model = mx.loglik(lambda t, y: -(((y - t[0]) / t[1]) ** 2) / 2 - jnp.log(t[1]))
    p, q, rng = np.array([0.3, 1.2]), np.array([0.5, 1.4]), np.random.default_rng(0)

    def sample(key, t, n):
        return t[0] + t[1] * jax.random.normal(key, (n,))

    def density(t, y):
        return -(((y - t[0]) / t[1]) ** 2) / 2 - np.log(t[1])

    def hellinger():
        samples = (rng.normal(*t, draws) for t in (p, q))
        ratios = (np.exp((density(q, y) - density(p, y)) / 2) for y in samples)
        return np.sqrt(sum(np.mean((r - 1) ** 2 / (1 + r**2)) / 2 for r in ratios))

    yield versus(
        f"`studies.hellinger`, {draws:,} draws",
        "plain NumPy, other draws",
        lambda: mx.studies.hellinger(model, p, q, sample=sample, draws=draws),
        hellinger,
        lambda a, b: (a - b) / a.se,
    )

    def divergence():
        y = rng.normal(*p, draws)
        return np.mean(density(p, y) - density(q, y))

    yield versus(
        f"`studies.kl_divergence`, {draws:,} draws",
        "plain NumPy, other draws",
        lambda: mx.studies.kl_divergence(model, p, q, sample=sample, draws=draws),
        divergence,
        lambda a, b: (a - b) / a.se,
    )

    def qmd():
        y, remainders = rng.normal(*p, draws // 5), []
        z, here = (y - p[0]) / p[1], density(p, y)
        for h, score in zip(np.eye(2), (z / p[1], (z**2 - 1) / p[1]), strict=True):
            for eps in (0.1, 0.03, 0.01, 0.003, 0.001):
                gap = np.expm1((density(p + eps * h, y) - here) / 2) - eps * score / 2
                remainders.append(4 * np.mean(gap**2) / eps**2)
        return max(remainders[4::5])

    yield versus(
        f"`studies.check_qmd`, {draws // 5:,} draws",
        "plain NumPy, remainders only",
        lambda: mx.studies.check_qmd(model, p, sample=sample, draws=draws // 5).remainder[-1],
        qmd,
        np.subtract,
    )

    def lan():
        y, remainders = rng.normal(*p, (200, 10_000)), []
        z = (y - p[0]) / p[1]
        for h, score in zip(np.diag([1, 0.5**0.5]), (z, z**2 - 1), strict=True):
            for n in (100, 1000, 10_000):
                ratio = (density(p + h * p[1] / n**0.5, y[:, :n]) - density(p, y[:, :n])).sum(1)
                limit = score[:, :n].sum(1) * h.sum() / n**0.5 - 0.5
                remainders.append(np.abs(ratio - limit).mean())
        return max(remainders[2::3])

    yield versus(
        "`studies.check_lan`",
        "plain NumPy, other draws",
        lambda: mx.studies.check_lan(model, p, sample=sample).remainder[-1],
        lan,
        np.subtract,
    )


JOBS = {
    "many-fits": lambda: many_fits(2000, 300, 4, target=15),
    "many-fits-longer": lambda: many_fits(500, 1000, 8),
    "many-groups": lambda: groups(1300, 220, 5),
    "simulate": lambda: simulation(3000, 450, 3),
    "rate": lambda: rate(300, [150, 500, 1700, 6000], 4),
    "regularity": lambda: regularity(1_500_000),
}

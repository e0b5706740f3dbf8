"""Leverage corrections, the delta method, derivatives and diagnostics, mostly beside plain NumPy.

A logit's derivatives have closed forms, which the NumPy peers use.
"""

import numpy as np
import statsmodels.api as sm
from scipy.special import expit

import mest_jax as mx
from benchmarks import problems
from benchmarks.cases.inference import logit, newton
from benchmarks.harness import versus


def relative(ours, theirs):
    return np.asarray(ours) / theirs - 1


def logit_parts(X, y, beta):
    """Each row's residual and variance, and the inverse of the total Hessian."""
    mu = expit(X @ beta)
    variance = mu * (1 - mu)
    return y - mu, variance, np.linalg.inv((X.T * variance) @ X)


def leveraged_rows(n, p):
    X, y, res = logit(n, p)

    def theirs(power):
        residual, variance, bread = logit_parts(X, y, res.estimate)
        steps = X @ bread
        steps *= (residual / (1 - variance * np.vecdot(steps, X)) ** power)[:, None]
        return steps

    def errors(steps):
        return np.sqrt(np.diag(steps.T @ steps))

    size = f"logit, n = {n:,}, p = {p}"
    yield versus(
        f"`with_cov`, HC2, {size}",
        "plain NumPy",
        lambda: res.with_cov("HC2").se,
        lambda: errors(theirs(0.5)),
        relative,
    )
    yield versus(
        f"One-step jackknife, {size}",
        "plain NumPy",
        lambda: res.jackknife(exact=False).replicates,
        lambda: res.estimate - theirs(1),
        lambda a, b: (a - b) / res.se,
    )


def leveraged_clusters(n, p, clusters):
    X, y = problems.simulate("linear", n, p, seed=4)
    groups = np.random.default_rng(4).integers(clusters, size=n)

    def theirs(power):
        left = np.linalg.inv(np.linalg.cholesky(X.T @ X))
        Z = X @ left.T
        residual, order = y - Z @ (y @ Z), np.argsort(groups)
        edges = np.cumsum(np.bincount(groups))[:-1]
        blocks = np.split(np.column_stack([Z, residual])[order], edges)
        sums = np.array([block.T @ block for block in blocks])
        rest, scores = np.eye(p) - sums[:, :p, :p], sums[:, p, :p]
        if power == 1:
            totals = np.linalg.solve(rest, scores[..., None])[..., 0]
        else:
            values, axes = np.linalg.eigh(rest)
            totals = np.matvec(axes, np.vecmat(scores, axes) * values**-power)
        return np.linalg.norm(totals @ left, axis=0)

    for kind, power in {"CR2": 0.5, "CR3": 1}.items():
        options = {"cluster": groups, "cov": kind}
        yield versus(
            f"Least squares with {kind}, {clusters:,} clusters, n = {n:,}, p = {p}",
            "plain NumPy, no degrees of freedom",
            lambda o=options: mx.fit(problems.least_squares, np.zeros(p), (X, y), **o).se,
            lambda power=power: theirs(power),
            relative,
        )


def delta_method(n, p):
    X, y, res = logit(n, p)
    peer = sm.Logit(y, X).fit(disp=0, cov_type="HC0")
    contrasts = np.eye(p)[1:4] - np.eye(p)[2:5]
    yield versus(
        f"Wald test, logit, p = {p}",
        "statsmodels",
        lambda: res.wald_test(contrasts).statistic,
        lambda: peer.wald_test(contrasts, scalar=True).statistic,
        lambda a, b: np.sqrt(a) - np.sqrt(b),
    )

    def ratios(beta):
        return beta[1:] / beta[0]

    yield versus(
        f"`transform`, logit, p = {p}",
        "statsmodels",
        lambda: res.transform(ratios).se,
        lambda: peer._get_wald_nonlinear(ratios).se_vectorized(),
        relative,
    )


def derivatives(n, p):
    X, y, res = logit(n, p)
    model, size = sm.Logit(y, X), f"logit, n = {n:,}, p = {p}"

    def influence():
        residual, _, bread = logit_parts(X, y, res.estimate)
        steps = X @ (n * bread)
        steps *= residual[:, None]
        return steps

    def third():
        mu = expit(X @ res.estimate)
        weighted = X.T * (mu * (1 - mu) * (2 * mu - 1) / n)
        return np.array([(weighted * column) @ X for column in X.T])

    calls = {
        "scores": ("statsmodels", lambda: model.score_obs(res.estimate)),
        "hessian": ("statsmodels", lambda: model.hessian(res.estimate) / n),
        "influence": ("plain NumPy", influence),
        "third_derivatives": ("plain NumPy", third),
    }
    for name, (peer, theirs) in calls.items():
        yield versus(f"`{name}`, {size}", peer, getattr(res, name), theirs, np.subtract)


def information_test(n, p):
    X, y, res = logit(n, p)

    def theirs():
        residual, variance, bread = logit_parts(X, y, res.estimate)
        i, j = np.triu_indices(p)
        products, own = X.T[i] * X.T[j], residual**2 - variance
        slopes = products @ (X * (variance * (2 * (y - residual) - 1 - 2 * residual))[:, None])
        total = products @ own
        products *= own
        products += slopes @ bread @ (X.T * residual)
        return total @ np.linalg.solve(products @ products.T, total)

    yield versus(
        f"Information matrix test, logit, n = {n:,}, p = {p}",
        "plain NumPy",
        lambda: res.information_test().statistic,
        theirs,
        lambda a, b: np.sqrt(a) - np.sqrt(b),
    )


def diagnose(n, p):
    X, y, res = logit(n, p)

    def theirs():
        residual, variance, bread = logit_parts(X, y, res.estimate)
        eta, Z = X @ res.estimate, X @ np.linalg.cholesky(bread)
        here, figures = np.sum(np.logaddexp(0, eta) - y * eta), []
        for move in (res.cov / res.se[:, None]) @ X.T:
            change = (Z.T * (variance * (1 - 2 * (y - residual)) * move)) @ Z
            ends = (eta - 2 * move, eta + 2 * move)
            rises = np.array([np.sum(np.logaddexp(0, end) - y * end) - here for end in ends])
            departure = np.abs(rises / (2 * variance @ move**2) - 1).max()
            figures.append((np.linalg.norm(change, 2), departure))
        squares = (X @ bread * residual[:, None]) ** 2
        return np.array(figures).T, np.argpartition((squares / squares.sum(0)).max(1), -5)[-5:]

    yield versus(
        f"`diagnose`, logit, n = {n:,}, p = {p}",
        "plain NumPy",
        res.diagnose,
        theirs,
        lambda ours, other: [ours.third_derivative, ours.quadratic_departure] - other[0],
    )


def fewest_to_flip(n, p):
    X, y, res = logit(n, p)
    j = np.abs(res.estimate / res.se).argmin()
    sign = np.sign(res.estimate[j])

    def theirs():
        residual, _, bread = logit_parts(X, y, res.estimate)
        losses = sign * residual * (X @ bread[j])
        order = np.argsort(-losses)

        def flips(count):
            kept = order[count:]
            return sign * newton(y[kept], X[kept], res.estimate).params[j] < 0

        low, high = 0, np.argmax(np.cumsum(losses[order]) > abs(res.estimate[j])) + 1
        while not flips(high):
            low, high = high, 2 * high
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if flips(middle) else (middle, high)
        return high

    yield versus(
        f"`fewest_to_flip`, logit, n = {n:,}, p = {p}",
        "statsmodels refits",
        lambda: len(res.fewest_to_flip(int(j)).rows),
        theirs,
        np.subtract,
    )


JOBS = {
    "leverage-rows": lambda: leveraged_rows(700_000, 11),
    "leverage-clusters": lambda: leveraged_clusters(450_000, 12, 900),
    "delta-method": lambda: delta_method(5000, 8),
    "derivatives": lambda: derivatives(500_000, 14),
    "information-test": lambda: information_test(160_000, 9),
    "diagnose": lambda: diagnose(220_000, 12),
    "fewest-to-flip": lambda: fewest_to_flip(70_000, 7),
}

"""Models of one or two columns: location, association and dose-response curves."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from scipy.optimize import curve_fit

import mest_jax as mx
from benchmarks import problems
from benchmarks.harness import versus


def mean(y):
    return y.mean(), y.std()


def variance(y):
    influence = np.stack([y, (y - y.mean()) ** 2])
    return influence[1].mean(), np.sqrt(np.cov(influence, bias=True)[1, 1])


def ratio(y, x):
    value = y.mean() / x.mean()
    return value, (y - value * x).std() / x.mean()


def correlation(x, y):
    u, v = ((column - column.mean()) / column.std() for column in (x, y))
    value = u @ v / len(u)
    return value, (u * v - value * (u * u + v * v) / 2).std()


def mode(y):
    """Newton's method from the fullest bin of a histogram."""
    width = min(y.std(), np.ptp(np.quantile(y, [0.25, 0.75])) / 1.34) * len(y) ** (-1 / 9)
    heights, edges = np.histogram(y, int(np.ptp(y) / width))
    point, step = edges[heights.argmax() :][:2].mean(), np.inf
    while abs(step) > 1e-6 * width:
        z = (y - point) / width
        kernel = np.exp(-z * z / 2)
        slopes, curvature = z * kernel, np.mean((1 - z * z) * kernel) / width
        step = slopes.mean() / curvature
        point += step
    return point, slopes.std() / curvature


def location(n):
    """Each peer gives the estimate and the spread of its influence function."""
    rng = np.random.default_rng(16)
    x = rng.gamma(5, size=n)
    y, is_high = x + rng.normal(size=n), 1.0 * (x > 6)
    cases = {
        "mean": (mean, y),
        "bernoulli": (mean, is_high),
        "variance": (variance, y),
        "ratio": (ratio, y, x),
        "correlation": (correlation, x, y),
        "mode": (mode, y),
    }
    for name, (theirs, *columns) in cases.items():

        def gap(res, found, name=name):
            own = res.select("probability" if name == "bernoulli" else name)
            return np.array([own.params - found[0], own.se - found[1] / np.sqrt(n)]) / own.se

        ours = partial(mx.fit, getattr(mx.models, name)(*columns))
        yield versus(f"`{name}`, n = {n:,}", "plain NumPy", ours, partial(theirs, *columns), gap)


def log_logistic(dose, e0, emax, ed50, hill):
    return e0 + emax / (1 + (ed50 / dose) ** hill)


def emax(dose, e0, emax, ed50):
    return e0 + emax * dose / (ed50 + dose)


def curves(n):
    rng = np.random.default_rng(17)
    dose = np.exp(rng.uniform(-2, 4, n))
    decay = mx.models.nonlinear(lambda p, x: problems.decay(x, *p, jnp.exp), start=[1, 4, 0.1])
    cases = {
        "emax": (mx.models.emax(), emax, [2, 7, 3], [1, 5, 5]),
        "log_logistic": (mx.models.log_logistic(), log_logistic, [2, 7, 3, 1.6], [1, 5, 5, 1]),
        "nonlinear": (decay, problems.decay, [2, 7, 0.2], [1, 4, 0.1]),
    }
    for name, (model, curve, truth, start) in cases.items():
        y = curve(dose, *truth) + rng.normal(size=n)
        yield versus(
            f"`{name}`, n = {n:,}",
            "scipy curve_fit",
            partial(mx.fit, model, data=(dose, y)),
            partial(curve_fit, curve, dose, y, start),
            lambda res, found: (res.estimate - found[0]) / np.sqrt(np.diag(res.cov)),
        )


JOBS = {"location": lambda: location(2_500_000), "curves": lambda: curves(520_000)}

"""Models, data and closed forms that several test files use."""

import json
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "reference"
Y4 = np.array([1.0, 2.0, 4.0, 9.0])


def reference_path(name):
    if not REFERENCE.exists():
        pytest.skip("the reference values in ../shared/reference are not here")
    return REFERENCE / name


@cache
def reference_entries(name):
    """The entries of a reference file by name; none if it is absent."""
    entries = json.loads((REFERENCE / name).read_text()) if REFERENCE.exists() else []
    return {entry.get("id") or entry["name"]: entry for entry in entries}


def reference_case(name):
    """A case with its table, its design matrix and its response."""
    import pandas as pd

    reference_path("cases.json")
    case = reference_entries("cases.json")[name]
    table = pd.read_csv(REFERENCE / case["data"])
    X = table[case["x"]].to_numpy(float)
    X = np.column_stack([np.ones(len(X)), X]) if case["intercept"] else X
    return case, table, X, table[case["y"]].to_numpy()


def squared(mean, y):
    return (y - mean) ** 2


def least_squares(beta, row):
    x, y = row
    return (y - x @ beta) ** 2 / 2


def logit(beta, row):
    x, y = row
    eta = x @ beta
    return jnp.logaddexp(0.0, eta) - y * eta


def logit_loglik(beta, row):
    return -logit(beta, row)


def logit_score(beta, row):
    x, y = row
    return (y - 1 / (1 + jnp.exp(-(x @ beta)))) * x


def poisson(beta, row):
    x, y = row
    eta = x @ beta
    return jnp.exp(eta) - y * eta


def coin(w, x):
    return x * jnp.log(w) + (1 - x) * jnp.log(1 - w)


def gaussian(params, y):
    return -jnp.log(params["sigma"]) - ((y - params["mu"]) / params["sigma"]) ** 2 / 2


def design(n, p, seed=0):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.normal(size=(n, p - 1))])
    return rng, X, X @ rng.normal(size=p) / np.sqrt(p)


def linear_data(n=200, p=3, seed=0):
    rng, X, eta = design(n, p, seed)
    return X, eta + rng.normal(size=n) * (1 + np.abs(X[:, -1]))


def logit_data(n=200, p=3, seed=0):
    rng, X, eta = design(n, p, seed)
    return X, (rng.random(n) < 1 / (1 + np.exp(-eta))).astype(float)


def ols(X, y, weights=None):
    """Least squares and its HC0 covariance, by QR."""
    root = np.ones(len(y)) if weights is None else np.sqrt(weights)
    q, r = np.linalg.qr(X * root[:, None])
    beta = np.linalg.solve(r, q.T @ (y * root))
    influence = np.linalg.solve(r, q.T * root * (y - X @ beta))
    return beta, influence @ influence.T


def irls(X, y, weights=1.0):
    """Logistic regression by plain Newton steps in NumPy."""
    beta = np.zeros(X.shape[1])
    for _ in range(25):
        mu = 1 / (1 + np.exp(-X @ beta))
        beta += np.linalg.solve((X.T * weights * mu * (1 - mu)) @ X, X.T @ (weights * (y - mu)))
    return beta


def assert_cov(got, want, rtol):
    scale = np.sqrt(np.diag(want))
    np.testing.assert_array_less(np.abs(got - want) / np.outer(scale, scale), rtol)


def assert_within_se(got, want, se, tolerance=1e-6):
    np.testing.assert_array_less(np.abs(got - want) / se, tolerance)


def all_weights(boot):
    return np.array([boot.weights(b) for b in range(len(boot.ok))])


def flat_se(res):
    return np.sqrt(np.diag(res.cov))


@contextmanager
def compilations():
    """Collects one entry for each program that XLA compiles."""
    seen = []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)

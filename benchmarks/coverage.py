"""How often 95% intervals cover the population value, for functions with kinks, at n = 500."""

import argparse

import jax.numpy as jnp
import numpy as np
from scipy import stats

import mest_jax as mx
from benchmarks.harness import report
from benchmarks.problems import check

N = 500


def heteroskedastic(rng, n):
    X = np.column_stack([np.ones(n), rng.uniform(0, 2, n), rng.normal(size=n)])
    return X, X @ [1, 1, -1] + (0.5 + X[:, 1]) * rng.normal(size=n)


def quantile_line(tau):
    return np.array([1, 1, -1]) + stats.norm.ppf(tau) * np.array([0.5, 1, 0])


def signed_covariates(rng, n):
    X = np.column_stack([np.ones(n), rng.normal(size=(n, 2))])
    return X * np.sign(X @ [0.3, 1.5, -1] + rng.logistic(size=n))[:, None]


def squared_plus_absolute(beta, row):
    residual = row[1] - row[0] @ beta
    return residual**2 / 4 + jnp.abs(residual)


# A loss, a sampler, and the population value; or its length, to take it from a large sample.
CASES = {
    "Median, normal": (lambda m, y: jnp.abs(y - m[0]), lambda rng, n: rng.normal(size=n), [0]),
    "Median, lognormal": (
        lambda m, y: jnp.abs(y - m[0]),
        lambda rng, n: rng.lognormal(size=n),
        [1],
    ),
    "Quantile regression at 0.5": (check(0.5), heteroskedastic, quantile_line(0.5)),
    "Quantile regression at 0.1": (check(0.1), heteroskedastic, quantile_line(0.1)),
    "Hinge loss": (lambda b, x: jnp.maximum(0, 1 - x @ b), signed_covariates, 3),
    "Squared plus absolute loss": (squared_plus_absolute, heteroskedastic, quantile_line(0.5)),
}


def study(name, samples):
    loss, draw, truth = CASES[name]
    rng = np.random.default_rng(0)
    if isinstance(truth, int):
        truth = mx.fit(loss, np.zeros(truth), draw(rng, 1_000_000)).estimate
    fits = (mx.fit(loss, np.zeros(len(truth)), draw(rng, N)) for _ in range(samples))
    errors, ses = map(np.array, zip(*((f.estimate - truth, f.se) for f in fits), strict=True))
    covered = (np.abs(errors) <= stats.norm.ppf(0.975) * ses).mean(0)
    return {
        "Function": name,
        "Coverage of each parameter, %": ", ".join(f"{100 * share:.1f}" for share in covered),
        "Mean SE / true spread": ", ".join(f"{r:.2f}" for r in ses.mean(0) / errors.std(0)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2000)
    samples = parser.parse_args().samples
    report("coverage", [study(name, samples) for name in CASES])


if __name__ == "__main__":
    main()

"""One model written in several ways, which should all take about the same time."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import mest_jax as mx
from benchmarks import problems
from benchmarks.harness import report, timed


def bernoulli(eta, y):
    return jnp.logaddexp(0.0, eta) - y * eta


@jax.jit
def index(x, b):
    return x @ b


def spellings(n, p):
    """By name: the loss, the start and the data."""
    X, y = problems.simulate("logit", n, p)
    slopes, zeros, names = (
        np.ascontiguousarray(X[:, 1:]),
        np.zeros(p),
        [f"x{j}" for j in range(1, p)],
    )
    table, half = pd.DataFrame(slopes, columns=names).assign(y=y), p // 2
    whole, rest = (zeros, (X, y)), (zeros, (slopes, y))
    return {
        "x @ b": (lambda b, r: bernoulli(r[0] @ b, r[1]), *whole),
        "jnp.sum(x * b)": (lambda b, r: bernoulli(jnp.sum(r[0] * b), r[1]), *whole),
        "a + x @ b": (lambda b, r: bernoulli(b[0] + r[0] @ b[1:], r[1]), *rest),
        "Slices": (
            lambda b, r: bernoulli(r[0][:half] @ b[:half] + r[0][half:] @ b[half:], r[1]),
            *whole,
        ),
        "Dict parameters": (
            lambda t, r: bernoulli(t["a"] + r[0] @ t["b"], r[1]),
            {"a": 0.0, "b": zeros[1:]},
            rest[1],
        ),
        "Table columns": (
            lambda b, r: bernoulli(
                b[0] + sum(b[j + 1] * r[k] for j, k in enumerate(names)), r["y"]
            ),
            zeros,
            table,
        ),
        "Jitted helper": (lambda b, r: bernoulli(index(r[0], b), r[1]), *whole),
        "Ridge term": (lambda b, r: bernoulli(r[0] @ b, r[1]) + 1e-9 * jnp.sum(b[1:] ** 2), *whole),
    }


def compare(name, n, p, prepare):
    first = None
    for spelling, problem in spellings(n, p).items():
        answer, cold, warm = timed(prepare(*problem))
        first = first or (answer.se, warm)
        yield {
            "Work": f"{name}, n = {n:,}, p = {p}",
            "Spelling": spelling,
            "First call, s": cold,
            "Warm, s": warm,
            "Times x @ b": warm / first[1],
            "Difference, SE": float(np.abs(np.sqrt(np.diag(answer.cov)) / first[0] - 1).max()),
        }


def fit(*problem):
    return lambda: mx.fit(*problem)


def bootstrap(*problem):
    res = mx.fit(*problem)
    return lambda: res.bootstrap(1000, progress=False)


if __name__ == "__main__":
    report(
        "spellings",
        [*compare("Fit", 400_000, 14, fit), *compare("Bootstrap", 12_000, 9, bootstrap)],
    )

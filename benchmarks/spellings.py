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


def multinomial(n, p, classes=4):
    X = problems.simulate("linear", n, p)[0]
    rng, init = np.random.default_rng(1), np.zeros((classes - 1, p))
    y = (X @ rng.normal(size=(p, classes)) / p + rng.gumbel(size=(n, classes))).argmax(1)

    def loss(b, row):
        return -jax.nn.log_softmax(jnp.append(0.0, b @ row[0]))[row[1]]

    def score(b, row):
        odds = jnp.exp(b @ row[0])
        return jnp.outer((row[1] == jnp.arange(1, classes)) - odds / (1 + odds.sum()), row[0])

    return {"Hand-derived": (mx.equations(score), init, (X, y)), "Loss": (loss, init, (X, y))}


def zero_inflated(n, p):
    X, y = problems.simulate("poisson", n, p)
    y *= np.random.default_rng(1).random(n) < 0.7
    init = {"count": np.zeros(p), "zero": np.zeros(p)}

    def loss(b, row):
        y, eta, zeta = row[1], row[0] @ b["count"], row[0] @ b["zero"]
        count = y * eta - jnp.exp(eta)
        return jnp.logaddexp(0.0, zeta) - jnp.where(y == 0, jnp.logaddexp(zeta, count), count)

    def score(b, row):
        (x, y), mu, zeta = row, jnp.exp(row[0] @ b["count"]), row[0] @ b["zero"]
        certain = (y == 0) * jax.nn.sigmoid(zeta + mu)
        return (1 - certain) * (y - mu) * x, (certain - jax.nn.sigmoid(zeta)) * x

    return {"Hand-derived": (mx.equations(score), init, (X, y)), "Loss": (loss, init, (X, y))}


def compare(work, versions, prepare):
    first = None
    for spelling, problem in versions.items():
        answer, _, warm = timed(prepare(*problem), 7)
        se = np.sqrt(np.diag(answer.cov))
        first = first or (se, warm)
        yield {
            "Work": work,
            "Spelling": spelling,
            "Warm, s": warm,
            "Times the first": warm / first[1],
            "Difference, SE": float(np.abs(se / first[0] - 1).max()),
        }


def fit(*problem):
    return lambda: mx.fit(*problem)


def bootstrap(*problem):
    res = mx.fit(*problem)
    return lambda: res.bootstrap(1000, progress=False)


def main():
    rows = []
    for name, versions in {
        "logit": spellings,
        "multinomial": multinomial,
        "zero-inflated": zero_inflated,
    }.items():
        for prepare, n, p in [(fit, 400_000, 14), (bootstrap, 12_000, 6)]:
            rows += compare(
                f"{prepare.__name__}, {name}, n = {n:,}, p = {p}", versions(n, p), prepare
            )
    report("spellings", rows)


if __name__ == "__main__":
    main()

"""Fit functions built at random, and compare them with plain JAX and with finite differences.

Each function is a loss of a link of an index of features. The features mix integer, boolean and
float columns, and plain JAX gets those columns in their own types.
"""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special, stats

import mest_jax as mx
from benchmarks.harness import report

N_ROWS = 300
SCORES = np.array([0.0, 1.0, 2.5, 3.0, 4.5])
# In standard errors, or as shares of their products. A replicate is promised to 1e-5.
LIMITS = {"estimate": 1e-6, "covariance": 1e-6, "differenced": 1e-4, "replicate": 1e-5}


def table(rng):
    ids = 10**18 + rng.integers(0, 3, (2, N_ROWS))
    return {
        **{name: rng.integers(0, 2, N_ROWS) for name in "abc"},
        **{name: rng.random(N_ROWS) < 0.5 for name in "pq"},
        **{name: rng.normal(size=N_ROWS) for name in "xw"},
        "k": rng.integers(-9, 10, N_ROWS).astype(np.int32),
        "g": rng.integers(0, 5, N_ROWS).astype(np.uint8),
        "v": rng.normal(size=(N_ROWS, 3)),
        "first": ids[0],
        "second": ids[1],
    }


FEATURES = {
    "sum as index": lambda r: jnp.asarray(SCORES)[r["a"] + r["b"] + r["c"]],
    "sum and conjunction": lambda r: r["a"] + r["b"] - 3 * (r["a"] & r["b"]),
    "xor": lambda r: (r["a"] ^ r["c"]) + r["c"],
    "or": lambda r: r["p"] | r["q"],
    "not": lambda r: ~r["p"] & r["q"],
    "not as a number": lambda r: 2.0 * ~r["q"],
    "truth as index": lambda r: jnp.asarray(SCORES)[1 * r["p"] + r["g"] // 2],
    "truth times float": lambda r: r["p"] * r["x"],
    "where": lambda r: jnp.where(r["q"], r["x"], r["a"]),
    "comparison": lambda r: (r["k"] > 2) & (r["x"] < 0.5),
    "logical_and": lambda r: jnp.logical_and(r["a"], r["k"]),
    "floor division": lambda r: r["k"] // 4,
    "remainder": lambda r: r["k"] % 3,
    "bits": lambda r: (r["k"] >> 2) + (r["k"] & 1),
    "true division": lambda r: r["k"] / 8,
    "whole power": lambda r: r["k"] ** 2 / 64,
    "large ids": lambda r: r["first"] == r["second"],
    "large difference": lambda r: r["first"] - r["second"],
    "large remainder": lambda r: r["first"] % 2,
    "clipped lookup": lambda r: jnp.take(SCORES, r["k"], mode="clip"),
    "filled lookup": lambda r: jnp.take(SCORES, abs(r["k"]), mode="fill", fill_value=-1.0),
    "one_hot": lambda r: jax.nn.one_hot(r["g"], 5, dtype=float) @ SCORES,
    "switch": lambda r: lax.switch(r["a"] + r["b"], [jnp.sin, jnp.cos, jnp.tanh], r["w"]),
    "cond": lambda r: lax.cond(r["p"], jnp.abs, jnp.negative, r["w"]),
    "counted loop": lambda r: lax.fori_loop(0, r["a"] + r["c"], lambda _, s: s / 2 + 1, r["x"]),
    "searchsorted": lambda r: jnp.searchsorted(SCORES - 2, r["x"]),
    "truncation": lambda r: (2 * r["w"]).astype(int),
    "argmax": lambda r: jnp.argmax(r["v"]),
    "sort": lambda r: jnp.sort(r["v"])[1],
    "vector by index": lambda r: r["v"][r["b"] + r["c"]],
    "norm": lambda r: jnp.linalg.norm(r["v"]),
    "interp": lambda r: jnp.interp(r["w"], SCORES - 2, SCORES**2 / 8),
    "log-gamma": lambda r: special.gammaln(r["g"] + 1.0 * r["x"] ** 2 + 1),
}

INDEXES = {
    "matmul": lambda t, x: x @ t,
    "sum": lambda t, x: jnp.sum(x * t),
    "mean": lambda t, x: len(x) * jnp.mean(t * x),
    "terms": lambda t, x: sum(t[j] * x[j] for j in range(len(x))),
    "einsum": lambda t, x: jnp.einsum("i,i", t, x),
    "cumsum": lambda t, x: jnp.cumsum(t * x)[-1],
    "trace": lambda t, x: jnp.trace(jnp.outer(t, x)),
    "scan": lambda t, x: lax.scan(lambda s, z: (s + z[0] * z[1], None), 0.0, (t, x))[0],
    "jit": lambda t, x: jax.jit(jnp.dot)(t, x),
    "inlined jit": lambda t, x: jax.jit(lambda t, x: (t * x).sum(), inline=True)(t, x),
    "checkpoint": lambda t, x: jax.checkpoint(jnp.vdot)(t, x),
    "scatter": lambda t, x: jnp.zeros(2).at[jnp.arange(len(x)) % 2].add(t * x).sum(),
    "curved": lambda t, x: x @ t + t[1] * t[2] / 4,
    "solve": lambda t, x: x @ jnp.linalg.solve(jnp.eye(len(x)) + jnp.outer(t, t) / 8, t),
}


@jax.custom_jvp
def own_sinh(u):
    return jnp.sinh(u)


own_sinh.defjvp(lambda u, du: (own_sinh(*u), jnp.cosh(*u) * du[0]))

LINKS = {
    "identity": lambda u: u,
    "exp": lambda u: jnp.exp(u / 2),
    "softplus": lambda u: 2 * jnp.log(1 + jnp.exp(u)),
    "log1p": lambda u: 2 * jnp.log1p(jnp.exp(u)),
    "complex": lambda u: 2 * jnp.log(1 + jnp.exp(u + 0.3j)).real,
    "complex root": lambda u: jnp.sqrt((u + 8 + 1j) ** 2).real - 8,
    "logsumexp": lambda u: special.logsumexp(jnp.stack([u, 2 * u, 0.0])),
    "softmax": lambda u: 6 * jax.nn.softmax(jnp.stack([u / 2, 0.0]))[0],
    "probit": lambda u: 6 * stats.norm.cdf(u / 3),
    "power": lambda u: 2 * (1 + jnp.exp(u)) ** 0.7,
    "custom rule": lambda u: 2 * own_sinh(u / 2),
    "elu": lambda u: u + jax.nn.elu(u) / 2,
}

LOSSES = {
    "square": lambda r: r**2,
    "product": lambda r: r * r / 2,
    "squared abs": lambda r: jnp.abs(r) ** 2,
    "normal": lambda r: -stats.norm.logpdf(r, scale=2.0),
    "t": lambda r: -stats.t.logpdf(r, 8.0),
    "log-cosh": lambda r: jnp.logaddexp(r, -r),
    "pseudo-Huber": lambda r: jnp.sqrt(1 + r * r),
    "hypot": lambda r: jnp.hypot(r, 1.0),
    "linex": lambda r: jnp.expm1(r / 2) - r / 2,
    "Huber": lambda r: jnp.where(abs(r) < 0.8, r**2 / 2, 0.8 * abs(r) - 0.32),
    "expectile": lambda r: jnp.abs(0.7 - (r < 0)) * r**2,
}

KINDS = {
    "loss": lambda loss: loss,
    "log-likelihood": lambda loss: mx.loglik(lambda t, row: -loss(t, row)),
    "equations": lambda loss: mx.equations(jax.grad(loss)),
}


class Case(NamedTuple):
    features: list[str]
    index: str
    link: str
    loss: str
    kind: str

    def mean(self, t, row):
        terms = [FEATURES[name](row) * np.float64(1) for name in self.features]
        x = jnp.stack([1.0, sum(terms[::2]) / 4, sum(terms[1::2]) / 4])
        return LINKS[self.link](INDEXES[self.index](t, x))

    def __call__(self, t, row):
        return LOSSES[self.loss](row["y"] - self.mean(t, row))


def draw(rng):
    features = [str(name) for name in rng.choice(list(FEATURES), 6, replace=False)]
    return Case(features, *(str(rng.choice(list(d))) for d in (INDEXES, LINKS, LOSSES, KINDS)))


def sandwich(scores, hessian):
    influence = np.linalg.solve(hessian, scores.T)
    return influence @ influence.T


def gaps(seed):
    """The case, and how far our answers are from the independent ones."""
    rng = np.random.default_rng(seed)
    case, data, truth = draw(rng), table(rng), np.array([0.2, 0.5, -0.4])

    @jax.jit
    def plain(t, data):
        own = [lambda t, r: case.mean(t, r), case, jax.grad(case), jax.hessian(case)]
        return [jax.vmap(f, (None, 0))(t, data) for f in own]

    def at(t):
        with jax.enable_x64(True):
            return [np.asarray(part) for part in plain(t, data)]

    def newton(weights):
        t = truth
        for _ in range(100):
            _, values, scores, hessians = at(t)
            step = np.linalg.solve(np.tensordot(weights, hessians, 1), weights @ scores)
            step *= np.sign(step @ (weights @ scores))
            while not weights @ at(t - step)[1] <= weights @ values + 1e-10:
                step /= 2
            t = t - step
        return t

    data["y"] = np.zeros(N_ROWS)
    data["y"] = at(truth)[0] + rng.normal(size=N_ROWS) / 2
    res = mx.fit(KINDS[case.kind](case.__call__), 0.8 * truth, data)
    boot = res.bootstrap(4, seed=seed)

    estimate = newton(np.ones(N_ROWS))
    _, _, scores, hessians = at(estimate)
    cov = sandwich(scores, hessians.sum(0))
    se, h = np.sqrt(np.diag(cov)), 1e-6
    pairs = [(at(estimate + move), at(estimate - move)) for move in h * np.eye(3)]
    slopes = np.array([up[1] - down[1] for up, down in pairs]).T / (2 * h)
    bends = np.array([(up[2] - down[2]).sum(0) for up, down in pairs]) / (2 * h)
    found = {
        "estimate": (res.estimate - estimate) / se,
        "covariance": (res.cov - cov) / np.outer(se, se),
        "differenced": (res.cov - sandwich(slopes, bends)) / np.outer(se, se),
        "replicate": (boot.replicates[-1] - newton(1.0 * boot.weights(3))) / se,
    }
    return case, {name: float(np.abs(gap).max()) for name, gap in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--functions", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=100)
    options, worst, faults = parser.parse_args(), dict.fromkeys(LIMITS, 0.0), 0
    for seed in range(options.first_seed, options.first_seed + options.functions):
        try:
            case, found = gaps(seed)
        except (mx.InputError, mx.EstimationError) as error:
            case, found = f"{draw(np.random.default_rng(seed))}: {error}", {"estimate": np.nan}
        worst |= {name: np.fmax(worst[name], gap) for name, gap in found.items()}
        if not all(gap <= LIMITS[name] for name, gap in found.items()):
            faults += 1
            print(seed, case, found, flush=True)
        # Every compiled program holds memory maps, of which a process may have only so many.
        jax.clear_caches()
    report("random_functions", [{"Functions": options.functions, "Faults": faults, **worst}])
    if faults:
        raise SystemExit("Some functions were refused, or fitted wrongly.")


if __name__ == "__main__":
    main()

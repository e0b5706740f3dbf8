"""Thousands of small logits with sandwich standard errors, beside a statsmodels loop."""

import numpy as np
import statsmodels.api as sm

import mest_jax as mx
from benchmarks.harness import report, timed, timed_peer
from benchmarks.problems import logit, simulate

SIZES = [(2000, 300, 4), (5000, 100, 2), (500, 1000, 8)]


def compare(members, n, p):
    X, y = simulate("logit", members * n, p)
    X, y = X.reshape(members, n, p), y.reshape(members, n)

    def loop():
        models = (sm.Logit(*member, check_rank=False) for member in zip(y, X, strict=True))
        fits = [model.fit(disp=0, cov_type="HC0") for model in models]
        return np.array([fit.params for fit in fits]), np.array([fit.bse for fit in fits])

    ours, first, warm = timed(lambda: mx.fit_many(logit, np.zeros(p), (X, y)), repeats=9)
    (estimate, se), peer = timed_peer(loop)
    difference = np.maximum(np.abs(ours.estimate - estimate), np.abs(ours.se - se)) / se
    return {
        "Work": f"{members:,} logits with sandwich, n = {n:,}, p = {p}",
        "Peer": "statsmodels loop",
        "First call, s": first,
        "Warm, s": warm,
        "Peer, s": peer,
        "Ratio": peer / warm,
        "Difference, SE": float(difference.max()),
    }


if __name__ == "__main__":
    report("many_fits", [compare(*size) for size in SIZES], ["statsmodels"])

"""What each bootstrap scheme and option costs, next to the plain multinomial bootstrap."""

import tempfile
from itertools import count
from pathlib import Path
from timeit import timeit

import numpy as np

import mest_jax as mx
from benchmarks import problems
from benchmarks.harness import report


def bootstrap(n, p, reps, design=None, **options):
    res = mx.fit(problems.logit, np.zeros(p), problems.simulate("logit", n, p), **design or {})
    return lambda **more: res.bootstrap(reps, progress=False, **options, **more)


def relative(run, baseline, repeats):
    """The median ratio of warm times, from calls that alternate, and the median seconds."""
    pairs = np.array(
        [[timeit(call, number=1) for call in (run, baseline)] for _ in range(repeats + 1)]
    )[1:]
    return float(np.median(pairs[:, 0] / pairs[:, 1])), float(np.median(pairs[:, 0]))


def options(folder, n=10_000, p=10, reps=2000):
    rng, paths = np.random.default_rng(0), (Path(folder) / f"{k}.mest" for k in count())
    plain, long = bootstrap(n, p, reps), bootstrap(n, p, 10 * reps)
    clusters = {"cluster": rng.integers(500, size=n)}
    schemes = {
        "Poisson": bootstrap(n, p, reps, scheme="poisson"),
        "Bayesian": bootstrap(n, p, reps, scheme="bayesian"),
        "20 strata": bootstrap(n, p, reps, {"strata": rng.integers(20, size=n)}),
        "500 clusters": bootstrap(n, p, reps, clusters),
        "Two-way clusters": bootstrap(n, p, reps, {"cluster": rng.integers(500, size=(n, 2))}),
        "Moving-block, length 20": bootstrap(n, p, reps, scheme="moving-block", block_length=20),
        "Stationary, length 20": bootstrap(n, p, reps, block_length=20),
        "Wild": bootstrap(n, p, reps, scheme="wild"),
        "The caller's weights": bootstrap(n, p, reps, weights=rng.exponential(size=(reps, n))),
    }
    cases = {name: (run, plain, 1.5) for name, run in schemes.items()} | {
        "Studentized": (lambda: plain(studentize=True), plain, 3),
        "Studentized, 500 clusters": (bootstrap(n, p, reps, clusters, studentize=True), plain, 3),
        "float32": (lambda: plain(dtype="float32"), plain, ""),
        "Checkpoint": (lambda: plain(checkpoint=next(paths)), plain, 1.05),
        "Checkpoint, ten times the replicates": (lambda: long(checkpoint=next(paths)), long, 1.05),
        "Ten times the replicates": (long, plain, 10),
        "Ten times the rows": (bootstrap(10 * n, p, reps), plain, 10),
    }
    for name, (run, baseline, target) in cases.items():
        ratio, seconds = relative(run, baseline, 7)
        yield {"Job": name, "Warm, s": seconds, "Times multinomial": ratio, "Target": target}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        report("jobs", list(options(folder)))

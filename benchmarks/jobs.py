"""What each bootstrap scheme and option costs, next to the plain multinomial bootstrap."""

import argparse
import tempfile
import threading
import time
from itertools import count
from pathlib import Path

import numpy as np

import mest_jax as mx
from benchmarks import problems
from benchmarks.harness import memory, report, timed


def bootstrap(n, p, reps, design=None, **options):
    res = mx.fit(problems.logit, np.zeros(p), problems.simulate("logit", n, p), **design or {})
    return lambda **more: res.bootstrap(reps, progress=False, **options, **more)


def relative(run, baseline, repeats):
    """The median ratio of warm times, from calls that alternate, and the median seconds."""
    pairs = np.array([[timed(call, 1)[2] for call in (run, baseline)] for _ in range(repeats)])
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
        ratio, seconds = relative(run, baseline, 3)
        yield {"Job": name, "Warm, s": seconds, "Times multinomial": ratio, "Target": target}


def mapped(folder, n, p=10, block=10**6):
    """A logit on files, with the process's peak anonymous memory sampled every 5 ms."""
    shapes = {"X": (n, p), "y": (n,)}
    X, y = (
        np.lib.format.open_memmap(f"{folder}/{k}.npy", "w+", float, s) for k, s in shapes.items()
    )
    truth, rng = np.linspace(-0.5, 0.5, p), np.random.default_rng(0)
    for start in range(0, n, block):
        rows = slice(start, start + block)
        X[rows] = rng.normal(size=X[rows].shape)
        y[rows] = X[rows] @ truth + rng.logistic(size=len(y[rows])) > 0
    seen = []

    def watch():
        while True:
            seen.append(memory("RssAnon"))
            time.sleep(0.005)

    def measured(name, run, estimates):
        seen.clear()
        began = time.perf_counter()
        answer = run()
        seconds, (errors, se) = time.perf_counter() - began, estimates(answer)
        row = {"Work": f"{name}, n = {n:,}, p = {p}", "First call, s": seconds}
        return answer, row | {
            "Peak, GB": max(seen) / 1000,
            "Largest error, SE": float(np.abs(errors / se).max()),
        }

    threading.Thread(target=watch, daemon=True).start()
    res, fit = measured(
        "Logit with sandwich",
        lambda: mx.fit(problems.logit, np.zeros(p), (X, y), progress=False),
        lambda res: (res.estimate - truth, res.se),
    )
    _, boot = measured(
        "8 replicates",
        lambda: res.bootstrap(8, scheme="poisson", progress=False),
        lambda boot: (boot.replicates - res.estimate, res.se),
    )
    return fit, boot


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--mapped", type=int, metavar="ROWS", help="instead, fit from files (Linux)"
    )
    rows = parser.parse_args().mapped
    with tempfile.TemporaryDirectory() as folder:
        report(
            "mapped" if rows else "jobs", list(mapped(folder, rows) if rows else options(folder))
        )


if __name__ == "__main__":
    main()

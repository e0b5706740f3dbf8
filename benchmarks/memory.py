"""Memory in a fit on mapped files, and over many different functions. Linux only."""

import argparse
import tempfile
import threading
import time

import numpy as np

import mest_jax as mx
from benchmarks import problems
from benchmarks.harness import memory, report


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


def functions(count=1000):
    y = np.random.default_rng(0).normal(size=100)
    for k in range(1, count + 1):
        mx.fit(lambda mean, y, k=k: (y - mean) ** 2 + mean**2 / k, 0.0, y)
        if k % 200 == 0:
            yield {"Functions fitted": k, "Resident, MB": round(memory("VmRSS"))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["mapped", "functions"])
    parser.add_argument("--rows", type=int, default=50_000_000, help="each takes 88 bytes of disk")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report(
            options.job,
            [*(mapped(folder, options.rows) if options.job == "mapped" else functions())],
        )


if __name__ == "__main__":
    main()

"""Check the default device against the CPU, then time its bootstrap.

The peers are a plain `vmap` of Newton on the same device, and our own code on the CPU. Both are
timed on a part of the replicates, and scaled up. A third row is our own code in float32.
Without an accelerator the device is the CPU.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import mest_jax as mx
from benchmarks import problems
from benchmarks.harness import report, timed


def on_cpu(run):
    with jax.default_device(jax.devices("cpu")[0]):
        return run()


def check_against_cpu(n):
    """Fits, covariances and replicates must agree, and the resamples must be identical."""
    binary, linear = problems.simulate("logit", n, 4), problems.simulate("linear", n, 4)
    score = mx.equations(lambda b, row: (row[1] - 1 / (1 + jnp.exp(-row[0] @ b))) * row[0])
    cases = {
        "loss": (problems.logit, binary, {}),
        "equations, clustered": (score, binary, {"cluster": np.arange(n) // 5}),
        "stratified": (problems.logit, binary, {"strata": np.arange(n) % 7}),
        "stationary": (problems.logit, binary, {"cov": mx.HAC()}),
        "quantile": (problems.check(0.3), linear, {}),
    }
    for name, (model, data, options) in cases.items():

        def analysis(model=model, data=data, options=options):
            res = mx.fit(model, np.zeros(4), data, **options)
            boot = res.bootstrap(32, progress=False)
            return np.vstack([res.estimate, res.se, boot.replicates]), boot.weights(31), res.se

        (values, weights, se), (cpu_values, cpu_weights, _) = analysis(), on_cpu(analysis)
        difference = np.abs((values - cpu_values) / se).max()
        if not (difference < 2e-5 and np.array_equal(weights, cpu_weights)):
            raise SystemExit(f"{name}: the device and the CPU differ by {difference:.2g} SE.")
        print(f"{name}: agrees with the CPU to {difference:.1e} SE, on the same resamples")


def time_bootstrap(n, p, reps, part):
    data = problems.simulate("logit", n, p)
    fit = partial(mx.fit, problems.logit, np.zeros(p), data)
    res, cpu_res = fit(), on_cpu(fit)
    boot, cold, warm = timed(lambda: res.bootstrap(reps, progress=False), 3)
    with jax.enable_x64(True):
        weights = jax.device_put(np.array([boot.weights(b) for b in range(part)]))
    peers = {
        "mest_jax in float32": lambda: (
            res.bootstrap(reps, dtype="float32", progress=False).replicates
        ),
        "plain vmap of Newton": lambda: problems.plain_vmap(
            problems.logit, res.estimate, data, weights, part
        ),
        "mest_jax on the CPU": lambda: on_cpu(
            lambda: cpu_res.bootstrap(part, progress=False).replicates
        ),
    }
    for name, run in peers.items():
        theirs, _, seconds = timed(run, 1)
        yield {
            "Work": f"Bootstrap, logit, n = {n:,}, p = {p}, {reps:,} replicates",
            "Peer": name,
            "First call, s": cold,
            "Warm, s": warm,
            "Peer, s": seconds * reps / len(theirs),
            "Ratio": seconds * reps / len(theirs) / warm,
            "Difference, SE": float(
                np.abs((theirs - boot.replicates[: len(theirs)]) / res.se).max()
            ),
        }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="sizes that suit a CPU")
    parser.add_argument("--out", help="the folder for gpu.json")
    options = parser.parse_args(arguments)
    check_against_cpu(200 if options.small else 20_000)
    jobs = (
        [(200, 4, 64, 16)]
        if options.small
        else [(10_000, 10, 10_000, 1000), (100_000, 20, 10_000, 250)]
    )
    report("gpu", [row for job in jobs for row in time_bootstrap(*job)], directory=options.out)


if __name__ == "__main__":
    main()

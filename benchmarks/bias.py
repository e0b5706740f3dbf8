"""The bias of an exponential rate's estimators as n grows. The estimate's own is 1 / (n - 1)."""

import argparse

import jax.numpy as jnp
import numpy as np

import mest_jax as mx
from benchmarks.harness import report


@mx.loglik
def exponential(rate, y):
    return jnp.log(rate) - rate * y


def biases(n, samples):
    """Each estimator is the estimate times a factor that is independent of it.

    So only the factor's mean needs simulating, which takes far fewer samples.
    """
    rng, factors = np.random.default_rng(n), []
    for _ in range(samples):
        res = mx.fit(exponential, 1.0, rng.exponential(size=n))
        reduced = [res.reduced_bias(method).params for method in ("explicit", "implicit")]
        factors.append(np.array(reduced) / res.params)
    explicit, implicit = np.mean(factors, axis=0) * n / (n - 1) - 1
    error = np.std(factors, axis=0).max() / np.sqrt(samples)
    return {
        "n": n,
        "Estimate": 1 / (n - 1),
        "Explicit": explicit,
        "Implicit": implicit,
        "Monte Carlo error": error,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2000)
    samples = parser.parse_args().samples
    report("bias", [biases(n, samples) for n in (10, 20, 40, 80)])


if __name__ == "__main__":
    main()

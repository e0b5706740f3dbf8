"""Monte Carlo studies and likelihood checks, against exact distributions."""

import json
import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import coin, gaussian, squared
from scipy import stats

import mest_jax as mx
from benchmarks import worked_examples
from mest_jax import studies

COIN, GAUSSIAN = mx.loglik(coin), mx.loglik(gaussian)
UNIFORM = mx.loglik(lambda top, x: jnp.where(x <= top, -jnp.log(top), -jnp.inf))


def generator(key):
    return np.random.default_rng(np.asarray(key))


def normal(key, n):
    return generator(key).normal(1, 2, n)


def normal_by_jax(key, n):
    return 1 + 2 * jax.random.normal(key, (n,))


def sample_gaussian(key, params, n):
    return generator(key).normal(params["mu"], params["sigma"], n)


def sample_uniform(key, top, n):
    return generator(key).uniform(0, top, n)


def test_figures_and_their_errors_match_the_exact_distribution_of_a_mean():
    n, reps, sd = 10, 4000, 2 / np.sqrt(10)
    study = studies.simulate(squared, 0.0, normal_by_jax, n=n, truth=1, reps=reps)
    ratio = stats.chi(n - 1).mean() / np.sqrt(n)
    coverage = 2 * stats.t(n - 1).cdf(stats.norm.ppf(0.975) * np.sqrt(1 - 1 / n)) - 1
    exact = {
        "bias": (0, sd),
        "rmse": (sd, sd / np.sqrt(2)),
        "coverage": (coverage, np.sqrt(coverage * (1 - coverage))),
        "se_ratio": (ratio, np.sqrt(stats.chi(n - 1).var() / n + ratio**2 / 2)),
    }
    for name, (value, spread) in exact.items():
        assert abs(getattr(study, name)[0] - value) < 3.5 * spread / np.sqrt(reps)
        assert study.mc_error[name][0] == pytest.approx(spread / np.sqrt(reps), rel=0.1)
    distance = stats.kstest(study.estimates[:, 0], stats.norm(1, np.median(study.se)).cdf).statistic
    assert study.normal_distance[0] == pytest.approx(distance)
    assert study.ok.all() and not study.failures and not study.bias.flags.writeable
    assert study.to_frame().loc["theta", "coverage"] == study.coverage[0]
    assert str(pickle.loads(pickle.dumps(study))) == str(study)
    assert len(study.plot("theta").axes) == 2
    plt.close("all")

    def in_a_table(key, n):
        return pd.DataFrame({"y": np.asarray(normal_by_jax(key, n))})

    looped = studies.simulate(
        lambda m, r: squared(m, r["y"]), 0.0, in_a_table, n=n, truth=1, reps=5
    )
    np.testing.assert_allclose(looped.estimates, study.estimates[:5], rtol=1e-12)


def test_only_the_sandwich_covers_under_misspecification():
    model = mx.loglik(lambda m, y: -((y - m) ** 2) / 2)
    sandwich = studies.simulate(model, 0.0, normal, n=200, reps=600)
    trusting = studies.simulate(model, 0.0, normal, n=200, reps=600, truth=1, interval="model")
    assert abs(sandwich.truth[0] - 1) < 0.01 and "sample of 480,000" in sandwich.notes[0]
    assert sandwich.coverage[0] == pytest.approx(0.95, abs=0.03)
    assert trusting.coverage[0] == pytest.approx(2 * stats.norm.cdf(1.96 / 2) - 1, abs=0.06)


def test_bootstrap_intervals_are_near_the_sandwich_for_a_mean():
    common = {"n": 200, "truth": 1, "reps": 10}
    options = {"interval": "bootstrap", "bootstrap": {"reps": 999, "method": "basic"}}
    plain, boot = (studies.simulate(squared, 0.0, normal, **common, **o) for o in ({}, options))
    assert 0 < np.abs(boot.intervals - plain.intervals).max() < 0.4 * plain.se.mean()


def test_failures_are_counted():
    def sometimes_missing(key, n):
        y = normal(key, n)
        return np.where(y[0] > 3, np.nan, y)

    study = studies.simulate(squared, 0.0, sometimes_missing, n=20, truth=1, reps=200)
    assert study.failure_rate == pytest.approx(stats.norm.sf(1), abs=0.08)
    assert study.failures == {"invalid": np.isnan(study.estimates).sum()}
    assert np.isfinite(study.coverage).all() and "is missing" in str(study)


def test_another_generator_is_not_shared_between_replicates():
    rng = np.random.default_rng(0)

    def mixed(key, n):
        return 1e-3 * normal_by_jax(key, n) + rng.normal(size=n)

    study = studies.simulate(squared, 0.0, mixed, n=10, truth=0, reps=200)
    assert study.spread[0] == pytest.approx(10**-0.5, rel=0.2)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_replicates():
    def peak(reps):
        tracemalloc.start()
        studies.simulate(
            squared, 0.0, lambda key, n: generator(key).random(n), n=50_000, truth=0.5, reps=reps
        )
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(498) < 1.3 * peak(166)


def test_rates_of_a_mean_and_of_a_model_that_depends_on_n():
    sizes = [25, 100, 400]
    mean = studies.rate(squared, 0.0, normal, sizes=sizes, reps=400)
    assert abs(mean.exponent - 0.5) < 3 * mean.se and np.diff(mean.conf_int()) < 0.1
    assert mean.se == pytest.approx(1 / np.sqrt(400) / np.log(16), rel=0.15)
    np.testing.assert_allclose(mean.errors, 2 / np.sqrt(sizes), rtol=0.12)

    def biased(n):
        return lambda m, y: squared(m + 50 * n**-0.2, y)

    slow = studies.rate(biased, 0.0, normal, sizes=sizes[:2], truth=1, reps=50, measure="median")
    assert slow.exponent == pytest.approx(0.2, abs=0.01)
    assert slow.plot().get_xscale() == "log"
    plt.close("all")


def test_distances():
    assert studies.kl_divergence(COIN, 0.5, 0.2, support=[0, 1]) == pytest.approx(
        stats.entropy([0.5, 0.5], [0.2, 0.8])
    )
    exact = np.sqrt(1 - np.sqrt(0.1) - np.sqrt(0.4))
    assert studies.hellinger(COIN, 0.5, 0.2, support=[0, 1]) == pytest.approx(exact)
    p = {"mu": 0, "sigma": 1}
    for mu, sigma in ((1, 2), (1e-4, 1)):
        kl = studies.kl_divergence(GAUSSIAN, p, [mu, sigma], sample=sample_gaussian)
        assert abs(kl - (np.log(sigma) + (1 + mu**2) / 2 / sigma**2 - 0.5)) < 4 * kl.se < 0.02 * kl
    distance = studies.hellinger(UNIFORM, 1, 2, sample=sample_uniform)
    assert abs(distance - np.sqrt(1 - 0.5**0.5)) < 4 * distance.se
    assert studies.kl_divergence(UNIFORM, 2, 1, sample=sample_uniform) == np.inf


@pytest.mark.parametrize(
    ("model", "params", "law", "is_regular"),
    [
        (GAUSSIAN, {"mu": 1e3, "sigma": 50}, {"sample": sample_gaussian}, True),
        (COIN, 0.3, {"support": [0, 1]}, True),
        (UNIFORM, 2.0, {"sample": sample_uniform}, False),
    ],
)
def test_regularity(model, params, law, is_regular):
    qmd, lan = (
        studies.check_qmd(model, params, **law),
        studies.check_lan(model, params, **law, reps=100),
    )
    assert qmd.passed == lan.passed == is_regular
    assert qmd.exponent == pytest.approx(2 if is_regular else 1, abs=0.05)
    if is_regular:
        assert qmd.squared_hellinger[-1] == pytest.approx(qmd.predicted[-1], rel=0.05)
        assert (lan.mean[-1], lan.variance[-1]) == pytest.approx((-0.5, 1), abs=0.4)
    assert ("passed" if is_regular else "failed") in str(qmd) + str(lan)


def test_bad_input():
    common = {"n": 10, "truth": 1, "reps": 5}
    calls = {
        "same data for every key": lambda: studies.simulate(
            squared, 0.0, lambda key, n: np.ones(n), **common
        ),
        "interval must be": lambda: studies.simulate(squared, 0.0, normal, interval="t", **common),
        "truth must be shaped": lambda: studies.simulate(
            squared, 0.0, normal, n=9, truth=[1, 2], reps=5
        ),
        "has no limit": lambda: studies.simulate(
            squared, 0.0, lambda key, n: normal(key, 10), n=10, reps=5
        ),
        "two or more different": lambda: studies.rate(squared, 0.0, normal, sizes=[10, 10]),
        "mx.loglik": lambda: studies.hellinger(coin, 0.5, 0.2, support=[0, 1]),
        "sum to 0.5": lambda: studies.hellinger(COIN, 0.5, 0.2, support=[1]),
        "do not follow": lambda: studies.kl_divergence(
            GAUSSIAN, {"mu": 0, "sigma": 1}, [0, 2], sample=lambda key, p, n: normal(key, n)
        ),
    }
    for message, call in calls.items():
        with pytest.raises(mx.InputError, match=message):
            call()


def test_worked_examples_at_a_small_size(tmp_path):
    worked_examples.main(["--only", "Logistic", "--share", "0.05", "--out", str(tmp_path)])
    rows = json.loads((tmp_path / "worked_examples.json").read_text())["rows"]
    for row in rows:
        assert float(row["Measured"].split()[0]) == pytest.approx(float(row["Theory"]), rel=0.25)
    assert len(rows) == 3 and (tmp_path / "worked_examples.png").exists()
    plt.close("all")


def test_an_estimate_without_an_interval_is_a_miss():
    def draw(key, n):
        return np.random.default_rng(np.asarray(key)).binomial(1, 0.05, n)

    study = mx.studies.simulate(squared, 0.0, draw, n=20, truth=0.05, reps=40)
    shares = study.estimates[:, 0]
    covers = np.abs(shares - 0.05) <= 1.96 * np.sqrt(np.abs(shares * (1 - shares)) / 20)
    assert study.coverage[0] == covers.mean() < 0.8

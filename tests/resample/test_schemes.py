"""Each scheme draws what it should, and its replicates are refits on those draws."""

from itertools import product

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import (
    all_weights,
    assert_cov,
    assert_within_se,
    irls,
    least_squares,
    linear_data,
    logit,
    logit_data,
    ols,
    reference_case,
    reference_path,
    squared,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, stats

import mest_jax as mx
from mest_jax.engine.graphs import threefry
from mest_jax.resample import intervals
from mest_jax.resample.schemes import blocks

X, y = linear_data()
RNG = np.random.default_rng(1)
GROUPS, COUNTS = RNG.permutation(200) % 25, RNG.integers(1, 4, 200)
DESIGNS = {
    "plain": {},
    "weighted": {"weights": COUNTS},
    "counted": {"freq_weights": COUNTS},
    "clustered": {"cluster": GROUPS},
    "stratified": {"strata": GROUPS % 5},
    "survey": {"strata": GROUPS % 5, "cluster": GROUPS, "weights": COUNTS},
    "counted strata": {"strata": GROUPS % 5, "freq_weights": COUNTS},
    "census": {"strata": GROUPS % 5, "freq_weights": 1000 * COUNTS},
    "two-way": {"cluster": (GROUPS, np.arange(200) % 8)},
    "serial": {"cov": mx.HAC()},
}


def regression(design="plain", **options):
    return mx.fit(least_squares, np.zeros(3), (X, y), **DESIGNS[design], **options)


@pytest.mark.parametrize(
    ("design", "scheme"),
    [
        *product(["plain", "counted", "clustered"], ["poisson", "bayesian"]),
        *product(["stratified", "survey", "counted strata", "census", "serial"], [None]),
        ("serial", "moving-block"),
    ],
)
def test_replicates_are_refits_and_vary_as_the_sandwich_says(design, scheme):
    res = regression(design)
    boot = res.bootstrap(600, scheme=scheme)
    want = [ols(X, y, boot.weights(b))[0] for b in range(20)]
    assert_within_se(boot.replicates[:20], want, res.se, 1e-5)
    assert_allclose(boot.se, res.se, rtol=0.15)


def test_poisson_and_bayesian_weights_have_their_distributions():
    counts = all_weights(regression().bootstrap(200, scheme="poisson")).ravel()
    seen = np.bincount(np.minimum(counts, 5).astype(int))
    chances = np.r_[stats.poisson.pmf(range(5), 1), stats.poisson.sf(4, 1)]
    assert stats.chisquare(seen, chances * len(counts)).pvalue > 1e-3
    weights = all_weights(regression().bootstrap(200, scheme="bayesian"))
    assert_allclose(weights.sum(1), 200, rtol=1e-6)
    assert stats.kstest(weights.ravel() / 200, stats.beta(1, 199).cdf).pvalue > 1e-3


def test_two_units_in_each_stratum_give_the_whole_variance():
    res = mx.fit(squared, 0, y, strata=np.arange(200) // 2)
    boot = res.bootstrap(4000)
    assert_array_equal(np.sort(boot.weights(3).reshape(100, 2)), [[0, 2]] * 100)
    assert_allclose(boot.cov, np.sum((y[::2] - y[1::2]) ** 2) / 200**2, rtol=0.06)
    with pytest.raises(mx.InputError, match="three units"):
        boot.conf_int(method="studentized")


def test_multiway_clusters_are_resampled_in_each_way():
    rows, columns = np.divmod(np.arange(200), 10)
    values = RNG.normal(size=20)[rows] + RNG.normal(size=10)[columns]
    boot = mx.fit(squared, 0, values, cluster=(rows, columns)).bootstrap(4000)
    grid = boot.weights(0).reshape(20, 10)
    assert_allclose(grid, np.outer(grid.sum(1), grid.sum(0)) / 200)
    table = values.reshape(20, 10)
    assert_allclose(boot.cov, table.mean(1).var() / 20 + table.mean(0).var() / 10, rtol=0.06)


@pytest.mark.parametrize("scheme", ["moving-block", "stationary"])
def test_blocks_give_the_variance_that_theory_says(scheme):
    series, length = signal.lfilter([1], [1, -0.6], y), 7
    boot = mx.fit(squared, 0, series).bootstrap(8000, scheme=scheme, block_length=length)
    centred, lags = series - series.mean(), np.arange(200)
    circular = np.array([centred @ np.roll(centred, k) for k in lags]) / 200
    if scheme == "stationary":
        together = (200 - lags) * (1 - 1 / length) ** lags
    else:
        together = 28 * np.maximum(length - lags, 0) + np.maximum(4 - lags, 0)
    assert_allclose(boot.cov, (2 * together @ circular - 200 * circular[0]) / 200**2, rtol=0.05)
    assert_array_equal([boot.weights(b).sum() for b in range(50)], 200)


def test_blocks_keep_the_places_of_missing_rows():
    gaps = np.arange(200) % 9 == 4
    whole = mx.fit(squared, 0, y).bootstrap(3, block_length=5)
    boot = mx.fit(squared, 0, np.where(gaps, np.nan, y), missing="drop").bootstrap(
        3, block_length=5
    )
    assert_array_equal(boot.weights(2), whole.weights(2)[~gaps])


def test_automatic_length_approaches_the_optimum_of_an_autoregression():
    series = signal.lfilter([1], [1, -0.5], RNG.normal(size=(1, 200_000)))
    best = (200_000 * (2 * 0.5 / 0.75) ** 2) ** (1 / 3)
    assert_allclose(blocks.automatic_length(series, True), best, rtol=0.1)
    assert_allclose(blocks.automatic_length(series, False), best * 1.5 ** (1 / 3), rtol=0.1)


def test_the_callers_weights_replace_the_fits():
    res = regression("weighted")
    factors = RNG.exponential(size=(30, 200))
    boot = res.bootstrap(weights=1000 * factors * COUNTS)
    assert_within_se(boot.replicates, [ols(X, y, w * COUNTS)[0] for w in factors], res.se, 1e-5)
    assert_allclose(res.bootstrap(weights=all_weights(boot)).replicates, boot.replicates)
    for weights, cause in [(factors, "multipliers"), (factors.T, "transposed"), (-factors, "neg")]:
        with pytest.raises(mx.InputError, match=cause):
            res.bootstrap(weights=weights)


@pytest.mark.parametrize(
    ("design", "options", "cause"),
    [
        ("serial", {"scheme": "multinomial"}, "time order"),
        ("stratified", {"scheme": "bayesian"}, "strata"),
        ("clustered", {"scheme": "stationary"}, "clusters"),
        ("two-way", {"scheme": "wild"}, "one way"),
        ("plain", {"scheme": "stratified"}, "strata="),
        ("plain", {"scheme": "poisson", "m": 5}, "neither m"),
        ("plain", {"block_length": 150}, "too long"),
        ("plain", {"scheme": "parametric"}, "sampler="),
        ("serial", {"studentize": True}, "blocks"),
    ],
)
def test_a_scheme_that_does_not_suit_the_fit_is_refused(design, options, cause):
    with pytest.raises(mx.InputError, match=cause):
        regression(design).bootstrap(**options)


def studentized(estimate, se, replicates, errors):
    t = np.sort((np.array(replicates) - estimate) / errors, axis=0)
    return (estimate - se * t[[-2, 1]]).T


def sandwich_se(weights, counts, groups, strata=None, drawn=None):
    """Least squares with each unit repeated `counts` times."""
    beta = ols(X, y, weights * counts[groups])[0]
    inverse = np.linalg.inv((X.T * weights * counts[groups]) @ X)
    totals = pd.DataFrame(X * (weights * (y - X @ beta))[:, None] @ inverse).groupby(groups).sum()
    if strata is None:
        return beta, np.sqrt(counts @ totals.to_numpy() ** 2)
    totals = totals.loc[totals.index.repeat(np.rint(counts * drawn / 5).astype(int))] * 5 / drawn
    return beta, np.sqrt(drawn * totals.groupby(strata[totals.index]).var().sum().to_numpy())


@pytest.mark.parametrize("design", ["plain", "clustered", "survey"])
def test_studentized_intervals_use_each_replicates_sandwich(design):
    res = regression(design)
    groups = np.arange(200) if design == "plain" else GROUPS
    weights, strata = (
        (COUNTS / COUNTS.mean(), np.arange(25) % 5) if design == "survey" else (1, None)
    )
    boot, first = res.bootstrap(39), np.unique(groups, return_index=True)[1]
    refits = [
        sandwich_se(weights, (w / weights)[first], groups, strata, 4) for w in all_weights(boot)
    ]
    own = sandwich_se(weights, np.ones(len(first)), groups, strata, 5)
    want = studentized(*own, *map(np.array, zip(*refits, strict=True)))
    assert_allclose(boot.conf_int(0.9, "studentized"), want, rtol=1e-6)


def test_a_transform_is_studentized_at_each_replicate():
    values = np.exp(y / 3)
    boot = mx.fit(squared, 0, values).bootstrap(39)
    samples = [np.repeat(values, w.astype(int)) for w in (np.ones(200), *all_weights(boot))]
    logs, errors = np.array([[np.log(s.mean()), s.std() / s.mean()] for s in samples]).T[..., None]
    want = studentized(logs[0], errors[0], logs[1:], errors[1:])
    assert_allclose(boot.transform(jax.numpy.log).conf_int(0.9, "studentised"), want, rtol=1e-6)


def cluster_t(response, groups, null):
    beta = np.linalg.lstsq(X, response)[0]
    influence = X * (response - X @ beta)[:, None] @ np.linalg.inv(X.T @ X)
    se = np.sqrt([np.sum(np.bincount(groups, column) ** 2) for column in influence.T])
    return beta, se, (beta[1] - null) / se[1]


def test_the_wild_bootstrap_of_least_squares_is_that_of_its_residuals():
    res = regression("clustered")
    boot, fitted = res.bootstrap(39, scheme="webb"), X @ res.estimate
    signs = all_weights(boot) - 1
    assert_allclose(
        np.unique(signs.round(9)), np.sort(np.outer([1, -1], [0.5, 1, 1.5] ** np.array(0.5)), None)
    )
    refits = [cluster_t(fitted + v * (y - fitted), GROUPS, 0)[:2] for v in signs]
    want = studentized(*cluster_t(y, GROUPS, 0)[:2], *map(np.array, zip(*refits, strict=True)))
    assert_allclose(boot.replicates, [beta for beta, _ in refits])
    assert_allclose(boot.conf_int(0.9), want)


@pytest.mark.parametrize("design", ["plain", "counted"])
def test_the_wild_bootstrap_has_the_sandwich_for_its_variance(design):
    res = regression(design)
    assert_cov(res.bootstrap(4000, scheme="wild").cov, res.cov, 0.07)
    boot, counts = res.bootstrap(39, scheme="wild"), COUNTS ** (design == "counted")
    rows = np.arange(200).repeat(counts)
    place, fitted = np.arange(len(rows)) - np.searchsorted(rows, rows), (X @ res.estimate)[rows]
    signs = np.where(place < all_weights(boot)[:, rows] / 2, 1, -1)
    betas, covs = zip(*(ols(X[rows], fitted + v * (y[rows] - fitted)) for v in signs), strict=True)
    want = studentized(res.estimate, res.se, betas, np.sqrt([*map(np.diag, covs)]))
    assert_allclose(boot.conf_int(0.9, "studentized"), want)


def test_the_wild_test_imposes_the_null():
    groups = GROUPS % 7
    res = regression(cluster=groups)
    null = res.estimate[1] - 1.5 * res.se[1]
    others = X[:, [0, 2]]
    fitted = null * X[:, 1] + others @ np.linalg.lstsq(others, y - null * X[:, 1])[0]
    signs = np.array([*product([-1, 1], repeat=7)])
    t = np.array([cluster_t(fitted + v[groups] * (y - fitted), groups, null)[2] for v in signs])
    test = res.wild_test({"theta[1]": null}, scheme="rademacher")
    assert (test.replicates, test.pvalue) == (128, np.mean(np.abs(t) >= abs(t[-1]) - 1e-9))
    assert_allclose(test.statistic, 1.5**2)
    webb = res.wild_test({"theta[1]": null})
    assert "Webb" in repr(webb)
    assert abs(webb.pvalue - test.pvalue) < 0.05


def test_the_parametric_bootstrap_refits_simulated_data():
    data = logit_data()

    def sampler(key, beta, row):
        return row[0], jax.random.bernoulli(key, jax.nn.sigmoid(row[0] @ beta))

    res = mx.fit(logit, np.zeros(3), data)
    boot = res.bootstrap(5, sampler=sampler, seed=4)
    with jax.enable_x64(True):
        key = jax.random.fold_in(jax.random.key(4), 3)
        one = jax.jit(jax.vmap(lambda i, x: sampler(jax.random.fold_in(key, i), res.params, (x,))))
        drawn = np.asarray(one(np.arange(200), data[0])[1])
    assert_within_se(boot.replicates[3], irls(data[0], drawn), res.se, 1e-5)


def test_a_sampler_for_a_table_returns_the_columns_that_change():
    res = mx.fit(lambda t, row: squared(t, row["y"]), 0, pd.DataFrame({"y": y}))
    boot = res.bootstrap(2000, sampler=lambda key, t, row: {"y": t + jax.random.normal(key)})
    assert stats.kstest((boot.replicates[:, 0] - y.mean()) * 200**0.5, "norm").pvalue > 1e-3
    with pytest.raises(mx.InputError, match="by name"):
        res.bootstrap(sampler=lambda key, t, row: t)


@pytest.mark.parametrize("method", ["percentile", "basic", "normal", "bca", "studentized", "sup-t"])
def test_pvalues_invert_the_intervals(method):
    boot = regression().bootstrap(1999)
    for end in boot.conf_int(0.9, method).T:
        assert_allclose(boot.pvalues(end, method), 0.1, atol=0.002)


def test_a_band_covers_all_estimates_at_once():
    res = regression()
    boot = res.bootstrap(1999)
    lower, upper = boot.conf_int(method="sup-t").T
    inside = ((lower <= boot.replicates) & (boot.replicates <= upper)).all(1)
    assert abs(inside.mean() - 0.95) < 1e-3
    assert_allclose(boot.bias, boot.replicates.mean(0) - res.estimate)


def test_monte_carlo_errors_are_the_spread_over_seeds():
    res = mx.fit(squared, 0, y)
    null = res.params + res.se
    boots = [res.bootstrap(400, seed=seed) for seed in range(100)]
    figures = [[b.se, *b.bias, *b.pvalues(null), *b.conf_int()[0]] for b in boots]
    stated = [np.concatenate(b.monte_carlo_error(null=null), None) for b in boots[:8]]
    assert_allclose(np.mean(stated, axis=0), np.std(figures, axis=0), rtol=0.25)


def test_stored_resamples_give_the_reference_replicates():
    case, _, X, y = reference_case("bootstrap_fixed_resamples_birthwt")
    counts = pd.read_csv(reference_path(case["resamples"])).to_numpy().T
    boot = mx.fit(logit, np.zeros(8), (X, y)).bootstrap(weights=counts, tol=1e-10)
    assert_allclose(boot.replicates, case["expected"]["replicates"], rtol=case["rtol"])
    assert_cov(boot.cov, np.array(case["expected"]["cov"]["bootstrap"]), case["rtol"])


@pytest.mark.parametrize("method", ["normal", "percentile", "basic", "bca", "studentized"])
def test_intervals_of_stored_replicates(method):
    case, _, X, y = reference_case("bootstrap_ci_engel")
    res = mx.fit(least_squares, np.zeros(2), (X, y))
    slopes, variances = pd.read_csv(reference_path(case["replicates"]))[["t", "var_t"]].to_numpy().T
    with jax.enable_x64(True):
        acceleration = res.bootstrap(2)._draws.source.acceleration()[1:]
    extras = acceleration, np.sqrt(variances)[:, None], res.se[1:]
    evidence = intervals.Evidence(method, res.estimate[1:], slopes[:, None], 0, *extras)
    wanted = case["expected"]["ci"]["bca_infinitesimal" if method == "bca" else method]
    for level, want in zip(case["settings"]["levels"], wanted, strict=True):
        assert_allclose(intervals.interval(evidence, (1 - level) / 2)[0], want, rtol=case["rtol"])


@pytest.mark.parametrize("scheme", [None, "bayesian"])
def test_an_effect_for_each_cluster_has_no_bootstrap_error(scheme, tmp_path):
    design = np.c_[X[:, 1], GROUPS[:, None] % 5 == np.arange(5)]
    res = mx.fit(least_squares, np.zeros(6), (design, y), cluster=GROUPS % 5)
    live = res.bootstrap(99, scheme=scheme, checkpoint=tmp_path / "job")
    for boot in (live, mx.load(tmp_path / "job")):
        for figure in (boot.se, boot.conf_int()[:, 0], boot.pvalues()):
            assert_array_equal(np.isnan(figure), np.arange(6) > 0)
        assert_array_equal(np.isnan(boot.transform(lambda b: 2 * b[:2]).se), [False, True])
        assert "single row or cluster" in " ".join(str(boot.summary()).split())


def test_a_way_that_is_nested_in_another_adds_no_variance():
    nested, outer = (regression(cluster=ways) for ways in ((GROUPS, GROUPS % 5), GROUPS % 5))
    assert_allclose(nested.bootstrap(50).replicates, outer.bootstrap(50).replicates, atol=1e-5)
    assert "conservative" in regression("two-way").bootstrap(50).summary()


def test_a_fixed_parameter_has_no_pvalue():
    boot = regression(fixed={"theta[0]": 1.0}).bootstrap(50)
    assert_array_equal(np.isnan(boot.pvalues(np.int64(0))), [True, False, False])


def test_resamples_of_zeros_alone_are_solved():
    values = 1.0 * (np.arange(200) < 2)
    res = mx.fit(squared, 0, values)
    boot = res.bootstrap(50, m=20)
    assert_allclose(boot.replicates[:, 0], all_weights(boot) @ values / 20, atol=1e-12)
    with pytest.raises(mx.EstimationError, match="without a standard error"):
        res.bootstrap(200).conf_int(method="studentized")


def test_what_does_not_vary_has_no_rate_and_no_wild_test():
    res = mx.fit(squared, 0, np.full(200, 0.3))
    boot = res.bootstrap(50, m=20, rate="estimate")
    assert np.isnan([boot.se, *boot.pvalues()]).all()
    with pytest.raises(mx.InputError, match="needs a standard error"):
        res.wild_test("theta")
    with pytest.raises(mx.InputError, match="too small"):
        mx.fit(squared, 0, y[:3]).bootstrap(m=2, rate="estimate")


@pytest.mark.slow
def test_the_levels_beside_a_change_point_converge_as_means_do():
    def loss(params, row):
        return (row[1] - jax.numpy.where(row[0] > params[0], params[2], params[1])) ** 2

    rng = np.random.default_rng(0)
    x = rng.uniform(size=1000)
    res = mx.fit(loss, [0.4, 0, 1], (x, (x > 0.5) + 0.3 * rng.normal(size=1000)))
    boot = res.bootstrap(200, progress=False)
    assert_array_equal(boot.rate, [1, 0.5, 0.5])
    assert_allclose(boot.se[1:], 0.3 / 500**0.5, rtol=0.2)
    assert boot.transform(lambda params: params[2] - params[1]).rate == 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("design", "scheme"),
    [("weighted", "m-out-of-n"), ("counted", "subsampling"), ("clustered", "m-out-of-n")],
)
def test_smaller_resamples_are_refits_of_their_own_rows(design, scheme, limit):
    limit(pack_tiles=2)  # So that each is cut into pieces.
    data = logit_data()
    res = mx.fit(logit, np.zeros(3), data, **DESIGNS[design])
    boot = res.bootstrap(6, scheme=scheme, m=20 if design == "clustered" else 150)
    assert boot.routes == {"broyden": 6}
    assert_within_se(boot.replicates, [irls(*data, w) for w in all_weights(boot)], res.se, 1e-5)


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"scheme": "subsampling", "m": 4}, [1, 1, 0, 1, 0, 0, 1, 0, 0, 0]),
        ({"block_length": 3}, [1, 1, 2, 1, 1, 1, 1, 0, 1, 1]),
        ({"block_length": 3, "scheme": "moving-block"}, [3, 0, 1, 1, 1, 0, 0, 0, 2, 2]),
        ({"block_length": 1}, [1, 3, 2, 0, 1, 1, 1, 0, 1, 0]),
    ],
)
def test_the_draws_are_those_that_stored_jobs_made(options, counts):
    boot = mx.fit(squared, 0, np.arange(10.0)).bootstrap(11, seed=7, **options)
    assert_array_equal(boot.weights(10), counts)


def test_the_written_out_generator_is_jaxs():
    with jax.enable_x64(True):
        key = jax.random.key(2**40 + 3)
        assert_array_equal(threefry.words(key, 7), jax.random.bits(key, (7,), "u8"))


def test_replicates_that_tie_with_the_null_count_against_rejecting():
    res = mx.fit(lambda t, y: jax.numpy.logaddexp(0, t) - y * t, 0.0, np.arange(40) < 25)
    boot = res.bootstrap(499)
    successes = all_weights(boot)[:, :25].sum(1)
    assert (successes == 20).sum() > 10
    assert boot.pvalues(0.0) == 2 * (1 + (successes <= 20).sum()) / 500


@pytest.mark.parametrize(("value", "cause"), [(1.5, "whole number"), (3, "past the end")])
def test_a_simulated_index_must_be_a_real_one(value, cause):
    res = mx.fit(lambda t, k: squared(t, jax.numpy.arange(3.0)[k]), 0, [0, 1, 2, 2])
    with pytest.raises(mx.InputError, match=cause):
        res.bootstrap(2, sampler=lambda key, t, k: value + 0 * k)


def test_weights_that_change_after_the_bootstrap_are_noticed():
    weights = np.random.default_rng(0).exponential(size=(39, 200))
    boot = regression().bootstrap(weights=weights)
    weights[:] = weights[:, ::-1]
    with pytest.raises(mx.InputError, match="has changed"):
        boot.conf_int(0.9, "studentized")

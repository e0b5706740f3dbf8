"""Every replicate is a real refit on its own weights, or is flagged."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    Y4,
    all_weights,
    assert_within_se,
    coin,
    irls,
    least_squares,
    linear_data,
    logit,
    logit_data,
    logit_score,
    ols,
    squared,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import mest_jax as mx


@pytest.mark.parametrize("model", [logit, mx.equations(logit_score)], ids=["loss", "equations"])
@pytest.mark.parametrize(("n", "p"), [(90, 3), (500, 10), (20_000, 3), (3000, 30)])
def test_replicates_are_refits(model, n, p):
    X, y = logit_data(n, p)
    res = mx.fit(model, np.zeros(p), (X, y))
    boot = res.bootstrap(100 if n <= 500 else 30, seed=3)
    assert boot.ok.all()
    for replicate, weights in zip(boot.replicates, all_weights(boot), strict=True):
        assert weights.sum() == n
        assert_within_se(replicate, irls(X, y, weights), res.se, 1e-5)


def test_tolerance_can_be_tightened():
    X, y = logit_data(500, 10)
    res = mx.fit(logit, np.zeros(10), (X, y))
    boot = res.bootstrap(30, tol=1e-10)
    assert_within_se(boot.replicates, [irls(X, y, w) for w in all_weights(boot)], res.se, 1e-10)


@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize("kind", ["weights", "freq_weights"])
def test_weights_and_clusters_are_followed(kind, clustered):
    X, y = linear_data()
    rng = np.random.default_rng(1)
    base, groups = rng.integers(1, 4, 200), rng.permutation(200) % 25
    res = mx.fit(
        least_squares, np.zeros(3), (X, y), cluster=groups if clustered else None, **{kind: base}
    )
    boot = res.bootstrap(400)
    weights = all_weights(boot)
    assert_within_se(boot.replicates, [ols(X, y, w)[0] for w in weights], res.se, 1e-5)
    assert_allclose(boot.se, res.se, rtol=0.15)
    draws = weights / base * (base.mean() if kind == "weights" else 1)
    if clustered:
        first = np.unique(groups, return_index=True)[1]
        assert_allclose(draws, draws[:, first][:, groups])
        assert_allclose(draws[:, first].sum(1), 25)
    else:
        assert_allclose((draws if kind == "weights" else weights).sum(1), res.n_obs)


def test_a_replicate_depends_only_on_the_seed_and_its_number():
    res = mx.fit(logit, np.zeros(3), logit_data(90))
    boot = res.bootstrap(100, seed=5)
    for other in (res.bootstrap(40, seed=5), res.bootstrap(40, seed=5, batch_size=7)):
        assert_allclose(other.replicates, boot.replicates[:40], atol=1e-12)
    assert not np.allclose(res.bootstrap(100, seed=5 + 2**32).replicates, boot.replicates)


def test_the_stream_of_draws_is_the_documented_one():
    import jax

    with jax.enable_x64(True):
        key = jax.random.fold_in(jax.random.key(7), 2)
        words = jax.random.bits(key, (3,), jnp.uint64).tolist()
    digits = [(word * 10**k % 2**64) * 10 >> 64 for word in words for k in range(4)]
    boot = mx.fit(squared, 0, np.arange(10.0)).bootstrap(3, seed=7)
    assert_array_equal(boot.weights(2), np.bincount(digits[:10], minlength=10))


@pytest.mark.parametrize("counts", [[1] * 5, [3, 1, 4, 1, 5], [10**9, 300, 2 * 10**9, 7, 10**6]])
def test_counts_are_multinomial(counts):
    counts = np.array(counts)
    weights = all_weights(mx.fit(squared, 0, np.arange(5), freq_weights=counts).bootstrap(1500))
    assert (weights.sum(1) == counts.sum()).all()
    assert stats.chisquare(weights.sum(0), 1500 * counts).pvalue > 1e-3
    assert_allclose(weights.var(0), counts * (1 - counts / counts.sum()), rtol=0.15)


def test_clusters_are_drawn_whole():
    boot = mx.fit(squared, 0, [0, 3, 9], cluster=[*"abc"]).bootstrap(100)
    assert_allclose(boot.replicates[(all_weights(boot) == [2, 1, 0]).all(1)][0], 1)
    res = mx.fit(squared, 0, [0, 0, 1, 1, 5, 5], cluster=[1, 1, 2, 2, 3, 3])
    assert_allclose(res.bootstrap(20_000).cov, 14 / 9, rtol=0.03)


@pytest.mark.parametrize(("n", "p"), [(6, 2), (2000, 30)])
def test_singular_replicates_are_flagged_and_the_rest_untouched(n, p):
    X, y = linear_data(n, p)
    X[:, -1] = np.arange(n) == 4
    with pytest.warns(RuntimeWarning, match="singular"):
        boot = mx.fit(least_squares, np.zeros(p), (X, y)).bootstrap(60)
    weights = all_weights(boot)
    assert_array_equal(boot.ok, weights[:, 4] > 0)
    assert boot.failures == {"singular": (~boot.ok).sum()}
    assert np.isnan(boot.replicates[~boot.ok]).all()
    assert_allclose(
        boot.replicates[boot.ok], [ols(X, y, w)[0] for w in weights[boot.ok]], atol=1e-5
    )
    assert f"of which {(~boot.ok).sum()} failed" in boot.summary()
    with pytest.raises(mx.EstimationError, match="whole tail"):
        boot.conf_int()


@pytest.mark.slow
@pytest.mark.parametrize("model", [logit, mx.equations(logit_score)], ids=["loss", "equations"])
@pytest.mark.parametrize(("n", "p"), [(200, 3), (3000, 30)])
def test_separated_replicates_are_flagged(model, n, p):
    X, y = logit_data(n, p)
    X[:, -1], y[:40] = np.arange(n) < 40, np.arange(40) >= 2
    res = mx.fit(model, np.zeros(p), (X, y))
    with pytest.warns(RuntimeWarning, match="failed"):
        boot = res.bootstrap(50)
    weights = all_weights(boot)
    assert_array_equal(boot.ok, weights[:, :2].any(1))
    assert_within_se(
        boot.replicates[boot.ok], [irls(X, y, w) for w in weights[boot.ok]], res.se, 1e-5
    )


def test_newton_gives_the_same_replicates_as_broyden():
    res = mx.fit(logit, np.zeros(3), logit_data(90))
    fast = res.bootstrap(20)
    with mx.disable_routes("broyden"):
        slow = res.bootstrap(20)
    assert fast.routes["broyden"] >= 18 and slow.routes == {"trust-region": 20}
    assert_within_se(slow.replicates, fast.replicates, res.se, 1e-5)


def test_rows_that_were_not_drawn_do_not_restrict_a_replicate():
    y = np.r_[1.0, np.linspace(5, 6, 9)]
    res = mx.fit(lambda t, y: -t - 0.5 * jnp.log(y - t), 0.0, y)
    boot = res.bootstrap(30)
    assert boot.ok.all()
    assert (boot.replicates > 1).any()
    for t, weights in zip(boot.replicates, all_weights(boot), strict=True):
        assert_allclose(np.average(0.5 / (y - t), weights=weights), 1, rtol=1e-4)


def test_replicates_respect_bounds():
    x = np.arange(20) < 18
    boot = mx.fit(mx.loglik(coin), 0.5, x, bounds=(0, 1)).bootstrap(100)
    assert_allclose(boot.replicates[:, 0], all_weights(boot) @ x / 20, atol=1e-6)
    assert (boot.replicates == 1).any()
    on_bound = mx.fit(squared, 1, Y4 - 5, bounds=(0, None)).bootstrap(100)
    assert_allclose(
        on_bound.replicates[:, 0], np.maximum(all_weights(on_bound) @ (Y4 - 5) / 4, 0), atol=1e-12
    )
    with pytest.raises(mx.EstimationError, match="not valid"):
        on_bound.conf_int()


def test_a_singular_fit_resamples_what_is_identified():
    X, y = linear_data()
    boot = mx.fit(least_squares, np.zeros(4), (X[:, [0, 1, 2, 2]], y)).bootstrap(50)
    want = mx.fit(least_squares, np.zeros(3), (X, y)).bootstrap(50).replicates
    assert boot.ok.all()
    assert np.isnan(boot.replicates[:, 2:]).all()
    assert_allclose(boot.transform(lambda b: [b[0], b[1], b[2] + b[3]]).replicates, want)


def test_intervals():
    res = mx.fit(squared, 0, np.random.default_rng(0).exponential(size=30))
    boot = res.bootstrap(999)
    ordered = np.sort(boot.replicates[:, 0])
    assert_allclose(boot.conf_int(), [ordered[[24, 974]]])
    assert_allclose(boot.conf_int(method="basic"), [2 * res.params - ordered[[974, 24]]])
    normal = stats.norm(2 * res.params - ordered.mean(), ordered.std(ddof=1))
    assert_allclose(boot.conf_int(0.9, "normal"), [normal.interval(0.9)])
    assert (boot.conf_int(method="bca") > boot.conf_int()).all()
    assert_allclose(boot.transform(jnp.log).conf_int(), np.log(boot.conf_int()))
    with pytest.raises(mx.InputError, match="at least 1999"):
        boot.conf_int(0.999)


def test_constant_data_give_an_interval_of_no_width():
    boot = mx.fit(squared, 0, np.full(10, 0.3)).bootstrap(100)
    assert_allclose(boot.conf_int(method="bca"), 0.3, rtol=1e-14)
    assert "Zero width for theta" in boot.summary()
    assert np.isnan(boot.pvalues())
    assert not mx.fit(squared, 0, 1e8 + Y4 / 1000).bootstrap(100).notes


@pytest.mark.slow
def test_replicates_of_a_count_of_errors_are_not_called_verified():
    x = np.random.default_rng(0).normal(size=60)
    res = mx.fit(lambda t, row: 1.0 * ((row[0] > t) != row[1]), 0.0, (x, x + x[::-1] > 0))
    assert "the best found, not verified" in res.bootstrap(10, rate=1 / 3, progress=False).summary()


def test_progress_bar(capsys):
    res = mx.fit(squared, 0, Y4)
    res.bootstrap(10, progress=False)
    assert not capsys.readouterr().err
    res.bootstrap(10, progress=True)
    assert "10/10" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options", [{"reps": 0}, {"reps": 2.5}, {"seed": -1}, {"tol": 0.0}, {"batch_size": 0}]
)
def test_bad_arguments(options):
    with pytest.raises(mx.InputError, match=next(iter(options))):
        mx.fit(squared, 0, Y4).bootstrap(**options)


def test_replicates_may_leave_the_bound_that_the_estimate_is_on():
    from scipy.optimize import nnls

    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 2)) @ [[1, 1], [0, 0.2]]
    y = X @ [1.6, -0.9] + rng.normal(size=200)
    res = mx.fit(least_squares, [1, 1], (X, y), bounds=(0, None))
    boot = res.bootstrap(300)
    want = [nnls(X * np.sqrt(w)[:, None], y * np.sqrt(w))[0] for w in all_weights(boot)]
    assert res.status == "boundary"
    assert_allclose(boot.replicates, want, atol=1e-7)


def test_bca_is_refused_when_it_would_reach_past_the_replicates():
    res = mx.fit(squared, 0, np.random.default_rng(0).lognormal(0, 2, 30))
    with pytest.raises(mx.InputError, match="Draw more"):
        res.bootstrap(60).conf_int(method="bca")
    boot = res.bootstrap(5000)
    assert boot.conf_int()[0, 1] < boot.conf_int(method="bca")[0, 1] < boot.replicates.max()

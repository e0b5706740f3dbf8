"""Properties that hold for any data."""

import jax
import numpy as np
import pytest
from helpers import assert_cov, assert_within_se, least_squares, logit, logit_data, poisson
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import mest_jax as mx

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32 - 1)
losses = st.sampled_from([least_squares, logit, poisson])
models = st.one_of(losses, st.sampled_from([mx.equations(jax.grad(f)) for f in (logit, poisson)]))


def fit(model, data, **options):
    return mx.fit(model, np.zeros(3), data, **options)


def assert_same(got, estimate, cov):
    assert got.status == "regular"
    assert_within_se(got.estimate, estimate, got.se)
    assert_cov(got.cov, cov, 1e-6)


@pytest.mark.slow
@quick
@given(models, seeds, st.tuples(*[st.integers(-12, 12)] * 3), st.tuples(*[st.integers(0, 6)] * 2))
def test_rescaling_and_shifting_columns(model, seed, scales, shifts):
    X, y = logit_data(seed=seed)
    change = np.eye(3)
    change[0, 1:] = 10.0 ** np.array(shifts)
    change *= 10.0 ** np.array(scales)
    want, back = fit(model, (X, y)), np.linalg.inv(change)
    assert_same(fit(model, (X @ change, y)), back @ want.estimate, back @ want.cov @ back.T)


@quick
@given(seeds, st.tuples(*[st.integers(-12, 12)] * 3), st.permutations([0, 1, 2]))
def test_rescaling_and_reordering_equations(seed, scales, order):
    mixing, data = np.diag(10.0 ** np.array(scales))[order], logit_data(seed=seed)
    want = fit(logit, data)
    got = fit(mx.equations(lambda b, row: mixing @ jax.grad(logit)(b, row)), data)
    assert_same(got, want.estimate, want.cov)


@quick
@given(models, seeds, st.integers(-100, 100))
def test_reordering_rows_and_rescaling_weights(model, seed, scale):
    (X, y), rng = logit_data(seed=seed), np.random.default_rng(seed)
    order, weights, groups = rng.permutation(200), rng.uniform(1, 3, 200), rng.integers(0, 20, 200)
    want = fit(model, (X, y), weights=weights, cluster=groups)
    weights = weights[order] * 10.0**scale
    got = fit(model, (X[order], y[order]), weights=weights, cluster=groups[order])
    assert_same(got, want.estimate, want.cov)


@quick
@given(models, seeds, st.sampled_from(["HC0", "HC1", "CR1S"]))
def test_frequency_weights_repeat_rows(model, seed, cov):
    (X, y), rng = logit_data(100, seed=seed), np.random.default_rng(seed)
    counts, weights = rng.integers(0, 4, 100), rng.uniform(1, 3, 100)
    design = {"weights": weights} | ({"cluster": np.arange(100) // 5} if cov == "CR1S" else {})
    repeat = np.repeat(np.arange(100), counts)
    want = fit(model, (X[repeat], y[repeat]), cov=cov, **{k: v[repeat] for k, v in design.items()})
    got = fit(model, (X, y), freq_weights=counts, cov=cov, **design)
    assert got.n_obs == want.n_obs
    assert_same(got, want.estimate, want.cov)


@quick
@given(losses, seeds)
def test_a_loss_and_its_gradient_as_equations(loss, seed):
    data = logit_data(seed=seed)
    want = fit(loss, data)
    assert_same(fit(mx.equations(jax.grad(loss)), data), want.estimate, want.cov)


@pytest.mark.parametrize("shape", [(1, 32), (4, 16), (64, 7)])
def test_block_size(shape, limit):
    data, groups = logit_data(), np.arange(200) % 30
    want = fit(logit, data, cluster=groups)
    limit(chunk_shape=shape)
    got = fit(logit, data, cluster=groups)
    assert_same(got, want.estimate, want.cov)
    assert_allclose(got.scores(), want.scores(), atol=1e-12)
    assert_allclose(got.bootstrap(20).replicates, want.bootstrap(20).replicates, atol=1e-10)

"""The function that is solved is the one that was written, on the values that were passed."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import Y4, assert_cov, ols, squared
from numpy.testing import assert_allclose

import mest_jax as mx
from benchmarks import random_functions

RNG = np.random.default_rng(0)
A, B, C = RNG.integers(0, 2, (3, 200))
NOISE = RNG.normal(size=200)
SCORE = np.array([0.0, 1.0, 2.5, 4.0])


def mean_of(value, data, **options):
    return mx.fit(lambda m, row: squared(m, value(row)), 0.0, data, **options).params


@pytest.mark.parametrize("seed", range(5))
def test_random_functions_match_plain_jax_and_finite_differences(seed):
    case, gaps = random_functions.gaps(seed)
    for name, limit in random_functions.LIMITS.items():
        assert gaps[name] <= limit, (name, case)


@pytest.mark.parametrize("dtype", [int, np.uint8, bool, float, "Int64"])
def test_columns_of_zeros_and_ones_add_up(dtype):
    def loss(t, row):
        a, b, c = row["a"], row["b"], row["c"]
        x = jnp.stack([jnp.asarray(SCORE)[a + b + c], a + b, a & b, ~c])
        return (row["y"] - x @ t) ** 2

    X = np.c_[SCORE[A + B + C], A + B, A * B, 1 - C]
    y = X @ [2.0, 1.0, -1.0, 0.5] + NOISE
    res = mx.fit(
        loss, np.zeros(4), pd.DataFrame({"a": A, "b": B, "c": C}).astype(dtype).assign(y=y)
    )
    beta, cov = ols(X, y)
    assert_allclose(res.estimate, beta)
    assert_cov(res.cov, cov, 1e-9)


@pytest.mark.parametrize("base", [10**18, -(2**62), np.uint64(2**63 + 5)])
def test_integers_too_large_for_floats_keep_their_values(base):
    first, second = (base + own.astype(np.result_type(base)) for own in (A, B * C))
    assert_allclose(mean_of(lambda r: r[0] == r[1], (first, second)), np.mean(A == B * C))


def test_large_integers_are_not_rounded_by_a_gap_or_a_formula():
    table = pd.DataFrame({"i": 10**18 + A, "j": 10**18 + B}, dtype="Int64").assign(y=NOISE)
    table["time"] = 10**18 + 10**12 * np.arange(200) + A
    assert_allclose(mean_of(lambda r: abs(r["i"] - r["j"]), table), np.mean(A != B))
    res = mx.fit(mx.models.linear("y ~ I((time - 1e18) / 1e12)"), data=table)
    assert_allclose(res.estimate, np.polyfit(np.arange(200), NOISE, 1)[::-1], rtol=1e-7)
    table.loc[0, "i"] = None
    with pytest.raises(mx.InputError, match="float64 would round"):
        mean_of(lambda r: abs(r["i"] - r["j"]), table, missing="drop")
    for term in ("I(i == j)", "I(j % 2)"):
        with pytest.raises(mx.InputError, match="changed by rounding"):
            mx.fit(mx.models.linear(f"y ~ {term}"), data=table, missing="drop")


def test_integer_arithmetic_does_not_wrap():
    small = (100 + 100 * A).astype(np.uint8)
    got = mean_of(lambda k: k * k - 300 * jnp.asarray(SCORE)[k // 100], small)
    assert_allclose(got, np.mean(small**2.0 - 300 * SCORE[1 + A]))
    assert_allclose(
        mean_of(lambda k: 10**k + jnp.asarray(SCORE)[k], A + B),
        np.mean(10 ** (A + B) + SCORE[A + B]),
    )
    for value, column in (
        (lambda k: k * k, 10**18 + A),
        (lambda k: (k + k) / 2e18, 5 * 10**18 + A),
        (lambda k: k[0] - k[1], np.uint64(2**63) + np.c_[A, B].astype(np.uint64)),
        (lambda k: 2**-k + jnp.asarray(SCORE)[k], A),
    ):
        with pytest.raises(mx.InputError, match="wraps around"):
            mean_of(value, column)


def test_a_vector_of_truth_values_is_not_taken_for_positions():
    with pytest.raises(mx.InputError, match="where"):
        mean_of(lambda mask: jnp.asarray(SCORE[:2])[mask].sum(), np.c_[A, B] > 0)


STATE = {}


@pytest.mark.parametrize("inline", [False, True])
def test_jitted_helpers_read_their_globals_afresh(inline):
    helper = jax.jit(lambda y: y * STATE["factor"], inline=inline)

    def sampler(key, params, y):
        return helper(params) + 0 * y

    for factor in (1.0, 2.0):
        STATE["factor"] = factor
        res = mx.fit(squared, 0.0, Y4)
        assert_allclose(mean_of(helper, Y4), 4 * factor)
        assert_allclose(res.transform(helper).params, 4 * factor)
        assert_allclose(res.average(lambda m, y: helper(y)).params, 4 * factor)
        assert_allclose(res.bootstrap(3, sampler=sampler).replicates, 4 * factor)


@pytest.mark.parametrize(
    "f", [lambda xp, z: xp.log(1 + xp.exp(z)).real, lambda xp, z: xp.sqrt(z**2).real]
)
def test_rewrites_leave_complex_values_alone(f):
    target = f(np, 1.5 + 0.4j)
    res = mx.fit(lambda t, y: (y - f(jnp, t + 0.4j)) ** 2, 1.0, (Y4 - 4) / 10 + target)
    assert_allclose(res.params, 1.5)


def test_lookups_past_the_end_do_as_their_mode_says():
    index = 2 * (A + B + C)
    clipped = mean_of(lambda i: jnp.take(SCORE, i, mode="clip"), index)
    assert_allclose(clipped, SCORE.take(index, mode="clip").mean())
    filled = mean_of(lambda i: jnp.take(SCORE, i, mode="fill", fill_value=9.0), index)
    assert_allclose(filled, np.r_[SCORE, 9, 9, 9][index].mean())
    with pytest.raises(mx.InputError, match="past the end"):
        mean_of(lambda i: jnp.asarray(SCORE)[i], index)


def test_a_second_sample_in_the_closure_is_refused():
    cases = NOISE[:60] + 1
    with pytest.raises(mx.InputError, match="Two samples"):
        mean_of(lambda x: jnp.mean(x < cases), NOISE[60:])
    grid = np.linspace(-2, 3, 60)
    got = mean_of(lambda x: jnp.mean(x < grid), NOISE)
    assert_allclose(got, np.mean(NOISE[:, None] < grid))
    ranked = mx.fit(lambda m, x: squared(m, jnp.searchsorted(np.sort(cases), x)), 0.0, NOISE)
    assert "Two samples" in ranked.notes[0]

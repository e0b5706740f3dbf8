"""What a transform is called, which values it can be tested for, and when it has no slope."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Y4, logit, logit_data, squared
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import mest_jax as mx
from mest_jax.engine.graphs import intervals
from mest_jax.engine.graphs.intervals import Interval

NAMES = ["c", "x", "z"]


@pytest.fixture(scope="module")
def res():
    return mx.fit(logit, np.zeros(3), logit_data(), names=NAMES)


def never_zero(b):
    risks = jax.nn.sigmoid(b[0] + jnp.array([0.0, 1.0]) * b[1])
    odds = jnp.exp(b)
    parts = jax.nn.softplus(b), norm.cdf(b), jax.nn.softmax(b), odds / (1 + odds), 1 / b, 10**b
    return odds, -odds.sum(), jnp.cumprod(1 - risks), risks[1] / risks[0], risks.mean(), *parts


def can_be_zero(b):
    risks = jax.nn.sigmoid(b[0] + jnp.array([0.0, 1.0]) * b[1])
    parts = jnp.tanh(b), b**2, b[0] / b[1], b[0] * jnp.exp(b[1]), jnp.exp(b) @ jnp.array([1, -1, 0])
    return 100 * (jnp.exp(b) - 1), risks[1] - risks[0], jnp.log(risks[1] / risks[0]), *parts


def test_no_test_of_a_value_that_cannot_be_taken(res):
    out = res.transform(never_zero)
    table = out.to_frame()
    assert table[["statistic", "pvalue"]].isna().all(axis=None)
    assert table[["se", "lower", "upper"]].notna().all(axis=None)
    assert "cannot be 0" in out.summary()
    table = res.transform(can_be_zero).to_frame()
    assert_allclose(table.pvalue, 2 * stats.norm.sf(abs(table.estimate / table.se)))


def test_wald_tests_and_bootstraps_know_the_range(res, tmp_path):
    ratios = res.transform(jnp.exp)
    want = ((ratios.estimate[1] - 1) / ratios.se[1]) ** 2
    assert_allclose(ratios.wald_test("x", 1).statistic, want)
    for run in (lambda: ratios.wald_test("x"), lambda: res.wald_test(jax.nn.sigmoid, 1)):
        with pytest.raises(mx.InputError, match="cannot hold"):
            run()
    live = res.bootstrap(99, checkpoint=tmp_path / "job", progress=False)
    for boot in (live, mx.load(tmp_path / "job")):
        assert boot.transform(jnp.exp).names == NAMES
        assert_allclose(
            boot.transform(jnp.exp).pvalues([0, 1, -1]), [np.nan, live.pvalues()[1], np.nan]
        )


def test_averages_and_bounds_have_ranges(res):
    def effects(b, row):
        risk = jax.nn.sigmoid(row[0] @ b)
        return {"risk": risk, "slope": b[1] * risk * (1 - risk)}

    assert res.average(effects).to_frame().pvalue.isna().tolist() == [True, False]
    for low, is_tested in (0, True), (1, False):
        table = mx.fit(squared, 2, Y4, bounds=(low, None)).to_frame()
        assert table.pvalue.notna().item() == is_tested


@pytest.mark.parametrize(
    ("rule", "function"),
    [
        (intervals.add, np.add),
        (intervals.multiply, np.multiply),
        (intervals.maximum, np.maximum),
        (lambda x, y: intervals.multiply(x, intervals.reciprocal(y)), np.divide),
        (lambda x, y: intervals.add(intervals.power(x, 2), y), lambda x, y: x**2 + y),
    ],
)
def test_an_interval_holds_every_value_of_its_operation(rule, function):
    rng, grid = np.random.default_rng(0), np.array([-np.inf, -2, -0.5, 0, 0.5, 2, np.inf])
    ends, flags = np.sort(rng.choice(grid, (2, 2, 20_000)), 1), rng.random((2, 3, 20_000)) < 0.4
    x, y = (Interval.of(*e, *(f[:2] | np.isinf(e)), f[2]) for e, f in zip(ends, flags, strict=True))
    a, b = rng.choice([-8, -2, -1, -0.5, -0.25, 0, 0.25, 0.5, 1, 2, 8], (2, 20_000))
    with np.errstate(all="ignore"):
        values = function(a, b)
        is_case = x.holds(a) & y.holds(b) & np.isfinite(values)
        assert is_case.sum() > 1000
        assert rule(x, y).holds(values)[is_case].all()


def test_names_follow_a_map_of_each_estimate(res):
    assert res.transform(jnp.exp).transform(lambda odds: odds[:0:-1] - 1).names == ["z", "x"]
    assert res.transform(jnp.exp).wald_test("g[1]", 1) == res.transform(jnp.exp).wald_test("x", 1)
    for g, names in (
        (lambda b: b[1] - b[2], ["g"]),
        (lambda b: jnp.maximum(b[1], b[2] - 9), ["g"]),
        (lambda b: {"g": b[1]}, ["g"]),
    ):
        assert res.transform(g).names == names
    assert res.transform(jnp.exp, names=[*"abc"]).names == [*"abc"]


def with_slope(factor):
    function = jax.custom_jvp(jnp.exp)
    function.defjvp(lambda x, dx: (jnp.exp(x[0]), factor * jnp.exp(x[0]) * dx[0]))
    return function


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (jnp.abs, "abs"),
        (lambda u: u + (u > 0) / 2, "a comparison"),
        (lambda u: u + jnp.floor(u / 10), "floor"),
        (lambda u: (u**4) ** 0.25, "a fractional power"),
    ],
)
def test_a_break_within_a_standard_error_costs_the_standard_error(res, step, name):
    contrast, gaps = np.array([0.0, 1, -1]), np.array([0, 0.5, -0.9, 2, -3])
    centre, se = contrast @ res.estimate, np.sqrt(contrast @ res.cov @ contrast)
    out = res.transform(lambda b: step((contrast @ b - centre) / se + gaps))
    assert_allclose(out.se, [np.nan, np.nan, np.nan, 1, 1])
    assert name in out.notes[0]


def test_a_wrong_derivative_costs_the_standard_error_and_a_right_one_does_not(res):
    def g(b):
        hidden = b[0] + jax.lax.stop_gradient(b[1])
        return hidden, with_slope(1.15)(b[1]), with_slope(1.0)(10 * b[1])

    out = res.transform(g)
    assert_allclose(out.se, [np.nan, np.nan, 10 * np.exp(10 * res.estimate[1]) * res.se[1]])
    assert "a custom derivative rule, stop_gradient" in out.notes[0]
    assert_array_equal(np.isnan(out.with_cov("HC1").se), [True, True, False])
    assert_array_equal(np.isnan(out.influence()[0]), [True, True, False])
    boot = out.bootstrap(99, progress=False)
    assert np.isfinite(boot.conf_int()).all()
    with pytest.raises(mx.InputError, match="need the derivative"):
        boot.conf_int(0.5, "bca")
    with pytest.raises(mx.InputError, match="does not change as its derivative says"):
        res.wald_test(g)


def test_a_prediction_beside_a_kink_has_no_standard_error():
    res = mx.fit(mx.models.mean(), data=Y4)
    floors = res.params + res.se * np.array([-3, -0.5, 0.5, 3])
    out = res.predict({"floor": floors}, lambda mean, row: jnp.maximum(mean, row["floor"]))
    assert_allclose(out.se, [res.se, np.nan, np.nan, 0])
    assert "kink or jump" in out.summary()

"""Ordinary problems that trip other solvers, from plain starts under default settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    Y4,
    assert_cov,
    assert_within_se,
    flat_se,
    gaussian,
    irls,
    least_squares,
    linear_data,
    logit,
    logit_data,
    logit_score,
    ols,
    poisson,
    squared,
)
from numpy.testing import assert_allclose

import mest_jax as mx


def test_zero_jacobian_at_the_start():
    res = mx.fit(mx.equations(lambda t, y: t**2 - 2 * t + y), 1.0, np.array([-0.1, 0.1, 0.0]))
    assert min(abs(res.params), abs(res.params - 2)) < 1e-12


def test_equation_that_is_the_same_in_every_row():
    res = mx.fit(mx.equations(lambda t, y: t**2 - 2 * t), 1.0, Y4)
    assert min(abs(res.params), abs(res.params - 2)) < 1e-12
    assert np.isnan(res.se)


@pytest.mark.parametrize("start", [0.0, -300.0, 300.0])
@pytest.mark.parametrize(
    "model",
    [lambda t, y: jnp.exp(t) - y * t, mx.equations(lambda t, y: y - jnp.exp(t))],
    ids=["loss", "equations"],
)
def test_full_newton_step_overflows(model, start):
    assert_allclose(mx.fit(model, start, [999, 1000, 1001]).params, np.log(1000), rtol=1e-14)


@pytest.mark.parametrize("factor", [1e12, 1e-12, 1e80, 1e-80])
def test_scale_of_the_objective(factor):
    scale = np.array([factor])
    res = mx.fit(lambda m, y: (scale * squared(m, y))[0], 0.0, Y4)
    assert_allclose([res.params, res.cov[0, 0]], [4, 2.375], rtol=1e-12)


def test_a_huge_constant_in_the_objective():
    X, y = logit_data()
    res = mx.fit(lambda b, row: logit(b, row) + 1e13, np.zeros(3), (X, y))
    assert_within_se(res.estimate, irls(X, y), res.se)


def test_start_on_a_maximum():
    res = mx.fit(lambda t, y: (t**2 - y) ** 2, 0.0, [1, 2, 3])
    assert_allclose(abs(res.params), np.sqrt(2), rtol=1e-12)


@pytest.mark.slow
def test_start_on_a_saddle():
    X, y = linear_data()
    x, y = X[:, 1] / 3, 2 * np.expm1(X[:, 1] / 3) + y / 20
    loss = lambda t, r: (r[1] - t[0] * jnp.expm1(t[1] * r[0])) ** 2  # noqa: E731
    assert_allclose(
        mx.fit(loss, [0, 0], (x, y)).estimate, mx.fit(loss, [2, 1], (x, y)).estimate, rtol=1e-8
    )


def test_units_never_decide_rank():
    X = np.column_stack([np.ones(5), np.arange(1, 6) * 1e8])
    res = mx.fit(least_squares, [0, 0], (X, [2, 1, 4, 3, 6]))
    assert_allclose(res.se, [0.954987, 0.282843e-8], rtol=2e-6)


def test_mean_and_variance_far_from_zero():
    moments = mx.equations(lambda t, y: (y - t[0], (y - t[0]) ** 2 - t[1]))
    res = mx.fit(moments, [0, 0], 1e8 + np.array([1.0, 2.0, 3.0]))
    assert_allclose(res.estimate, [1e8 + 2, 2 / 3], rtol=1e-12)
    assert jnp.ones(1).dtype == np.float32


@pytest.mark.parametrize("as_equations", [False, True])
@pytest.mark.parametrize(("centre", "spread"), [(5000, 30), (1.7e9, 1e3), (0, 1e-6), (3, 1e5)])
def test_gaussian_from_a_standard_start(centre, spread, as_equations):
    y = np.random.default_rng(1).normal(centre, spread, 100)
    model = mx.equations(jax.grad(gaussian)) if as_equations else mx.loglik(gaussian)
    res = mx.fit(model, {"mu": 0, "sigma": 1}, y)
    estimate = [res.params["mu"], abs(res.params["sigma"])]
    assert_within_se(estimate, np.array([y.mean(), y.std()]), flat_se(res))
    assert_allclose(res.se["mu"], y.std() / 10, rtol=1e-6)


def raw_and_standard_designs(n=400):
    """Years, dollars and timestamps with their squares, and the same columns standardised."""
    rng = np.random.default_rng(0)
    year, income = rng.integers(1990, 2021, n), rng.lognormal(10.5, 0.6, n)
    stamp = 1.7e9 + rng.uniform(0, 3e7, n)
    raw = np.column_stack([np.ones(n), year, year**2, income, income**2, stamp, stamp**2])
    standard, to_raw = np.linalg.qr(raw / np.abs(raw).max(0))
    to_raw = np.linalg.inv(to_raw) / np.abs(raw).max(0)[:, None] * np.sqrt(n)
    return rng, raw, standard * np.sqrt(n), to_raw


@pytest.mark.parametrize(
    "model",
    [
        least_squares,
        logit,
        poisson,
        mx.equations(logit_score),
        mx.equations(lambda b, r: r[0] * (r[1] - r[0] @ b)),
    ],
)
def test_raw_years_dollars_and_timestamps(model):
    rng, raw, standard, to_raw = raw_and_standard_designs()
    y = (rng.random(len(raw)) < 1 / (1 + np.exp(-standard.sum(1) / 3))).astype(float)
    got, want = (mx.fit(model, np.zeros(7), (X, y)) for X in (raw, standard))
    assert got.status == "regular"
    assert_within_se(got.estimate, to_raw @ want.estimate, got.se)
    assert_cov(got.cov, to_raw @ want.cov @ to_raw.T, 1e-6)


def test_cubic_in_raw_years():
    rng = np.random.default_rng(0)
    t, y = rng.integers(1990, 2021, 300).astype(float), rng.normal(size=300)
    res = mx.fit(least_squares, np.zeros(4), (np.vander(t, 4), y))
    beta, cov = ols(np.vander(t - 2005, 4), y)
    assert_allclose([res.estimate[0], res.se[0]], [beta[0], np.sqrt(cov[0, 0])], rtol=1e-6)


def test_stacked_aipw_in_dollars():
    rng, raw, standard, _ = raw_and_standard_designs(600)
    a = (rng.random(600) < 1 / (1 + np.exp(-standard[:, 3] / 2))).astype(float)
    y = 300 * a + 0.4 * raw[:, 3] + 8000 * rng.normal(size=600)

    @mx.equations
    def aipw(t, row):
        x, a, y = row
        pi, m1, m0 = jax.nn.sigmoid(x @ t["pi"]), x @ t["m1"], x @ t["m0"]
        effect = a * (y - m1) / pi + m1 - (1 - a) * (y - m0) / (1 - pi) - m0
        return effect - t["ate"], (a - pi) * x, a * (y - m1) * x, (1 - a) * (y - m0) * x

    init = {"ate": 0, "pi": np.zeros(7), "m1": np.zeros(7), "m0": np.zeros(7)}
    got, want = (mx.fit(aipw, init, (X, a, y)) for X in (raw, standard))
    assert_allclose([got.estimate[0], got.se["ate"]], [want.estimate[0], want.se["ate"]], 1e-6)


@pytest.mark.parametrize("unit", [1.0, 1e9, 1e-9])
def test_stack_whose_jacobian_is_singular_at_zero(unit):
    x, y = np.random.default_rng(0).gamma(3.0, size=(2, 50)) * [[1.0], [unit]]
    psi = mx.equations(lambda t, r: (t[0] * t[1] - t[2], r[0] - t[1], r[1] - t[2]))
    res = mx.fit(psi, np.zeros(3), (x, y))
    ratio = y.mean() / x.mean()
    se = np.std((y - ratio * x) / x.mean()) / np.sqrt(50)
    assert_allclose([res.estimate[0], res.se[0]], [ratio, se], rtol=1e-9)


@pytest.mark.parametrize("model", [logit, mx.equations(logit_score)])
@pytest.mark.parametrize("start", [5.0, -30.0, 1000.0])
def test_logit_from_a_saturated_start(model, start):
    X, y = logit_data()
    res = mx.fit(model, np.full(3, start), (X, y))
    assert_within_se(res.estimate, irls(X, y), res.se)


@pytest.mark.parametrize(
    "softplus",
    [
        lambda e: jnp.maximum(e, 0) + jnp.log1p(jnp.exp(-jnp.abs(e))),
        lambda e: jnp.log(1 + jnp.exp(e)),
        lambda e: -jax.nn.log_sigmoid(-e),
    ],
)
def test_spellings_of_the_logistic_loss(softplus):
    X, y = logit_data()
    X[0], y[0] = [1, 3000, 0], irls(X, y)[1] > 0
    X[1], y[1] = [1, -3000, 0], 1 - y[0]
    res = mx.fit(lambda b, r: softplus(r[0] @ b) - r[1] * (r[0] @ b), np.zeros(3), (X, y))
    want = mx.fit(logit, np.zeros(3), (X[2:], y[2:]))
    assert_within_se(res.estimate, want.estimate, want.se)
    assert_cov(res.cov, want.cov, 1e-6)


def test_where_that_hides_a_nan():
    t, y = np.array([0, 1, 2, 3, 0, 5.0]), np.array([0.1, 0, 1, 2, 0, 3])
    loss = lambda b, r: (r[1] - jnp.where(r[0] > 0, b * jnp.log(r[0]), 0)) ** 2  # noqa: E731
    res = mx.fit(loss, 0.0, (t, y))
    beta, cov = ols(np.log(np.maximum(t, 1))[:, None], y)
    assert_allclose([res.params, res.cov[0, 0]], [beta[0], cov[0, 0]], rtol=1e-12)
    assert np.isfinite(res.scores()).all()


def test_norm_at_a_start_of_zeros():
    X, y = linear_data()
    res = mx.fit(lambda b, r: least_squares(b, r) + jnp.linalg.norm(b) ** 2 / 2, [0, 0, 0], (X, y))
    assert_allclose(res.estimate, np.linalg.solve(X.T @ X + 200 * np.eye(3), X.T @ y), rtol=1e-10)


def test_peak_far_from_the_start():
    rng = np.random.default_rng(0)
    x = np.linspace(4990, 5010, 80)
    y = 1 + 3 * np.exp(-((x - 5002) ** 2) / 8) + rng.normal(size=80) / 10
    loss = lambda t, r: (r[1] - t[0] - t[1] * jnp.exp(-((r[0] - t[2]) ** 2) / 8)) ** 2  # noqa: E731
    got, want = (mx.fit(loss, start, (x, y)) for start in ([0, 1, 0], [1, 3, 5002]))
    assert_within_se(got.estimate, want.estimate, want.se)


def test_huber_from_where_it_has_no_curvature():
    X, y = linear_data()

    def huber(b, row):
        u = jnp.abs(row[1] - row[0] @ b)
        return jnp.where(u < 1, u**2 / 2, u - 0.5)

    got, want = (mx.fit(huber, np.zeros(3), (X, y + shift)) for shift in (1e5, 0))
    assert_within_se(got.estimate - [1e5, 0, 0], want.estimate, want.se)


def test_poisson_with_counts_in_the_billions():
    rng = np.random.default_rng(0)
    y = rng.poisson(2e9, 40).astype(float)
    loglik = lambda t, y: y * t - jnp.exp(t) - jax.scipy.special.gammaln(y + 1)  # noqa: E731
    res = mx.fit(mx.loglik(loglik), 0.0, y)
    assert_within_se(res.params, np.log(y.mean()), res.se)


def test_function_with_a_while_loop():
    def root(a):
        return jax.lax.while_loop(
            lambda s: s[0] < 30, lambda s: (s[0] + 1, (s[1] + a / s[1]) / 2), (0, a)
        )[1]

    res = mx.fit(lambda t, y: (y - root(t)) ** 2, 1.0, Y4)
    assert_allclose([res.params, res.se], [16, 8 * np.sqrt(2.375)], rtol=1e-7)


@pytest.mark.parametrize("model", [logit, mx.equations(logit_score)])
@pytest.mark.parametrize("order", ["random", "sorted", "rare dummy"])
def test_many_rows_agree_with_plain_newton(model, order):
    X, y = logit_data(60_000, 20)
    if order == "sorted":
        X, y = X[np.argsort(y + X[:, 1] / 10)], y[np.argsort(y + X[:, 1] / 10)]
    if order == "rare dummy":
        X[:, -1], y[:12] = np.arange(len(y)) < 12, np.arange(12) % 3 == 0
    res, beta = mx.fit(model, np.zeros(20), (X, y)), irls(X, y)
    mu = 1 / (1 + np.exp(-X @ beta))
    influence = np.linalg.solve((X.T * mu * (1 - mu)) @ X, X.T * (y - mu))
    assert_within_se(res.estimate, beta, res.se, 1e-8)
    assert_cov(res.cov, influence @ influence.T, 1e-6)
    assert not res.trace.estimates[0].any()
    assert_allclose(res.trace.estimates[-1], res.estimate)


@pytest.mark.slow
@pytest.mark.parametrize(
    "power", [lambda d, c, h: (d / c) ** h, lambda d, c, h: jnp.exp(h * (jnp.log(d) - jnp.log(c)))]
)
def test_dose_response_curve_with_a_control(power):
    from scipy.optimize import curve_fit

    dose = np.repeat([0, 0.1, 0.3, 1, 3, 10, 30], 4)
    y = 1 + 9 / (1 + (dose / 2) ** 0.8) + np.random.default_rng(0).normal(size=28) / 5
    loss = lambda t, r: (r[1] - t[0] - t[1] / (1 + power(r[0], t[2], t[3]))) ** 2  # noqa: E731
    res = mx.fit(loss, [0, 10, 1, 1], (dose, y))
    curve = lambda d, a, b, c, h: a + b / (1 + (d / c) ** h)  # noqa: E731
    want = curve_fit(curve, dose, y, [0, 10, 1, 1], xtol=1e-14, ftol=1e-14)[0]
    assert_allclose(res.estimate, want, rtol=1e-6)
    assert res.bootstrap(20).ok.all()

"""Problems without a regular solution are named, never passed off as regular."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    Y4,
    assert_cov,
    coin,
    flat_se,
    gaussian,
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

LOGITS = [
    logit,
    lambda b, r: jax.nn.softplus((1 - 2 * r[1]) * (r[0] @ b)),
    mx.loglik(lambda b, r: jax.scipy.special.log_ndtr((2 * r[1] - 1) * (r[0] @ b))),
    mx.equations(logit_score),
    mx.equations(lambda b, r: (r[1] - jax.nn.sigmoid(r[0] @ b)) * r[0]),
]


def test_equation_without_a_root():
    with pytest.raises(mx.EstimationError, match="No root") as raised:
        mx.fit(mx.equations(lambda t, y: t**2 + 1), 0.5, Y4)
    assert raised.value.estimate.shape == (1,)
    assert len(raised.value.trace.estimates)


@pytest.mark.parametrize("model", LOGITS)
@pytest.mark.parametrize("x", [[-1, 0, 0, 1], [-2, -1, 1, 2]], ids=["quasi", "complete"])
def test_separation(model, x):
    X = np.column_stack([np.ones(4), x])
    with pytest.raises(mx.EstimationError, match=r"sends slope to \+inf\."):
        mx.fit(model, [0, 0], (X, [0, 0, 1, 1]), names=["intercept", "slope"])


@pytest.mark.parametrize("model", LOGITS)
@pytest.mark.parametrize(("outcome", "start"), [(0, 0.0), (1, 0.0), (1, 60.0), (0, -900.0)])
def test_one_separated_category(model, outcome, start):
    X, y = logit_data()
    X[:, 2], y[:5] = np.arange(200) < 5, outcome
    sign = r"\+" if outcome else "-"
    with pytest.raises(mx.EstimationError, match=rf"sends theta\[2\] to {sign}inf\."):
        mx.fit(model, [0, 0, start], (X, y))


@pytest.mark.parametrize("model", [*LOGITS, poisson])
def test_separated_baseline_category(model):
    X, y = logit_data()
    X[:, 2], y[:5] = np.arange(200) >= 5, 0
    with pytest.raises(mx.EstimationError, match=r"sends theta\[0\] to -inf, theta\[2\] to \+inf"):
        mx.fit(model, np.zeros(3), (X, y))


def test_separation_is_not_hidden_by_collinearity():
    X, y = logit_data()
    X[:, 2], y[:5] = np.arange(200) < 5, 1
    with pytest.raises(mx.EstimationError, match=r"sends theta\[2\] to \+inf\."):
        mx.fit(logit, np.zeros(4), (X[:, [0, 1, 2, 1]], y))


@pytest.mark.parametrize(
    "model",
    [
        mx.equations(lambda t, y: y * jnp.exp(-t)),
        mx.equations(lambda t, y: y / (1 + t)),
        lambda t, y: -t * y,
        lambda t, y: y - jnp.log(1 + t),
        lambda t, y: y / (1 + t) ** 2,
        lambda t, y: -((t + y) ** 2),
    ],
)
def test_solution_at_infinity(model):
    with pytest.raises(mx.EstimationError, match=r"theta to \+inf"):
        mx.fit(model, 0.0, Y4)


@pytest.mark.parametrize("bounds", [None, {"sigma": (0, None)}])
def test_unbounded_likelihood(bounds):
    with pytest.raises(mx.EstimationError, match=r"unbounded as sigma approaches 0"):
        mx.fit(mx.loglik(gaussian), {"mu": 0, "sigma": 1}, np.full(5, 3.0), bounds=bounds)


def test_optimum_on_the_edge_of_the_domain_needs_bounds():
    with pytest.raises(mx.EstimationError, match="bounds"):
        mx.fit(mx.loglik(coin), 0.5, np.ones(10))


@pytest.mark.parametrize("model", [least_squares, logit, mx.equations(logit_score)])
@pytest.mark.parametrize("factor", [1.0, 1e7])
def test_duplicated_column(model, factor):
    X, y = logit_data()
    res = mx.fit(model, np.zeros(4), (np.column_stack([X, factor * X[:, 2]]), y))
    want = mx.fit(model, np.zeros(3), (X, y))
    assert res.status == "singular"
    assert np.isnan(res.se).tolist() == [False, False, True, True]
    assert_allclose(res.estimate[:2], want.estimate[:2], rtol=1e-8)
    assert_cov(res.cov[:2, :2], want.cov[:2, :2], 1e-7)
    assert res.flat_directions == [pytest.approx({"theta[2]": 1, "theta[3]": -1 / factor})]
    assert "Flat directions: (theta[2] +1, theta[3] -1" in res.summary()
    total = res.transform(lambda b: b[2] + factor * b[3])
    assert total.status == "regular"
    assert_allclose([total.params, total.se], [want.estimate[2], want.se[2]], rtol=1e-7)
    assert np.isnan(res.transform(lambda b: b[2] - b[3]).se)


def test_dummy_trap():
    X, y = linear_data()
    dummies = np.eye(3)[np.arange(200) % 3]
    res = mx.fit(least_squares, np.zeros(6), (np.column_stack([X, dummies]), y))
    beta, cov = ols(np.column_stack([X[:, 1:], dummies]), y)
    assert np.isnan(res.se).tolist() == [True, False, False, True, True, True]
    contrast = res.transform(lambda b: b[3] - b[4])
    se = np.sqrt(cov[2, 2] + cov[3, 3] - 2 * cov[2, 3])
    assert_allclose([contrast.params, contrast.se], [beta[2] - beta[3], se], rtol=1e-8)


@pytest.mark.parametrize(
    "model",
    [lambda p, y: squared(p["mean"], y), mx.equations(lambda p, y: (y - p["mean"], 0.0))],
)
def test_parameter_that_is_never_read(model):
    res = mx.fit(model, {"mean": 0, "unused": 7}, Y4)
    assert res.status == "singular"
    assert_allclose(res.estimate, [4, 7])
    assert_allclose(flat_se(res), [np.sqrt(2.375), np.nan])
    assert "Flat directions: unused" in res.summary()


def test_more_parameters_than_rows():
    res = mx.fit(least_squares, np.zeros(4), linear_data(3, 4))
    assert res.status == "singular"
    assert np.isnan(res.se).all()


@pytest.mark.parametrize("bounds", [None, (0, 1)])
@pytest.mark.parametrize("start", [(0.5, 0.5), (0.3, 0.6), (0.1, 0.9), (0.9, 0.1)])
@pytest.mark.parametrize(("n", "share"), [(100, 0.62), (400, 0.7)])
def test_two_coins(start, bounds, n, share):
    def heads(p):
        return p["s"] / 2 + p["w"] * (1 - p["s"])

    x = np.arange(n) < round(share * n)
    init = dict(zip("sw", start, strict=True))
    res = mx.fit(mx.loglik(lambda p, x: coin(heads(p), x)), init, x, bounds=bounds)
    assert res.status == "singular"
    assert np.isnan(flat_se(res)).all()
    out = res.transform(heads)
    assert_allclose([out.params, out.se], [share, np.sqrt(share * (1 - share) / n)], rtol=1e-7)


@pytest.mark.parametrize("as_equations", [False, True])
@pytest.mark.parametrize(
    ("ridge", "start"),
    [
        (lambda t: t[0] * t[1], [1, 1, 0]),
        (lambda t: t[0] * t[1], [0, 0, 0]),
        (lambda t: t[0] ** 2 + t[1] ** 2, [3, 3, 0]),
        (lambda t: t[0] ** 2 + t[1] ** 2, [0, 1, 0]),
        (lambda t: jnp.exp(t[0]) + t[1] ** 3, [1, 1, 0]),
    ],
)
def test_curved_ridge(ridge, start, as_equations):
    X, y = linear_data(p=2)
    y += 4

    def loss(t, row):
        return (row[1] - ridge(t) - t[2] * row[0][1]) ** 2

    res = mx.fit(mx.equations(jax.grad(loss)) if as_equations else loss, start, (X, y))
    if as_equations and np.abs(res.estimate[:2]).max() < 1e-12:
        # The origin is a root too, at which every row's equations for the ridge vanish.
        assert np.isnan(res.se[:2]).all()
        return
    beta, cov = ols(X, y)
    assert res.status == "singular"
    assert_allclose(res.se, [np.nan, np.nan, np.sqrt(cov[1, 1])], rtol=1e-6)
    out = res.transform(ridge)
    assert_allclose([out.params, out.se], [beta[0], np.sqrt(cov[0, 0])], rtol=1e-6)


def test_minimum_without_curvature():
    x, y = linear_data()[0][:, 1], np.tile([-1.0, 1.0], 100)
    res = mx.fit(lambda t, r: (r[0] - t[0]) ** 2 + (r[1] - t[1] ** 2) ** 2, [0, 1], (x, y))
    assert res.status == "singular"
    assert_allclose(res.se, [x.std() / np.sqrt(200), np.nan])


@pytest.mark.parametrize("binary", [False, True])
def test_many_cells_with_missing_outcomes(binary):
    rng = np.random.default_rng(0)
    cell, seen = rng.integers(0, 2000, 400), rng.random(400) < 0.5
    data = {"cell": cell, "seen": seen, "y": rng.random(400) < 0.4}
    each = coin if binary else lambda mean, y: -squared(mean, y)
    model = mx.loglik(lambda t, r: r["seen"] * each(t[r["cell"]], r["y"]))
    res = mx.fit(model, np.full(2000, 0.5), data, bounds=(0, 1) if binary else None)
    assert res.status == "singular"
    assert len(res.flat_directions) == 2000 - len(set(cell[seen]))
    assert np.isnan(res.transform(jnp.mean).se)


@pytest.mark.parametrize("n", [1, 25, 10_000])
def test_coin_with_only_heads_or_tails(n):
    heads, tails = (mx.fit(mx.loglik(coin), 0.5, np.full(n, x), bounds=(0, 1)) for x in (1, 0))
    assert heads.status == tails.status == "boundary"
    assert (heads.params, tails.params) == (1, 0)
    assert np.isnan(heads.se)
    end = np.exp(-3.841458820694124 / 2 / n)
    assert_allclose(heads.conf_int(), [[end, 1]], rtol=1e-8)
    assert_allclose(tails.conf_int(), [[0, 1 - end]], rtol=1e-7)
    assert "profile" in heads.summary()


@pytest.mark.parametrize("scale", [1.0, 1e6])
def test_loss_on_a_bound_gets_an_interval_calibrated_by_the_sandwich(scale):
    y = np.random.default_rng(0).normal(-0.1, 2, 400)
    res = mx.fit(lambda m, y: scale * squared(m, y), 1.0, y, bounds=(0, None))
    end = y.mean() + np.sqrt(y.mean() ** 2 + 3.841458820694124 * y.var() / 400)
    assert_allclose(res.conf_int(), [[0, end]], rtol=1e-8)


@pytest.mark.parametrize("seed", range(8))
def test_bounds_agree_with_bounded_least_squares(seed):
    from scipy.optimize import lsq_linear

    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60, 8)) @ (np.eye(8) + rng.normal(size=(8, 8)))
    y = X @ rng.normal(size=8) + rng.normal(size=60)
    res = mx.fit(least_squares, np.zeros(8), (X, y), bounds=(0, 0.7))
    want = lsq_linear(X, y, bounds=(0, 0.7), method="bvls", tol=1e-14).x
    assert_allclose(res.estimate, want, atol=1e-9)
    assert (np.isnan(res.se) == np.isin(res.estimate, [0, 0.7])).all()
    lower, upper = res.conf_int().T
    assert ((lower >= 0) & (lower <= res.estimate) & (res.estimate <= upper) & (upper <= 0.7)).all()


def test_bounds_that_do_not_bind_change_nothing():
    data = logit_data()
    got, want = (mx.fit(logit, np.zeros(3), data, bounds=b) for b in ((-5, 5), None))
    assert got.status == "regular"
    assert_allclose(got.conf_int(), want.conf_int(), rtol=1e-8)


def test_bounds_choose_among_roots():
    psi = mx.equations(lambda t, y: t**2 - y)
    assert_allclose(mx.fit(psi, 0.0, Y4, bounds=(None, 0)).params, -2)
    with pytest.raises(mx.EstimationError, match="theta ended on a bound"):
        mx.fit(psi, 0.5, Y4, bounds=(0, 1))


@pytest.mark.parametrize("model", [least_squares, mx.equations(jax.grad(least_squares))])
def test_fixed_parameter(model):
    X, y = linear_data()
    res = mx.fit(model, np.zeros(3), (X, y), fixed={"theta[1]": 0.5})
    beta, cov = ols(X[:, [0, 2]], y - 0.5 * X[:, 1])
    assert_allclose(res.estimate, [beta[0], 0.5, beta[1]])
    assert_allclose(res.se, np.sqrt([cov[0, 0], 0, cov[1, 1]]))
    assert res.status == "regular"
    assert "fixed" in res.summary()
    assert (res.bootstrap(20).replicates[:, 1] == 0.5).all()


def test_too_few_rows_or_clusters_give_no_standard_error():
    res = mx.fit(least_squares, [0, 0], linear_data(2, 2))
    assert np.isnan(res.se).all()
    assert "2 observations cannot show the sampling variation of 2 parameters" in res.notes[0]
    res = mx.fit(squared, 0.0, Y4, cluster=["a"] * 4)
    assert np.isnan(res.se)
    assert "1 cluster" in res.notes[0]


@pytest.mark.parametrize("model", [least_squares, mx.equations(jax.grad(least_squares))])
def test_a_standard_error_of_zero_is_never_reported(model):
    X, y = linear_data()
    assert np.isnan(mx.fit(model, np.zeros(3), (X, X @ [0.1, 2, 3])).se).all()
    cells = np.eye(3)[np.minimum(np.arange(200), 2)]
    assert np.isnan(mx.fit(model, np.zeros(3), (cells, y)).se).tolist() == [True, True, False]
    groups = np.arange(200) % 3
    res = mx.fit(model, np.zeros(3), (np.eye(3)[groups], y), cluster=groups)
    assert np.isnan(res.se).all()


def double_well(t, y):
    return (t**2 - 4) ** 2 + t * y / 4


def test_starts_find_and_report_distinct_optima():
    assert mx.fit(double_well, 1.0, Y4).params > 0
    for starts in (12, [[-1.0], [3.0]]):
        res = mx.fit(double_well, 1.0, Y4, starts=starts)
        roots = np.sort(np.roots([4, 0, -16, 1]))
        assert_allclose([optimum.estimate[0] for optimum in res.optima], roots[[0, 2]])
        assert_allclose(res.params, roots[0])
        assert "2 distinct solutions" in res.summary()
        assert not res.diagnose().conditions["M2"]


def test_starts_report_every_root():
    res = mx.fit(mx.equations(lambda t, y: t**2 - y), 1.0, Y4, starts=10)
    assert_allclose([optimum.estimate[0] for optimum in res.optima], [2, -2])


def test_starts_find_the_highest_mode():
    y = np.r_[np.random.default_rng(0).normal(size=50), 400 + np.linspace(-1, 1, 150)]
    res = mx.fit(lambda m, y: -jnp.exp(-((y - m) ** 2) / 2), 0.0, y, starts=20)
    assert_allclose(res.params, 400)


def negative_binomial(mean, size, y):
    constant = jax.scipy.special.gammaln(y + size) - jax.scipy.special.gammaln(size)
    return constant - size * jnp.log1p(mean / size) + y * jnp.log(mean / (size + mean))


def test_dispersion_whose_formula_loses_its_digits_near_the_limit():
    y = np.random.default_rng(0).binomial(8, 0.5, 300)
    model = mx.loglik(lambda t, y: negative_binomial(t[0], 1 / t[1], y))
    res = mx.fit(model, [1, 1], y, bounds=(0, None))
    assert res.status == "boundary"
    assert_allclose(res.estimate, [y.mean(), 0])
    assert_allclose(res.objective, y.mean() * (np.log(y.mean()) - 1), rtol=1e-4)
    with pytest.raises(mx.EstimationError, match=r"sends theta\[1\] to \+inf\."):
        mx.fit(mx.loglik(lambda t, y: negative_binomial(t[0], jnp.exp(t[1]), y)), [1, 0], y)


def test_divergence_is_named_after_a_leap_into_rounding_error():
    model = mx.loglik(lambda t, y: negative_binomial(t[0], jnp.exp(t[1]), y))
    with pytest.raises(mx.EstimationError, match=r"No finite solution.*theta\[1\] to \+inf"):
        mx.fit(model, [1, 0], np.random.default_rng(3).binomial(8, 0.5, 300))


def test_rounding_error_is_not_taken_for_an_optimum():
    def plain(t, y):
        mean, size, gammaln = jnp.exp(t[0]), jnp.exp(t[1]), jax.scipy.special.gammaln
        ways = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
        return ways + size * jnp.log(size / (size + mean)) + y * jnp.log(mean / (size + mean))

    # The variance is half the mean, so the likelihood rises all the way to the Poisson's.
    for seed in range(8):
        with pytest.raises(mx.EstimationError, match=r"sends theta\[1\] to \+inf\."):
            mx.fit(mx.loglik(plain), [0, 0], np.random.default_rng(seed).binomial(8, 0.5, 100))


def test_the_edge_of_the_domain_is_not_taken_for_infinity():
    data = np.arange(1.0, 11), np.array([0, 0, 1, 0, 0, 1, 0, 1, 1, 1])
    model = mx.loglik(lambda t, row: coin(jnp.exp(t[0] + t[1] * row[0]), row[1]))
    with pytest.raises(mx.EstimationError, match=r"edge of the function's domain.* row 9"):
        mx.fit(model, [-1.0, 0.0], data)


@pytest.mark.parametrize(("power", "y", "start"), [(4, 0.0, 1.0), (4, 3.0, 3.0), (6, -2.0, 0.0)])
def test_an_exact_fit_without_curvature(power, y, start):
    res = mx.fit(lambda b, y: (b - y) ** power, start, np.full(5, y))
    assert res.status == "singular"
    assert_allclose([res.params, res.se], [y, np.nan], atol=1e-9)
    assert "curvature" in " ".join(res.notes)


def test_an_entry_that_is_never_read_stays_at_its_start():
    def loglik(L, y):
        z = jax.scipy.linalg.solve_triangular(L, y, lower=True)
        return -z @ z / 2 - jnp.log(jnp.diag(L)).sum()

    y = np.random.default_rng(0).normal(size=(200, 2)) @ [[1, 0.5], [0, 2]]
    res = mx.fit(mx.loglik(loglik), np.array([[1, 0.25], [0, 1]]), y)
    assert_allclose(res.params, np.linalg.cholesky(y.T @ y / 200) + np.array([[0, 0.25], [0, 0]]))


def test_interval_on_a_bound_where_the_score_vanishes():
    y = 0.9 * np.random.default_rng(0).normal(size=200)

    def fit(variance):
        model = mx.loglik(lambda t, y: gaussian({"mu": 0, "sigma": jnp.sqrt(1 + variance(t))}, y))
        return mx.fit(model, 1, y, bounds=(0, None))

    assert_allclose(fit(jnp.square).conf_int() ** 2, fit(lambda t: t).conf_int(), rtol=1e-5)


@pytest.mark.parametrize("baseline", [False, True])
def test_cluster_effects_have_no_clustered_standard_error(baseline):
    (X, y), groups = linear_data(), np.arange(200) % 10
    dummies = np.eye(10)[groups]
    dummies[:, 0] += baseline * (groups > 0)
    res = mx.fit(
        least_squares, np.zeros(11), (np.column_stack([X[:, 1], dummies]), y), cluster=groups
    )
    assert np.isnan(res.se).tolist() == [False] + [True] * 10


def test_a_coefficient_that_one_row_determines_has_no_standard_error():
    X, y = linear_data()
    X[:, 2] = np.arange(200) == 7
    for loss in (least_squares, lambda b, r: jnp.abs(r[1] - r[0] @ b)):
        assert np.isnan(mx.fit(loss, np.zeros(3), (X, y)).se).tolist() == [False, False, True]
    ridge = mx.fit(lambda b, r: least_squares(b, r) + b @ b, np.zeros(3), (X[:, [0, 1, 1]], y))
    assert np.isfinite(ridge.se).all()


@pytest.mark.parametrize(
    "model",
    [lambda b, r: (r[1] - r[0] @ b) ** 2, mx.equations(lambda b, r: r[0] * (r[1] - r[0] @ b))],
)
def test_an_exact_fit_at_zero(model):
    res = mx.fit(model, [1, 2, 3], (np.random.default_rng(0).normal(size=(50, 3)), np.zeros(50)))
    assert not res.estimate.any()
    assert np.isnan(res.se).all()


@pytest.mark.parametrize("unit", [1e-9, 1e-5, 1e7])
def test_a_start_on_another_scale_costs_no_standard_error(unit):
    y = np.random.default_rng(0).normal(size=50) * unit
    res = mx.fit(mx.equations(lambda t, y: (y - t[0], (y - t[0]) ** 2 - t[1])), [1, 1], y)
    assert_allclose(res.se, np.std([y, (y - y.mean()) ** 2], axis=1) / 50**0.5, rtol=1e-7)

"""Kinks, steps, jumps and walls, through the same `fit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_cov,
    assert_within_se,
    flat_se,
    irls,
    least_squares,
    linear_data,
    logit,
    logit_data,
    reference_case,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import mest_jax as mx

NORMAL = np.random.default_rng(0).normal(size=2001)


def absolute(m, y):
    return jnp.abs(y - m)


def check(tau):
    def loss(b, row):
        r = row[1] - row[0] @ b
        return r * (tau - (r < 0))

    return loss


def lowest_check_loss(X, y, tau, weights=1.0):
    """The mean check loss at the optimum, from the dual linear program."""
    weights = weights * np.ones(len(y))
    bounds = np.column_stack([(tau - 1) * weights, tau * weights])
    solved = optimize.linprog(-y, A_eq=X.T, b_eq=np.zeros(X.shape[1]), bounds=bounds)
    return -solved.fun / weights.sum()


def check_loss_at(beta, X, y, tau, weights=None):
    r = y - X @ beta
    return np.average(r * (tau - (r < 0)), weights=weights)


@pytest.mark.parametrize("n", [2, 3, 4, 5, 100, 2001])
@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (1.7e9, 1e3), (0, 1e-9)])
def test_median(n, shift, scale):
    y = shift + scale * NORMAL[:n]
    res = mx.fit(absolute, 0.0, y)
    assert res.status == "nonsmooth"
    assert_allclose(res.params, np.median(y), rtol=1e-15, atol=1e-13 * scale)
    assert res.se > 0
    assert ("not unique" in res.summary()) == (n % 2 == 0)
    if n > 1000:
        assert_allclose(res.se, scale * np.sqrt(np.pi / 2 / n), rtol=0.12)
        assert "normal kernel of bandwidth" in " ".join(res.notes)


SPELLINGS = {
    "maximum": lambda r: jnp.maximum(0.3 * r, -0.7 * r),
    "minimum": lambda r: 0.3 * r - jnp.minimum(r, 0),
    "abs": lambda r: jnp.abs(r) / 2 - 0.2 * r,
    "where": lambda r: jnp.where(r >= 0, 0.3 * r, -0.7 * r),
    "abs and where": lambda r: jnp.abs(r) * jnp.where(r < 0, 0.7, 0.3),
    "two comparisons": lambda r: 0.3 * r * (r > 0) - 0.7 * r * (r < 0),
    "sign": lambda r: r * (jnp.sign(r) / 2 - 0.2),
    "clip": lambda r: jnp.clip(r, 0, jnp.inf) - 0.7 * r,
    "relu": lambda r: 0.3 * jax.nn.relu(r) + 0.7 * jax.nn.relu(-r),
    "max of an array": lambda r: jnp.max(jnp.array([0.3, -0.7]) * r),
    "root of a square": lambda r: jnp.sqrt(r**2) / 2 - 0.2 * r,
    "heaviside": lambda r: r * (jnp.heaviside(r, 0.5) - 0.7),
    "cond": lambda r: jax.lax.cond(r > 0, lambda: 0.3 * r, lambda: -0.7 * r),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling_changes_nothing(name):
    data = linear_data()
    got = mx.fit(lambda b, row: SPELLINGS[name](row[1] - row[0] @ b), np.zeros(3), data)
    want = mx.fit(check(0.3), np.zeros(3), data)
    assert got.status == "nonsmooth"
    assert_allclose(got.objective, lowest_check_loss(*data, 0.3), rtol=1e-12)
    assert_allclose(got.estimate, want.estimate, rtol=1e-10)
    assert_cov(got.cov, want.cov, 1e-4)


def huber_by_clipping(r):
    inner = jnp.minimum(jnp.abs(r), 1.0)
    return inner**2 / 2 + jnp.abs(r) - inner


@pytest.mark.parametrize(
    "loss",
    [
        huber_by_clipping,
        lambda r: jnp.where(jnp.abs(r) < 4.7, 1 - (1 - (r / 4.7) ** 2) ** 3, 1.0),
        lambda r: jnp.abs(0.3 - (r < 0)) * r**2,
        lambda r: jnp.maximum(r, 0) ** 2 + jnp.maximum(-r - 1, 0) ** 2,
        lambda r: jnp.abs(r) ** 1.5,
        lambda r: jax.nn.logsumexp(jnp.array([r, -r])),
        lambda r: -jnp.log(jnp.clip(jax.scipy.special.ndtr(r / 3), 1e-12, None)) + r**2,
    ],
    ids=["huber", "tukey", "expectile", "squared hinge", "power", "logsumexp", "guard"],
)
def test_smooth_functions_built_from_kinks_stay_regular(loss):
    res = mx.fit(lambda b, row: loss(row[1] - row[0] @ b), np.zeros(3), linear_data())
    assert res.status == "regular"
    assert np.abs(res.scores().mean(0)).max() < 1e-8


def test_a_kink_in_the_equations_is_no_jump():
    data = linear_data()
    got = mx.fit(
        mx.equations(lambda b, r: r[0] * jnp.clip(r[1] - r[0] @ b, -1, 1)), [0, 0, 0], data
    )
    want = mx.fit(lambda b, r: huber_by_clipping(r[1] - r[0] @ b), [0, 0, 0], data)
    assert got.status == "regular"
    assert_cov(got.cov, want.cov, 1e-7)


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_linear_programs_with_ties_and_flat_optima(seed, fast_path, limit):
    limit(disabled=set() if fast_path else {"interior-point"})
    rng = np.random.default_rng(seed)
    X, y = linear_data(120, 4, seed)
    X, y = (np.rint(X) if seed % 2 else X * [1, 1e6, 1, 1e-4]), (np.rint(y) if seed % 4 > 1 else y)
    tau, weights = (0.5 if seed < 6 else 0.9), rng.integers(1, 2 + seed % 3, 120)
    res = mx.fit(check(tau), np.zeros(4), (X, y), weights=weights)
    assert_allclose(res.objective, lowest_check_loss(X, y, tau, weights), rtol=1e-10)
    assert_allclose(res.objective, check_loss_at(res.estimate, X, y, tau, weights), rtol=1e-12)
    boot = res.bootstrap(16)
    for b, replicate in enumerate(boot.replicates):
        lowest = lowest_check_loss(X, y, tau, boot.weights(b))
        assert_allclose(check_loss_at(replicate, X, y, tau, boot.weights(b)), lowest, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["engel_tau25", "engel_tau50", "engel_tau90", "nonunique_quine"])
def test_quantile_regression_against_r(name):
    case, _, X, y = reference_case(f"quantile_{name}")
    expected = case["expected"]
    res = mx.fit(check(case["settings"]["tau"]), np.zeros(X.shape[1]), (X, y))
    assert_allclose(res.objective * len(y), expected["objective"], rtol=1e-12)
    if "estimate" in expected:
        assert_allclose(res.estimate, expected["estimate"], rtol=1e-10)
        # R's two estimators of the density differ from each other by up to half.
        theirs = np.sqrt([np.diag(cov) for cov in expected["cov"].values()])
        assert ((res.se > 0.7 * theirs.min(0)) & (res.se < 1.3 * theirs.max(0))).all()


@pytest.mark.slow
def test_hinge_loss_against_a_linear_program():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(300), rng.normal(size=(300, 2))])
    signed = X * np.sign(X @ [0.3, 2, -1] + rng.logistic(size=300))[:, None]
    res = mx.fit(lambda b, x: jnp.maximum(0, 1 - x @ b), np.zeros(3), signed)
    dual = optimize.linprog(-np.ones(300), A_eq=signed.T, b_eq=np.zeros(3), bounds=(0, 1))
    assert_allclose(res.objective, -dual.fun / 300, rtol=1e-11)
    assert_allclose(res.se, res.bootstrap(400).se, rtol=0.3)


@pytest.mark.slow
def test_partly_kinked_loss_gets_the_kinks_share_of_the_bread():
    res = mx.fit(lambda m, y: (y - m) ** 2 / 10 + jnp.abs(y - m), 0.0, NORMAL)
    bread, meat = 0.2 + 2 * stats.norm.pdf(0), 0.04 + 0.4 * np.sqrt(2 / np.pi) + 1
    assert_allclose(res.hessian(), bread, rtol=0.08)
    assert_allclose(res.se, np.sqrt(meat / 2001) / bread, rtol=0.08)
    boot = res.bootstrap(16)
    for b, (m,) in enumerate(boot.replicates):
        slope = lambda m, b=b: boot.weights(b) @ ((m - NORMAL) / 5 + np.sign(m - NORMAL))  # noqa: E731
        assert slope(m - 1e-7) < 0 < slope(m + 1e-7)


@pytest.mark.slow
def test_laplace_likelihood_and_a_curved_median():
    X, y = linear_data(300, 2)
    laplace = mx.loglik(lambda p, r: -jnp.abs(r[1] - r[0] @ p["b"]) / p["s"] - jnp.log(p["s"]))
    res = mx.fit(laplace, {"b": [0, 0], "s": 1}, (X, y))
    assert_allclose(res.params["s"], 2 * lowest_check_loss(X, y, 0.5), rtol=1e-8)
    boot = res.bootstrap(16)
    wanted = [2 * lowest_check_loss(X, y, 0.5, boot.weights(b)) for b in range(16)]
    assert_allclose(boot.replicates[:, 2], wanted, rtol=1e-7)
    y = np.exp(NORMAL[:101]) * 50
    assert_allclose(
        mx.fit(lambda t, y: jnp.abs(y - jnp.exp(t)), 0.0, y).params, np.log(np.median(y))
    )


@pytest.mark.slow
def test_step_equations():
    res = mx.fit(mx.equations(lambda t, y: 0.5 - (y <= t)), 0.0, [1, 2, 3, 4, 5])
    assert (res.params, res.status) == (3, "nonsmooth")
    assert res.se > 0

    @mx.equations
    def quartiles(t, y):
        low, high, spread, mean = t
        return 0.25 - (y <= low), 0.75 - (y <= high), high - low - spread, y * y - mean * y * y - 1

    y = 100 + 20 * NORMAL
    res = mx.fit(quartiles, np.zeros(4), y)
    low, high = np.quantile(y, [0.25, 0.75], method="inverted_cdf")
    assert_allclose(res.estimate, [low, high, high - low, 1 - 1 / np.mean(y * y)], rtol=1e-10)
    assert_allclose(res.se[2], 20 * 0.5 / stats.norm.pdf(0.6745) / np.sqrt(2001), rtol=0.15)
    boot = res.bootstrap(32)
    for b, replicate in enumerate(boot.replicates):
        want = np.quantile(y, [0.25, 0.75], weights=boot.weights(b), method="inverted_cdf")
        assert_within_se(replicate[:2], want, res.se[:2], 1e-5)


@pytest.mark.slow
def test_quantile_of_an_estimated_quantity():
    @mx.equations
    def psi(t, y):
        return y - t[0], 0.5 - (jnp.abs(y - t[0]) <= t[1])

    y = np.exp(NORMAL)
    res = mx.fit(psi, [0, 0], y)
    assert_allclose(res.estimate, [y.mean(), np.median(np.abs(y - y.mean()))], rtol=1e-9)
    assert_allclose(res.se, res.bootstrap(300).se, rtol=0.25)


def test_quantile_regression_as_equations():
    data = linear_data()
    got = mx.fit(mx.equations(lambda b, r: r[0] * (0.3 - (r[1] < r[0] @ b))), np.zeros(3), data)
    want = mx.fit(check(0.3), np.zeros(3), data)
    assert_allclose(got.estimate, want.estimate, rtol=1e-9)
    assert_cov(got.cov, want.cov, 1e-4)


@pytest.mark.slow
def test_kinks_with_clusters_counts_bounds_and_collinearity():
    X, y = linear_data(101)
    plain = mx.fit(check(0.5), np.zeros(3), (X, y))
    twice = mx.fit(check(0.5), np.zeros(3), (X, y), freq_weights=[2] * 101, cluster=np.arange(101))
    assert_allclose(twice.estimate, plain.estimate)
    assert_allclose(twice.se, plain.se, rtol=0.2)
    res = mx.fit(check(0.5), np.zeros(4), (X[:, [0, 1, 2, 2]], y))
    assert res.status == "singular"
    assert_allclose(res.se, [*plain.se[:2], np.nan, np.nan], rtol=1e-3)
    assert_allclose(res.transform(lambda b: b[2] + b[3]).params, plain.estimate[2])
    res = mx.fit(check(0.5), np.zeros(3), (X, y), bounds={"theta[1]": (2, None)})
    assert (res.status, res.estimate[1]) == ("boundary", 2)
    assert_allclose(res.objective, lowest_check_loss(X[:, [0, 2]], y - 2 * X[:, 1], 0.5), 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("p", [4, 20])
def test_lasso(p):
    from sklearn.linear_model import Lasso

    X, y = linear_data(500, p)
    res = mx.fit(lambda b, r: least_squares(b, r) + 0.3 * jnp.abs(b).sum(), np.zeros(p), (X, y))
    want = Lasso(0.3, fit_intercept=False, tol=1e-14).fit(X, y).coef_
    assert 0 < (want == 0).sum() < p
    assert_allclose(res.estimate, want, rtol=1e-7)
    assert_array_equal(np.isnan(res.se), want == 0)
    assert "a kink that the data do not smooth out" in " ".join(res.notes)
    boot = res.bootstrap(48)
    refit = Lasso(0.3, fit_intercept=False, tol=1e-14).fit(X, y, sample_weight=boot.weights(5))
    assert_allclose(boot.replicates[5], refit.coef_, atol=1e-6)
    assert_array_equal(np.isnan(boot.conf_int()).all(1), want == 0)


@pytest.mark.slow
def test_lasso_without_zeros_is_regular():
    res = mx.fit(lambda b, r: logit(b, r) + 1e-4 * jnp.abs(b).sum(), np.zeros(3), logit_data())
    assert res.status == "regular"


@mx.loglik
def uniform(top, x):
    return jnp.where(x <= top, -jnp.log(top), -jnp.inf)


@pytest.mark.parametrize("start", [0.5, 10.0, 1e6])
@pytest.mark.parametrize(
    "model", [uniform, mx.loglik(lambda top, x: jax.scipy.stats.uniform.logpdf(x, 0, top))]
)
def test_uniform_endpoint(model, start):
    x = np.random.default_rng(0).uniform(0, 3, 500)
    res = mx.fit(model, start, x)
    assert res.params == x.max()
    assert_allclose(res.loglik, -500 * np.log(x.max()))
    assert np.isnan(res.se)
    assert "not asymptotically normal" in " ".join(res.notes)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [None, "subsampling"])
def test_smaller_resamples_for_the_uniform_endpoint(scheme):
    x = np.random.default_rng(0).uniform(0, 3, 2000)
    res = mx.fit(uniform, 5.0, x)
    boot = res.bootstrap(600, scheme=scheme)
    for b in range(10):
        assert_allclose(boot.replicates[b], x[boot.weights(b) > 0].max(), rtol=1e-9)
    assert boot.weights(0).sum() == 159
    assert scheme is None or boot.weights(0).max() == 1
    assert boot.rate == 1
    # n (top - maximum) / top is standard exponential.
    lower, upper = (boot.conf_int()[0] - x.max()) * 2000 / 3
    assert -1e-6 < lower < 0.1
    assert_allclose(upper, -np.log(0.025), rtol=0.3)
    assert_allclose(res.bootstrap(400, rate="estimate").rate, 1, atol=0.2)
    assert res.bootstrap(50, rate=0.75, m=20).rate == 0.75
    with pytest.raises(mx.EstimationError, match="ordinary bootstrap is not valid"):
        res.bootstrap(50, scheme="multinomial").conf_int()
    with pytest.raises(mx.InputError, match='only "basic"'):
        boot.conf_int(method="percentile")


@pytest.mark.parametrize("scheme", ["m-out-of-n", "subsampling"])
def test_smaller_resamples_of_a_regular_fit_agree_with_the_sandwich(scheme):
    res = mx.fit(least_squares, np.zeros(3), linear_data(600))
    assert_allclose(res.bootstrap(800, scheme=scheme, m=300).se, res.se, rtol=0.1)


def test_a_wall_that_is_not_touched_changes_nothing():
    y = np.abs(NORMAL[:50])
    loglik = mx.loglik(lambda t, y: jnp.where(t > 0, jnp.log(t) - t * y, -jnp.inf))
    res = mx.fit(loglik, 5.0, y)
    assert res.status == "regular"
    assert_allclose(res.params, 1 / y.mean())


def errors(b, row):
    return (row[0] @ b > 0) != (row[1] > 0)


@pytest.mark.parametrize("seed", range(3))
def test_zero_one_loss(seed):
    X, y = logit_data(300, 4, seed)
    res = mx.fit(errors, np.zeros(4), (X, y))
    assert_allclose(res.objective, np.mean((X @ res.estimate > 0) != y))
    assert res.objective < np.mean((X @ irls(X, y) > 0) != y)
    assert np.isnan(res.se).all()
    with pytest.raises(mx.InputError, match="Fix one coefficient"):
        res.bootstrap(10)


@pytest.mark.slow
def test_threshold_classifier_is_optimal_and_resampled_at_the_cube_root():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    y = x + rng.logistic(size=1000) / 2 > 0.3
    res = mx.fit(errors, [0, 1], (np.column_stack([np.ones(1000), x]), y), fixed={"theta[1]": 1})
    assert_allclose(res.objective, ((x > x[:, None]) != y).mean(1).min())
    boot = res.bootstrap(200)
    assert boot.rate[0] == 1 / 3
    lower, upper = boot.conf_int()[0]
    assert lower < -0.3 < upper < lower + 1


def test_change_point():
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 10, 200))
    y = 1 + 3 * (x > 6.5) + rng.normal(size=200) / 3
    res = mx.fit(lambda t, r: (r[1] - t[0] - t[1] * (r[0] > t[2])) ** 2, [0, 1, 5], (x, y))
    assert_array_equal(x > res.estimate[2], x > 6.5)
    assert_allclose(res.estimate[:2].cumsum(), [y[x <= 6.5].mean(), y[x > 6.5].mean()], rtol=1e-6)
    assert np.isnan(flat_se(res)).all()


def test_other_solvers_refuse_kinks():
    with pytest.raises(mx.InputError, match="only the default solver"):
        mx.fit(absolute, 0.0, NORMAL[:200], solver=mx.LBFGS())


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel",
    [lambda d2: jnp.exp(-d2 / 2), lambda d2: jnp.maximum(1 - d2 / 4, 0)],
    ids=["normal", "parabolic"],
)
@pytest.mark.parametrize("dimension", [1, 3])
def test_highest_mode_of_a_kernel_density(kernel, dimension):
    rng = np.random.default_rng(0)
    centres = np.repeat([0.0, 12.0, -30.0], [150, 100, 250])
    x = centres[:, None] + rng.normal(size=(500, dimension))
    res = mx.fit(lambda m, x: -kernel(jnp.sum((x - m) ** 2)), np.zeros(dimension), x, starts=24)
    assert_allclose(res.estimate, -30, atol=0.6)
    assert len(res.optima) >= 2
    assert (res.se > 0).all()


@pytest.mark.parametrize("rare_dummy", [False, True])
def test_many_rows_reach_the_same_optimum_by_way_of_a_subsample(rare_dummy):
    X, y = linear_data(9000, 3)
    if rare_dummy:
        X[:, 1], y[:9] = np.arange(9000) < 9, y[:9] * 20
    res = mx.fit(check(0.8), np.zeros(3), (X, y))
    assert_allclose(res.objective, lowest_check_loss(X, y, 0.8), rtol=1e-11)
    assert (res.se > 0).all()


def test_a_small_noisy_group_gets_its_own_bandwidth():
    rng, treated = np.random.default_rng(0), np.arange(1000) < 100
    X = np.column_stack([np.ones(1000), treated])
    samples = rng.normal(size=(30, 1000)) * np.where(treated, 20, 1)
    ses = np.array([mx.fit(check(0.5), [0, 0], (X, y)).se[1] for y in samples])
    truth = 20 * np.sqrt(np.pi / 2 / 100)
    assert_allclose(np.median(ses), truth, rtol=0.15)
    assert ((ses > truth / 2) & (ses < 2 * truth)).all()


@pytest.mark.slow
@pytest.mark.parametrize("tau", [0.001, 0.02, 0.95, 0.99, 0.9995])
def test_extreme_quantiles(tau):
    X, y = linear_data(1001)
    res = mx.fit(check(tau), [0], (X[:, :1], np.exp(y)))
    assert res.estimate[0] == np.quantile(np.exp(y), tau, method="inverted_cdf")
    for design in (X, X + np.array([0, 5, 0]), np.abs(X) + np.abs(X[:, 1:2])):
        res = mx.fit(check(tau), np.zeros(3), (design, y))
        assert_allclose(res.objective, lowest_check_loss(design, y, tau), rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-8, 1e-3, 1e6])
def test_lasso_in_any_units(unit):
    X, y = linear_data(500, 4)

    def fit(scale):
        return mx.fit(
            lambda b, r: least_squares(b, r) + (0.3 * scale) @ jnp.abs(b),
            np.zeros(4),
            (X * scale, y),
        )

    scale = np.array([1, unit, unit, 1])
    got, want = fit(scale), fit(np.ones(4))
    assert_allclose(got.estimate * scale, want.estimate, rtol=1e-7)
    assert_allclose(got.se * scale, want.se, rtol=1e-5)


def test_a_huge_penalty_is_a_wall():
    x = np.random.default_rng(0).uniform(0, 3, 200)
    assert mx.fit(lambda top, x: jnp.where(x <= top, jnp.log(top), 1e10), 10.0, x).params == x.max()


def test_one_huge_value_does_not_reach_the_median():
    got, want = (mx.fit(absolute, 0.0, np.r_[NORMAL[:502], top]) for top in (1e15, 10))
    assert (got.params, got.notes) == (want.params, want.notes)
    assert_allclose(got.se, want.se)


@pytest.mark.parametrize("has_kink", [False, True])
def test_a_bounded_loss_keeps_to_the_basin_of_its_start(has_kink):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(4, 400))
    X = np.c_[np.ones(400), z[0] > 0, 2000 + 10 * z[1]]
    clean = 0.5 + 0.4 * X[:, 1] + 0.5 * z[1] + z[2]
    start, y = np.linalg.lstsq(X, clean)[0], clean + 50 * (rng.random(400) < 0.1) * z[3]

    def rho(u):
        return jnp.minimum(u**2, 1) if has_kink else 1 - (1 - jnp.clip(u, -1, 1) ** 2) ** 3

    res = mx.fit(lambda b, row: rho((row[1] - row[0] @ b) / 5.8), start, (X, y))
    assert res.objective < np.mean(rho((y - X @ start) / 5.8))
    assert res.status == ("nonsmooth" if has_kink else "regular")

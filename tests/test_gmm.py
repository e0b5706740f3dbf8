"""GMM against its closed forms for linear moments."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_cov, assert_within_se
from numpy.testing import assert_allclose
from scipy import optimize
from scipy.linalg import toeplitz

import mest_jax as mx
from mest_jax.solvers import moments

RNG = np.random.default_rng(0)
Z = np.column_stack([np.ones(300), RNG.normal(size=(300, 3))])
ERROR = RNG.normal(size=300) * (1 + np.abs(Z[:, 1]))
X = np.column_stack([np.ones(300), Z[:, 1:].sum(1) + ERROR / 2 + RNG.normal(size=300)])
Y = X @ [1, 2] + ERROR
GROUPS = np.arange(300) // 6


def iv(b, row):
    x, z, y = row
    return z * (y - x @ b)


def closed_form(W, weights=1.0, centre=0.0):
    G, m = (Z.T * weights) @ X / 300, (Z.T * weights) @ Y / 300 - centre
    return np.linalg.solve(G.T @ W @ G, G.T @ W @ m)


def variance(b, between):
    g = Z * (Y - X @ b)[:, None]
    return g.T @ between @ g / 300


def fit(weighting="two-step", instruments=Z, **options):
    return mx.fit(mx.moments(iv, weighting), [0, 0], (X, instruments, Y), **options)


DESIGNS = {
    "rows": ({}, np.eye(300)),
    "clusters": ({"cluster": GROUPS, "cov": "CR0"}, GROUPS[:, None] == GROUPS),
    "time": ({"cov": mx.HAC(4)}, toeplitz(np.maximum(1 - np.arange(300) / 5, 0))),
}


@pytest.mark.parametrize("design", DESIGNS)
def test_two_step_weighting_follows_the_design(design):
    options, between = DESIGNS[design]
    W = np.linalg.inv(variance(closed_form(np.linalg.inv(Z.T @ Z)), between))
    res, beta, G = fit(**options), closed_form(W), Z.T @ X / 300
    assert_allclose(res.estimate, beta, rtol=1e-10)
    A = np.linalg.solve(G.T @ W @ G, G.T @ W)
    assert_cov(res.cov, A @ variance(beta, between) @ A.T / 300, 1e-8)
    mean = Z.T @ (Y - X @ beta) / 300
    assert_allclose([res.j_test().statistic, res.j_test().df], [300 * mean @ W @ mean, 2])
    assert_allclose(res.scores().mean(0), mean)
    assert_allclose(res.hessian(), -G)
    assert_allclose(res.trace.objectives[-1], res.objective)
    assert res.names == ["theta[0]", "theta[1]"]
    assert "GMM estimate (two-step)" in res.summary()


@pytest.mark.parametrize("design", DESIGNS)
def test_continuous_updating_minimises_its_own_criterion(design):
    options, between = DESIGNS[design]

    def criterion(b):
        mean = Z.T @ (Y - X @ b) / 300
        return 300 * mean @ np.linalg.solve(variance(b, between), mean)

    res = fit("cue", **options)
    want = optimize.minimize(criterion, [1, 2], method="Nelder-Mead", tol=1e-12)
    assert_within_se(res.estimate, want.x, res.se)
    assert_allclose(res.j_test().statistic, want.fun)


def test_a_fixed_matrix_and_its_j_test():
    res = fit(np.diag([1.0, 2, 3, 4]))
    assert_allclose(res.estimate, closed_form(np.diag([1.0, 2, 3, 4])), rtol=1e-10)
    iterated = fit("iterated")
    efficient = fit(np.linalg.inv(variance(iterated.estimate, np.eye(300))))
    assert_allclose(efficient.estimate, iterated.estimate, rtol=1e-8)
    assert_allclose(efficient.j_test().statistic, iterated.j_test().statistic, rtol=0.02)
    assert_allclose(res.j_test().statistic, iterated.j_test().statistic, rtol=0.05)


@pytest.mark.parametrize("two_residuals", [False, True])
def test_rescaling_an_instrument_changes_nothing(two_residuals):
    def moments(b, row):
        return (iv(b, row), row[1][1] * (row[2] - row[0] @ b) ** 3) if two_residuals else iv(b, row)

    got, want = (mx.fit(mx.moments(moments), [0, 0], (X, Z * s, Y)) for s in ([1, 1e8, 1e-6, 1], 1))
    assert_within_se(got.estimate, want.estimate, want.se)
    assert_cov(got.cov, want.cov, 1e-6)


def test_bootstrap_recentres_the_moments():
    W = np.diag([1.0, 2, 3, 4])
    res = fit(W)
    boot, centre = res.bootstrap(300), res.scores().mean(0)
    want = [closed_form(W, boot.weights(b), centre) for b in range(20)]
    assert_within_se(boot.replicates[:20], want, res.se, 1e-5)
    assert_allclose(boot.se, res.se, rtol=0.15)


def test_the_rest_of_the_toolbox():
    res = fit()
    assert_allclose(res.transform(lambda b: 2 * b[1]).se, 2 * res.se[1])
    assert_allclose(
        res.score_test({"theta[1]": 2}).statistic, res.wald_test({"theta[1]": 2}).statistic, 0.15
    )
    assert_allclose(res.average(lambda b, row: row[0] @ b).params, (X @ res.estimate).mean())
    assert_allclose(res.with_cov("HC1").cov, res.cov * 300 / 298)
    assert fit(fixed={"theta[0]": 1}).j_test().df == 3
    singular = mx.fit(mx.moments(iv), np.zeros(3), (X[:, [0, 1, 1]], Z, Y))
    assert singular.status == "singular"
    assert_allclose(singular.se, [res.se[0], np.nan, np.nan], rtol=1e-6)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: fit("best"), "weighting must be"),
        (lambda: fit(np.eye(3)), "4 by 4"),
        (lambda: fit(-np.eye(4)), "positive definite"),
        (lambda: fit(instruments=Z[:, :1]), "1 moments cannot identify 2"),
        (lambda: fit(instruments=Z[:, [0, 1, 2, 2]]), "redundant"),
        (lambda: fit(cluster=GROUPS % 3), "3 units are too few"),
        (lambda: fit(instruments=Z[:, :2]).j_test(), "more moments than parameters"),
        (lambda: fit().bias(), "not available for GMM"),
        (
            lambda: mx.fit(mx.moments(lambda m, y: jnp.sign(y - m) * jnp.array([1, y])), 0, Y),
            "steps",
        ),
    ],
)
def test_refusals(run, message):
    with pytest.raises(mx.InputError, match=message):
        run()


@pytest.mark.parametrize("fixed", [None, {"theta[0]": 0.5}])
def test_the_conditions_from_sums_are_those_from_rows(fixed, monkeypatch):
    options = {"weights": 1 + Z[:, 1] ** 2, "freq_weights": 1 + GROUPS % 3, "fixed": fixed}
    with monkeypatch.context() as patch:
        patch.delattr(moments, "solve")
        composed = fit(np.eye(4), **options)
    monkeypatch.setattr(moments, "_keeps_its_digits", lambda *_: False)
    summed = fit(np.eye(4), **options)
    assert_allclose(composed.estimate, summed.estimate, rtol=1e-12)
    assert_allclose(composed.cov, summed.cov, rtol=1e-10)
    assert_allclose(composed.influence(), summed.influence(), atol=1e-10)


@pytest.mark.parametrize("offset", [1e2, 1e5])
def test_uncentred_columns_keep_their_digits(offset):
    data = X + np.array([0, offset]), Z + np.array([0, offset, 0, 0]), Y
    change = np.eye(4)
    change[1, 0] = -offset
    plain, shifted = fit(np.eye(4)), mx.fit(mx.moments(iv, change.T @ change), [0, 0], data)
    assert_allclose(shifted.se[1], plain.se[1], rtol=1e-9 if offset < 1e3 else 1e-5)


@pytest.mark.parametrize("row", range(3))
def test_rounding_error_is_not_taken_for_a_moments_variance(row):
    lone = np.arange(300) == row
    with pytest.raises(mx.InputError, match="singular"):
        mx.fit(mx.moments(iv), np.zeros(3), (np.c_[X, lone], np.c_[Z, lone], Y))

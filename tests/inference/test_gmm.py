"""GMM against its closed forms for linear moments."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_cov, assert_within_se
from numpy.testing import assert_allclose
from scipy import optimize
from scipy.linalg import toeplitz

import mest_jax as mx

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
def test_the_conditions_from_sums_are_those_from_rows(fixed):
    options = {"weights": 1 + Z[:, 1] ** 2, "freq_weights": 1 + GROUPS % 3, "fixed": fixed}
    composed = fit(np.eye(4), **options)
    with mx.disable_routes("gmm-sums"):
        summed = fit(np.eye(4), **options)
    assert "gmm-sums" in composed.route and "gmm-sums" not in summed.route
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


def many_moments(seed, n=100, count=10):
    rng = np.random.default_rng(seed)
    Z, error = np.c_[np.ones(n), rng.normal(size=(n, count - 1))], rng.normal(size=n)
    X = np.c_[np.ones(n), 0.3 * Z[:, 1:].sum(1) + error / 2 + rng.normal(size=n)]
    return X, Z, X @ [1, 2] + error


def by_hand(X, Z, y, steps=2, between=None):
    """Two-stage least squares and the further steps, in NumPy."""
    G, m, W = Z.T @ X, Z.T @ y, np.linalg.inv(Z.T @ Z)
    for _ in range(steps):
        beta = np.linalg.solve(G.T @ W @ G, G.T @ W @ m)
        g = Z * (y - X @ beta)[:, None]
        W = np.linalg.inv(g.T @ g if between is None else g.T @ between @ g)
    return beta


def windmeijer(X, Z, y):
    """The slope's standard error by Windmeijer's formula, with a numerical derivative."""
    G, first = Z.T @ X, by_hand(X, Z, y, 1)

    def weight(beta):
        return np.linalg.inv((Z.T * (y - X @ beta) ** 2) @ Z)

    def second(beta):
        return np.linalg.solve(G.T @ weight(beta) @ G, G.T @ weight(beta) @ Z.T @ y)

    D = np.transpose([(second(first + h) - second(first - h)) / 2e-5 for h in 1e-5 * np.eye(2)])
    projection = np.linalg.lstsq(Z, X)[0].T
    A = np.linalg.solve(projection @ G, projection)
    V1, V2 = A @ np.linalg.inv(weight(first)) @ A.T, np.linalg.inv(G.T @ weight(first) @ G)
    return np.sqrt((V2 + D @ V2 + V2 @ D.T + D @ V1 @ D.T)[1, 1])


@pytest.mark.slow
def test_corrections_allow_for_the_estimated_weight():
    ratios = []
    for seed in range(8):
        data = many_moments(seed)
        res = mx.fit(mx.moments(iv), [0, 0], data)
        ratios.append(np.array([res.with_cov("HC3").se[1], windmeijer(*data)]) / res.se[1])
    ours, theirs = np.transpose(ratios)
    assert (ours > 1).all()
    assert 1.05 < theirs.mean() < ours.mean() < 1.25 * theirs.mean()

    want = [by_hand(*(np.delete(part, i, 0) for part in data)) for i in range(100)]
    exact, quick = res.jackknife(progress=False), res.jackknife(exact=False)
    assert_within_se(exact.replicates, want, res.se, 1e-8)
    assert_allclose(quick.se, exact.se, rtol=0.02)
    assert_allclose(quick.cov_about_estimate, 0.99 * res.with_cov("HC3").cov, rtol=1e-8)


def test_clusters_leave_the_weight_matrix_too():
    data, groups = many_moments(0, count=4), np.arange(100) // 5
    res = mx.fit(mx.moments(iv), [0, 0], data, cluster=groups)
    kept = [groups != g for g in range(20)]
    want = np.array(
        [by_hand(*(a[k] for a in data), between=groups[k, None] == groups[k]) for k in kept]
    )
    jackknife = res.jackknife(progress=False)
    assert_within_se(jackknife.replicates, want, res.se, 1e-8)
    assert_allclose(res.with_cov("CR3").se, jackknife.se, rtol=0.06)
    fitted = res.average(lambda b, row: row[0] @ b).jackknife(progress=False).replicates
    assert_allclose(fitted[:, 0], [data[0][k].mean(0) @ b for k, b in zip(kept, want, strict=True)])


@pytest.mark.parametrize(("weighting", "centered"), [("iterated", False), ("cue", True)])
def test_one_step_follows_a_weight_that_keeps_moving(weighting, centered):
    """A row of small weight hardly curves the equations, so its step is nearly the refit's."""
    data, weights = many_moments(1, count=4), np.r_[0.01, 1 + np.arange(99) % 2]
    model = mx.moments(iv, weighting, centered=centered)
    res = mx.fit(model, [0, 0], data, weights=weights)
    rest = mx.fit(model, [0, 0], tuple(part[1:] for part in data), weights=weights[1:])
    step = res.jackknife(exact=False).replicates[0] - res.estimate
    assert_allclose(step, rest.estimate - res.estimate, rtol=1e-3)


def test_two_stage_least_squares_redoes_its_first_stage():
    X, Z, y = many_moments(2, count=4)
    Z = np.c_[Z, np.arange(100) == 3]
    res = mx.fit(mx.models.two_stage_least_squares(instruments=Z), data=(X, y))
    want = []
    for kept in ~np.eye(100, dtype=bool):
        projected = Z[kept] @ np.linalg.lstsq(Z[kept], X[kept])[0]
        want.append(np.linalg.lstsq(projected, y[kept])[0])
    assert_within_se(res.jackknife(exact=False).replicates, want, res.se, 0.02)


def test_diagnosis_measures_the_continuously_updated_criterion():
    rng = np.random.default_rng(1)
    x = np.c_[np.ones(300), 0.05 * Z[:, 1:].sum(1) + ERROR / 2 + rng.normal(size=300)]
    y = x @ [1, 2] + ERROR

    def criterion(b):
        g = Z * (y - x @ b)[:, None]
        return g.sum(0) @ np.linalg.solve(g.T @ g, g.sum(0))

    res = mx.fit(mx.moments(iv, "cue"), [0, 0], (x, Z, y))
    moves, figures = 2 * res.cov / res.se[:, None], res.diagnose()
    rises = [
        [criterion(res.estimate + s * m) - criterion(res.estimate) for s in (-1, 1)] for m in moves
    ]
    g, G = res.scores(), Z.T @ x
    quadratic = np.vecdot(moves @ G.T @ np.linalg.solve(g.T @ g, G), moves)
    assert_allclose(quadratic, 4, rtol=1e-3)
    want = np.abs(rises / quadratic[:, None] - 1).max(1)
    assert_allclose(figures.quadratic_departure, want, rtol=1e-7)
    assert figures.names == ("theta[0]", "theta[1]")
    assert not figures.conditions["quadratic"]

    figures, G = fit(np.eye(4)).diagnose(), Z.T @ X
    unit = G / np.linalg.norm(G, axis=0)
    assert_allclose(figures.eigenvalues, np.linalg.eigvalsh(unit.T @ unit))
    assert_allclose([figures.quadratic_departure, figures.third_derivative], 0, atol=1e-7)


@pytest.mark.slow
def test_leverage_of_clusters_in_a_continuously_updated_fit():
    res = fit("cue", cluster=GROUPS)
    assert_allclose(
        res.with_cov("CR2").se, fit("iterated", cluster=GROUPS, cov="CR2").se, rtol=0.05
    )

"""Routes that exploit a function's structure agree with the generic one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_cov, assert_within_se, irls, linear_data, logit, logit_data
from numpy.testing import assert_allclose
from scipy.special import polygamma

import mest_jax as mx
from mest_jax.engine import kernels
from mest_jax.engine.graphs import stable_derivatives
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.structure import dispatch, group_effects, linear_predictors
from mest_jax.runtime.scope import float64

RNG = np.random.default_rng(0)
X, y = logit_data(1000, 3)
FIRST, SECOND = RNG.integers(30, size=(2, 1000))


def crossed(params, row):
    x, y, first, second = row
    eta = x[1:] @ params["b"] + params["first"][first] + jnp.append(0.0, params["second"])[second]
    return jnp.logaddexp(0.0, eta) - y * eta


def in_one_vector(b, row):
    x, y, first, second = row
    return (y - x[1:] @ b[:2] - b[2 + first] - b[32 + second] * x[1] ** 2) ** 2


@pytest.mark.parametrize(
    ("loss", "init"),
    [
        (crossed, {"b": np.zeros(2), "first": np.zeros(30), "second": np.zeros(29)}),
        (in_one_vector, np.zeros(62)),
    ],
)
def test_group_effects_are_summed_sparsely(loss, init):
    design = {
        "weights": 1 + FIRST % 2,
        "freq_weights": 1 + SECOND % 3,
        "cluster": np.arange(1000) % 90,
    }
    res = mx.fit(loss, init, (X, y, FIRST, SECOND), **design)
    rows, solution = res._fitted.rows, res._fitted.solution
    point = res.estimate + 0.01, solution.left, solution.right
    with float64():
        pairs = [
            *zip(
                dispatch.carried(group_effects.second_order(rows, point[0]), *point[1:]),
                rows.sum(kernels.second_order, *point),
                strict=True,
            ),
            (
                group_effects.absolute_score(rows, point[0]),
                rows.sum(kernels.absolute_score, point[0]),
            ),
            (
                group_effects.unit_totals(rows, *point[:2]),
                rows.unit_sums(kernels.row_projected_scores, *point[:2]),
            ),
        ]
    for got, want in pairs:
        assert_allclose(got, want, atol=1e-12 * np.abs(want).max())


def test_a_group_effect_that_all_rows_also_read():
    def loss(b, row):
        return (row[0] - b[row[1]]) ** 2 + b[3] ** 2

    groups = np.arange(1000) % 50
    res = mx.fit(loss, np.zeros(50), (y, groups))
    sizes = 20 + 1000 * (np.arange(50) == 3)
    assert_allclose(res.estimate, np.bincount(groups, y) / sizes)


def test_group_effects_with_an_intercept_are_still_found_singular():
    def loss(b, row):
        return (row[1] - row[0] @ b[:3] - b[3:][row[2]]) ** 2

    groups = np.arange(1000) % 50
    res = mx.fit(loss, np.zeros(53), (X, y, groups))
    want = np.linalg.lstsq(np.c_[X[:, 1:], np.eye(50)[groups]], y)[0][:2]
    assert np.isfinite(res.se).tolist() == [False, True, True] + [False] * 50
    assert_allclose(res.estimate[1:3], want)


def scaled(b, row):
    x, y = row
    return b[3] + ((y - x @ b[:3]) * jnp.exp(-b[3])) ** 2 / 2


@pytest.mark.parametrize(("loss", "size", "count"), [(logit, 3, 1), (scaled, 4, 3)])
def test_sandwiches_through_indexes(loss, size, count):
    res = mx.fit(loss, np.zeros(size), (X, y), weights=1 + FIRST)
    rows, solution = res._fitted.rows, res._fitted.solution
    assert 1 <= len(linear_predictors.find_indexes(rows.program)) <= count
    rows = rows.resampled(RNG.poisson(size=(2, rows.padded_rows)))
    thetas = res.estimate + RNG.normal(size=(2, size)) / 9
    with float64():
        got, want = (
            rows.sum_batch(module.sandwich, thetas, shared=(solution.left, solution.right))
            for module in (linear_predictors, kernels)
        )
    assert_allclose(got, want, atol=1e-13)


def test_a_sum_of_columns_becomes_one_product():
    X, y = logit_data(200, 6)

    def loss(b, row):
        x, y = row
        eta = b[0] + b[1] * x[1] - (x[2] * b[2] - b[3] * x[3]) + x[4] * b[4] + 0.5 - b[5] * x[5]
        return jnp.logaddexp(0.0, eta) - y * eta

    res = mx.fit(loss, np.zeros(6), (X, y))
    assert "dot_general" in res._fitted.rows.program.primitives
    assert_allclose(res.estimate, irls(X, y) * [1, 1, -1, 1, 1, -1] - 0.5 * np.eye(6)[0], rtol=1e-8)


def test_undamped_steps_follow_the_trust_regions_path():
    quick = mx.fit(logit, np.zeros(3), (X, y))
    with mx.disable_routes("full-newton"):
        guarded = mx.fit(logit, np.zeros(3), (X, y))
    assert (quick.route, guarded.route) == (("full-newton",), ("trust-region",))
    assert_allclose(quick.trace.estimates[:4], guarded.trace.estimates[:4], rtol=1e-10)
    assert_allclose(quick.estimate, guarded.estimate, rtol=1e-12)
    assert_cov(quick.cov, guarded.cov, 1e-8)


@pytest.mark.parametrize(
    "variants",
    [
        [lambda t, y, k=k: (y - t * k) ** 2 for k in (1.0, 1 + 1e-15)],
        [lambda t, y, k=k: (y - t) ** k for k in (2, 4)],
        [lambda t, y, k=k: (y - jnp.array([1.0, 2.0, 3.0])[k] * t) ** 2 for k in (0, 1)],
        [
            lambda t, y, k=k: (y - jax.lax.fori_loop(0, 2, lambda _, x: x * k, t)) ** 2
            for k in (1, 2)
        ],
    ],
    ids=["literal", "parameter", "slice", "loop body"],
)
def test_functions_that_differ_do_not_share_a_program(variants):
    one, other, again = (
        mx.fit(f, 1.0, linear_data()[1])._fitted.rows.program for f in (*variants, variants[0])
    )
    assert one is again
    assert one is not other


@pytest.mark.parametrize("n", [1000, 2000], ids=["whole", "subsampled"])
def test_many_parameters_need_few_hessians(n, monkeypatch):
    X, y = logit_data(n, 70)
    sizes, summed = [], dispatch.second_order
    monkeypatch.setattr(
        dispatch, "second_order", lambda rows, at: sizes.append(rows.n_rows) or summed(rows, at)
    )
    res = mx.fit(logit, np.zeros(70), (X, y))
    assert_within_se(res.estimate, irls(X, y), res.se, 1e-8)
    assert sizes == [1000 if n == 1000 else 420, n]
    assert (np.diff(res.trace.objectives) < 1e-12).all()


def test_the_log_of_the_normal_distribution_keeps_its_derivatives_in_the_tail():
    from scipy.special import erfcx, log_ndtr

    x = np.array([-1e6, -300, -30.01, -29.99, -20.1, -3, 0, 2.99, 3.01, 6, 20, 50])
    with float64():
        slope, bending = (
            np.asarray(d(x))
            for d in map(
                jax.vmap,
                [jax.grad(stable_derivatives.log_ndtr), jax.hessian(stable_derivatives.log_ndtr)],
            )
        )
        ends = np.r_[x, -np.inf, np.inf, np.nan]
        assert_allclose(stable_derivatives.log_ndtr(ends), log_ndtr(ends), rtol=1e-12)
    hazard = np.sqrt(2 / np.pi) / erfcx(-x / np.sqrt(2))
    assert_allclose(slope, hazard, rtol=1e-12)
    assert_allclose(bending, np.r_[-1 + 1e-12, -(hazard * (hazard + x))[1:]], rtol=1e-9)


def test_many_parameters_are_still_found_to_diverge_or_to_be_collinear():
    X, y = logit_data(2000, 70)
    X[:, 5] = (np.arange(2000) < 60) * y
    with pytest.raises(mx.EstimationError, match=r"sends theta\[5\] to \+inf\."):
        mx.fit(logit, np.zeros(70), (X, y))
    X[:, 5] = X[:, 1] - X[:, 2]
    assert np.flatnonzero(np.isnan(mx.fit(logit, np.zeros(70), (X, y)).se)).tolist() == [1, 2, 5]


@pytest.mark.parametrize("order", range(4))
def test_derivatives_of_the_log_gamma_function(order):
    x = np.r_[np.geomspace(1e-12, 1e18, 91), -np.arange(0.07, 9, 0.4)]
    derivative = stable_derivatives.lgamma
    for _ in range(order + 1):
        derivative = jax.grad(derivative)
    with float64():
        got = np.asarray(jax.jit(jax.vmap(derivative))(x))
    assert_allclose(got[x > 0], polygamma(order, x[x > 0]), rtol=2e-14)
    assert_allclose(got[x < 0], polygamma(order, x[x < 0]), rtol=1e-12)


def test_wide_hessians_without_a_frame():
    X, y = logit_data(1000, 70)
    res = mx.fit(logit, np.zeros(70), (X, y), weights=1 + FIRST % 2, freq_weights=1 + SECOND % 3)
    rows, theta = res._fitted.rows, res.estimate + 0.01
    with float64():
        sums = (
            dispatch.second_order(rows, theta),
            rows.sum(kernels.second_order, theta, np.eye(70), np.eye(70)),
        )
    for got, want in zip(*sums, strict=True):
        assert_allclose(got, want, atol=1e-13 * np.abs(want).max())
    X[:, 1] += 1e6  # Too ill-conditioned for that: only the intercept may change.
    shifted = mx.fit(
        logit, np.zeros(70), (X, y), weights=1 + FIRST % 2, freq_weights=1 + SECOND % 3
    )
    assert_allclose(shifted.se[1:], res.se[1:], rtol=1e-8)


def test_a_start_at_the_solution_costs_three_passes(monkeypatch):
    X, y = logit_data(40_000, 3)
    first, passes, summed = mx.fit(logit, np.zeros(3), (X, y)), [], Rows.sum
    monkeypatch.setattr(Rows, "sum", lambda r, *a: passes.append(r.sample.n_rows) or summed(r, *a))
    again = mx.fit(logit, first.estimate, (X, y))
    assert passes.count(40_000) == 3
    assert_within_se(again.estimate, irls(X, y), again.se, 1e-8)
    assert_cov(again.cov, first.cov, 1e-6)

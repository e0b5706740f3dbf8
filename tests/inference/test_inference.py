"""Derivatives against finite differences, and covariances against statsmodels."""

import doctest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from helpers import (
    Y4,
    assert_cov,
    coin,
    compilations,
    design,
    least_squares,
    linear_data,
    logit,
    logit_data,
    logit_loglik,
    poisson,
    squared,
)
from numpy.testing import assert_allclose

import mest_jax as mx
from mest_jax.engine import kernels
from mest_jax.runtime.scope import float64


def tangled(t, row):
    """Equations with a Jacobian that is not symmetric, in many spellings."""
    x, y = row
    residual = y - jnp.tanh(jnp.sum(x * t[:3]))
    pair = jnp.outer(jnp.array([1.0, t[3]]), x[:1]).ravel() / (2 + t[0] ** 2)
    return x * residual - 0.1 * t[:3], -(pair - t[3:] * jnp.exp(residual / 4))


def differences(function, at, step=1e-5):
    moves = step * np.eye(len(at))
    return np.stack([(function(at + d) - function(at - d)) / (2 * step) for d in moves], axis=-1)


@pytest.mark.parametrize(
    ("model", "size"), [(logit, 3), (mx.loglik(logit_loglik), 3), (mx.equations(tangled), 5)]
)
def test_three_orders_of_derivatives(model, size):
    data, weights = logit_data(1500), np.random.default_rng(0).uniform(1, 2, 1500)
    res = mx.fit(model, np.zeros(size), data, weights=weights)
    at = res.estimate + 0.3

    def per_row(theta):
        with jax.enable_x64(True):
            return np.asarray(
                jax.vmap(lambda row: jnp.hstack(jax.tree.leaves(model(theta, row))))(data)
            )

    scores = per_row(at) if size == 5 else differences(per_row, at)[:, 0]
    assert_allclose(res.scores(at), scores, atol=1e-8)
    hessian = differences(lambda t: np.average(res.scores(t), 0, weights), at)
    assert_allclose(res.hessian(at), hessian, atol=1e-8)
    assert_allclose(res.third_derivatives(at), differences(res.hessian, at), atol=1e-8)
    assert_allclose(res.hessian(), res.hessian(res.params))
    influence = (
        -np.linalg.solve(res.hessian(), res.scores().T).T * (weights / weights.mean())[:, None]
    )
    assert_allclose(res.influence(), influence, atol=1e-7)
    assert_cov(res.cov, influence.T @ influence / 1500**2, 1e-7)

    rows, identity = res._fitted.rows, np.eye(size)
    with float64():
        fast, plain = (
            r.sum(kernels.second_order, at, identity, identity)
            for r in (rows, rows.in_forward_mode())
        )
    for got, want in zip(fast, plain, strict=True):
        assert_allclose(got, want, atol=1e-13)


def test_logaddexp_keeps_its_curvature_far_out():
    res = mx.fit(lambda t, y: jnp.logaddexp(0.0, t) - y * t, 0.0, [0, 1, 1])
    assert_allclose([res.hessian(at)[0, 0] for at in (-50.0, 50.0)], np.exp(-50))


@pytest.mark.parametrize("kind", ["HC0", "HC1"])
def test_least_squares_against_statsmodels(kind):
    X, y = linear_data()
    weights = np.random.default_rng(1).uniform(1, 5, 200)
    res = mx.fit(least_squares, np.zeros(3), (X, y), weights=weights, cov=kind)
    peer = sm.WLS(y, X, weights).fit(cov_type=kind)
    assert_cov(res.cov, peer.cov_params(), 1e-10)
    assert_allclose(res.conf_int(0.9), peer.conf_int(0.1))
    assert_allclose(res.to_frame()[["statistic", "pvalue"]].T, [peer.tvalues, peer.pvalues])


def test_clusters_against_statsmodels():
    X, y = linear_data()
    groups = np.random.default_rng(1).integers(0, 12, 200)
    res = mx.fit(least_squares, np.zeros(3), (X, y), cluster=groups, cov="CR1S")
    peer = sm.OLS(y, X).fit(cov_type="cluster", cov_kwds={"groups": groups}, use_t=True)
    assert_allclose(res.conf_int(), peer.conf_int())
    assert_allclose(res.to_frame()["pvalue"], peer.pvalues)


def test_likelihood_against_statsmodels():
    X, y = logit_data()
    res, peer = mx.fit(mx.loglik(logit_loglik), np.zeros(3), (X, y)), sm.Logit(y, X)
    fitted = peer.fit(disp=0, tol=1e-12)
    scores = peer.score_obs(fitted.params)
    assert_allclose([res.loglik, res.objective * 200], fitted.llf)
    assert_allclose(res.trace.objectives[[0, -1]], [-np.log(2), res.objective])
    assert_cov(res.cov, peer.fit(disp=0, cov_type="HC0").cov_params(), 1e-7)
    assert_cov(res.with_cov("model").cov, fitted.cov_params(), 1e-7)
    assert_cov(res.with_cov("opg").cov, np.linalg.inv(scores.T @ scores), 1e-7)


def test_frequency_weights_against_statsmodels():
    rng, X, eta = design(200, 3)
    y, counts = rng.poisson(np.exp(eta)), rng.integers(1, 5, 200)
    res = mx.fit(mx.loglik(lambda b, r: -poisson(b, r)), [0, 0, 0], (X, y), freq_weights=counts)
    peer = sm.GLM(y, X, sm.families.Poisson(), freq_weights=counts).fit(tol=1e-12)
    assert res.n_obs == counts.sum()
    assert_cov(res.with_cov("model").cov, peer.cov_params(), 1e-6)


def test_the_two_kinds_of_weights():
    assert_allclose(mx.fit(squared, 0, Y4, weights=[2] * 4).cov, 2.375)
    assert_allclose(mx.fit(squared, 0, Y4, freq_weights=[2] * 4).cov, 1.1875)


def test_delta_method_on_a_pytree():
    res = mx.fit(mx.loglik(coin), 0.5, np.arange(50) < 30)
    out = res.transform(lambda w: {"bet": 2 * w - 1, "odds": jnp.array([w / (1 - w)])})
    assert out.names == ["bet", "odds[0]"]
    assert_allclose(out.estimate, [0.2, 1.5])
    assert_allclose([out.se["bet"], *out.se["odds"]], res.se * np.array([2, 1 / 0.16]))
    assert_allclose(out.transform(lambda g: (g["bet"] + 1) / 2).conf_int(), res.conf_int())
    assert np.isnan(res.transform(lambda w: (w - res.params) ** 2).se)
    for g, message in (
        (lambda w: jnp.log(-w), "not finite"),
        (lambda w: w[None][1], "past the end"),
    ):
        with pytest.raises(mx.InputError, match=message):
            res.transform(g)
    with pytest.raises(mx.InputError, match=r"jax\.numpy"):
        res.transform(np.log)


def test_a_transform_compiles_once_and_reads_its_closure_afresh():
    res, factors = mx.fit(lambda m, y: (y - m) ** 2, 0.0, [1, 2, 4, 9]), np.array([2.0, 3.0])
    first = res.transform(lambda m: factors * m**2)
    factors += 1
    with compilations() as compiled:
        second = res.transform(lambda m: factors * m**2)
    assert not compiled
    assert_allclose([first.se, second.se], 8 * res.se * np.array([[2, 3], [3, 4]]))


def test_profile_of_a_quadratic_loss_is_the_wald_interval():
    res = mx.fit(least_squares, np.zeros(3), linear_data(), cluster=np.arange(200) // 5)
    assert_allclose(res.conf_int(0.9, "profile"), res.conf_int(0.9), rtol=1e-7)


def test_diagnosis_of_a_coin_has_the_closed_forms():
    n, w = 40, 0.9
    figures = mx.fit(mx.loglik(coin), 0.5, np.arange(n) < 36, bounds=(0, 1)).diagnose()
    se = np.sqrt(w * (1 - w) / n)
    assert_allclose(figures.bound_distance, 0.1 / se)
    assert_allclose(figures.third_derivative, se * w * (1 - w) * 2 * (1 / 0.1**2 - 1 / w**2), 1e-6)
    rise = w * np.log(w / (w + 2 * se)) + 0.1 * np.log(0.1 / (0.1 - 2 * se))
    assert_allclose(figures.quadratic_departure, rise / (2 / n) - 1, rtol=1e-6)
    assert_allclose(figures.dominant_shares[:4], 0.81 / 3.6)
    assert figures.conditions == {
        "M1": True,
        "M2": True,
        "M3": True,
        "M4": False,
        "quadratic": False,
    }


@pytest.mark.parametrize("model", [least_squares, mx.equations(jax.grad(least_squares))])
def test_diagnosis_finds_an_outlier_and_a_flat_direction(model):
    X, y = linear_data(1000)
    figures = mx.fit(model, np.zeros(3), (X, y)).diagnose()
    assert figures.ok
    assert figures.scaled_gradient < 1e-6
    assert_allclose(figures.quadratic_departure, 0, atol=1e-8)
    if model is least_squares:
        unit = X / np.linalg.norm(X, axis=0)
        assert_allclose(figures.eigenvalues, np.linalg.eigvalsh(unit.T @ unit))
    y[17] = 500
    figures = mx.fit(model, np.zeros(4), (X[:, [0, 1, 2, 2]], y)).diagnose()
    assert figures.dominant_rows[0] == 17
    assert figures.eigenvalues[0] == 0
    assert [key for key, holds in figures.conditions.items() if not holds] == ["M3", "M4"]
    assert "row 17" in figures.summary()


def test_summary_reads_well_and_keeps_names_as_text():
    res = mx.fit(squared, 0, Y4, names=["<b>a & b</b>"])
    line = "<b>a & b</b>         4  1.5411  2.60   0.0094  0.97949  7.0205"
    assert line in str(res.summary())
    singular = mx.fit(lambda t, y: squared(t[0], y), [0, 0], Y4, names=["a", "<b>a & b</b>"])
    for report in (res, res.summary(), res.bootstrap(50), res.diagnose(), singular):
        assert "<b>" not in report._repr_html_()
        assert "&lt;b&gt;a &amp; b" in report._repr_html_()
    assert list(res.to_frame()) == ["estimate", "se", "statistic", "pvalue", "lower", "upper"]
    assert "100000004.00" in mx.fit(squared, 0, 1e8 + 4 + Y4 / 1000).summary()
    with pytest.raises(mx.InputError, match="level"):
        res.conf_int(95)


def test_docstring_example():
    assert doctest.testmod(mx.api) == (0, 3)

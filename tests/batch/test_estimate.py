"""The pure estimate under JAX's transformations, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Y4, irls, least_squares, linear_data, logit, logit_data, squared
from numpy.testing import assert_allclose

import mest_jax as mx


def shrunk(penalty, y=Y4):
    """The mean over `1 + penalty`."""
    return mx.estimate(lambda m, y: (y - m) ** 2 + penalty * m**2, 0.0, y)


def test_plain_values_give_float64_whatever_the_settings():
    assert mx.estimate(squared, 0.0, 1e8 + Y4, weights=[0, 1, 1, 2]) == 1e8 + 6
    with pytest.raises(mx.InputError, match="enable_x64"):
        jax.grad(shrunk)(1.0)
    with pytest.raises(mx.EstimationError, match="curvature is zero"):
        mx.estimate(lambda m, y: 0 * m + y, 0.0, Y4)


def test_derivatives_in_data_and_weights_with_a_jacobian_that_is_not_symmetric():
    X, y = linear_data(30, 2)
    Z, w = X + [0, 1] * np.cos(np.arange(30))[:, None], np.arange(30.0)

    def ours(X, y, w):
        psi = mx.equations(lambda p, r: r["z"] * (r["y"] - r["x"] @ p["beta"]))
        return mx.estimate(psi, {"beta": [0, 0]}, {"z": Z, "x": X, "y": y}, weights=w)["beta"]

    def closed_form(X, y, w):
        return jnp.linalg.solve((Z.T * w) @ X, (Z.T * w) @ y)

    with jax.enable_x64(True):
        got, want = (jax.jit(jax.jacrev(f, (0, 1, 2)))(X, y, w) for f in (ours, closed_form))
    for one, other in zip(got, want, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-10)


def test_higher_derivatives_in_a_hyperparameter_and_failures_under_vmap():
    def orders(penalty, y):
        return shrunk(penalty, y), *jax.value_and_grad(jax.jacfwd(shrunk))(penalty, y)

    penalty, y = np.array([1.0, 0.0, -1.0, 1.0]), np.tile(Y4, (4, 1))
    y[3, 0] = np.nan
    with jax.enable_x64(True):
        got = np.array(jax.jit(jax.vmap(orders))(penalty, y))
    np.testing.assert_allclose(got[:, :2], [[2, 4], [-1, -4], [1, 8]], rtol=1e-12)
    assert np.isnan(got[:, 2:]).all()


def test_a_kink_gives_no_number():
    def partly_kinked(share):
        return mx.estimate(lambda m, y: (y - m) ** 2 + share * jnp.abs(y - m), 0.0, [1, 2, 5, 9])

    with jax.enable_x64(True):
        got = jax.vmap(partly_kinked)(np.array([0.0, 0.5]))
    np.testing.assert_allclose(got, [4.25, np.nan])
    with pytest.raises(mx.InputError, match="smooth"):
        mx.estimate(lambda m, y: jnp.floor(m - y) ** 2, 0.0, Y4)


def test_many_rows_and_an_exact_fit_at_zero():
    X, y = linear_data(2500)
    with jax.enable_x64(True):
        solve = jax.jit(lambda y: mx.estimate(least_squares, [1.0, 2.0, 3.0], (X, y)))
        assert_allclose(solve(y), np.linalg.lstsq(X, y)[0], rtol=1e-10)
        assert not solve(0 * y).any()


def test_a_subsample_only_proposes():
    X, y = logit_data(40_000, 3)
    rare = np.c_[X[:, :2], np.arange(40_000) // 100 == 20]  # The subsample has none of these rows.
    order = np.argsort(y, kind="stable")
    for design, response in (X, y), (X[order], y[order]), (rare, y):
        found = mx.estimate(logit, np.zeros(3), (design, response))
        assert_allclose(found, irls(design, response), rtol=1e-10)

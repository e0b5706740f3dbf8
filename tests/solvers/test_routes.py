"""Each shortcut is taken where it applies, and changes nothing but the time."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_cov, assert_within_se, linear_data, logit, logit_data, poisson, squared

import mest_jax as mx


def median(beta, row):
    return jnp.abs(row[1] - row[0] @ beta)


@pytest.mark.parametrize(
    ("route", "model", "data"),
    [
        ("subsample", logit, logit_data(40_000)),
        ("full-newton", logit, logit_data()),
        pytest.param("bfgs", logit, logit_data(1000, 70), marks=pytest.mark.slow),
        ("interior-point", median, linear_data(201)),
    ],
)
def test_a_shortcut_gives_the_same_fit(route, model, data):
    start = np.zeros(data[0].shape[1])
    quick = mx.fit(model, start, data)
    with mx.disable_routes():
        slow = mx.fit(model, start, data)
    assert route in quick.route and slow.route in [("trust-region",), ("continuation",)]
    assert_within_se(quick.estimate, slow.estimate, slow.se)
    assert_cov(quick.cov, slow.cov, 1e-5)


def test_a_batch_halves_steps_that_overshoot_and_hands_on_the_rest():
    rng = np.random.default_rng(0)
    X = np.stack([np.ones((20, 80)), rng.normal(size=(20, 80))], axis=-1)
    data = X, rng.poisson(np.exp(X @ [3.0, 0.5]))
    fits = mx.fit_many(poisson, np.zeros(2), data)
    with mx.disable_routes("vectorised"):
        singly = mx.fit_many(poisson, np.zeros(2), data)
    assert set(fits.routes) == {"vectorised, full-newton", "trust-region"}
    assert set(singly.routes) == {"trust-region"}
    assert_within_se(fits.estimate, singly.estimate, singly.se)


def test_a_limit_on_steps_does_not_choose_the_route():
    assert mx.fit(squared, 0.0, [1.0, 2, 6], solver=mx.Newton(2)).route == ("full-newton",)


def test_only_shortcuts_can_be_disabled():
    with pytest.raises(mx.InputError, match=r"'trust-region' is no route .* subsample"):
        mx.disable_routes("trust-region")


def test_a_kink_that_no_row_meets_is_not_blamed_for_a_failure():
    def guarded(m, y):
        return squared(jnp.maximum(m, -100.0), y)

    with pytest.raises(mx.EstimationError, match="ran out of steps"):
        mx.fit(guarded, 0.0, [1.0, 2, 6], solver=mx.GradientDescent(1e-4, max_steps=50))

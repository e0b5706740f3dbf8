"""The bread is the real slope of the equations, however a break is spelled, or there is no fit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import linear_data, squared
from jax import lax
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import lambertw
from scipy.stats import betabinom, norm

import mest_jax as mx

NORMALS = np.random.default_rng(0).normal(size=2000)


def se_of_mixed_loss(n, eps=0.0):
    """For `r^2 / 4 + max(|r| - eps, 0)` and standard normal r: sqrt(E psi^2 / n) / E psi'."""
    meat = 1 / 4 + 2 * norm.pdf(eps) + 2 * norm.sf(eps)
    return np.sqrt(meat / n) / (1 / 2 + 2 * norm.pdf(eps))


def mixed(absolute):
    return lambda m, y: (y - m) ** 2 / 4 + absolute(y - m)


@jax.custom_jvp
def forward_abs(r):
    return jnp.abs(r)


@jax.custom_vjp
def reverse_abs(r):
    return jnp.abs(r)


forward_abs.defjvp(lambda r, dr: (forward_abs(*r), jnp.sign(*r) * dr[0]))
reverse_abs.defvjp(lambda r: (reverse_abs(r), r), lambda r, g: (jnp.sign(r) * g,))

SPELLINGS = {
    "sqrt": lambda r: jnp.sqrt(r * r),
    "power": lambda r: (r**2) ** 0.5,
    "norm": lambda r: jnp.linalg.norm(r[None]),
    "custom_jvp": forward_abs,
    "custom_vjp": reverse_abs,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings_of_abs_give_its_standard_error(name):
    res, plain = (mx.fit(mixed(f), 0.3, NORMALS) for f in (SPELLINGS[name], jnp.abs))
    assert res.status == "nonsmooth"
    assert_allclose([res.params, res.se], [plain.params, plain.se], rtol=1e-6)
    assert_allclose(res.se, se_of_mixed_loss(2000), rtol=0.08)


HIDDEN = {
    "sort": lambda r: jnp.sort(jnp.stack([r, -r]))[1],
    "loop": lambda r: lax.fori_loop(0, 3, lambda _, u: jnp.abs(u), r),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_kink_that_cannot_be_smoothed_is_measured_or_named(name):
    errors, messages = [], []
    for y in np.random.default_rng(1).normal(size=(4, 2000)):
        try:
            errors.append(mx.fit(mixed(HIDDEN[name]), 0.3, y).se)
        except mx.EstimationError as error:
            messages.append(str(error))
    assert errors
    assert_allclose(errors, se_of_mixed_loss(2000), rtol=0.15)
    assert all(name in message for message in messages)


def test_a_kink_in_few_of_many_rows():
    def loss(t, row):
        y, is_rare = row
        return jnp.where(is_rare, mixed(jnp.abs)(t[1], y), squared(t[0], y))

    y = np.random.default_rng(2).normal(size=100_000)
    res = mx.fit(loss, [0.0, 0.3], (y, np.arange(100_000) % 1000 == 7))
    assert res.status == "nonsmooth"
    assert_allclose(res.se[1], se_of_mixed_loss(100), rtol=0.25)


@pytest.mark.parametrize("eps", [0.0, 0.01])
def test_kinks_that_nearly_coincide(eps):
    res = mx.fit(lambda m, y: jnp.maximum(jnp.abs(y - m) - eps, 0), 0.3, NORMALS)
    assert_allclose(res.se, np.sqrt(np.pi / 2 / 2000), rtol=0.12)


def test_an_average_of_steps():
    # The SD of the estimate is 0.0066 by simulation; the steps' own slope of 0 gives 0.0233.
    average = mx.fit(squared, 0.0, NORMALS).average(lambda m, y: (y - m + 10).astype(int))
    assert_allclose(average.se, 0.0066, rtol=0.12)


def test_a_root_found_by_bisection_is_refused_and_one_found_by_newton_is_not():
    def bisected(t, x):
        def halve(_, ends):
            p = ends.mean()
            return jnp.where(x * jnp.exp(-t * p) > p, ends.at[0].set(p), ends.at[1].set(p))

        return lax.fori_loop(0, 60, halve, jnp.array([0.0, 5.0])).mean()

    def newton(t, x):
        def step(_, p):
            return p + (x * jnp.exp(-t * p) - p) / (1 + t * x * jnp.exp(-t * p))

        return lax.fori_loop(0, 12, step, 0.0)

    x = np.random.default_rng(3).uniform(0.5, 3, 500)
    y = lambertw(0.7 * x).real / 0.7 + NORMALS[:500] / 20

    def fit(root):
        def moment(t, r):
            return (r[1] - root(t, r[0]) + t / 10 - 0.07) * jnp.stack([1.0, r[0]])

        return mx.fit(mx.moments(moment), 0.5, (x, y))

    with pytest.raises(mx.EstimationError, match="inside a loop"):
        fit(bisected)
    res = fit(newton)
    p, Z = lambertw(res.params * x).real / res.params, np.c_[np.ones(500), x]
    G = (p**2 / (1 + res.params * p) + 0.1) @ Z
    g = Z * (y - p + res.params / 10 - 0.07)[:, None]
    assert_allclose(res.se, (G @ np.linalg.solve(g.T @ g, G)) ** -0.5, rtol=0.01)


def test_stop_gradient_on_an_estimate_is_named():
    def loss(t, r):
        return (r[0] - t[0]) ** 2 + (r[1] - lax.stop_gradient(t[0]) - t[1]) ** 2

    y = NORMALS[:1000]
    with pytest.raises(mx.EstimationError, match="The cause is stop_gradient"):
        mx.fit(loss, [0.0, 0.0], (y, y + NORMALS[1000:] / 10))


def test_many_fits_check_their_bread_too():
    samples = np.random.default_rng(4).normal(size=(3, 2000))
    many = mx.fit_many(mixed(forward_abs), 0.3, samples)
    assert_allclose(many.se, se_of_mixed_loss(2000), rtol=0.1)


def test_a_bandwidth_does_not_follow_an_outlier():
    x, errors = NORMALS[:300], []
    for outlier in (20.0, 500.0, 50_000.0):
        y = np.r_[outlier, (1 + 2 * x + NORMALS[300:600])[1:]]
        errors.append(mx.fit(mx.models.quantile("y ~ x", 0.98), data={"x": x, "y": y}).se)
    errors = np.array([jax.tree.leaves(se) for se in errors])
    assert_allclose(errors[1:], errors[[0, 0]], rtol=1e-3)
    # In large samples it is sqrt(q (1 - q) / n) over the density at the quantile: 0.17.
    assert (errors < 1).all()


def test_intervals_for_a_median_of_counts_cover():
    # P(y <= 3) is 0.511, so the median is 3, and that of a sample is 4 in a third of the cases.
    samples = np.random.default_rng(5).poisson(3.62, (12, 401))
    fits = [mx.fit(lambda m, y: jnp.abs(y - m), 0.3, y) for y in samples]
    assert {res.params for res in fits} == {3, 4}
    assert all(abs(res.params - 3) < 1.96 * res.se < 2 for res in fits)
    assert "tied" in " ".join(fits[0].notes)


def test_rows_that_never_leave_a_step_count_as_written():
    dose = np.maximum(NORMALS[:500], 0)
    res = mx.fit(lambda b, r: (r[1] - b * r[0]) ** 2, 0.0, (dose, dose + NORMALS[500:1000]))
    share = res.average(lambda b, r: b * r[0] > 0)
    assert_allclose(
        [share.params, share.se], [np.mean(dose > 0), np.std(dose > 0) / 500**0.5], 1e-3
    )


def test_a_share_at_or_below_a_tied_median_counts_the_ties():
    y = np.random.default_rng(6).poisson(3, 501)
    share = mx.fit(lambda m, y: jnp.abs(y - m), 0.3, y).average(lambda m, y: y <= m)
    assert_allclose([share.params, share.se], [np.mean(y <= 3), np.nan])
    assert "tied rows" in share.notes[0]


def test_a_fixed_threshold_is_no_break():
    y = np.random.default_rng(6).poisson(3, 501)
    res = mx.fit(lambda t, y: squared(t[0], y >= t[1]), [0, 3], y, fixed={"theta[1]": 3})
    assert res.status == "regular"
    assert_allclose([res.params[0], res.se[0]], [np.mean(y >= 3), np.std(y >= 3) / 501**0.5])


def test_betaln_is_smooth():
    def loglik(t, y):
        return jax.scipy.stats.betabinom.logpmf(y, 10, *jnp.exp(t))

    y = betabinom.rvs(10, 2, 3, size=200, random_state=0)
    res = mx.fit(mx.loglik(loglik), [0.0, 0.0], y)
    found = minimize(lambda t: -betabinom.logpmf(y, 10, *np.exp(t)).sum(), [0, 0], tol=1e-9)
    assert res.status == "regular"
    assert_allclose(res.estimate, found.x, atol=1e-5)


def test_a_curved_loss_with_many_parameters_is_not_refused():
    group = np.arange(1200) // 10
    for y in np.random.default_rng(7).normal(size=(6, 1200)):
        res = mx.fit(lambda m, r: jnp.sqrt(0.25 + (r[1] - m[r[0]]) ** 2), np.zeros(120), (group, y))
        assert res.status == "regular"


def test_a_seamless_join_that_is_hard_to_reach_is_no_kink():
    for seed in (10, 13, 25):
        assert mx.fit(mx.models.huber(), data=linear_data(2000, 10, seed)).status == "regular"

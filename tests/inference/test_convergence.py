"""Optimisers' rates: the constants against closed forms, and paths against the constants."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from helpers import Y4, coin, irls, least_squares, linear_data, logit, logit_data, squared
from scipy.optimize import minimize
from scipy.special import expit, lambertw

import mest_jax as mx

X, Y = logit_data()
LINEAR = linear_data()
EIGENVALUES = np.linalg.eigvalsh(LINEAR[0].T @ LINEAR[0] / 200)


@pytest.fixture(scope="module")
def constants():
    return mx.fit(logit, np.zeros(3), (X, Y)).convergence()


def test_constants_of_a_logit_match_a_separate_search(constants):
    beta, rng = irls(X, Y), np.random.default_rng(0)

    def largest(derivative, power, radius):
        def negated(z):
            v, mu = (
                z[:3] / np.linalg.norm(z[:3]),
                expit(X @ (beta + radius * z[3:] / max(np.linalg.norm(z[3:]), 1))),
            )
            return -abs(np.mean(derivative(mu) * (X @ v) ** power))

        return -min(minimize(negated, start).fun for start in rng.normal(size=(8, 6)))

    def third(mu):
        return mu * (1 - mu) * (1 - 2 * mu)

    mu = expit(X @ beta)
    eigenvalues = np.linalg.eigvalsh((X.T * mu * (1 - mu)) @ X / 200)
    assert constants.lambda_min == pytest.approx(eigenvalues[0], rel=1e-7)
    assert constants.phi3_at_estimate == pytest.approx(largest(third, 3, 0), rel=1e-4)
    assert 0.999 < constants.phi3 / largest(third, 3, constants.zeta1) < 1.03
    h_max = largest(lambda mu: mu * (1 - mu), 2, constants.zeta1)
    assert constants.h_max == pytest.approx(h_max, rel=1e-3)
    assert constants.zeta0 == constants.lambda_min / (4 * constants.phi3)
    assert constants.gamma0 == 1 / (2 * constants.h_max)
    assert constants.rho(0.1) == 1 - 0.1 * constants.lambda_min / 4
    assert constants.exact["lambda_min"] and not constants.exact["phi3"]
    assert "by search" in str(constants)
    with pytest.raises(mx.InputError, match="gamma0"):
        constants.rho(2 * constants.gamma0)


def test_the_region_is_as_large_as_its_own_constant_allows():
    # The third derivative is 4 e^r at distance r, so zeta1 solves r e^r = 1/2.
    poisson = mx.fit(lambda t, y: jnp.exp(t) - y * t, 0.0, Y4).convergence()
    assert 0.98 < poisson.zeta1 / lambertw(0.5).real <= 1
    # Here it vanishes at the estimate, and peaks at 1 / (6 sqrt 3) further out.
    even = mx.fit(lambda t, y: jnp.logaddexp(0, t) - y * t, 1.0, [1, 0, 0, 1]).convergence()
    assert even.phi3_at_estimate < 1e-12
    assert even.phi3 == pytest.approx(1 / (6 * np.sqrt(3)), rel=0.03)


def test_a_hessian_that_jumps_limits_the_region():
    def huber(m, y):
        return jnp.where(jnp.abs(y - m) < 6, (y - m) ** 2 / 2, 6 * jnp.abs(y - m) - 18)

    # From 4 to 8 the rows at 1 and 2 leave the quadratic part, and half of the curvature goes.
    assert mx.fit(huber, 0.0, Y4).convergence().zeta1 <= 4


def test_descent_within_zeta0_never_exceeds_its_bound(constants):
    beta = irls(X, Y)
    for h in np.random.default_rng(0).normal(size=(4, 3)):
        start = beta + 0.97 * constants.zeta0 * h / np.linalg.norm(h)
        step = 0.98 * constants.gamma0
        run = mx.studies.compare_solvers(logit, start, (X, Y), {"gd": mx.GradientDescent(step)})[
            "gd"
        ]
        bound = run.errors[0] * (1 - step * constants.lambda_min / 4) ** (
            np.arange(len(run.errors)) / 2
        )
        assert run.status == "converged" and (run.errors <= bound).all()
        np.testing.assert_allclose(run.bound, bound, rtol=1e-6)
        distances = run.errors[-1], step, run.errors[0]
        assert run.iterations <= constants.steps(*distances)
        assert run.iterations == pytest.approx(constants.expected_steps(*distances), rel=0.15)


def test_the_usual_five(constants):
    study = mx.studies.compare_solvers(logit, np.zeros(3), (X, Y))
    assert {run.status for run in study.runs.values()} == {"converged"} and len(study.runs) == 5
    newton, descent = study["Newton"], study["gradient descent"]
    assert newton.order == pytest.approx(2, abs=0.1)
    assert descent.order == pytest.approx(1, abs=0.01)
    assert not (newton.errors > newton.bound).any() and np.isfinite(newton.bound[-1])
    assert study["momentum"].iterations < descent.iterations
    beta = np.zeros(3)
    for error in descent.errors:
        assert error == pytest.approx(np.linalg.norm(beta - irls(X, Y)), abs=1e-13)
        beta -= constants.default_step * X.T @ (expit(X @ beta) - Y) / 200
    assert study.to_frame().loc["Newton", "iterations"] == newton.iterations
    assert len(study.plot().axes[1].lines) == 5
    plt.close("all")


def test_on_a_quadratic_the_rate_is_exact_and_a_large_step_diverges():
    steps = np.array([0.3, 1.9, 2.05]) / EIGENVALUES[-1]
    exact = np.abs(1 - np.outer(steps, EIGENVALUES)).max(1)
    solvers = [*map(mx.GradientDescent, steps), mx.Newton()]
    study = mx.studies.compare_solvers(least_squares, np.zeros(3), LINEAR, solvers)
    *descents, newton = study.runs.values()
    assert study.convergence.phi3 == 0 and study.convergence.zeta0 == np.inf
    assert newton.iterations == study.convergence.newton_steps() == 1
    assert [run.status for run in descents] == ["converged", "converged", "diverged"]
    np.testing.assert_allclose([run.rate for run in descents], exact, rtol=1e-3)
    np.testing.assert_allclose([run.predicted_rate for run in descents], exact, rtol=1e-10)

    sweep = mx.studies.sweep_steps(least_squares, np.zeros(3), LINEAR, steps, optimiser=optax.sgd)
    assert sweep.status.tolist() == [run.status for run in descents]
    assert sweep.iterations[:2].tolist() == [run.iterations for run in descents[:2]]
    np.testing.assert_allclose(sweep.rate, exact, rtol=1e-3)


def test_a_sweep_calls_a_bounded_cycle_divergence(constants):
    sweep = mx.studies.sweep_steps(logit, np.zeros(3), (X, Y), max_steps=500)
    is_stable = sweep.steps < 2 / constants.lambda_max
    np.testing.assert_array_equal(sweep.status == "diverged", ~is_stable)
    np.testing.assert_allclose(sweep.rate[is_stable], sweep.predicted_rate[is_stable], rtol=0.02)
    assert sweep.best_step == sweep.steps[sweep.predicted_rate.argmin()]


@pytest.mark.parametrize("solver", [None, mx.GradientDescent(0.01)])
def test_basins_of_two_wells(solver):
    grid = {"theta": np.r_[-50, np.linspace(-3, 3, 70)]}
    study = mx.studies.basins(lambda t, y: (t**2 - y) ** 2, 1.0, Y4, grid, solver=solver)
    np.testing.assert_allclose(np.sort(study.optima[:, 0]), [-2, 2])
    outside = (
        np.abs(grid["theta"]) > 2 / np.sqrt(3) if solver is None else np.abs(grid["theta"]) <= 3
    )
    np.testing.assert_allclose(
        study.optima[study.basin[outside], 0], 2 * np.sign(grid["theta"][outside])
    )
    assert (study.basin < 0).sum() == (solver is not None)


def test_equations_are_descended_as_a_sum_of_squares():
    constants = mx.fit(mx.equations(lambda t, y: jnp.exp(t) - y), 0.0, Y4).convergence()
    # The derivatives of (e^t - 4)^2 / 2 at log 4.
    assert (constants.lambda_min, constants.phi3_at_estimate) == pytest.approx((16, 48))


def test_refusals():
    with pytest.raises(mx.InputError, match="regular"):
        mx.fit(mx.loglik(coin), 0.5, [1, 1, 1, 1], bounds=(0, 1)).convergence()
    with pytest.raises(mx.InputError, match="estimate already"):
        mx.studies.compare_solvers(squared, 4.0, Y4)
    with pytest.raises(mx.InputError, match="positive numbers"):
        mx.studies.sweep_steps(squared, 0.0, Y4, [0.1, -1])
    with pytest.raises(mx.InputError, match="not a parameter"):
        mx.studies.basins(squared, 0.0, Y4, {"mu": [0, 1]})

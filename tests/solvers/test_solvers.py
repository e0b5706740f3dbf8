"""Every solver reaches the same verified point, or says that it did not."""

import numpy as np
import optax
import pytest
from helpers import (
    Y4,
    assert_cov,
    assert_within_se,
    irls,
    least_squares,
    linear_data,
    logit,
    logit_data,
    logit_score,
    squared,
)
from numpy.testing import assert_allclose

import mest_jax as mx

SOLVERS = {
    "newton": mx.Newton(),
    "fixed step": mx.GradientDescent(2.0),
    "automatic step": mx.GradientDescent(),
    "lbfgs": mx.LBFGS(),
    "adam": optax.adam(0.05),
    "momentum": optax.sgd(1.0, momentum=0.5),
    "optax lbfgs": optax.lbfgs(),
}


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize("model", [logit, mx.equations(logit_score)], ids=["loss", "equations"])
def test_same_answer_with_a_trace(name, model):
    X, y = logit_data()
    res = mx.fit(model, [1, 0, 0], (X, y), solver=SOLVERS[name])
    assert_within_se(res.estimate, irls(X, y), res.se)
    assert_cov(res.cov, mx.fit(model, [0, 0, 0], (X, y)).cov, 1e-6)
    trace = res.trace
    assert trace.estimates[0].tolist() == [1, 0, 0]
    assert_allclose(trace.estimates[-1], res.estimate)
    assert_allclose(trace.gradient_norms[1], np.linalg.norm(res.scores(trace.estimates[1]).mean(0)))
    assert len(trace.estimates) == len(trace.objectives) == len(trace.gradient_norms)
    if model is logit and name in ("newton", "automatic step", "lbfgs"):
        assert (np.diff(trace.objectives) < 1e-14).all()


def test_a_fixed_step_follows_the_textbook_recursion():
    path = mx.fit(squared, 0, Y4, solver=mx.GradientDescent(0.01)).trace.estimates[:-1, 0]
    assert len(path) > 600
    assert_allclose(path, 4 * (1 - 0.98 ** np.arange(len(path))), atol=1e-12)


@pytest.mark.parametrize(
    ("solver", "message"),
    [
        (mx.GradientDescent(1.5), "step is too large"),
        (mx.GradientDescent(1e-4, max_steps=50), "ran out of steps"),
        (mx.Optax(optax.sgd(1e-4), max_steps=50), "ran out of steps"),
        (mx.Newton(max_steps=1), "not converged after 1 steps"),
    ],
)
def test_an_unfinished_run_is_an_error_with_its_trace(solver, message):
    with pytest.raises(mx.EstimationError, match=message) as raised:
        mx.fit(squared, 0, Y4, solver=solver)
    assert raised.value.trace.estimates[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["automatic step", "lbfgs"])
def test_bounds_fixed_values_and_verdicts_apply_to_every_solver(name):
    X, y = linear_data()
    options = {"bounds": {"theta[1]": (2, 3)}, "fixed": {"theta[0]": 1}}
    got, want = (
        mx.fit(least_squares, [0, 0, 0], (X, y), solver=s, **options) for s in (SOLVERS[name], None)
    )
    assert got.status == want.status == "boundary"
    assert_allclose(got.estimate, want.estimate, atol=1e-7)
    res = mx.fit(least_squares, np.zeros(4), (X[:, [0, 1, 2, 2]], y), solver=SOLVERS[name])
    assert res.status == "singular"
    with pytest.raises(mx.EstimationError):
        mx.fit(logit, [0, 0, 0], (X, X[:, 1] > 0), solver=SOLVERS[name])


def test_lbfgs_on_many_rows_in_unequal_units():
    X, y = logit_data(40_000)
    res = mx.fit(logit, np.zeros(3), (X * [1, 1e6, 1e-4], y), solver=mx.LBFGS())
    assert_within_se(res.estimate, irls(X, y) / [1, 1e6, 1e-4], res.se)


def test_solver_arguments_are_checked():
    for make in (lambda: mx.GradientDescent(-1), lambda: mx.Newton(0), lambda: mx.LBFGS(2.5)):
        with pytest.raises(mx.InputError):
            make()

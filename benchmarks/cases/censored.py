"""Censored and asymmetric regressions, beside a plain JAX Newton's method with its sandwich.

Of the libraries only delicatessen has these, and it is slower than that.
"""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr

import mest_jax as mx
from benchmarks import problems
from benchmarks.cases.models import coefficients
from benchmarks.harness import versus

# Each standard distribution's log density, log survival function and random draws.
ERRORS = {
    "weibull": (
        lambda z: z - jnp.exp(z),
        lambda z: -jnp.exp(z),
        lambda rng, n: -rng.gumbel(size=n),
    ),
    "lognormal": (lambda z: -z * z / 2, lambda z: log_ndtr(-z), lambda rng, n: rng.normal(size=n)),
    "loglogistic": (
        lambda z: z - 2 * jax.nn.softplus(z),
        lambda z: -jax.nn.softplus(z),
        lambda rng, n: rng.logistic(size=n),
    ),
}


@cache
def _step(loss):
    def step(theta, data):
        def objective(t):
            return jax.vmap(loss, (None, 0))(t, data).sum()

        gradient, hessian = jax.grad(objective)(theta), jax.hessian(objective)(theta)
        move = jnp.linalg.solve(hessian, gradient)
        return theta - move / jnp.maximum(1, 2 * jnp.abs(move).max()), move @ gradient, hessian

    def errors(theta, data, hessian):
        scores, inverse = jax.vmap(jax.grad(loss), (None, 0))(theta, data), jnp.linalg.inv(hessian)
        return jnp.sqrt(jnp.diag(inverse @ (scores.T @ scores) @ inverse))

    return jax.jit(step), jax.jit(errors)


def plain_newton(loss, X, y, *others, has_scale=True):
    """Steps of limited length from least squares; the estimates and their standard errors."""
    theta, (step, errors), decrement = np.linalg.solve(X.T @ X, X.T @ y), _step(loss), np.inf
    theta = np.r_[theta, np.log(np.std(y - X @ theta))] if has_scale else theta
    with jax.enable_x64(True):
        data = jax.device_put((X, y, *others))
        while abs(decrement) > 1e-4:
            theta, decrement, hessian = step(theta, data)
        return np.asarray(theta), np.asarray(errors(theta, data, hessian))


def against_newton(work, model, X, y, theirs):
    return versus(
        f"{work}, n = {len(y):,}, p = {X.shape[1]}",
        "plain JAX",
        partial(mx.fit, model, data=(X, y)),
        theirs,
        lambda res, found: coefficients(res, found[0]),
    )


def latent(n, p, distribution):
    rng, X = np.random.default_rng(11), problems.simulate("linear", n, p, seed=11)[0]
    return X, X @ rng.normal(size=p) / np.sqrt(p) + 0.7 * ERRORS[distribution][2](rng, n)


def right_censored(distribution):
    log_density, log_survival, _ = ERRORS[distribution]

    def loss(params, row):
        x, y, event = row
        z = (y - x @ params[:-1]) * jnp.exp(-params[-1])
        return -jnp.where(event, log_density(z) - params[-1], log_survival(z))

    return loss


def tobit(n, p):
    X, y = latent(n, p, "lognormal")
    limit, loss = float(np.quantile(y, 0.7)), right_censored("lognormal")
    y, model = np.minimum(y, limit), mx.models.tobit(lower=None, upper=limit)
    yield against_newton("`tobit`", model, X, y, lambda: plain_newton(loss, X, y, y < limit))


def survival(distribution, n, p):
    X, y = latent(n, p, distribution)
    ends = np.random.default_rng(12).normal(y.mean() + 1.5, 1, n)
    time, event, loss = np.exp(np.minimum(y, ends)), y < ends, right_censored(distribution)
    yield against_newton(
        f"`accelerated_failure_time`, {distribution}",
        mx.models.accelerated_failure_time(event=event, distribution=distribution),
        X,
        time,
        lambda: plain_newton(loss, X, np.log(time), event),
    )


def expectile(n, p, tau):
    def loss(beta, row):
        residual = row[1] - row[0] @ beta
        return jnp.abs(tau - (residual < 0)) * residual**2

    X, y = problems.simulate("linear", n, p, seed=11)
    theirs = partial(plain_newton, loss, X, y, has_scale=False)
    yield against_newton("`expectile`", mx.models.expectile(tau=tau), X, y, theirs)


JOBS = {
    "tobit": lambda: tobit(220_000, 8),
    "weibull": lambda: survival("weibull", 330_000, 7),
    "lognormal": lambda: survival("lognormal", 140_000, 12),
    "loglogistic": lambda: survival("loglogistic", 260_000, 5),
    "expectile": lambda: expectile(280_000, 9, 0.8),
}

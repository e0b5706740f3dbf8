"""The functions and simulated data of the benchmarks, and a plain JAX bootstrap."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np


def logit(beta, row):
    x, y = row
    eta = x @ beta
    return jnp.logaddexp(0.0, eta) - y * eta


def least_squares(beta, row):
    x, y = row
    return (y - x @ beta) ** 2


def poisson(beta, row):
    x, y = row
    eta = x @ beta
    return jnp.exp(eta) - y * eta


def decay(x, floor, height, rate, exp=np.exp):
    return floor + height * exp(-rate * x)


def decay_loss(theta, row):
    return (row[1] - decay(row[0], *theta, jnp.exp)) ** 2


def decay_data(n):
    rng = np.random.default_rng(7)
    x = rng.uniform(0, 5, n)
    return x, decay(x, 0.5, 2.5, 1.3) + rng.normal(0, 0.3, n)


def check(tau):
    def loss(beta, row):
        x, y = row
        residual = y - x @ beta
        return residual * (tau - (residual < 0))

    return loss


def simulate(family, n, p, seed=0):
    """An intercept, correlated normal covariates, and a response of the given family."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    X[:, 1:] += 0.5 * X[:, :1]
    X[:, 0] = 1
    eta = X @ rng.normal(size=p) / np.sqrt(p)
    if family == "logit":
        return X, (rng.random(n) < 1 / (1 + np.exp(-eta))).astype(float)
    if family == "poisson":
        return X, rng.poisson(np.exp(eta / 2)).astype(float)
    return X, eta + rng.standard_t(5, n) * (1 + np.abs(X[:, -1]) / 2)


def plain_vmap(loss, estimate, data, weights, batch):
    """Refit under each row of `weights` by `vmap` of warm-started Newton with `jax.hessian`."""
    with jax.enable_x64(True):
        data = jax.device_put(data)
        batches = (weights[k : k + batch] for k in range(0, len(weights), batch))
        return np.concatenate([_newton(loss)(estimate, data, w) for w in batches])


@cache
def _newton(loss):
    def refit(start, data, weights):
        def objective(theta):
            return weights @ jax.vmap(loss, (None, 0))(theta, data)

        def step(state):
            theta, _ = state
            gradient = jax.grad(objective)(theta)
            move = jnp.linalg.solve(jax.hessian(objective)(theta), gradient)
            return theta - move, move @ gradient

        # After a step of under 0.01 standard errors, about 1e-5 of one is left.
        return jax.lax.while_loop(lambda state: state[1] > 1e-4, step, (start, jnp.inf))[0]

    return jax.jit(jax.vmap(refit, (None, None, 0)))

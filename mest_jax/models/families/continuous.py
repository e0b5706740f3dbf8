"""Regressions for a continuous response."""

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.models.formulas.inputs import Formula
from mest_jax.models.recipes.log_densities import (
    MODERATE,
    beta_log_density,
    gamma_log_density,
    log_normal_density,
)
from mest_jax.models.recipes.regression import Predictor, regression
from mest_jax.models.recipes.single import Single
from mest_jax.models.recipes.starting_values import (
    least_squares,
    level,
    location_and_spread,
    log_level,
    offsets,
)
from mest_jax.models.settings import number
from mest_jax.models.stages.links import INVERSES
from mest_jax.models.stages.plan import Plan, StageData
from mest_jax.models.stages.row import ModelRow
from mest_jax.problem.model import Model, loglik
from mest_jax.types import PerRow

_MARGIN = 0.01  # It tames values next to 0 or 1, but would hide a high precision.
_MODERATE_PRECISION = MODERATE / 100


def linear(formula: Formula = None, *, offset: PerRow = None, ridge: float = 0.0) -> Single:
    """Least squares: the loss is `(y - x @ beta)^2 / 2`.

    Args:
        formula: Such as "y ~ x * g". Or a pair `(X, y)`, each an array or column names; or
            None, for `data=(X, y)`. An array gets no intercept added.
        offset: A column's name, an expression of columns, or an array, added to `x @ beta`.
        ridge: Adds `ridge * sum(beta ** 2) / 2` to the total loss, leaving out the intercept.

    Example:
        >>> import mest_jax as mx
        >>> res = mx.fit(mx.models.linear("y ~ x"), data={"x": [0, 1, 2, 3], "y": [1, 2, 4, 9]})
        >>> print(res.names, res.estimate.round(6))
        ['Intercept', 'x'] [0.1 2.6]
    """

    def plan(seen: StageData, eta: Predictor) -> Plan:
        model = Model(lambda beta, row: (row.y - eta(beta, row)) ** 2 / 2, "loss")
        start = level(seen["x"], seen.mean(seen["y"]) - seen.mean(offsets(seen)))
        return eta.plan(model, "linear regression", start, has_one_root=True)

    return regression(formula, plan, offset, ridge)


def gaussian(formula: Formula = None, *, offset: PerRow = None, ridge: float = 0.0) -> Single:
    """The normal likelihood with mean `x @ beta`. The last parameter is `log_sigma`.

    A column alone gives its mean and spread. Otherwise the arguments are those of `linear`.
    """

    def plan(seen: StageData, eta: Predictor) -> Plan:
        def log_density(params: jax.Array, row: ModelRow) -> jax.Array:
            z = (row.y - eta(params, row)) * jnp.exp(-params[-1])
            return log_normal_density(z) - params[-1]

        start, spread = location_and_spread(seen, seen["y"])
        return eta.plan(loglik(log_density), "Gaussian", start, more={"log_sigma": spread})

    return regression(formula, plan, offset, ridge)


def gamma(
    formula: Formula = None, *, offset: PerRow = None, exposure: PerRow = None, ridge: float = 0.0
) -> Single:
    """The gamma likelihood with mean `exp(x @ beta)`. The last parameter is `log_shape`.

    The arguments are those of `poisson`.
    """

    def plan(seen: StageData, eta: Predictor) -> Plan:
        seen.require("y", seen["y"] > 0, "be positive")

        def log_density(params: jax.Array, row: ModelRow) -> jax.Array:
            return gamma_log_density(row.y, eta(params, row), params[-1])

        start, spread = location_and_spread(seen, np.log(seen["y"]))
        more = {"log_shape": max(-2 * spread, -1.0)}
        return eta.plan(loglik(log_density), "gamma regression", start, "exp", more)

    return regression(formula, plan, offset, ridge, exposure=exposure)


def tweedie(
    formula: Formula = None,
    *,
    power: float = 1.5,
    offset: PerRow = None,
    exposure: PerRow = None,
    ridge: float = 0.0,
) -> Single:
    """The quasi-likelihood for mean `mu = exp(x @ beta)` and variance proportional to `mu^power`.

    The score is `(y - mu) mu^(1 - power) x`. A power of 1 is quasi-Poisson and 2 is gamma; those
    between suit amounts with exact zeros. The other arguments are those of `poisson`.
    """
    power = 1.0 if power == 1 else number(power, "power", low=1)

    def plan(seen: StageData, eta: Predictor) -> Plan:
        y = seen["y"]
        seen.require("y", y >= 0 if power < 2 else y > 0, f"be {'zero or ' * (power < 2)}positive")

        def loss(beta: jax.Array, row: ModelRow) -> jax.Array:
            log_mu = eta(beta, row)
            return _integral(log_mu, 2 - power) - row.y * _integral(log_mu, 1 - power)

        title = f"Tweedie regression of power {power:g}"
        return eta.plan(Model(loss, "loss"), title, log_level(seen), "exp", has_one_root=power <= 2)

    return regression(formula, plan, offset, ridge, exposure=exposure)


def beta(formula: Formula = None, *, offset: PerRow = None, ridge: float = 0.0) -> Single:
    """Beta regression with mean `mu = expit(x @ beta)` and variance `mu (1 - mu) / (1 + phi)`.

    The last parameter is `log_precision`, the log of phi. The arguments are those of `linear`.
    """

    def plan(seen: StageData, eta: Predictor) -> Plan:
        y = seen["y"]
        rule = "lie strictly between 0 and 1 (mx.models.logistic takes both ends)"
        seen.require("y", (y > 0) & (y < 1), rule)

        def precision_and_start(margin: float) -> tuple[float, np.ndarray]:
            logits = np.log((y + margin) / (1 - y + margin))
            start = least_squares(seen["x"], logits - offsets(seen))
            mu = INVERSES["expit"].value(seen["x"] @ start + offsets(seen))
            return seen.mean(mu * (1 - mu)) / (seen.mean((y - mu) ** 2) or 1.0), start

        with np.errstate(over="ignore"):
            guesses = map(precision_and_start, (_MARGIN, 0.0))
            precision, start = max(guesses, key=lambda found: found[0])
        is_moderate = precision < _MODERATE_PRECISION

        def log_density(params: jax.Array, row: ModelRow) -> jax.Array:
            return beta_log_density(row.y, eta(params, row), params[-1], is_moderate)

        more = {"log_precision": np.log(max(precision - 1, 0.5))}
        return eta.plan(loglik(log_density), "beta regression", start, "expit", more)

    return regression(formula, plan, offset, ridge)


def _integral(log_mu: jax.Array, exponent: float) -> jax.Array:
    """An antiderivative of `exp(exponent * log_mu)`."""
    return jnp.exp(exponent * log_mu) / exponent if exponent else log_mu

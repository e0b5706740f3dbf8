"""Regressions for a binary response or a proportion."""

from dataclasses import replace
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr

from mest_jax.models.formulas.columns import LAST_DIGIT
from mest_jax.models.formulas.inputs import Formula
from mest_jax.models.recipes.log_densities import (
    MODERATE,
    Elementwise,
    log_expit,
    log_factorial,
    poisson_excess,
    saturated,
    softplus,
)
from mest_jax.models.recipes.regression import (
    Predictor,
    regression,
    with_constant,
    without_likelihood,
)
from mest_jax.models.recipes.single import Single
from mest_jax.models.recipes.starting_values import level, offsets
from mest_jax.models.stages.plan import Plan, StageData
from mest_jax.models.stages.row import ModelRow
from mest_jax.problem.model import loglik
from mest_jax.types import PerRow

_LEAST_SHARE = 1e-6  # Keeps the start finite if all rows agree.


def logistic(
    formula: Formula = None, *, trials: PerRow = None, offset: PerRow = None, ridge: float = 0.0
) -> Single:
    """Logistic regression: `P(y = 1) = expit(x @ beta)`.

    A response with values between 0 and 1 is fitted as a fraction, by quasi-likelihood.

    Args:
        trials: A column's name or an array. The response then counts the successes among them.
            A row of no trials adds nothing.

    The other arguments are those of `linear`.
    """

    def plan(seen: StageData, eta: Predictor) -> Plan:
        is_counted = "trials" in seen

        def kernel(beta: jax.Array, row: ModelRow) -> jax.Array:
            linear = eta(beta, row)
            gain, normaliser = row.y * linear, softplus(linear)
            return gain - (row.trials * normaliser if is_counted else normaliser)

        share = _share(seen)
        start = level(seen["x"], np.log(share / (1 - share)) - seen.mean(offsets(seen)))
        own = eta.plan(loglik(kernel), "logistic regression", start, "expit")
        return _binomial(seen, own, log_expit)

    return regression(formula, plan, offset, ridge, trials=trials)


def probit(
    formula: Formula = None, *, trials: PerRow = None, offset: PerRow = None, ridge: float = 0.0
) -> Single:
    """Probit regression: `P(y = 1) = Phi(x @ beta)`. The arguments are those of `logistic`."""

    def plan(seen: StageData, eta: Predictor) -> Plan:
        is_counted = "trials" in seen
        is_binary = not is_counted and seen.whole("y").all()

        def kernel(beta: jax.Array, row: ModelRow) -> jax.Array:
            linear = eta(beta, row)
            if is_binary:
                return log_ndtr((2 * row.y - 1) * linear)
            failures = (row.trials if is_counted else 1) - row.y
            return row.y * log_ndtr(linear) + failures * log_ndtr(-linear)

        start = level(seen["x"], NormalDist().inv_cdf(_share(seen)) - seen.mean(offsets(seen)))
        own = eta.plan(loglik(kernel), "probit regression", start, "normal")
        return _binomial(seen, own, log_ndtr)

    return regression(formula, plan, offset, ridge, trials=trials)


def _share(seen: StageData) -> float:
    """The overall share of successes, kept off 0 and 1, once the response's range is checked."""
    is_whole, y, trials = seen.whole("y"), seen["y"], 1.0
    if "trials" in seen:
        seen.require("trials", seen.whole("trials") & (seen["trials"] >= 0), "be 0, 1, 2, ...")
        rule = "count the successes, from 0 to the number of trials"
        seen.require("y", is_whole & (np.rint(y) >= 0) & (np.rint(y) <= seen["trials"]), rule)
        trials = seen.mean(seen["trials"]) or 1.0
    else:
        rule = "lie between 0 and 1, unless trials= is given"
        seen.require("y", (y >= -LAST_DIGIT) & (y <= 1 + LAST_DIGIT), rule)
    return float(np.clip(seen.mean(y) / trials, _LEAST_SHARE, 1 - _LEAST_SHARE))


def _binomial(seen: StageData, plan: Plan, log_cdf: Elementwise) -> Plan:
    y, plan = seen["y"], replace(plan, has_one_root=True)
    if "trials" not in seen:
        return without_likelihood(plan, "fractional ") if ((y > 0) & (y < 1)).any() else plan
    if (n := seen["trials"]).max() <= MODERATE:
        return with_constant(plan, log_factorial(n) - log_factorial(y) - log_factorial(n - y))

    def excess(beta: jax.Array, row: ModelRow) -> jax.Array:
        """A binomial is two Poisson counts, given their sum."""
        linear, log_n = plan.quantities["link"].function(beta, row), jnp.log(row.trials)
        successes = poisson_excess(row.y, log_n + log_cdf(linear))
        return successes + poisson_excess(row.trials - row.y, log_n + log_cdf(-linear))

    constant = saturated(y) + saturated(n - y) - saturated(n)
    return with_constant(replace(plan, model=loglik(excess)), constant)

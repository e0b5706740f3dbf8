"""Regressions for counts."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.errors import InputError
from mest_jax.models.formulas.inputs import Design, Formula, design
from mest_jax.models.recipes.log_densities import (
    MODERATE,
    log_factorial,
    negative_binomial_excess,
    negative_binomial_kernel,
    poisson_excess,
    poisson_kernel,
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
from mest_jax.models.recipes.starting_values import (
    is_overdispersed,
    level,
    log_level,
    negative_binomial_start,
)
from mest_jax.models.settings import choice
from mest_jax.models.stages.plan import Plan, Quantity, StageData
from mest_jax.models.stages.row import ModelRow
from mest_jax.problem.model import loglik
from mest_jax.types import PerRow

_NO_OVERDISPERSION = "If log_theta grows without end, the counts are not overdispersed: use Poisson"
_NO_INFLATION = "If a zero: coefficient falls without end, there are no excess zeros to explain."


def poisson(
    formula: Formula = None, *, offset: PerRow = None, exposure: PerRow = None, ridge: float = 0.0
) -> Single:
    """Poisson regression with mean `exp(x @ beta)`.

    A response that is not whole is fitted by quasi-likelihood, with the same estimating equations.

    Args:
        exposure: A column's name, an expression or an array, which multiplies the mean. A row
            of no exposure and no count adds nothing.

    The other arguments are those of `linear`.
    """

    def plan(seen: StageData, eta: Predictor) -> Plan:
        is_whole = seen.whole("y").all()
        seen.require("y", seen["y"] >= 0, "be zero or positive")
        kernel, constant = _poisson(seen["y"]) if is_whole else (poisson_kernel, None)
        model = loglik(lambda beta, row: kernel(row.y, eta(beta, row)))
        own = eta.plan(model, "Poisson regression", log_level(seen), "exp", has_one_root=True)
        if constant is None:
            return without_likelihood(own, "quasi-")
        return with_constant(own, constant)

    return regression(formula, plan, offset, ridge, exposure=exposure)


def negative_binomial(
    formula: Formula = None, *, offset: PerRow = None, exposure: PerRow = None, ridge: float = 0.0
) -> Single:
    """Counts with mean `mu = exp(x @ beta)` and variance `mu + mu^2 / theta`.

    The last parameter is `log_theta`. The arguments are those of `poisson`.
    """

    def plan(seen: StageData, eta: Predictor) -> Plan:
        _require_counts(seen)
        start, log_theta = negative_binomial_start(seen)
        is_moderate = (y := seen["y"]).max() <= MODERATE and is_overdispersed(seen)
        function = negative_binomial_kernel if is_moderate else negative_binomial_excess
        kernel = eta.plan(
            loglik(lambda p, row: function(row.y, eta(p, row), p[-1])),
            "negative binomial regression",
            start,
            "exp",
            {"log_theta": log_theta},
            advice=f"{_NO_OVERDISPERSION} regression, mx.models.poisson.",
        )
        return with_constant(kernel, -log_factorial(y) if is_moderate else saturated(y))

    return regression(formula, plan, offset, ridge, exposure=exposure)


def zero_inflated(
    formula: Formula = None,
    *,
    zero: Design = "1",
    count: Literal["poisson", "negative_binomial"] = "poisson",
    offset: PerRow = None,
    exposure: PerRow = None,
    ridge: float = 0.0,
) -> Single:
    """A certain zero with probability `expit(z @ gamma)`, and otherwise a count.

    The parameters are beta, then gamma, named "zero:...", then `log_theta` if there is one.
    `predict` offers "mean", "count" (the mean of the count part) and "zero" (that probability).

    Args:
        zero: The terms or the array for z. By default, an intercept.
        count: "poisson" or "negative_binomial".

    The other arguments are those of `poisson`, and apply to the count part.
    """
    has_theta = choice(count, "count", ("poisson", "negative_binomial")) != "poisson"

    def plan(seen: StageData, eta: Predictor) -> Plan:
        _require_counts(seen)
        if (share := seen.mean(seen["y"] == 0)) == 0:
            raise InputError(f"{seen.readers['y'].what} has no zeros, so none can be in excess.")
        span = slice(len(eta.names), len(eta.names) + len(seen.names("zero")))
        plain, constant = (None, saturated(seen["y"])) if has_theta else _poisson(seen["y"])

        def zeta(params: jax.Array, row: ModelRow) -> jax.Array:
            return row.zero @ params[span]

        def log_probability(params: jax.Array, row: ModelRow) -> jax.Array:
            log_mu, odds = eta(params, row), zeta(params, row)
            if plain:
                counted = plain(row.y, log_mu)
            else:
                counted = negative_binomial_excess(row.y, log_mu, params[-1])
            return jnp.where(row.y == 0, jnp.logaddexp(odds, counted), counted) - softplus(odds)

        start, log_theta = negative_binomial_start(seen, without_zeros=True)
        gamma = level(seen["zero"], np.log(share / (2 - share)))
        more = {f"zero:{name}": g for name, g in zip(seen.names("zero"), gamma, strict=True)}
        kernel = eta.plan(
            loglik(log_probability),
            f"zero-inflated {'negative binomial' if has_theta else 'Poisson'} regression",
            start,
            more=more | ({"log_theta": log_theta} if has_theta else {}),
            quantities={
                "mean": Quantity(lambda p, row: eta(p, row) - softplus(zeta(p, row)), "exp"),
                "count": Quantity(eta, "exp"),
                "zero": Quantity(zeta, "expit"),
                "link": Quantity(eta),
            },
            advice=_NO_INFLATION + f' {_NO_OVERDISPERSION} counts, count="poisson".' * has_theta,
        )
        return with_constant(kernel, constant)

    zeros = design(zero, "The design of the zeros")
    return regression(formula, plan, offset, ridge, exposure=exposure, zero=zeros)


def _poisson(y: np.ndarray) -> tuple[Callable[[jax.Array, jax.Array], jax.Array], np.ndarray]:
    """The log probability's part that has the parameters, and the rest in each row."""
    if y.max() <= MODERATE:
        return poisson_kernel, -log_factorial(y)
    return poisson_excess, saturated(y)


def _require_counts(seen: StageData) -> None:
    seen.require("y", seen.whole("y") & (np.rint(seen["y"]) >= 0), "be a count: 0, 1, 2, ...")

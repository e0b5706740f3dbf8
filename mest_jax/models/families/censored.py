"""Regressions for a censored response."""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, log_ndtr, ndtr

from mest_jax.errors import InputError
from mest_jax.models.formulas.columns import LAST_DIGIT
from mest_jax.models.formulas.inputs import Formula, Input
from mest_jax.models.recipes.log_densities import Elementwise, log_expit, log_normal_density
from mest_jax.models.recipes.regression import Predictor, regression
from mest_jax.models.recipes.single import Single
from mest_jax.models.recipes.starting_values import location_and_spread
from mest_jax.models.settings import choice, constants, number, unpack
from mest_jax.models.stages.links import INVERSES
from mest_jax.models.stages.plan import Plan, Quantity, StageData
from mest_jax.models.stages.row import ModelRow
from mest_jax.problem.model import loglik
from mest_jax.types import PerRow


class _Errors(NamedTuple):
    """The standard distribution of a log time.

    Attributes:
        inverse: The link that gives the survival probability from minus z.
        log_mean: `log E exp(sigma z)`, if it always exists.
    """

    log_density: Elementwise
    log_survival: Elementwise
    inverse: str
    median: float
    log_mean: Elementwise | None


_EXTREME = _Errors(
    lambda z: z - jnp.exp(z),
    lambda z: -jnp.exp(z),
    "loglog",
    math.log(math.log(2)),
    lambda sigma: gammaln(1 + sigma),
)
_ERRORS = {
    "weibull": _EXTREME,
    "exponential": _EXTREME,
    "lognormal": _Errors(
        log_normal_density, lambda z: log_ndtr(-z), "normal", 0, lambda s: s**2 / 2
    ),
    "loglogistic": _Errors(
        lambda z: z + 2 * log_expit(-z), lambda z: log_expit(-z), "expit", 0, None
    ),
}


def accelerated_failure_time(
    formula: Formula = None,
    *,
    event: PerRow,
    distribution: Literal["weibull", "exponential", "lognormal", "loglogistic"] = "weibull",
    offset: PerRow = None,
    ridge: float = 0.0,
) -> Single:
    """Right-censored survival times with `log(time) = x @ beta + sigma z`.

    `exp(beta)` is a ratio of times. The last parameter is `log_sigma`, unless the distribution is
    exponential; a Weibull's shape is `1 / sigma`. `predict` offers "median", "survival" with
    `time=`, and, except for the log-logistic, "mean".

    Args:
        event: A column's name, an expression such as "status == 2", or an array: 1 if the event
            was seen and 0 if the time is censored. None if no time is.
        distribution: "weibull", "exponential", "lognormal" or "loglogistic".

    The other arguments are those of `linear`.
    """
    errors = _ERRORS[choice(distribution, "distribution", _ERRORS)]
    has_sigma = distribution != "exponential"

    def plan(seen: StageData, eta: Predictor) -> Plan:
        seen.require("y", seen["y"] > 0, "be a positive time")
        events = seen.indicator("event") if "event" in seen else np.ones(seen.sample.n_rows)
        if not events.any():
            raise InputError(f"{seen.readers['event'].what} is 0 in every row: all are censored.")

        def log_sigma(params: jax.Array) -> jax.Array | float:
            return params[-1] if has_sigma else 0.0

        def standardised(params: jax.Array, row: ModelRow, time: jax.Array) -> jax.Array:
            return (jnp.log(time) - eta(params, row)) * jnp.exp(-log_sigma(params))

        def log_likelihood(params: jax.Array, row: ModelRow) -> jax.Array:
            z = standardised(params, row, row.y)
            observed = errors.log_density(z) - log_sigma(params) - jnp.log(row.y)
            return jnp.where(row.event == 1, observed, errors.log_survival(z))

        def time_at(shift: Elementwise) -> Quantity:
            return Quantity(lambda p, row: eta(p, row) + shift(jnp.exp(log_sigma(p))), "exp")

        def at_time(params: jax.Array, row: ModelRow) -> tuple[jax.Array, jax.Array]:
            is_end = (row.time == 0) | (row.time == np.inf)
            return is_end, standardised(params, row, jnp.where(is_end, 1.0, row.time))

        def survival(params: jax.Array, row: ModelRow) -> jax.Array:
            """At the times 0 and infinity it is 1 and 0, whatever the parameters."""
            is_end, z = at_time(params, row)
            return jnp.where(is_end, 1.0 * (row.time == 0), INVERSES[errors.inverse].traced(-z))

        def linked(params: jax.Array, row: ModelRow) -> jax.Array:
            is_end, z = at_time(params, row)
            return -jnp.where(is_end, jnp.log(row.time), z)

        quantities = {
            "median": time_at(lambda sigma: sigma * errors.median),
            "survival": Quantity(linked, errors.inverse, traced=survival),
            **({"mean": time_at(errors.log_mean)} if errors.log_mean else {}),
            "link": Quantity(eta),
        }
        start, spread = location_and_spread(seen, np.log(seen["y"]))
        censored = seen.sample.n_obs * seen.mean(1 - events)
        note = f"{censored:,.0f} of the times are censored." if seen.sample.weights is None else ""
        return eta.plan(
            loglik(log_likelihood),
            f"accelerated failure time ({distribution})",
            start,
            more={"log_sigma": spread} if has_sigma else {},
            columns={"event": events},
            quantities=quantities,
        ).with_note(f"{note} exp(coefficient) is a ratio of times.".strip())

    events = None if event is None else Input(event, "The event indicator")
    stage = regression(formula, plan, offset, ridge, event=events).stage
    # The time at which survival is predicted is the response, unless the caller gives another.
    return Single(replace(stage, inputs={**stage.inputs, "time": stage.inputs["y"]}))


def tobit(
    formula: Formula = None,
    *,
    lower: float | None = 0.0,
    upper: float | None = None,
    offset: PerRow = None,
    ridge: float = 0.0,
) -> Single:
    """A normal response that is recorded as `lower` or `upper` when it lies beyond them.

    The last parameter is `log_sigma`. `predict` gives the "mean" of the recorded response, or with
    "link" that of the uncensored one. None is no limit. The other arguments are those of `linear`.
    """
    low = -np.inf if lower is None or lower == -np.inf else number(lower, "lower", -np.inf)
    high = np.inf if upper is None or upper == np.inf else number(upper, "upper", low)

    def plan(seen: StageData, eta: Predictor) -> Plan:
        y = seen["y"]
        floor, ceiling = _as_recorded(low, y), _as_recorded(high, y)
        rule = f"lie between the limits {low:g} and {high:g}"
        seen.require("y", (y >= floor) & (y <= ceiling), rule)
        below, above, limits = (y == floor).sum(), (y == ceiling).sum(), constants(floor, ceiling)
        if below + above == len(y):
            raise InputError(f"{seen.readers['y'].what} is at a limit in every row.")

        def log_likelihood(params: jax.Array, row: ModelRow) -> jax.Array:
            least, most = unpack(limits)
            side = 1.0 * (row.y <= least) - 1.0 * (row.y >= most)
            z = (jnp.clip(row.y, least, most) - eta(params, row)) * jnp.exp(-params[-1])
            observed = log_normal_density(z) - params[-1]
            return jnp.where(side == 0, observed, log_ndtr(side * z))

        def mean(params: jax.Array, row: ModelRow) -> jax.Array:
            mu, sigma = eta(params, row), jnp.exp(params[-1])

            def excess(z: jax.Array) -> jax.Array:
                return sigma * (z * ndtr(z) + jnp.exp(log_normal_density(z)))

            floored = mu if np.isinf(low) else low + excess((mu - low) / sigma)
            return floored if np.isinf(high) else floored - excess((mu - high) / sigma)

        start, spread = location_and_spread(seen, y)
        note = f"Censored rows: {below:,} below and {above:,} above."
        more, offered = {"log_sigma": spread}, {"mean": Quantity(mean), "link": Quantity(eta)}
        own = eta.plan(loglik(log_likelihood), "tobit", start, more=more, quantities=offered)
        return own.with_note(note)

    return regression(formula, plan, offset, ridge)


def _as_recorded(limit: float, y: np.ndarray) -> float:
    """The limit as the data hold it, which may be in single precision or off in the last digit."""
    if np.isinf(limit):
        return limit
    nearest = y[np.argmin(np.abs(y - limit))]
    with np.errstate(over="ignore"):
        is_single = nearest == float(np.float32(limit))
    is_close = is_single or math.isclose(nearest, limit, rel_tol=LAST_DIGIT)
    return float(nearest) if is_close else limit

"""Regressions with other losses than the square."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from mest_jax.models.formulas.inputs import Formula
from mest_jax.models.recipes.regression import Predictor, regression
from mest_jax.models.recipes.single import Single
from mest_jax.models.recipes.stacking import Stack
from mest_jax.models.recipes.starting_values import level, location_and_spread, offsets
from mest_jax.models.settings import constants, number, unpack
from mest_jax.models.stages.plan import Plan, Quantity, StageData
from mest_jax.models.stages.row import ModelRow
from mest_jax.problem.model import Model
from mest_jax.types import Function, PerRow


def huber(
    formula: Formula = None,
    *,
    k: float = 1.345,
    scale: float | None = None,
    offset: PerRow = None,
    ridge: float = 0.0,
) -> Single:
    """Huber regression: the loss is quadratic within `k` scales of the fit, and linear beyond.

    Args:
        scale: A known scale. By default it is estimated, as the last parameter `log_scale`, by
            Huber's Proposal 2: the mean of `clip(residual / scale, -k, k)^2` is a normal sample's.

    The other arguments are those of `linear`.
    """
    k = number(k, "k")
    tail = math.erfc(k / math.sqrt(2))
    expected = 1 - tail + k**2 * tail - 2 * k * math.exp(-(k**2) / 2) / math.sqrt(2 * math.pi)
    settings = constants(k, expected / 2, 1.0 if scale is None else number(scale, "scale"))

    def plan(seen: StageData, eta: Predictor) -> Plan:
        def loss(params: jax.Array, row: ModelRow) -> jax.Array:
            limit, target, known = unpack(settings)
            spread = jnp.exp(params[-1]) if scale is None else known
            u = (row.y - eta(params, row)) / spread
            inner = jnp.clip(u, -limit, limit)
            rho = inner * (u - inner / 2)
            return spread * (rho + target) if scale is None else rho

        start, spread = location_and_spread(seen, seen["y"])
        more = {"log_scale": spread} if scale is None else {}
        return _located(eta, loss, "Huber regression", start, "location", more)

    return regression(formula, plan, offset, ridge)


def tukey(
    formula: Formula = None,
    *,
    k: float = 4.685,
    scale: float | None = None,
    offset: PerRow = None,
    ridge: float = 0.0,
) -> Stack:
    """Tukey's biweight, which gives no weight to residuals beyond `k` scales.

    Its loss has local minima, so it is a stack: the stage "huber" gives the start and the scale,
    and "tukey" is the minimum reached from there. The arguments are those of `huber`.
    """
    settings = constants(number(k, "k"), 1.0 if scale is None else number(scale, "scale"))

    def plan(seen: StageData, eta: Predictor) -> Plan:
        def loss(beta: jax.Array, row: ModelRow) -> jax.Array:
            limit, known = unpack(settings)
            spread = jnp.exp(row.earlier["huber"][-1]) if scale is None else known
            u = (row.y - eta(beta, row)) / (limit * spread)
            return limit**2 / 6 * jnp.where(jnp.abs(u) < 1, 1 - (1 - u**2) ** 3, 1.0)

        own = _located(eta, loss, "", np.zeros(len(eta.names)), "location")
        return replace(own, start=lambda earlier: earlier["huber"][: len(eta.names)])

    first = huber(formula, scale=scale, offset=offset, ridge=ridge).stage
    second = replace(regression(formula, plan, offset, ridge).stage, inputs=first.inputs)
    return Stack({"huber": first, "tukey": second}, "Tukey's biweight regression", "tukey")


def quantile(
    formula: Formula = None, tau: float = 0.5, *, offset: PerRow = None, ridge: float = 0.0
) -> Single:
    """The quantile `tau` of a column, or quantile regression: the loss is `r (tau - (r < 0))`.

    The other arguments are those of `linear`.
    """
    settings = constants(number(tau, "tau", 0, 1))

    def plan(seen: StageData, eta: Predictor) -> Plan:
        def loss(beta: jax.Array, row: ModelRow) -> jax.Array:
            residual = row.y - eta(beta, row)
            return residual * (unpack(settings)[0] - (residual < 0))

        start, _ = location_and_spread(seen, seen["y"])
        rest = seen["y"] - offsets(seen) - seen["x"] @ start
        start = start + level(seen["x"], np.quantile(rest[:: len(rest) // 10_000 + 1], tau))
        return _located(eta, loss, f"quantile {tau:g}", start, "quantile")

    return regression(formula, plan, offset, ridge)


def expectile(
    formula: Formula = None, tau: float = 0.5, *, offset: PerRow = None, ridge: float = 0.0
) -> Single:
    """The expectile `tau` of a column, or its regression: the loss is `|tau - (r < 0)| r^2`.

    The other arguments are those of `linear`.
    """
    settings = constants(1 - number(tau, "tau", 0, 1), tau)

    def plan(seen: StageData, eta: Predictor) -> Plan:
        def loss(beta: jax.Array, row: ModelRow) -> jax.Array:
            residual = row.y - eta(beta, row)
            below, above = unpack(settings)
            return jnp.where(residual < 0, below, above) * residual**2

        start, _ = location_and_spread(seen, seen["y"])
        return _located(eta, loss, f"expectile {tau:g}", start, "expectile")

    return regression(formula, plan, offset, ridge)


def _located(
    eta: Predictor,
    loss: Function,
    title: str,
    start: np.ndarray,
    name: str,
    more: dict[str, float] | None = None,
) -> Plan:
    """The plan of a loss whose linear predictor is the quantity `name`."""
    quantities = {name: Quantity(eta), "link": Quantity(eta)}
    return eta.plan(Model(loss, "loss"), title, start, more=more, quantities=quantities)

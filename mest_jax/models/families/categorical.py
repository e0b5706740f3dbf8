"""Regressions for a response of several categories."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import NormalDist
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr, logsumexp

from mest_jax.errors import InputError, listing
from mest_jax.models.formulas.columns import Label
from mest_jax.models.formulas.inputs import Formula
from mest_jax.models.recipes.log_densities import Elementwise, log_expit
from mest_jax.models.recipes.regression import Predictor, regression
from mest_jax.models.recipes.single import Single
from mest_jax.models.recipes.starting_values import level, offsets
from mest_jax.models.settings import choice
from mest_jax.models.stages.plan import Plan, Quantity, StageData
from mest_jax.models.stages.row import ModelRow
from mest_jax.problem.model import loglik
from mest_jax.types import Function, PerRow

_MAX_LEVELS = 500
_LINKS: dict[str, tuple[Elementwise, Callable[[np.ndarray], np.ndarray]]] = {
    "logit": (log_expit, lambda p: np.log(p / (1 - p))),
    "probit": (log_ndtr, np.vectorize(NormalDist().inv_cdf)),
}


def multinomial(formula: Formula = None, *, base: Label = None, ridge: float = 0.0) -> Single:
    """Multinomial logit: `P(y = k)` is proportional to `exp(x @ beta_k)`, with zero for the base.

    The response holds labels of any type, and the parameters are named "label:column".

    Args:
        base: The reference label. By default, the first.

    The other arguments are those of `linear`.
    """

    def plan(seen: StageData, eta: Predictor) -> Plan:
        levels, shares = _levels(seen)
        if base is not None and base not in levels:
            raise InputError(f"base must be one of {listing([repr(x) for x in levels])}.")
        first = 0 if base is None else levels.index(base)
        others = [k for k in range(len(levels)) if k != first]

        def log_probabilities(params: jax.Array, row: ModelRow) -> jax.Array:
            odds = params.reshape(len(others), -1) @ row.x
            return jax.nn.log_softmax(jnp.concatenate([odds[:first], jnp.zeros(1), odds[first:]]))

        def log_probability(params: jax.Array, row: ModelRow) -> jax.Array:
            return log_probabilities(params, row)[row.y.astype(int)]

        return Plan(
            loglik(log_probability),
            np.outer(np.log(shares[others] / shares[first]), level(seen["x"], 1.0)).ravel(),
            f"multinomial logit with base {levels[first]!r}",
            [f"{levels[k]}:{name}" for k in others for name in eta.names],
            quantities=_probabilities(log_probabilities, levels),
            slopes=np.tile(eta.slopes, len(others)),
        )

    return regression(formula, plan, NotImplemented, ridge, "labels")


def ordered(
    formula: Formula = None,
    *,
    link: Literal["logit", "probit"] = "logit",
    levels: Sequence[Label] | None = None,
    offset: PerRow = None,
    ridge: float = 0.0,
) -> Single:
    """Ordered regression: `P(y <= k) = F(cut_k - x @ beta)`. The cuts replace the intercept.

    Args:
        link: "logit" or "probit".
        levels: The labels from lowest to highest. Numbers and ordered categories need none.

    The other arguments are those of `linear`.
    """
    log_cdf, inverse_cdf = _LINKS[choice(link, "link", _LINKS)]

    def plan(seen: StageData, eta: Predictor) -> Plan:
        found, shares = _levels(seen)
        order = _order(seen, found, levels)
        labels, kept = [found[k] for k in order], np.flatnonzero(eta.slopes)
        seen.readers["y"].names = labels  # So that new rows' labels get the same ranks.
        size, count, placing = len(kept), len(labels), np.eye(len(eta.names))[:, kept]

        def latent(params: jax.Array, row: ModelRow) -> jax.Array:
            return eta.shifted(row.x @ (placing @ params[:size]), row)

        def log_probability(params: jax.Array, row: ModelRow, rank: jax.Array) -> jax.Array:
            cuts, at = params[size:], latent(params, row)
            low = jnp.where(jnp.arange(count - 1) == rank - 1, cuts, 0).sum()
            high = jnp.where(jnp.arange(count - 1) == rank, cuts, 0).sum()
            return _log_between(log_cdf, low - at, high - at, rank == 0, rank == count - 1)

        def log_probabilities(params: jax.Array, row: ModelRow) -> jax.Array:
            return jax.vmap(lambda rank: log_probability(params, row, rank))(jnp.arange(count))

        cuts = inverse_cdf(np.cumsum(shares[order])[:-1])
        return Plan(
            loglik(lambda params, row: log_probability(params, row, row.y)),
            np.r_[np.zeros(size), cuts + seen.mean(offsets(seen))],
            f"ordered {link}",
            [*(eta.names[j] for j in kept), *(f"{a}|{b}" for a, b in pairwise(labels))],
            columns={"y": np.argsort(order)[seen["y"].astype(int)].astype(float)},
            quantities=_probabilities(log_probabilities, labels) | {"link": Quantity(latent)},
            slopes=np.ones(size, bool),
        )

    return regression(formula, plan, offset, ridge, "labels")


def _log_between(
    log_cdf: Elementwise, low: jax.Array, high: jax.Array, is_first: jax.Array, is_last: jax.Array
) -> jax.Array:
    """`log(F(high) - F(low))`, as `F(high) F(-low) - F(low) F(-high)`: exact in both tails."""
    under, over = log_cdf(high), log_cdf(-low)
    overlap = jnp.where(is_first | is_last, -1.0, log_cdf(low) + log_cdf(-high) - under - over)
    inner = under + over + jnp.log(-jnp.expm1(overlap))
    return jnp.where(is_first, under, jnp.where(is_last, over, inner))


def _levels(seen: StageData) -> tuple[list[Label], np.ndarray]:
    """The response's labels, and the share of each."""
    levels = seen.names("y")
    if not 2 <= len(levels) <= _MAX_LEVELS:
        raise InputError(
            f"{seen.readers['y'].what} has {len(levels):,} distinct values, and this model needs "
            f"from 2 to {_MAX_LEVELS} categories."
        )
    totals = np.bincount(seen["y"].astype(int), seen.weights)
    return levels, totals / totals.sum()


def _order(seen: StageData, found: list[Label], levels: Sequence[Label] | None) -> list[int]:
    reader = seen.readers["y"]
    if levels is None and (reader.is_ordered or all(isinstance(x, int | float) for x in found)):
        return list(range(len(found)))
    if levels is None or not set(found) <= set(levels):
        raise InputError(
            f"{reader.what} has the labels {listing([repr(x) for x in found])}. Give their order "
            "with levels=[lowest, ..., highest], or make the column an ordered categorical."
        )
    return [found.index(label) for label in dict.fromkeys(levels) if label in found]


def _probabilities(log_probabilities: Function, levels: list[Label]) -> dict[str, Quantity]:
    def log_odds(params: jax.Array, row: ModelRow) -> jax.Array:
        own = log_probabilities(params, row)
        return own - logsumexp(jnp.where(np.eye(len(levels), dtype=bool), -jnp.inf, own), axis=1)

    return {"probabilities": Quantity(log_odds, "expit", [str(label) for label in levels])}

"""Wald intervals and p-values."""

import math
from statistics import NormalDist

import numpy as np

from mest_jax.errors import InputError
from mest_jax.inference.covariances.meat import correlation_root
from mest_jax.inference.delta_method.estimates import Estimates

_SUP_T_DRAWS = 200_000
_BLOCK_ENTRIES = 2**22


def tail(level: object) -> float:
    """The probability outside a two-sided interval, on each side."""
    if not isinstance(level, float | np.floating) or not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    return (1 - float(level)) / 2


def critical_value(level: float, df: float | np.ndarray) -> float | np.ndarray:
    if np.isinf(df).all():
        return -NormalDist().inv_cdf(tail(level))
    from scipy.special import stdtrit

    return -stdtrit(df, tail(level))


def interval(estimates: Estimates, level: float, simultaneous: bool = False) -> np.ndarray:
    """`estimate -+ quantile * se`."""
    quantile = _sup_t(estimates, level) if simultaneous else critical_value(level, estimates.df)
    return estimates.target.estimate[:, None] + np.outer(quantile * estimates.se, [-1, 1])


def statistics(estimates: Estimates) -> np.ndarray:
    """`estimate / se`, for the entries that can be zero."""
    is_tested = (estimates.se > 0) & estimates.target.can_be(0.0)
    return estimates.target.estimate / np.where(is_tested, estimates.se, np.nan)


def pvalues(statistics: np.ndarray, df: float | np.ndarray) -> np.ndarray:
    """Two-sided."""
    if np.isinf(df).all():
        return np.array([math.erfc(abs(z) / math.sqrt(2)) for z in statistics])
    from scipy.special import stdtr

    return 2 * stdtr(df, -np.abs(statistics))


def _sup_t(estimates: Estimates, level: float) -> float:
    """The quantile of the largest absolute t statistic, from a fixed set of draws."""
    known, df = estimates.se > 0, float(np.min(estimates.df))
    pointwise = float(critical_value(level, df))
    if known.sum() < 2 or not df:
        return pointwise
    factor = correlation_root(estimates.cov[np.ix_(known, known)]).T
    rng, batch = np.random.default_rng(0), max(_BLOCK_ENTRIES // int(known.sum()), 1)
    shape, starts = (min(batch, _SUP_T_DRAWS), len(factor)), range(0, _SUP_T_DRAWS, batch)
    largest = np.concatenate([np.abs(rng.normal(size=shape) @ factor).max(1) for _ in starts])
    if not math.isinf(df):
        largest /= np.sqrt(rng.chisquare(df, len(largest)) / df)
    return max(float(np.quantile(largest, level)), pointwise)

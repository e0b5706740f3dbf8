"""Wald intervals and p-values."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from mest_jax.errors import InputError
from mest_jax.inference.estimates import Estimates


def tail(level: Any) -> float:
    """The probability outside a two-sided interval, on each side."""
    if not isinstance(level, float | np.floating) or not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    return (1 - float(level)) / 2


def critical_value(level: float, df: float) -> float:
    if math.isinf(df):
        return -NormalDist().inv_cdf(tail(level))
    from scipy.special import stdtrit

    return -float(stdtrit(df, tail(level)))


def interval(estimates: Estimates, level: float) -> np.ndarray:
    """`estimate -+ quantile * se`."""
    margin = critical_value(level, estimates.df) * estimates.se
    return estimates.target.estimate[:, None] + np.outer(margin, [-1, 1])


def statistics(estimates: Estimates) -> tuple[np.ndarray, np.ndarray]:
    """`estimate / se` and its two-sided p-value."""
    statistic = estimates.target.estimate / np.where(estimates.se > 0, estimates.se, np.nan)
    if math.isinf(estimates.df):
        return statistic, np.array([math.erfc(abs(z) / math.sqrt(2)) for z in statistic])
    from scipy.special import stdtr

    return statistic, 2 * stdtr(estimates.df, -np.abs(statistic))

"""Searching an objective that jumps, such as a count of errors. Derivatives see none of it."""

import numpy as np

from mest_jax.engine import kinks
from mest_jax.solvers.attempt import attempt
from mest_jax.solvers.continuation import Family, follow, levels
from mest_jax.solvers.system import System

_LINE_SEARCHES_PER_PARAMETER = 40
_MAX_LINE_SEARCHES = 400
_STEPS_PER_LEVEL = 15


def anneal(family: Family, system: System, starts: np.ndarray) -> np.ndarray:
    """For each start, the best point met while the smoothing is taken away."""
    exact = family.unsmoothed(system)
    best, lowest = starts, exact.slope(starts).value
    schedule = levels(0.5, 0.1 / family.exact.sample.n_obs, 3)
    for found, _ in follow(family, system, starts, schedule, max_steps=_STEPS_PER_LEVEL):
        values = exact.slope(found.theta).value
        is_better = values <= np.nan_to_num(lowest, nan=np.inf)
        best = np.where(is_better[..., None], found.theta, best)
        lowest = np.where(is_better, values, lowest)
    return best


def surrogate_solution(family: Family, system: System, start: np.ndarray) -> np.ndarray:
    """The minimum of the convex surrogate; for a count of errors, the logistic regression."""
    surrogate = family.with_bandwidths(system, family.scales, "logistic")
    return attempt(surrogate, start, 50, confirm=False).theta


def refine(
    family: Family, system: System, theta: np.ndarray, frame: np.ndarray, seed: int
) -> np.ndarray:
    """Line searches over all the jumps on a line, along the axes and random directions."""
    exact, rng = family.unsmoothed(system), np.random.default_rng(seed)
    lowest = exact.slope(theta).value
    size = len(theta)
    for k in range(min(_LINE_SEARCHES_PER_PARAMETER * (size - 1) + 2, _MAX_LINE_SEARCHES)):
        direction = frame @ rng.normal(size=size)
        direction *= (np.arange(size) == k // 2 % size) | (k % 2 == 1)
        trial = exact.clip(theta + _best_distance(family, exact, theta, direction) * direction)
        value = exact.slope(trial).value
        if value <= lowest:
            theta, lowest = trial, value
    return theta


def _best_distance(
    family: Family, exact: System, theta: np.ndarray, direction: np.ndarray
) -> float:
    """The middle of the best stretch between crossings, if each u is linear along the line."""
    rows, point = exact.rows, exact.full(theta)
    u = kinks.arguments(rows, family.surfaces, point)
    slope = kinks.arguments(rows, family.surfaces, exact.full(theta + direction)) - u
    gain = kinks.jump_sizes(rows, family.surfaces, point) * np.sign(slope)
    crosses = (slope != 0) & np.isfinite(gain)
    crossings = -u[crosses] / slope[crosses]
    if len(crossings) < 2:
        return 0.0
    order = np.argsort(crossings)
    crossings, totals = crossings[order], np.cumsum(gain[crosses][order])[:-1]
    middles = (crossings[1:] + crossings[:-1]) / 2
    totals = np.where(np.diff(crossings) > 1e-9 * np.abs(middles), totals, np.inf)
    is_best = totals <= totals.min() + 1e-9 * np.abs(gain[crosses]).max()
    return float(middles[is_best][np.argmin(np.abs(middles[is_best]))])

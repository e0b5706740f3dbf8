"""Searching an objective that jumps, such as a count of errors. Derivatives see none of it."""

from dataclasses import replace
from functools import partial

import numpy as np

from mest_jax.engine.nonsmooth import kinks
from mest_jax.engine.nonsmooth.kinks import Surface
from mest_jax.problem.parameters import Parameters
from mest_jax.runtime.settings import Route
from mest_jax.solvers.methods import newton
from mest_jax.solvers.nonsmooth.continuation import follow, levels
from mest_jax.solvers.smoothing_path import LAST_LEVEL, SmoothingPath
from mest_jax.solvers.solution import NonsmoothFit, Solution, without_bread
from mest_jax.solvers.strategy.multistart import Starts, other_points
from mest_jax.solvers.system import System

_DEFAULT_STARTS = 8
_LINE_SEARCHES_PER_PARAMETER = 40
_MAX_LINE_SEARCHES = 400
_STEPS_PER_LEVEL = 15
# Crossings, or gains, that differ by less than this share are tied.
_TIED = 1e-9


def solve(
    system: System,
    surfaces: tuple[Surface, ...],
    parameters: Parameters,
    starts: Starts | None,
    seed: int,
) -> Solution:
    """The best point found; an objective that jumps offers no test of having found the best."""
    start = system.start
    smoothing = SmoothingPath.around(system, surfaces, start)
    convex = _surrogate_solution(smoothing, system, start)
    centre = convex if np.isfinite(convex).all() else start
    smoothing = SmoothingPath.around(system, surfaces, centre)
    coarse = newton.propose(smoothing.at(system, 1.0), convex, 1)
    count = _DEFAULT_STARTS if starts is None else starts
    points = np.vstack([convex, start, other_points(coarse, count, seed)])
    ends = np.array([anneal(smoothing, system, point) for point in points])
    values = np.nan_to_num([system.first_order(end).value for end in ends], nan=np.inf)
    best = ends[np.argmin(values)]
    # A classifier's loss ignores the parameters' scale, which annealing inflates without end.
    rescaled = best * np.nan_to_num(np.linalg.norm(convex) / np.linalg.norm(best), nan=1.0)
    is_scale_free = all(system.first_order(x).value == values.min() for x in (rescaled, 3 * best))
    best = rescaled if is_scale_free and convex.any() else best
    theta = _refine(smoothing, system, best, coarse.factors.right, seed)

    # Parameters in which the objective is smooth are finished without crossing any jump.
    smoothing = SmoothingPath.around(system, surfaces, theta)
    found = newton.propose(smoothing.at(system, LAST_LEVEL), theta, 30)
    if system.first_order(found.theta).value < system.first_order(theta).value:
        theta = found.theta
    trace = partial(system.trace_through, [start, best, theta])
    cause = "scale-free jump" if is_scale_free else "jump"
    coarse = replace(coarse, route=(Route.ANNEALING,))
    nonsmooth = NonsmoothFit(smoothing.exact, smoothing, coarse.factors, coarse, cause)
    return without_bread(nonsmooth, theta, trace, parameters)


def anneal(
    smoothing: SmoothingPath,
    system: System,
    starts: np.ndarray,
    first_levels: tuple[float, ...] = (0.5,),
) -> np.ndarray:
    """For each start, the best point met while the smoothing is taken away."""
    exact = smoothing.unsmoothed(system)
    best, lowest = starts, exact.first_order(starts).value
    last = 0.1 / smoothing.exact.sample.n_obs
    # Narrow smoothing stays near the start. Wider must do strictly better to take its place.
    for first in first_levels:
        to_beat = lowest if first != first_levels[0] else np.inf
        schedule = levels(first, min(last, first / 3), 4)
        for found, _ in follow(smoothing, system, starts, schedule, max_steps=_STEPS_PER_LEVEL):
            values = exact.first_order(found.theta).value
            is_better = (values <= np.nan_to_num(lowest, nan=np.inf)) & (values < to_beat)
            best = np.where(is_better[..., None], found.theta, best)
            lowest = np.where(is_better, values, lowest)
    # Past the last jump the objective is level all the way to infinity, so come back from there.
    for _ in range(200):
        nearer = (starts + best) / 2
        is_far = (np.abs(best - starts) > np.abs(starts)).any(-1)
        comes_back = is_far & (exact.first_order(nearer).value <= lowest) & starts.any(-1)
        if not comes_back.any():
            break
        best = np.where(comes_back[..., None], nearer, best)
    return best


def _surrogate_solution(smoothing: SmoothingPath, system: System, start: np.ndarray) -> np.ndarray:
    """The minimum of the convex surrogate; for a count of errors, the logistic regression."""
    surrogate = smoothing.at(system, 1.0, "logistic")
    return newton.propose(surrogate, start, 50).theta


def _refine(
    smoothing: SmoothingPath, system: System, theta: np.ndarray, frame: np.ndarray, seed: int
) -> np.ndarray:
    """Line searches over all the jumps on a line, along the axes and random directions."""
    exact, rng = smoothing.unsmoothed(system), np.random.default_rng(seed)
    lowest = exact.first_order(theta).value
    size = len(theta)
    for k in range(min(_LINE_SEARCHES_PER_PARAMETER * (size - 1) + 2, _MAX_LINE_SEARCHES)):
        direction = frame @ rng.normal(size=size)
        direction *= (np.arange(size) == k // 2 % size) | (k % 2 == 1)
        trial = exact.clip(theta + _best_distance(smoothing, exact, theta, direction) * direction)
        value = exact.first_order(trial).value
        if value <= lowest:
            theta, lowest = trial, value
    return theta


def _best_distance(
    smoothing: SmoothingPath, exact: System, theta: np.ndarray, direction: np.ndarray
) -> float:
    """The middle of the best stretch between crossings, if each u is linear along the line."""
    rows, point = exact.rows, exact.full(theta)
    u = kinks.arguments(rows, smoothing.surfaces, point)
    slope = kinks.arguments(rows, smoothing.surfaces, exact.full(theta + direction)) - u
    gain = kinks.jump_sizes(rows, smoothing.surfaces, point) * np.sign(slope)
    crosses = (slope != 0) & np.isfinite(gain)
    crossings = -u[crosses] / slope[crosses]
    if len(crossings) < 2:
        return 0.0
    order = np.argsort(crossings)
    crossings, totals = crossings[order], np.cumsum(gain[crosses][order])[:-1]
    middles = (crossings[1:] + crossings[:-1]) / 2
    totals = np.where(np.diff(crossings) > _TIED * np.abs(middles), totals, np.inf)
    is_best = totals <= totals.min() + _TIED * np.abs(gain[crosses]).max()
    return float(middles[is_best][np.argmin(np.abs(middles[is_best]))])

"""Solving from many start points at once."""

from typing import Any

import numpy as np

from mest_jax.engine.runtime import working_bytes
from mest_jax.errors import InputError
from mest_jax.problem.parameters import Parameters
from mest_jax.solvers.attempt import Attempt, attempt
from mest_jax.solvers.solution import Optimum, standard_errors, unit_frame
from mest_jax.solvers.system import System

_MAX_STEPS = 500


def read_starts(starts: Any, parameters: Parameters) -> np.ndarray | int:
    """A count of start points, or the extra points as rows."""
    if starts is None:
        return 1
    if isinstance(starts, int | np.integer) and starts >= 1:
        return int(starts)
    if (not isinstance(starts, list | tuple) and np.ndim(starts) == 0) or not len(starts):
        raise InputError(
            f"starts must be a positive count or a list of points shaped like init, not {starts!r}."
        )
    points = [parameters.layout.flatten(point, "Each point in starts") for point in starts]
    return np.array([parameters.admissible(point) for point in points])


def batch_size(system: System, at_most: int) -> int:
    """How many members Newton's method can carry at once."""
    size, tile_rows = system.rows.program.size, system.rows.shape[1]
    member_bytes = 8 * size * (40 * size + 4 * tile_rows * system.rows.program.width)
    fits = working_bytes(system.rows.device) // member_bytes
    return 2 ** int(np.log2(max(min(fits, at_most), 1)))


def explore(
    system: System, first: Attempt, starts: np.ndarray | int, seed: int, parameters: Parameters
) -> tuple[np.ndarray, tuple[Optimum, ...]]:
    """The best point reached, and the distinct solutions, best first.

    Roots cannot be ranked, so they stand in the order found, with the one from `init` first.
    """
    system = first.system
    if isinstance(starts, int):
        points = _random_points(first, parameters, starts - 1, np.random.default_rng(seed))
    else:
        points = starts[:, system.free]
    size = batch_size(system, 2 * len(points) - 1)
    ends = [(first.badness, first.regular, first.estimate, _nearness(first))]
    for begin in range(0, len(points), size):
        group = points[begin : begin + size]
        found = attempt(system, np.resize(group, (size, group.shape[1])), _MAX_STEPS)
        members = zip(found.badness, found.regular, found.estimate, _nearness(found), strict=True)
        ends += list(members)[: len(group)]

    optima: list[Optimum] = []
    for value, regular, theta, nearness in ends:
        if not regular:
            continue
        for k, known in enumerate(optima):
            if (np.abs(known.estimate[system.free] - theta) <= nearness).all():
                optima[k] = known._replace(starts=known.starts + 1)
                break
        else:
            objective = float(value) if system.is_objective else np.nan
            optima.append(Optimum(system.full(theta), objective, 1))
    if not system.is_objective:
        return (optima[0].estimate if optima else system.base)[system.free], tuple(optima)
    lowest = min(float(end[0]) for end in ends)
    limit = lowest + first.resolution
    optima.sort(key=lambda optimum: max(optimum.objective, limit))
    # A start that ends lower without converging shows that no optimum found is the best.
    return min(ends, key=lambda end: (max(end[0], limit), not end[1]))[2], tuple(optima)


def _nearness(found: Attempt) -> np.ndarray:
    """Two solutions closer than this in every parameter are the same one."""
    widths = 1e-3 * found.gap.se + 100 * found.gap.rounding
    return np.matvec(np.abs(found.diagonal.right), widths)


def _random_points(
    first: Attempt, parameters: Parameters, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Points at which the function is finite, scattered on the scales that the problem shows."""
    system = first.system
    start, lower, upper = (a[system.free] for a in (system.base, system.lower, system.upper))
    centre, spread = start, np.zeros(len(start))
    if first.regular:
        _, right, meat = unit_frame(first)
        centre = first.estimate
        spread = standard_errors(right, meat)[system.free] * np.sqrt(system.rows.sample.n_obs)
    scale = np.maximum(np.abs(start), np.abs(centre))
    scale = np.where(np.maximum(scale, spread) > 0, np.maximum(scale, spread), 1.0)
    observed = system.rows.typical_values()

    points: list[np.ndarray] = []
    for k in range(20 * count):
        width = scale * 10 ** rng.uniform(-0.5, 1.0)
        point = (start, centre, centre)[k % 3] + width * rng.normal(size=len(start))
        if k % 3 == 2:
            # Locations, such as a peak's or a component's, lie among the data.
            from_data = rng.random(len(start)) < max(rng.random(), 1 / len(start))
            point = np.where(from_data, rng.choice(observed, len(start)), centre)
        is_box = np.isfinite(upper - lower)
        point = np.where(is_box, lower + rng.random(len(start)) * (upper - lower), point)
        point = np.where(point < lower, 2 * lower - point, point)
        point = np.where(point > upper, 2 * upper - point, point)
        slope = system.slope(point)
        if np.isfinite(slope.value + slope.score.sum()):
            points.append(point)
        if len(points) == count:
            break
    return np.array(points or [start])

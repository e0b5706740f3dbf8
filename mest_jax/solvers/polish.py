"""The last steps on a function with kinks, taken on the function as written."""

import numpy as np

from mest_jax.engine import kinks
from mest_jax.solvers.attempt import Attempt
from mest_jax.solvers.continuation import LAST_LEVEL, Family
from mest_jax.solvers.system import System


def finish(
    family: Family, exact: System, found: Attempt, limit: np.ndarray
) -> tuple[np.ndarray, bool]:
    """The solution, given the last smoothed one and its limit, and whether it is the only one."""
    if any(surface.is_wall for surface in family.surfaces):
        return _up_to_the_wall(exact, found.theta, limit), True

    def better(candidate: np.ndarray, current: np.ndarray) -> np.ndarray:
        new, old = exact.slope(candidate), exact.slope(current)
        return candidate if new.value <= old.value + 1e-14 * old.size else current

    theta = better(limit, found.theta)
    reach = 1e3 * family.bandwidths(LAST_LEVEL)
    snapped = theta + _onto_kinks(family, exact, theta, reach)
    theta = better(
        exact.clip(np.where(np.abs(snapped) < 1e-6 * np.abs(theta), 0.0, snapped)), theta
    )

    # The solution can slide where smoothing alone gives curvature: in proportion to the level.
    diagonal = found.diagonal
    looseness = np.where(diagonal.pinned, 0.0, found.gap.se)
    direction = diagonal.right[:, np.argmax(looseness)] * looseness.max()
    ends = _ends_of_slide(family, exact, theta, direction, reach)
    if ends is None:
        return theta, True
    return better(theta + direction * np.mean(ends), theta), False


def _onto_kinks(family: Family, exact: System, theta: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """The smallest move that puts the rows that are all but on a kink exactly on it."""
    point = exact.full(theta)
    u = kinks.arguments(family.exact, family.surfaces, point)
    near = np.flatnonzero((np.abs(u) <= reach).any(1))
    if not len(near):
        return 0 * theta
    u, normals = kinks.normals(family.exact, family.surfaces, point, near)
    active = np.abs(u) <= reach
    normals = normals[active][:, exact.free]
    scale = np.linalg.norm(normals, axis=0)
    scale = np.where(scale > 0, scale, 1.0)
    return -np.linalg.lstsq(normals / scale, u[active])[0] / scale


def _ends_of_slide(
    family: Family, exact: System, theta: np.ndarray, direction: np.ndarray, reach: np.ndarray
) -> tuple[float, float] | None:
    """How far the point can move either way before a row meets a kink, if that changes nothing.

    Taking the middle makes the median of an even number of values the usual one.
    """
    u = kinks.arguments(family.exact, family.surfaces, exact.full(theta))
    step = 1e-3 * np.min(np.abs(theta / direction), initial=1.0, where=theta != 0)
    slope = (
        kinks.arguments(family.exact, family.surfaces, exact.full(theta + step * direction)) - u
    ) / step
    crossings = (-u / slope)[(np.abs(u) > reach) & (slope != 0)]
    if not (crossings < 0).any() or not (crossings > 0).any():
        return None
    ends = crossings[crossings < 0].max(), crossings[crossings > 0].min()
    here = exact.slope(theta)
    for end in ends:
        there = exact.slope(exact.clip(theta + 0.9 * end * direction))
        is_level = abs(there.value - here.value) <= 1e-14 * here.size
        if not is_level or not (
            exact.is_objective or np.allclose(there.score, here.score, 1e-12, 1e-15)
        ):
            return None
    return ends


def _up_to_the_wall(exact: System, inside: np.ndarray, limit: np.ndarray) -> np.ndarray:
    """The last point at which the objective is finite, on the line through both."""
    lowest = exact.slope(inside).value
    outside = (
        inside + 4 * (limit - inside) + 8 * np.sign(limit - inside) * np.spacing(np.abs(inside))
    )
    for _ in range(60):
        middle = exact.clip((inside + outside) / 2)
        value = exact.slope(middle).value
        inside, outside, lowest = (
            (middle, outside, value) if value <= lowest else (inside, middle, lowest)
        )
    return inside

"""The last steps on a function with kinks, taken on the function as written."""

from functools import cache

import numpy as np

from mest_jax.engine.kernels import FirstOrder
from mest_jax.engine.nonsmooth import kinks
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.factorisation import Factorisation
from mest_jax.solvers.linalg import TINY
from mest_jax.solvers.methods import newton
from mest_jax.solvers.smoothing_path import LAST_LEVEL, ON_KINK, SmoothingPath
from mest_jax.solvers.system import System

_MAX_STEPS = 20
# Equal to rounding: objectives as a share of their size; scores as a share, and as an amount.
_SAME_VALUE, _SAME_SCORE = 1e-14, (1e-12, 1e-15)
# A parameter that a move shrinks to the first share is zero, as is a singular value at the second.
_VANISHED, _RANK_TOLERANCE = 1e-6, 1e-10
# A slide's differencing step, and the share of the fastest row's speed that counts as staying put.
_SLIDE_STEP, _AT_REST = 1e-3, 1e-4


def finish(
    smoothing: SmoothingPath, exact: System, found: Candidate, limit: np.ndarray
) -> tuple[np.ndarray, bool]:
    """The solution, given the last smoothed one and its limit, and whether it is the only one."""
    if smoothing.is_wall.any():
        return _up_to_the_wall(exact, found.theta, limit), True

    @cache
    def evaluated(point: bytes) -> FirstOrder:
        return exact.first_order(np.frombuffer(point))

    def better(candidate: np.ndarray, current: np.ndarray) -> np.ndarray:
        new, old = evaluated(candidate.tobytes()), evaluated(current.tobytes())
        return candidate if new.value <= old.value + _SAME_VALUE * old.size else current

    theta = better(limit, found.theta)
    reach = ON_KINK * smoothing.bandwidths(LAST_LEVEL)
    snapped = theta + _onto_kinks(smoothing, exact, theta, reach, found.factors)
    snapped = np.where(np.abs(snapped) < _VANISHED * np.abs(theta), 0.0, snapped)
    theta = better(exact.clip(snapped), theta)

    # The solution can slide where smoothing alone gives curvature: in proportion to the level.
    factors = found.factors
    looseness = np.where(factors.pinned, 0.0, found.gap.se)
    direction = factors.right[:, np.argmax(looseness)] * looseness.max()
    ends = _ends_of_slide(smoothing, exact, theta, direction, reach)
    if ends is None:
        return theta, True
    return better(theta + direction * np.mean(ends), theta), False


def with_exact_followers(smoothing: SmoothingPath, exact: System, theta: np.ndarray) -> np.ndarray:
    """Solve as written for the parameters that read a step but do not place it.

    Smoothing shares a row on a step between its sides. That suits the equation that put it there,
    as a median's, but not that of a share at or below the median.
    """
    if exact.is_objective:
        return theta
    point, identity = exact.full(theta), np.eye(len(theta))
    u = kinks.arguments(smoothing.exact, smoothing.surfaces, point)
    reach = ON_KINK * smoothing.bandwidths(LAST_LEVEL)
    if not len(near := np.flatnonzero((np.abs(u) <= reach).any(1))):
        return theta
    rows, frame = kinks.some_of(smoothing.exact, near), exact.frame(identity, identity)
    normals = kinks.linear_terms(rows, smoothing.surfaces, point, *frame)[1 : len(theta) + 1]
    jacobian = exact.plain_second_order(theta).jacobian
    follows = ~normals.any((1, 2)) & jacobian.any(0)
    # Those that enter another parameter's equation would disturb it.
    while (leads := follows & jacobian[~follows].any(0)).any():
        follows &= ~leads
    if not follows.any():
        return theta
    rest = exact.holding(exact.free[~follows], point, exact.equations[~follows])
    found = newton.propose(rest, theta[follows], _MAX_STEPS)
    return rest.full(found.estimate)[exact.free] if found.is_stationary else theta


def _onto_kinks(
    smoothing: SmoothingPath,
    exact: System,
    theta: np.ndarray,
    reach: np.ndarray,
    factors: Factorisation,
) -> np.ndarray:
    """The move that puts the rows all but on a kink exactly on it.

    It is the response to a change in those rows' shares of each side, so it disturbs no equation.
    """
    point, size = exact.full(theta), len(theta)
    u = kinks.arguments(smoothing.exact, smoothing.surfaces, point)
    near = np.flatnonzero((np.abs(u) <= reach).any(1))
    if not len(near):
        return 0 * theta
    frame = exact.frame(factors.left * factors.compliance[:, None], factors.right)
    rows = kinks.some_of(smoothing.exact, near)
    terms = kinks.linear_terms(rows, smoothing.surfaces, point, *frame)
    u, normals, jumps, _ = np.split(terms[:, np.abs(terms[0]) <= reach[:, None]], [1, size + 1, -1])
    span, sizes, _ = np.linalg.svd(jumps / (np.linalg.norm(jumps, axis=0) + TINY), False)
    span = span[:, sizes > _RANK_TOLERANCE * sizes.max(initial=0.0)]
    scale = np.linalg.norm(normals, axis=0) + TINY
    shares = np.linalg.lstsq((normals / scale).T @ span, u[0] / scale, _RANK_TOLERANCE)[0]
    return -factors.right @ span @ shares


def _ends_of_slide(
    smoothing: SmoothingPath,
    exact: System,
    theta: np.ndarray,
    direction: np.ndarray,
    reach: np.ndarray,
) -> tuple[float, float] | None:
    """How far the point can move either way before a row meets a kink, if that changes nothing.

    Taking the middle makes the median of an even number of values the usual one.
    """
    u = kinks.arguments(smoothing.exact, smoothing.surfaces, exact.full(theta))
    step = _SLIDE_STEP * np.min(np.abs(theta / direction), initial=1.0, where=theta != 0)
    ahead = exact.full(theta + step * direction)
    slope = (kinks.arguments(smoothing.exact, smoothing.surfaces, ahead) - u) / step
    crossings = (-u / slope)[(np.abs(u) > reach) & (slope != 0)]
    # A slide keeps the rows that are on a kink there.
    if (np.abs(slope[np.abs(u) <= reach]) > _AT_REST * np.abs(slope).max()).any():
        return None
    if not (crossings < 0).any() or not (crossings > 0).any():
        return None
    ends = crossings[crossings < 0].max(), crossings[crossings > 0].min()
    here = exact.first_order(theta)
    for end in ends:
        there = exact.first_order(exact.clip(theta + 0.9 * end * direction))
        is_level = abs(there.value - here.value) <= _SAME_VALUE * here.size
        is_balanced = exact.is_objective or np.allclose(there.score, here.score, *_SAME_SCORE)
        if not (is_level and is_balanced):
            return None
    return ends


def _up_to_the_wall(exact: System, inside: np.ndarray, limit: np.ndarray) -> np.ndarray:
    """The last point at which the objective is finite, on the line through both."""
    lowest = exact.first_order(inside).value
    way = limit - inside
    outside = inside + 4 * way + 8 * np.sign(way) * np.spacing(np.abs(inside))
    for _ in range(60):
        middle = exact.clip((inside + outside) / 2)
        value = exact.first_order(middle).value
        if value <= lowest:
            inside, lowest = middle, value
        else:
            outside = middle
    return inside

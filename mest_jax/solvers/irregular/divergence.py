"""Finding the parameters that a fit sends to infinity.

Each function returns, for all parameters, the sign in which they diverge, or 0.
"""

from functools import cache, partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mest_jax.runtime.perturb import irregular_pattern
from mest_jax.solvers.candidate import SUM_ROUNDING, Candidate
from mest_jax.solvers.methods import newton
from mest_jax.solvers.system import System

_MAX_TESTED = 300
# A divergence is followed these shares further, where rounding error may be a few times larger.
_FURTHER = (0.02, 0.3)
_NOISE_MARGIN = 30.0
_PROFILE_STEPS = 100
# Rounding error, as a share of the objective, beyond what its own size explains.
_NOISY = 1e-9
# Near an asymptote, Newton's steps keep their length while their gains shrink by a factor of e.
_STEADY_STEPS = 5
# A path is read until its gains fall to the first share of the objective. Its late steps must keep
# the second share of its drift, and the drift the third share of its range.
_LEAST_GAIN, _STEADY_SHARE, _GROWING_SHARE = 1e-8, 0.05, 0.15
# A ray is open if no bound lies within this multiple of it.
_OPEN_RAY = 1e6
# A change is slight: as a share of the cost of coming all the way back, and of the whole fit.
_LEVEL_SHARE, _SLIGHT = 1e-3, 1e-6
# The relative spacings at which rounding error is measured.
_NOISE_SPACINGS = (1e-9, 1e-5)
# Indifference as a share of one observation's progress, and the least that its cap can be.
_INDIFFERENCE, _LEAST_CAP = 1e-7, 1e-12


def along_path(found: Candidate) -> np.ndarray:
    """Those that were still growing steadily when the solver stopped, and need to."""
    system, trace = found.system, found.trace
    path = trace.estimates[:, system.free]
    if system.is_objective:
        # Once rounding error rules the objective, the steps say nothing.
        gains = -np.diff(trace.objectives, prepend=np.inf)
        path = path[: np.flatnonzero(~(gains <= _LEAST_GAIN * np.abs(trace.objectives)))[-1] + 2]
    if len(path) < 8:
        return _signs(found, 0 * found.theta)
    middle, late, end = path[len(path) // 2], path[3 * len(path) // 4], path[-1]
    drift = end - middle
    steady = ((end - late) * drift > 0) & (np.abs(end - late) > _STEADY_SHARE * np.abs(drift))
    is_large = np.abs(drift) > _GROWING_SHARE * np.abs(path - path[0]).max(0)
    growing = steady & is_large & (drift * end > 0)
    # Under complete separation, a parameter may merely be carried along.
    point, limit = end, system.merit_at(end) + _indifference(found, path[0])
    candidates = np.flatnonzero(growing)
    for j in candidates[np.argsort((np.abs(drift) * sensitivity(found))[growing])][:_MAX_TESTED]:
        without = np.where(np.arange(len(end)) == j, path[0], point)
        if system.merit_at(without) <= limit:
            point, growing[j] = without, False
    return _signs(found, drift * growing)


def into_noise(found: Candidate) -> np.ndarray:
    """Those that ran steadily along an asymptote until the objective lost its digits.

    Where the solver went after that, and what it found there, is rounding error.
    """
    system, trace = found.system, found.trace
    path, heading = trace.estimates[:, system.free], 0 * found.theta
    if system.is_objective and len(path) > _STEADY_STEPS + 1:
        steps, gains = np.diff(path, axis=0), -np.diff(trace.objectives)
        fades = (gains[1:] > 0) & (gains[1:] < 0.8 * gains[:-1])
        is_steady = fades[:, None] & (steps[1:] / steps[:-1] > 0.9)
        runs = np.asarray(sliding_window_view(is_steady, _STEADY_STEPS, axis=0).all(-1))
        if runs.any():
            last = np.flatnonzero(runs.any(1))[-1]
            heading = steps[last] * (runs[last] & (steps[last] * (found.theta - path[last]) > 0))
    return _signs(found, heading * (heading.any() and is_noisy(found, heading != 0)))


def is_noisy(found: Candidate, moves: np.ndarray) -> bool:
    """Whether the objective has lost its digits in the free parameters that `moves` marks."""
    return _noise(found.system, moves, found.theta) > _NOISY * found.derivatives.size


def along_rays(found: Candidate, rays: np.ndarray | None = None) -> np.ndarray:
    """Those on a ray along which the fit is no worse further out, but worse further back.

    The rays tried are each parameter's axis, the path's drift, and the rows of `rays`.
    """
    system, theta = found.system, found.theta
    path = found.trace.estimates[:, system.free]
    limit = found.merit + _indifference(found, path[0])

    def escapes(ray: np.ndarray) -> bool:
        def is_worse(distance: float) -> bool:
            return bool(system.merit_at(theta + distance * ray) > limit)

        is_open = (system.clip(theta + _OPEN_RAY * ray) == theta + _OPEN_RAY * ray).all()
        return is_open and not any(map(is_worse, (0.5, 8.0))) and any(map(is_worse, (-0.5, -1, -2)))

    drift = theta - path[len(path) // 2]
    largest = np.argsort(-np.abs(theta - path[0]))[:_MAX_TESTED]
    axes = [np.where(np.arange(len(theta)) == j, theta, 0.0) for j in largest]
    heading = sum((axis for axis in axes if axis.any() and escapes(axis)), 0 * theta)
    others = [drift * (along_path(found)[system.free] != 0), *([] if rays is None else rays)]
    for ray in others:
        rest = np.where(heading == 0, ray, 0.0)
        if rest.any() and escapes(rest):
            heading = heading + rest
    return _signs(found, heading)


def along_asymptotes(found: Candidate) -> np.ndarray:
    """Those that could come a good way back at almost no cost, though not the whole way.

    It needs no evaluation further out, where the function may have lost its digits.
    """
    system, theta = found.system, found.theta
    heading = 0 * theta
    for j in np.argsort(-np.abs(theta))[:_MAX_TESTED]:
        points = (np.where(np.arange(len(theta)) == j, k * theta, theta) for k in (0.6, 0.1))
        near, far = (system.merit_at(point) - found.merit for point in points)
        is_open = (system.upper if theta[j] > 0 else -system.lower)[system.free[j]] == np.inf
        is_level = max(abs(near), found.resolution) < _LEVEL_SHARE * far < np.inf
        heading[j] = theta[j] * (is_open and is_level)
    return _signs(found, heading)


TESTS = into_noise, along_rays, along_path, along_asymptotes


def goes_on(found: Candidate, signs: np.ndarray) -> bool:
    """Whether the fit really is no worse further out, as a divergence needs.

    A solver also stops, after a long way in one direction, at the edge of the function's domain,
    at a sharp bend, and where the function loses its digits.
    """
    system, theta, heading = found.system, found.theta, signs[found.system.free]
    if not heading.any():
        return False
    start = found.trace.estimates[0, system.free]
    outward = heading * np.maximum(np.abs(theta), np.abs(theta - start))

    @cache
    def merit(share: float) -> float:
        return float(system.merit_at(system.clip(theta + share * outward)))

    # Far enough out any function overflows; but at an edge it was still gaining until then.
    if not np.isfinite(merit(_FURTHER[0])):
        progress = system.merit_at(start) - found.merit
        if not abs(merit(-_FURTHER[0]) - found.merit) > _SLIGHT * abs(progress):
            return True
        ahead = _FURTHER[0] * outward
        if merit(_FURTHER[0]) != -np.inf and not np.isfinite(_profile(found, ahead)):
            return False
    if not system.is_objective:
        return True
    noise_at = partial(_noise, system, heading != 0)
    noise = noise_at(theta)
    # Digits that are lost just as well halfway back leave no evidence either way.
    halfway = np.where(heading, (theta + start) / 2, theta)
    if noise > _NOISY * found.derivatives.size and noise_at(halfway) > noise / 10:
        return False
    level = found.merit + _indifference(found, start)
    for share in _FURTHER:
        limit = level + _NOISE_MARGIN * max(noise, noise_at(theta + share * outward))
        if np.inf > merit(share) > limit and np.inf > _profile(found, share * outward) > limit:
            return False
    return True


def _profile(found: Candidate, move: np.ndarray) -> float:
    """The best fit once the parameter that leads the move has made it, since the way may curve."""
    system, further = found.system, found.system.clip(found.theta + move)
    leader = system.free[[np.argmax(np.abs(move) * sensitivity(found))]]
    rest = system.holding(leader, system.full(further))
    if not len(rest.free) or not system.is_objective:
        return float(system.merit_at(further))
    starts = (system.full(point)[rest.free] for point in (further, found.theta))
    return min(float(newton.propose(rest, x, _PROFILE_STEPS).merit) for x in starts)


def _noise(system: System, moves: np.ndarray, theta: np.ndarray) -> float:
    """How far rounding moves the objective, from its fourth differences over very short steps."""
    shares = np.outer(_NOISE_SPACINGS, np.arange(7))[..., None] * moves
    lines = theta * (1 + shares * irregular_pattern(len(theta)))
    values = [[system.first_order(system.clip(x)).value for x in line] for line in lines]
    return float(np.abs(np.nan_to_num(np.diff(values, 4), posinf=0.0, neginf=0.0)).max()) / 8


def sensitivity(found: Candidate) -> np.ndarray:
    """How much a unit of each parameter matters, judged at the start, where none had faded."""
    there = newton.evaluate(found.system, found.trace.estimates[0][found.system.free])
    return np.nan_to_num(np.linalg.norm(there.factors.right_inverse, axis=0), nan=1.0)


def _indifference(found: Candidate, start: np.ndarray) -> float:
    """A change in fit that is negligible next to one observation's share of the progress."""
    progress = np.nan_to_num(found.system.merit_at(start) - found.merit)
    share, size = _INDIFFERENCE / found.system.n_obs, found.derivatives.size
    if not found.system.is_objective:
        return share**2 * max(progress, 1.0)
    return min(share * abs(progress), _SLIGHT * size + _LEAST_CAP) + SUM_ROUNDING * size


def _signs(found: Candidate, heading: np.ndarray) -> np.ndarray:
    signs = np.zeros(len(found.system.base))
    signs[found.system.free] = np.sign(heading)
    return signs

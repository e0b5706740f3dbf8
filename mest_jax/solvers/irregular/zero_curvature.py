"""Isolated solutions at which the curvature vanishes, as that of `(t - y)^4` does on an exact fit.

Newton's method nears one by a constant factor at each step, and never by its usual test, because
the standard errors shrink as fast. The limit of those steps is the solution.
"""

from dataclasses import replace

import numpy as np

from mest_jax.problem.parameters import Parameters
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.linalg import TINY
from mest_jax.solvers.methods import newton
from mest_jax.solvers.solution import ZERO_CURVATURE, NonsmoothFit, Solution, locate, without_bread
from mest_jax.solvers.system import System

# A root of multiplicity m is neared by the factor 1 - 1 / m.
_FACTORS = (0.4, 0.95)
# As shares of a parameter's scale: where the score is examined, and what counts as zero.
_REACH = 1e-3
_ZERO = 1e-9
_TRIED_SINGLY = 8
_MAX_STEPS = 200
# Singular values below this share of the largest count as zero.
_RANK_TOLERANCE = 1e-15


def solution(system: System, found: Candidate, parameters: Parameters) -> Solution | None:
    """None unless `found` ended beside such a solution."""
    start = parameters.start[system.free]
    theta, heading = _limit(system, found.system.full(found.theta)[system.free])
    scale = np.maximum(np.abs(theta), np.abs(start - theta))
    scale = np.where(scale > 0, scale, 1.0)
    theta = np.where(np.abs(theta) < _ZERO * scale, 0.0, theta)
    axes = np.argsort(-np.abs(heading) / scale)[:_TRIED_SINGLY]
    moves = [np.where(np.arange(len(theta)) == j, scale, 0.0) for j in axes]
    moves = [move for move in moves if _flattens(system, theta, _REACH * move)]
    if not moves and heading.any():
        move = heading / np.abs(heading / scale).max()
        moves = [move] * _flattens(system, theta, _REACH * move)
    if not moves:
        return None
    shares = np.abs(moves) / scale
    point = system.full(theta)
    rest = system.holding(system.free[shares.argmax(1)], point)
    whole = replace(found, system=system)
    nonsmooth = NonsmoothFit(system.rows, None, found.factors, whole, ZERO_CURVATURE)
    if not len(rest.free):
        return without_bread(nonsmooth, theta, lambda: found.trace, parameters)
    reduced = newton.solve(rest, point[rest.free], _MAX_STEPS).after(found)
    room = _REACH**2 * scale[np.isin(system.free, rest.free)]
    if not reduced.is_verified or (np.abs(reduced.theta - point[rest.free]) > room).any():
        return None
    return replace(
        locate(reduced, parameters, reduced.estimate),
        not_normal=np.isin(np.arange(len(point)), system.free[(shares > _REACH).any(0)]),
        nonsmooth=nonsmooth._replace(curved=reduced),
    )


def _limit(system: System, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where Newton's steps lead if they shrink by a constant factor, and the way there."""

    def step(point: np.ndarray) -> np.ndarray:
        derivatives = system.plain_second_order(point)
        jacobian = np.nan_to_num(derivatives.jacobian, posinf=0.0, neginf=0.0)
        size = np.abs(jacobian).max(1) + TINY
        score = np.nan_to_num(derivatives.score / size)
        return -np.linalg.lstsq(jacobian / size[:, None], score, _RANK_TOLERANCE)[0]

    theta = theta + step(theta)
    first = step(theta)
    factor = step(theta + first) @ first / (first @ first)
    is_geometric = _FACTORS[0] < factor < _FACTORS[1]
    return system.clip(theta + first / (1 - factor) if is_geometric else theta), first


def _flattens(system: System, theta: np.ndarray, move: np.ndarray) -> bool:
    """Whether the score is zero at `theta`, and grows faster than a line on both sides of it."""
    scores = np.array([system.first_order(theta + k * move).score for k in (-2, -1, 0, 1, 2)])
    if system.is_objective:
        sizes = scores @ move * [-1, -1, 1, 1, 1]
    else:
        sizes = np.linalg.norm(scores, axis=1)
    near, far = sizes[[1, 3]], sizes[[0, 4]]
    return bool((near > abs(sizes[2]) / _REACH**2).all() and (far > 3 * near).all())

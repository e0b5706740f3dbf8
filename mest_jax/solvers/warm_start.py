"""On many rows, get close with a subsample and gradients, so that one full Hessian is enough."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mest_jax.engine import kernels
from mest_jax.solvers import secant
from mest_jax.solvers.attempt import Attempt, attempt, prediction_error
from mest_jax.solvers.gap import TOLERANCE
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.solution import unit_frame
from mest_jax.solvers.system import System

_SHARE = 16
_ROWS_PER_PARAMETER = 100
# A Hessian costs, for each row, the parameters squared and about this much for the function itself.
_ROW_COST = 40
_WORTHWHILE = 1.5e6
# The Hessian is taken just short of the solution; it may differ from the one there by this much.
_CURVATURE_ERROR = 2e-7
# A subsample's solution is several standard errors off anyway.
PILOT_TOLERANCE = 0.1
_SAMPLING_ERRORS = 2.0


def warm_attempt(
    system: System,
    start: np.ndarray,
    max_steps: int,
    search: Callable[[System], Attempt],
    is_pilot: bool,
) -> Attempt | None:
    """Solve the full problem by way of `search` on a subsample, or decline."""
    n_rows, size = system.rows.sample.n_rows, len(system.free)
    n_chosen = max(n_rows // _SHARE, _ROWS_PER_PARAMETER * size // (3 if is_pilot else 1), 2000)
    if n_rows * (size**2 + _ROW_COST) < _WORTHWHILE or 4 * n_chosen > n_rows or system.is_sparse:
        return None
    pilot = search(replace(system, rows=system.rows.subsample(n_chosen, system.rows.shape)))
    if not pilot.regular or pilot.diagonal.pinned.all():
        return None

    # Over one standard error, curvature typically changes by about 1 / sqrt(n).
    tolerance = PILOT_TOLERANCE if is_pilot else _CURVATURE_ERROR * np.sqrt(n_rows)
    points, score = _approach(system, pilot, start, tolerance)
    # From a start that is the solution already, the approach has made no probe.
    options: Any = {"like": pilot.diagonal, "confirm": len(points) == 2 and not is_pilot}
    found = attempt(system, points[-1], max_steps, tolerance=2 * tolerance, **options)
    is_verified = options["confirm"] and found.regular and found.gap.distance <= TOLERANCE
    is_open = found.stop == Stop.CONVERGED and not is_pilot and not is_verified
    if is_open and not _is_exact(found, points, score):
        found = attempt(system, found.estimate, max_steps, like=found.diagonal).after(found)
    return found.after(lambda: system.trace_through([start, *points]))


def _approach(
    system: System, pilot: Attempt, start: np.ndarray, tolerance: float
) -> tuple[list[np.ndarray], np.ndarray]:
    """Points that close in on the solution, and the score at the last but one."""
    left, right, meat = unit_frame(pilot)
    # A start that the pilot cannot tell from its own solution is most likely the better one.
    offset = pilot.diagonal.right_inverse @ (start - pilot.estimate)
    is_close = offset @ offset <= _SAMPLING_ERRORS**2 * pilot.gap.se @ pilot.gap.se
    points = [start if is_close and not pilot.diagonal.pinned.any() else pilot.estimate]
    origin = system.full(points[0])
    meat *= pilot.system.rows.sample.n_obs / system.rows.sample.n_obs
    gauge = secant.gauge(right, meat, np.abs(origin) * 1e-9)
    chart = secant.Chart(origin, left, right, gauge, system.lower, system.upper)
    state = secant.at_origin(chart)
    while state.stop == Stop.RUNNING and len(points) < secant.MAX_PASSES:
        score = system.rows.sum(kernels.score, np.asarray(state.theta))
        system.note(points[-1], score[system.equations])
        state = secant.step(state, score, chart, tolerance, 0.05)
        points.append(np.asarray(state.theta)[system.free])
    return points if state.stop == Stop.CONVERGED else points[:1], score[system.equations]


def _is_exact(found: Attempt, points: list[np.ndarray], score: np.ndarray) -> bool:
    """The usual confirmation, with the approach's last evaluation as its probe.

    Its error also measures how fast the Hessian changes, and so how good the last step and the
    covariance are.
    """
    if len(points) < 2:
        return False
    moves, move = ~found.diagonal.pinned, points[-2] - found.theta
    length = np.linalg.norm(found.diagonal.right_inverse @ move)
    error = np.linalg.norm(prediction_error(found.diagonal, move, score)[moves]) / length
    share = np.linalg.norm(found.gap.step) / length
    return bool(share < 0.5 and error < 1e-3 and 2 * error * share < _CURVATURE_ERROR)

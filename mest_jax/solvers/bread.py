"""The sandwich's parts for a function with kinks, whose bread autodiff cannot see."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mest_jax.engine import kinks
from mest_jax.engine.nudges import nudged
from mest_jax.problem.parameters import Parameters
from mest_jax.solvers.attempt import Attempt, attempt
from mest_jax.solvers.bandwidth import bandwidth, step_between_ties
from mest_jax.solvers.continuation import LAST_LEVEL, Family
from mest_jax.solvers.loop import Trace
from mest_jax.solvers.solution import (
    Roughness,
    Solution,
    locate,
    rounding_in_unit_frame,
    unit_frame,
)
from mest_jax.solvers.system import System

# Where the fit is much less certain than usual, as in a small or noisy group, the common
# bandwidth would hold almost no rows. There it widens to this many standard errors of u.
_STANDARD_ERRORS = 2.5
_MAX_WIDENINGS = 6
# With ties, the estimate moves in steps. A step counts as this many standard errors, a little
# under 1.96, so that an interval takes in the next value on each side.
_STEP_IN_ERRORS = 1.6


def with_bread(
    family: Family,
    coarse: Attempt,
    finest: Attempt,
    theta: np.ndarray,
    trace: Callable[[], Trace],
    is_unique: bool,
    parameters: Parameters,
) -> Solution:
    """The bread is the Jacobian at `theta` under a normal kernel; the meat is that of `finest`."""
    exact, sample = family.unsmoothed(finest.system), family.exact.sample
    point = exact.full(theta)
    u = kinks.arguments(family.exact, family.surfaces, point)
    widths, strengths = family.bandwidths(LAST_LEVEL), 1.0 * ~family.is_wall
    frame = _square(exact.frame(coarse.diagonal.left, coarse.diagonal.right)[1].T)
    # A row whose argument does not move, as in a censored one, never crosses the kink.
    moves = kinks.argument_spreads(family.exact, family.surfaces, nudged(point, 1e-9), frame) > 0
    moves &= kinks.matters(family.exact, family.surfaces, point)
    touches = moves & (np.abs(u) <= 1e3 * widths)
    if (touches & family.is_wall).any():
        return without_bread(family, coarse, theta, trace, "wall", parameters)

    is_spread = (
        (np.ptp(u, axis=0) > 1e3 * widths)
        & (u.min(0) <= 1e3 * widths)
        & (u.max(0) >= -1e3 * widths)
    )
    is_spread &= moves.any(0)
    steps = np.zeros(len(widths))
    for k in np.flatnonzero(is_spread):
        part = sample if moves[:, k].all() else sample.take(moves[:, k])
        widths[k], strengths[k] = bandwidth(u[moves[:, k], k], part, len(theta))
        steps[k] = step_between_ties(u[moves[:, k], k], part, len(theta), widths[k])
    stuck = touches.all(0)
    # Exactly on a tie, the derivative of a maximum is shared, whichever side is forced.
    beside = nudged(theta, 1e-13)

    def evaluated(widening: Any, strengths: np.ndarray = strengths) -> Attempt:
        bread = family.smoothed(finest.system, "normal", widths, strengths, widening)
        # With a parameter held by a kink, the frame needs more than one evaluation to adapt.
        count = 3 if stuck.any() else 1
        return attempt(bread, beside, count, boldness=0.0, like=coarse.diagonal, confirm=False)

    curved, factors, widened, is_narrow = evaluated(None), np.ones(1), None, False
    for _ in range(_MAX_WIDENINGS):
        if curved.diagonal.flat.any() or not (curved.diagonal.curvature > 0).all():
            break
        errors = _standard_moves(curved, finest)
        spreads = kinks.argument_spreads(family.exact, family.surfaces, point, errors)
        typical = np.median(spreads[:: len(spreads) // 4096 + 1], axis=0)
        is_narrow = bool((widths < 2 * typical)[is_spread].any())
        widening = is_spread * np.minimum(_STANDARD_ERRORS / widths, 1 / typical)
        previous, factors = factors, np.maximum(widening * spreads, 1.0)
        if np.abs(np.log(factors / previous)).max() < 0.2:
            break
        widened = widening, errors
        curved = evaluated(widened)
    diagonal = curved.diagonal
    if diagonal.flat.any() or not (diagonal.curvature > 0).all():
        return without_bread(family, coarse, theta, trace, "sparse", parameters)
    for_ties = np.ones(len(steps))
    if steps.any():
        errors = _standard_moves(curved, finest)
        spreads = kinks.argument_spreads(family.exact, family.surfaces, point, errors)
        for k in np.flatnonzero(steps * touches.any(0)):
            for_ties[k] = np.hypot(
                1, steps[k] / _STEP_IN_ERRORS / np.median(spreads[touches[:, k], k])
            )
        curved = evaluated(widened, strengths / for_ties)

    not_normal = np.zeros(len(point), bool)
    if stuck.any():
        one_row, identity = kinks.some_of(family.exact, np.arange(1)), np.eye(len(point))
        terms = kinks.linear_terms(one_row, family.surfaces, point, identity, identity)
        not_normal |= terms[1 : len(point) + 1, stuck, 0].any(1)
    solution = locate(curved, parameters, theta)
    cause = "kink" if stuck.any() else None
    facts = family, coarse.diagonal, curved, cause, widths[is_spread], float(for_ties.max())
    convolved = partial(evaluated, widened, 1.0 * ~family.is_wall)
    return replace(
        solution,
        attempt=replace(finest, regular=np.asarray(False)),
        meat=_meat(solution.left, finest),
        value=float(exact.slope(theta).value),
        path=trace,
        not_normal=not_normal & parameters.free,
        roughness=Roughness(*facts, is_unique, None if stuck.any() else convolved, is_narrow),
    )


def with_measured_slope(
    solution: Solution, exact: System, curved: Attempt, operations: tuple[str, ...]
) -> Solution:
    """The same solution, with the bread of `curved`."""
    roughness, none = solution.roughness, np.zeros(0)
    if roughness is None:
        family = Family(exact.rows, (), none, none, solution.estimate)
        roughness = Roughness(family, solution.attempt.diagonal, curved, None, none, 1.0, True)
    left, right, _ = unit_frame(curved)
    return replace(
        solution,
        left=left,
        right=right,
        meat=_meat(left, solution.attempt),
        rounding=rounding_in_unit_frame(curved),
        roughness=roughness._replace(curved=curved, bandwidths=none, measured=operations),
    )


def withheld(solution: Solution) -> Solution:
    """The same solution, without standard errors: too few rows show the slope."""
    assert solution.roughness is not None
    free = np.isin(np.arange(len(solution.estimate)), solution.attempt.system.free)
    roughness = solution.roughness._replace(cause="sparse", bandwidths=np.zeros(0))
    return replace(solution, not_normal=free, roughness=roughness)


def _meat(left: np.ndarray, finest: Attempt) -> np.ndarray:
    change = np.linalg.solve(finest.diagonal.left.T, left[:, finest.system.equations].T).T
    return change @ finest.diagonal.meat @ change.T


def _standard_moves(curved: Attempt, finest: Attempt) -> np.ndarray:
    """Rows whose outer products sum to the sandwich covariance."""
    left, right, _ = unit_frame(curved)
    variances, axes = np.linalg.eigh(np.nan_to_num(_meat(left, finest)))
    return _square((right @ axes * np.sqrt(np.abs(variances))).T)


def _square(moves: np.ndarray) -> np.ndarray:
    return np.pad(moves, ((0, moves.shape[1] - len(moves)), (0, 0)))


def without_bread(
    family: Family,
    found: Attempt,
    theta: np.ndarray,
    trace: Callable[[], Trace],
    cause: str,
    parameters: Parameters,
) -> Solution:
    """A solution to which normal theory does not apply, for the reason `cause`."""
    exact = family.unsmoothed(found.system)
    point, size = exact.full(theta), len(exact.base)
    nowhere = np.zeros(size, bool)
    return Solution(
        found,
        point,
        float(exact.slope(theta).value),
        trace,
        left=np.zeros((0, size)),
        right=np.zeros((size, 0)),
        meat=np.zeros((0, 0)),
        rounding=np.zeros(0),
        on_bound=nowhere,
        unidentified=nowhere,
        not_normal=parameters.free,
        roughness=Roughness(family, found.diagonal, found, cause, np.zeros(0), 1.0, True),
    )

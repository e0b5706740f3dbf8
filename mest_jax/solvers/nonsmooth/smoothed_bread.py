"""The sandwich's parts for a function with kinks, whose bread autodiff cannot see."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from mest_jax.engine.nonsmooth import kinks
from mest_jax.problem.parameters import Parameters
from mest_jax.runtime.perturb import perturbed
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.loop import Trace
from mest_jax.solvers.methods import newton
from mest_jax.solvers.nonsmooth.bandwidth import bandwidth, step_between_ties
from mest_jax.solvers.smoothing_path import LAST_LEVEL, ON_KINK, SmoothingPath, thinned
from mest_jax.solvers.solution import NonsmoothFit, Solution, locate, without_bread
from mest_jax.types import Array

# Where the fit is much less certain than usual, as in a small or noisy group, the common
# bandwidth would hold almost no rows. There it widens to this many standard errors of u.
_STANDARD_ERRORS = 2.5
_MAX_WIDENINGS = 6
# With ties, the estimate moves in steps. A step counts as this many standard errors, a little
# under 1.96, so that an interval takes in the next value on each side.
_STEP_IN_ERRORS = 1.6
# Perturbations: at which to see which arguments move, and to step off a tie.
_TO_SEE_MOVES, _OFF_TIES = 1e-9, 1e-13
# Widenings have settled when their logarithms change by less.
_SETTLED = 0.2


def with_bread(
    smoothing: SmoothingPath,
    coarse: Candidate,
    finest: Candidate,
    theta: np.ndarray,
    trace: Callable[[], Trace],
    is_unique: bool,
    parameters: Parameters,
) -> Solution:
    """The bread is the Jacobian at `theta` under a normal kernel; the meat is that of `finest`."""
    exact, sample = smoothing.unsmoothed(finest.system), smoothing.exact.sample
    point, rows, surfaces = exact.full(theta), smoothing.exact, smoothing.surfaces

    def without(cause: str) -> Solution:
        routed = replace(coarse, route=finest.route)
        nonsmooth = NonsmoothFit(rows, smoothing, coarse.factors, routed, cause)
        return without_bread(nonsmooth, theta, trace, parameters)

    u = kinks.arguments(rows, surfaces, point)
    widths, strengths = smoothing.bandwidths(LAST_LEVEL), 1.0 * ~smoothing.is_wall
    frame = _square(exact.frame(coarse.factors.left, coarse.factors.right)[1].T)
    # A row whose argument does not move, as in a censored one, never crosses the kink.
    moves = kinks.argument_spreads(rows, surfaces, perturbed(point, _TO_SEE_MOVES), frame) > 0
    moves &= kinks.matters(rows, surfaces, point)
    reach = ON_KINK * widths
    touches = moves & (np.abs(u) <= reach)
    if (touches & smoothing.is_wall).any():
        return without("wall")

    is_spread = (np.ptp(u, axis=0) > reach) & (u.min(0) <= reach) & (u.max(0) >= -reach)
    is_spread &= moves.any(0)
    steps = np.zeros(len(widths))
    for k in np.flatnonzero(is_spread):
        part = sample if moves[:, k].all() else sample.take(moves[:, k])
        widths[k], strengths[k] = bandwidth(u[moves[:, k], k], part, len(theta))
        steps[k] = step_between_ties(u[moves[:, k], k], part, len(theta), widths[k])
    stuck = touches.all(0)
    # Exactly on a tie, the derivative of a maximum is shared, whichever side is forced.
    beside = perturbed(theta, _OFF_TIES)

    def evaluated(widening: tuple[Array, Array] | None, strengths: Array = strengths) -> Candidate:
        bread = smoothing.smoothed(finest.system, "normal", widths, strengths, widening)
        # With a parameter held by a kink, the frame needs more than one evaluation to adapt.
        count = 3 if stuck.any() else 1
        return newton.evaluate(bread, beside, count, coarse.factors)

    curved, widenings, widened, is_narrow = evaluated(None), np.ones(1), None, False
    for _ in range(_MAX_WIDENINGS):
        if not curved.factors.is_definite:
            break
        errors = _standard_moves(curved, finest)
        spreads = kinks.argument_spreads(rows, surfaces, point, errors)
        typical = np.median(thinned(spreads), axis=0)
        is_narrow = bool((widths < 2 * typical)[is_spread].any())
        widening = is_spread * np.minimum(_STANDARD_ERRORS / widths, 1 / typical)
        previous, widenings = widenings, np.maximum(widening * spreads, 1.0)
        if np.abs(np.log(widenings / previous)).max() < _SETTLED:
            break
        widened = widening, errors
        curved = evaluated(widened)
    if not curved.factors.is_definite:
        return without("sparse")
    for_ties = np.ones(len(steps))
    if steps.any():
        errors = _standard_moves(curved, finest)
        spreads = kinks.argument_spreads(rows, surfaces, point, errors)
        for k in np.flatnonzero(steps * touches.any(0)):
            error = np.median(spreads[touches[:, k], k])
            for_ties[k] = np.hypot(1, steps[k] / _STEP_IN_ERRORS / error)
        curved = evaluated(widened, strengths / for_ties)

    not_normal = np.zeros(len(point), bool)
    if stuck.any():
        one_row, identity = kinks.some_of(smoothing.exact, np.arange(1)), np.eye(len(point))
        terms = kinks.linear_terms(one_row, smoothing.surfaces, point, identity, identity)
        not_normal |= terms[1 : len(point) + 1, stuck, 0].any(1)
    solution = locate(curved, parameters, theta)
    cause = "kink" if stuck.any() else None
    facts = rows, smoothing, coarse.factors, curved, cause, widths[is_spread], float(for_ties.max())
    convolved = partial(evaluated, widened, 1.0 * ~smoothing.is_wall)
    return replace(
        solution,
        candidate=replace(finest, gap=finest.gap._replace(step=0 * finest.gap.step)),
        meat=finest.meat_along(solution.left),
        value=float(exact.first_order(theta).value),
        path=trace,
        not_normal=not_normal & parameters.free,
        nonsmooth=NonsmoothFit(*facts, is_unique, None if stuck.any() else convolved, is_narrow),
    )


def _standard_moves(curved: Candidate, finest: Candidate) -> np.ndarray:
    """Rows whose outer products sum to the sandwich covariance."""
    left, right, _ = curved.unit_frame()
    variances, axes = np.linalg.eigh(np.nan_to_num(finest.meat_along(left)))
    return _square((right @ axes * np.sqrt(np.abs(variances))).T)


def _square(moves: np.ndarray) -> np.ndarray:
    return np.pad(moves, ((0, moves.shape[1] - len(moves)), (0, 0)))

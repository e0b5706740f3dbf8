"""The bread from the real change in each row's score, where autodiff's Jacobian is not the slope.

The score is differenced over `+- c` standard errors along each direction of the frame. With m
rows' worth of information in a direction, c is `1.3 m^(1/6)`, the rate of Hall and Sheather's
window. The standard errors come from the bread, so the two are found in turn until they settle.
"""

import numpy as np

from mest_jax.engine.nonsmooth import secants
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.methods import newton
from mest_jax.solvers.slope.agreement import NO_SPREAD
from mest_jax.solvers.system import System

# Each row holds a p-by-p matrix of differences.
_MAX_PARAMETERS = 100
_MAX_ROUNDS = 16
_WINDOW = 1.3
_WINDOW_LIMITS = (2.0, 8.0)
# Factors between standard errors: of two rounds that agree, and of two windows on a straight line.
_SETTLED = 1.15
_STRAIGHT = 1.5


def measure(system: System, theta: np.ndarray, guess: Candidate) -> Candidate | None:
    """The evaluation that gives the bread; None if the score has no steady slope to measure."""
    if len(system.base) > _MAX_PARAMETERS:
        return None
    rows, curved = system.rows, guess
    left = system.frame(guess.factors.left, guess.factors.right)[0]
    squares, fourths = rows.sum(secants.score_moments, system.full(theta), left)
    information = np.nanmin(squares**2 / fourths, initial=rows.sample.n_obs)
    reach = float(np.clip(_WINDOW * information ** (1 / 6), *_WINDOW_LIMITS))
    for _ in range(_MAX_ROUNDS):
        if (following := _differenced(system, theta, curved, reach)) is None:
            return None
        previous, curved = curved, following
        if ratio_of_errors(previous, curved) <= _SETTLED:
            break
    narrower = _differenced(system, theta, curved, reach / 2)
    return curved if narrower and ratio_of_errors(narrower, curved) <= _STRAIGHT else None


def ratio_of_errors(first: Candidate, second: Candidate) -> float:
    """The largest factor between the standard errors that two breads give."""
    errors = np.array([found.standard_errors() for found in (first, second)])
    return float(np.nanmax(errors.max(0) / errors.min(0), initial=1.0))


def _differenced(
    system: System, theta: np.ndarray, known: Candidate, reach: float
) -> Candidate | None:
    factors, se = known.factors, known.gap.se
    lengths = reach * np.where(se > NO_SPREAD * se.max(), se, se.max()) * ~factors.pinned
    if system.bounds is not None:
        room = np.minimum(theta - system.bounds[0], system.bounds[1] - theta)
        lengths = np.fmin(lengths, np.fmin.reduce(room[:, None] / np.abs(factors.right)))
    size, count = len(system.base), len(theta)
    moves, dual = np.zeros((2, size, size))
    moves[:count, system.free] = (factors.right * lengths).T
    dual[:count, system.free] = factors.right_inverse / np.where(lengths, lengths, np.inf)[:, None]
    rows = secants.linearised(system.rows, system.full(theta), moves, dual)
    found = newton.evaluate(system.on(rows), theta, 3, factors)
    is_usable = np.isfinite(found.derivatives.jacobian).all() and found.factors.is_definite
    return found if is_usable else None

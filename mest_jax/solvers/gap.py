"""How far a point is from a solution, in standard errors."""

from typing import Any, NamedTuple

from mest_jax.solvers.arrays import namespace
from mest_jax.solvers.frames import Diagonal
from mest_jax.solvers.system import EPS

# In standard errors. The looser one applies once rounding error stops further progress.
TOLERANCE = 1e-8
PROMISED_TOLERANCE = 1e-6


class Gap(NamedTuple):
    """How far a point is from the solution.

    Attributes:
        step: The Newton step, in the frame.
        se: The standard errors of the frame's coordinates.
        rounding: The part of `step` that rounding the parameters to float64 could explain.
        distance: The step in standard errors: the largest over parameters and coordinates.
    """

    step: Any
    se: Any
    rounding: Any
    distance: Any


def measure_gap(theta: Any, diagonal: Diagonal) -> Gap:
    """The unit-free distance to the solution, by which every route to it is judged."""
    xp = namespace(diagonal.score)
    moves = ~(diagonal.flat | diagonal.pinned)
    inverse = diagonal.compliance
    step = -diagonal.score * inverse
    cov = diagonal.meat * xp.outer(inverse, inverse)
    se = xp.sqrt(xp.abs(xp.diag(cov)))
    parameter_se = xp.sqrt(xp.abs(xp.sum((diagonal.right @ cov) * diagonal.right, axis=1)))
    root = xp.sqrt(xp.abs(diagonal.curvature))
    grain = xp.linalg.norm(moves * root * (xp.abs(diagonal.right_inverse) @ xp.abs(theta)))
    rounding = xp.where(moves, 2 * EPS * grain / root, 0.0)
    # A direction in which no row's score varies borrows a little from the others.
    borrowed = 1e-7 * xp.sqrt(xp.trace(diagonal.meat)) * xp.abs(inverse)
    excess = xp.append(
        xp.abs(diagonal.right @ step) - 2 * EPS * xp.abs(theta), xp.abs(step) - rounding
    )
    ratios = xp.where(excess <= 0, 0.0, excess / xp.append(parameter_se, se + borrowed))
    return Gap(step, se, rounding, ratios.max())

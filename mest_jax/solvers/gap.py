"""How far a point is from a solution, in standard errors."""

from typing import NamedTuple

import numpy as np

from mest_jax.solvers.factorisation import Factorisation
from mest_jax.solvers.linalg import EPS, diagonal_of, namespace
from mest_jax.types import Array

# In standard errors. Methods aim for the first; the second holds even where rounding stops them.
TOLERANCE = 1e-8
PROMISED_TOLERANCE = 1e-6
# A direction in which no row's score varies borrows this share of the others' spread.
_BORROWED = 1e-7
# Two solves of one problem differ by less: in standard errors, and as a share of the value.
_SAME_IN_ERRORS, _SAME_IN_DIGITS = 1e-4, 1e-9
LEAST_SQUARABLE = 1e-150  # Its square does not underflow.


class Gap(NamedTuple):
    """How far a point is from the solution.

    Attributes:
        step: The Newton step, in the frame.
        se: The standard errors of the frame's coordinates.
        rounding: The part of `step` that rounding the parameters to float64 could explain.
        distance: The step in standard errors: the largest over parameters and coordinates.
    """

    step: Array
    se: Array
    rounding: Array
    distance: Array

    @property
    def is_within_promise(self) -> Array:
        is_rounding = (abs(self.step) <= self.rounding).all(-1)
        return (self.distance <= PROMISED_TOLERANCE / 2) | is_rounding


def measure_gap(theta: Array, factors: Factorisation) -> Gap:
    """The unit-free distance to the solution, by which every route to it is judged."""
    xp, moves = namespace(factors.score), ~(factors.flat | factors.pinned)
    compliance, cov = factors.compliance, factors.covariance
    step, se = -factors.score * compliance, xp.sqrt(abs(diagonal_of(cov)))
    root = xp.sqrt(abs(factors.curvature))
    grain = moves * root * xp.matvec(abs(factors.right_inverse), abs(theta))
    rounding = xp.where(moves, 2 * EPS * xp.sqrt((grain**2).sum(-1, keepdims=True)) / root, 0.0)
    spread = xp.sqrt(diagonal_of(factors.meat).sum(-1, keepdims=True))
    excess = xp.concatenate(
        [abs(factors.move(step)) - 2 * EPS * abs(theta), abs(step) - rounding], -1
    )
    errors = [standard_errors(factors.right, cov), se + _BORROWED * spread * abs(compliance)]
    ratios = xp.where(excess <= 0, 0.0, excess / xp.concatenate(errors, -1))
    return Gap(step, se, rounding, ratios.max(-1))


def standard_errors(right: Array, meat: Array) -> Array:
    return namespace(right).sqrt(abs(((right @ meat) * right).sum(-1)))


def gauge(right: Array, meat: Array, floor: Array) -> Array:
    """Rows that express a step in standard errors: each parameter's, then each coordinate's.

    A parameter's standard error counts as at least `floor`.
    """
    se = np.maximum(standard_errors(right, meat), np.maximum(floor, LEAST_SQUARABLE))
    by_parameter = right / se[:, None]
    pooled = max(np.sqrt(np.trace(meat)), 1 / np.abs(by_parameter).max())
    return np.vstack([by_parameter, np.eye(len(meat)) / pooled])


def is_real_change(change: Array, values: Array, right: Array, meat: Array) -> Array:
    """Whether `values` changed by more than two solves of one problem could differ."""
    room = _SAME_IN_ERRORS * standard_errors(right, meat) + _SAME_IN_DIGITS * np.abs(values)
    return ~(np.abs(change) <= room)

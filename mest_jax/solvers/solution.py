"""A verified solution, in the form that inference needs."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mest_jax.solvers.attempt import Attempt
from mest_jax.solvers.loop import Trace


class Optimum(NamedTuple):
    """A local optimum or root, and how many of the starts led to it."""

    estimate: np.ndarray
    objective: float
    starts: int


class Ridge(NamedTuple):
    """The set of equally good solutions around a singular one.

    Attributes:
        directions: Its tangents, p by k.
        scale: Each parameter's natural scale, for comparing entries of `directions`.
        witness: Another point on it. Since it may curve, tangents alone can miss a change.
    """

    directions: np.ndarray
    scale: np.ndarray
    witness: np.ndarray

    def moves(self) -> np.ndarray:
        """For each direction, the parameters that it changes: p by k."""
        relative = np.abs(self.directions) / self.scale[:, None]
        return relative > 1e-7 * relative.max(0)


@dataclass(frozen=True)
class Solution:
    """All arrays are over all parameters, the fixed ones included.

    `left @ jacobian @ right` is the identity over the directions that were estimated, so an
    observation's influence is `-right @ left @ psi`.

    Attributes:
        attempt: The run that verified it; in a singular fit, with some parameters held.
        meat: The variance of `left @ mean psi`, for independent observations.
    """

    attempt: Attempt
    estimate: np.ndarray
    left: np.ndarray
    right: np.ndarray
    meat: np.ndarray
    on_bound: np.ndarray
    unidentified: np.ndarray
    ridge: Ridge | None = None
    optima: tuple[Optimum, ...] = field(default=())

    @property
    def trace(self) -> Trace:
        """The path, ending on the estimate, which is a hair from the last iterate."""
        trace = self.attempt.trace
        estimates = np.vstack([trace.estimates[:-1], self.estimate])
        return Trace(estimates, trace.objectives, trace.gradient_norms) if len(trace) > 1 else trace

    @property
    def rounding(self) -> np.ndarray:
        """How far rounding error alone could move each coordinate of the frame."""
        diagonal = self.attempt.diagonal
        return (self.attempt.gap.rounding * np.sqrt(np.abs(diagonal.curvature)))[~diagonal.pinned]


def unit_frame(attempt: Attempt) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Left, right and meat over all parameters, scaled so that the Jacobian is the identity."""
    diagonal = attempt.diagonal
    moves = ~diagonal.pinned
    left, right = attempt.system.frame(diagonal.left, diagonal.right)
    root = np.sqrt(diagonal.curvature[moves])
    meat = diagonal.meat[np.ix_(moves, moves)] / np.outer(root, root)
    return left[moves] / root[:, None], right[:, moves] / root, meat


def is_real_change(
    change: np.ndarray, values: np.ndarray, right: np.ndarray, meat: np.ndarray
) -> np.ndarray:
    """Whether `values` changed by more than two solves of one problem could differ."""
    return ~(np.abs(change) <= 1e-4 * standard_errors(right, meat) + 1e-9 * np.abs(values))


def standard_errors(right: np.ndarray, meat: np.ndarray) -> np.ndarray:
    return np.sqrt(np.abs(np.sum((right @ meat) * right, axis=1)))

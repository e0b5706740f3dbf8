"""How well a fit meets the conditions under which its standard errors hold."""

from dataclasses import dataclass

import numpy as np

from mest_jax.engine import kernels
from mest_jax.inference.covariance import Covariance
from mest_jax.inference.estimates import estimates, flat_directions, whole_of
from mest_jax.inference.fitted import Fitted, jacobian_derivatives

# Third derivatives and the quadratic are examined along at most this many parameters' paths.
_MAX_PATHS = 32
_LISTED_ROWS = 5

NEAR_BOUND = 2.0
MAX_THIRD_DERIVATIVE = 0.5
MAX_ROW_SHARE = 0.25
MAX_DEPARTURE = 0.25


@dataclass(frozen=True)
class Diagnostics:
    """The figures behind the regularity conditions. None depends on units.

    A parameter's path is the line on which it moves by its standard error while the others
    follow by their covariance with it. Arrays over parameters are NaN where not defined.

    Attributes:
        bound_distance: M1. From each estimate to its nearer bound, in standard errors.
        scaled_gradient: M2. The Newton step that remained, in standard errors.
        n_optima: M2. Distinct solutions among the starts; 1 without `starts=`.
        eigenvalues: M3. Of the Hessian scaled to a unit diagonal, increasing; for equations,
            singular values of the Jacobian scaled to unit rows and columns.
        flat_directions: M3. Changes of parameters that leave the fit as it is.
        not_normal: M4. Parameters on a wall, a jump or a kink that the data do not smooth out.
        third_derivative: M4. The relative change of the Hessian over one standard error along
            each parameter's path, in the operator norm.
        dominant_rows: M4. The rows with the largest share of some parameter's variance.
        dominant_shares: M4. Those shares.
        quadratic_departure: The relative error of the quadratic approximation at two standard
            errors either way along each path; for equations, of the linear one.
    """

    names: tuple[str, ...]
    bound_distance: np.ndarray
    scaled_gradient: float
    n_optima: int
    eigenvalues: np.ndarray
    flat_directions: list[dict[str, float]]
    not_normal: np.ndarray
    third_derivative: np.ndarray
    dominant_rows: np.ndarray
    dominant_shares: np.ndarray
    quadratic_departure: np.ndarray

    @property
    def conditions(self) -> dict[str, bool]:
        """Whether each condition looks met, by the thresholds of this module."""
        return {
            "M1": not (self.bound_distance < NEAR_BOUND).any(),
            "M2": self.n_optima == 1,
            "M3": not self.flat_directions,
            "M4": not self.not_normal.any()
            and not (self.third_derivative > MAX_THIRD_DERIVATIVE).any()
            and not (self.dominant_shares > MAX_ROW_SHARE).any(),
            "quadratic": not (self.quadratic_departure > MAX_DEPARTURE).any(),
        }

    @property
    def ok(self) -> bool:
        return all(self.conditions.values())


def diagnose(fitted: Fitted, covariance: Covariance) -> Diagnostics:
    solution, parameters, meat = fitted.solution, fitted.parameters, covariance.meat
    se = estimates(fitted, whole_of(fitted), covariance).se
    room = np.minimum(solution.estimate - parameters.lower, parameters.upper - solution.estimate)
    third, departure = np.full((2, len(se)), np.nan)
    usable = np.flatnonzero(se > 0)
    if len(paths := usable[:: len(usable) // _MAX_PATHS + 1]):
        third[paths], departure[paths] = _along(
            fitted, solution.right[paths] @ meat / se[paths, None]
        )
    return Diagnostics(
        parameters.layout.names,
        np.where(solution.on_bound, 0.0, np.where(parameters.free, room / se, np.nan)),
        float(solution.attempt.gap.distance),
        max(len(solution.optima), 1),
        _eigenvalues(fitted),
        flat_directions(fitted),
        solution.not_normal,
        third,
        *_dominant_rows(fitted, usable),
        departure,
    )


def _along(fitted: Fitted, steps: np.ndarray) -> tuple[list[float], np.ndarray]:
    """The third derivative and the departure along each row of `steps`, in the solution's frame."""
    solution, rows, theta = fitted.solution, fitted.curved.system.rows, fitted.theta
    moves = steps @ solution.right.T
    changes = jacobian_derivatives(rows, theta, solution.left, solution.right, moves)
    third = [float(np.linalg.norm(own, 2)) if np.isfinite(own).all() else np.inf for own in changes]

    steps, moves = (np.vstack([-2 * own, 2 * own]) for own in (steps, moves))
    here, there = rows.sum(kernels.slope, theta), rows.sum_batch(kernels.slope, None, theta + moves)
    if fitted.kind == "equations":
        misses = (there.score - here.score) @ solution.left.T - steps
        errors = np.linalg.norm(misses, axis=1) / np.linalg.norm(steps, axis=1)
    else:
        rises = there.value - here.value - moves @ here.score
        errors = np.abs(2 * rises / np.vecdot(steps, steps) - 1)
    return third, np.nan_to_num(errors.reshape(2, -1).max(0), nan=np.inf, posinf=np.inf)


def _eigenvalues(fitted: Fitted) -> np.ndarray:
    # From the frame, in which small eigenvalues keep their digits.
    diagonal = fitted.curved.diagonal
    moves = ~diagonal.pinned
    factor = diagonal.right_inverse[moves] * np.sqrt(np.abs(diagonal.curvature[moves]))[:, None]
    if fitted.kind == "equations":
        factor = np.linalg.solve(
            diagonal.left, diagonal.curvature[:, None] * diagonal.right_inverse
        )
        factor /= diagonal.equation_scale[:, None]
    norms = np.linalg.norm(factor, axis=0)
    values = np.linalg.svd(factor / np.where(norms > 0, norms, 1.0), compute_uv=False)
    held = fitted.parameters.free.sum() - len(moves)
    return np.r_[np.zeros(held), values[::-1] ** (1 if fitted.kind == "equations" else 2)]


def _dominant_rows(fitted: Fitted, usable: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    squares, counts = fitted.influence(fitted.solution.right[usable]).T, fitted.sample.counts
    squares *= squares
    squares /= (squares.sum(1) if counts is None else squares @ counts)[:, None]
    shares = np.fmax.reduce(squares, initial=0.0)
    top = np.flatnonzero(shares >= np.sort(shares)[-_LISTED_ROWS:][0])
    top = top[np.argsort(-shares[top], kind="stable")[:_LISTED_ROWS]]
    return fitted.sample.positions[top], shares[top]

"""How well a fit meets the conditions under which its standard errors hold."""

from dataclasses import dataclass

import numpy as np

from mest_jax.engine import kernels
from mest_jax.inference.covariances.kinds import Covariance
from mest_jax.inference.delta_method.estimates import estimates, parameters_of
from mest_jax.inference.fitted import Fitted, Moments, jacobian_derivatives

# Third derivatives and the quadratic are examined along at most this many parameters' paths.
_MAX_PATHS = 32
_LISTED_ROWS = 5
# In standard errors, for differences of GMM's gradient.
_STEP = 0.01

NEAR_BOUND = 2.0
MAX_THIRD_DERIVATIVE = 0.5
MAX_ROW_SHARE = 0.25
MAX_DEPARTURE = 0.25


@dataclass(frozen=True)
class Diagnostics:
    """The figures behind the regularity conditions. None depends on units.

    A parameter's path is the line on which it moves by its standard error while the others
    follow by their covariance with it. Arrays over parameters are NaN where not defined.
    GMM is judged by the criterion of its last step, with the Hessian `G'WG` of its covariance.

    Attributes:
        bound_distance: M1. From each estimate to its nearer bound, in standard errors.
        scaled_gradient: M2. The Newton step that remained, in standard errors.
        n_optima: M2. Distinct solutions among the starts; 1 without `starts=`.
        eigenvalues: M3. Of the Hessian scaled to a unit diagonal, increasing; for equations,
            singular values of the Jacobian scaled to unit rows and columns.
        flat_directions: M3. Changes of parameters that leave the fit as it is.
        not_normal: M4. Parameters on a wall, a jump or a kink that the data do not smooth out.
        third_derivative: M4. The relative change of the Hessian over one standard error along
            each parameter's path, in the operator norm; for GMM, applied to the path itself.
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
    solution, gmm, fit = fitted.solution, fitted.moments, fitted.linearised
    target = parameters_of(fit)
    parameters = fitted.parameters if gmm is None else gmm.parameters
    se = estimates(fit, target, covariance).se
    room = np.minimum(target.estimate - parameters.lower, parameters.upper - target.estimate)
    third, departure = np.full((2, len(se)), np.nan)
    usable = np.flatnonzero(se > 0)
    criterion = None if gmm is None else _Criterion(gmm, target.estimate, target.right)
    if len(paths := usable[:: len(usable) // _MAX_PATHS + 1]):
        steps = target.right[paths] @ covariance.meat / se[paths, None]
        found = _along(fitted, steps) if criterion is None else criterion.along(steps)
        third[paths], departure[paths] = found
    return Diagnostics(
        parameters.layout.names,
        np.where(target.on_bound, 0.0, np.where(parameters.free, room / se, np.nan)),
        float(solution.candidate.gap.distance) if criterion is None else criterion.distance(se),
        max(len(solution.optima), 1),
        _eigenvalues(fitted) if criterion is None else criterion.eigenvalues,
        fit.flat_directions,
        target.not_normal,
        third,
        *_dominant_rows(fitted, usable),
        departure,
    )


class _Criterion:
    """The same figures for GMM, whose restated equations hold W and so hide how it bends."""

    def __init__(self, gmm: Moments, theta: np.ndarray, right: np.ndarray) -> None:
        self._criterion, self._theta, self._right = gmm.criterion, theta, right
        self._moves = right.any(1)
        self._slopes = gmm.root @ gmm.criterion.sums_at(theta).jacobian
        lengths = np.linalg.norm(self._slopes[:, self._moves], axis=0)
        _, sizes, axes = np.linalg.svd(self._slopes[:, self._moves] / lengths, full_matrices=False)
        # Its columns span the parameters that move, and make G'WG the identity.
        self._frame = np.zeros((len(theta), len(sizes)))
        self._frame[self._moves] = axes.T / sizes / lengths[:, None]
        self.eigenvalues = np.r_[np.zeros(gmm.parameters.free.sum() - len(sizes)), sizes[::-1] ** 2]
        self._here = self._at(0 * theta)

    def distance(self, se: np.ndarray) -> float:
        step = self._frame @ (self._here.score @ self._frame)
        return float(np.fmax.reduce(np.abs(step) / se, initial=0.0))

    def along(self, steps: np.ndarray) -> tuple[np.ndarray, ...]:
        third, departure = [], []
        for move in steps @ self._right.T:
            length = np.linalg.norm(self._slopes @ move)
            change = sum(self._at(h * move).score - self._here.score for h in (-_STEP, _STEP))
            third.append(np.linalg.norm(change @ self._frame) / _STEP**2 / length)
            rises = np.array([self._at(h * move).value - self._here.value for h in (-2, 2)])
            departure.append(np.abs(rises / (2 * length**2) - 1).max())
        return tuple(np.nan_to_num([third, departure], nan=np.inf, posinf=np.inf))

    def _at(self, move: np.ndarray) -> kernels.FirstOrder:
        return self._criterion.first_order(self._criterion.rows, self._theta + move)


def _along(fitted: Fitted, steps: np.ndarray) -> tuple[list[float], np.ndarray]:
    """The third derivative and the departure along each row of `steps`, in the solution's frame."""
    solution, rows, theta = fitted.solution, fitted.curved_rows, fitted.theta
    moves = steps @ solution.right.T
    changes = jacobian_derivatives(rows, theta, solution.left, solution.right, moves)
    third = [float(np.linalg.norm(own, 2)) if np.isfinite(own).all() else np.inf for own in changes]

    steps, moves = (np.vstack([-2 * own, 2 * own]) for own in (steps, moves))
    here = rows.sum(kernels.first_order, theta)
    there = rows.sum_batch(kernels.first_order, theta + moves)
    if fitted.kind == "equations":
        misses = (there.score - here.score) @ solution.left.T - steps
        errors = np.linalg.norm(misses, axis=1) / np.linalg.norm(steps, axis=1)
    else:
        rises = there.value - here.value - moves @ here.score
        errors = np.abs(2 * rises / np.vecdot(steps, steps) - 1)
    return third, np.nan_to_num(errors.reshape(2, -1).max(0), nan=np.inf, posinf=np.inf)


def _eigenvalues(fitted: Fitted) -> np.ndarray:
    # From the frame, in which small eigenvalues keep their digits.
    factors = fitted.curved.factors
    moves = ~factors.pinned
    factor = factors.right_inverse[moves] * np.sqrt(np.abs(factors.curvature[moves]))[:, None]
    if fitted.kind == "equations":
        factor = factors.jacobian / factors.equation_scale[:, None]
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

"""Whether autodiff's Jacobian is the real slope of the equations, over about one standard error.

Along a line through the solution, the change in the score must equal the integral of the Jacobian,
and the change in an objective the integral of the score. That holds however curved a smooth
function is. It fails for a kink, a jump or a wrong derivative rule, whatever made it.

All sizes are in standard errors. With a leading axis, each function judges a batch.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import Legendre

from mest_jax.engine.kernels import FirstOrder
from mest_jax.engine.nonsmooth import secants
from mest_jax.runtime.perturb import irregular_pattern
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.linalg import PERTURBATION, ROUNDING, Truth
from mest_jax.solvers.system import System
from mest_jax.types import Array

# An error in the slope that no reader of a standard error would notice.
_NEGLIGIBLE = 0.02
# What curvature, or the Hessian's own jumps in a Huber loss, may leave unexplained at most.
_CURVATURE = 0.1
# A smooth score's share of curvature over a few standard errors is about this over sqrt(n).
_CURVATURE_OF_ONE_ROW = 5.0
# Beyond this miss at one end, the other is not worth trying.
_GENTLE = 0.5
# If the Jacobian at the solution is this far from its neighbours' trend, it is one row's.
_SPIKE = 0.25
# A Jacobian this many times that at the solution is near a pole, so the line is shortened.
_NEAR_A_POLE = 8.0
_MAX_SHORTENINGS = 6
# A point of the solver's path shows the slope if it lies this many standard errors away.
_WITNESS_RANGE = (0.3, 30.0)
# A standard error below this share of the others' is rounding error; and so is a miss in the
# objective, over a tiny step, below this share of its size.
NO_SPREAD, _VALUE_ROUNDING = 1e-6, 1e-10

# Lobatto's six points. They include the ends, and leave out the solution, where a kink may sit.
_NODES = np.r_[-1.0, Legendre.basis(5).deriv().roots().real, 1.0]
_WEIGHTS = 1 / (30 * Legendre.basis(5)(_NODES) ** 2)
_TO_CENTRE = np.linalg.inv(np.vander(_NODES))[-1]


class Disagreement(NamedTuple):
    """Attributes:
    slope: The score changes by other than the Jacobian's integral.
    value: The objective changes by other than the score's integral.
    spike: The Jacobian at the solution is unlike that around it.
    """

    slope: Truth
    value: Truth
    spike: Truth


AGREES = Disagreement(np.False_, np.False_, np.False_)


def compare(
    system: System,
    found: Candidate,
    is_proved: bool,
    stays: Callable[[Array], bool] | None = None,
    matters: Truth = np.True_,
) -> Disagreement:
    """Compare on two lines, on all rows. A line is shortened until `stays` holds at its ends.

    A function that `is_proved` smooth can still bend within a hair's breadth, as a kink does, and
    is then far from linear. The solver's own path usually shows that it is not, at no cost.
    `matters` marks the members of a batch that need an answer.
    """
    if is_proved:
        if system.program.is_polynomial:
            return AGREES
        matters = matters & ~_is_seen_on_path(system, found)
    if not matters.any():
        return AGREES
    lines, result = _Lines(system, found), AGREES
    for step in lines.steps()[: 2 - is_proved]:
        is_open = matters & ~lines.is_even(step, _CURVATURE if is_proved else _NEGLIGIBLE, matters)
        if is_open.any():
            faults = zip(result, lines.integrate(step, stays), strict=True)
            result = Disagreement(*(old | (new & is_open) for old, new in faults))
    return result


def is_straight(found: Candidate) -> bool:
    """Whether the score a standard error away is nearly what the Jacobian predicts."""
    lines = _Lines(found.system, found)
    return bool(lines.is_straight(lines.steps()[0], _CURVATURE))


def _is_seen_on_path(system: System, found: Candidate) -> np.ndarray:
    """Whether the score at a point that the solver passed is what the Jacobian predicts."""
    theta, factors, se = found.theta, found.factors, found.gap.se
    visited = system.visited(theta)
    if not visited:
        return np.zeros(theta.shape[:-1], bool)
    points, scores = map(np.array, zip(*visited, strict=True))
    unit = np.where(se > 0, se, np.inf)
    sizes = np.abs(factors.step_of(points - theta) / unit).max(-1)
    errors = np.abs(factors.prediction_error(points - theta, scores) / unit).max(-1)
    is_near = (_WITNESS_RANGE[0] <= sizes) & (sizes <= _WITNESS_RANGE[1])
    tolerance = np.clip(_CURVATURE_OF_ONE_ROW / np.sqrt(system.n_obs), _CURVATURE, 3 * _CURVATURE)
    return (is_near & (errors <= tolerance * sizes)).any(0)


def is_misderived(system: System, theta: np.ndarray) -> bool:
    """Whether the derivatives fail over a tiny step. It needs no solution and no frame."""
    scale = np.where(theta == 0, 1.0, np.abs(theta))
    move = PERTURBATION * scale * irregular_pattern(len(theta))
    derivatives = system.second_order(theta, np.eye(len(theta)), np.diag(move))
    above, below = (system.first_order(system.clip(theta + side * move)) for side in (1, -1))
    if (system.clip(theta + move) - system.clip(theta - move) < 1.9 * move).any(where=move > 0):
        return False
    rounding = ROUNDING * np.sqrt(system.n_obs * np.abs(derivatives.spread))
    if system.is_objective:
        rounding = ROUNDING * np.sqrt(system.n_obs * derivatives.meat.diagonal()) / np.abs(move)
    error = np.abs((above.score - below.score) / 2 - derivatives.jacobian.sum(1))
    is_wrong = error > _CURVATURE * np.abs(derivatives.jacobian).sum(1) + rounding
    rise = abs((above.value - below.value) / 2 - derivatives.score @ move) * system.is_objective
    allowed = np.abs(derivatives.score * move).sum() / 10 + _VALUE_ROUNDING * derivatives.size
    return bool(is_wrong.any() or rise > allowed)


class _Lines:
    """Lines through a solution, given as steps in its frame."""

    def __init__(self, system: System, found: Candidate) -> None:
        theta, factors, self._value = found.theta, found.factors, found.derivatives.value
        self._system, self._theta, self._factors = system, theta, factors
        compliance = factors.compliance
        cov = np.nan_to_num(factors.covariance, posinf=0.0)
        se = np.sqrt(np.abs(np.diagonal(cov, 0, -2, -1)))
        # The variance of a direction in which no row varies is rounding error.
        pooled = np.sqrt(np.trace(factors.meat, 0, -2, -1))[..., None]
        varies = se > NO_SPREAD * pooled * abs(compliance)
        per_se = np.where(varies, 1 / se, 0.0)
        variances, axes = np.linalg.eigh(cov * per_se[..., None] * per_se[..., None, :])
        scaled = (se * varies)[..., None] * axes
        self._root = scaled * np.sqrt(abs(variances))[..., None, :] @ axes.mT
        spread = np.linalg.norm(factors.right @ self._root, axis=-1)
        is_real = spread > NO_SPREAD * np.matvec(np.abs(factors.right), se)
        by_parameter = factors.right * np.where(is_real, 1 / spread, 0.0)[..., None]
        by_parameter *= (compliance != 0)[..., None, :]
        self._gauge = np.concatenate([by_parameter, per_se[..., None] * np.eye(len(se.T))], -2)
        # What rounding the parameters does to a step, where the data lie far from zero.
        grain = np.matvec(np.abs(factors.right_inverse), 100 * np.spacing(np.abs(theta)))
        self._rounding = np.matvec(np.abs(self._gauge), grain).max(-1)

    def steps(self) -> list[np.ndarray]:
        """Two, in unrelated directions, that move everything by about its standard error."""
        patterns = irregular_pattern(2 * self._theta.shape[-1]).reshape(2, -1)
        return [self._within_bounds(np.matvec(self._root, pattern)) for pattern in patterns]

    def _within_bounds(self, step: np.ndarray) -> np.ndarray:
        if self._system.bounds is None:
            return step
        lower, upper = self._system.bounds
        move = np.abs(self._factors.move(step))
        room = np.minimum(self._theta - lower, upper - self._theta)
        return step * np.where(move > 0, 0.9 * room / move, 1.0).min(-1, keepdims=True, initial=1.0)

    def is_straight(self, step: np.ndarray, tolerance: float) -> np.ndarray:
        """Whether the score at the end of the step, and the objective, are as predicted."""
        return self._is_slight(self._misses(step), step, tolerance)

    def is_even(self, step: np.ndarray, tolerance: float, matters: Truth) -> np.ndarray:
        """Whether they are, or else miss alike at both ends, as they do through mere curvature."""
        ahead = self._misses(step)
        if ((is_straight := self._is_slight(ahead, step, tolerance)) | ~matters).all():
            return is_straight
        behind = self._misses(-step)
        # By Simpson's rule, a miss in the score explains a third as much in the objective.
        explained = np.vecdot(step * self._factors.curvature, ahead[0] + behind[0]) / 6
        even, odd = (ahead[1] + behind[1]) / 2, (ahead[1] - behind[1]) / 2
        values = np.maximum(abs(even), abs(odd - explained))
        both = (ahead[0] - behind[0]) / 2, values, ahead[2]
        is_gentle = self._is_slight(ahead, step, _GENTLE)
        return is_straight | (is_gentle & self._is_slight(both, step, tolerance))

    def _misses(self, step: np.ndarray) -> tuple[Array, Array, Array]:
        """How far the score, as a step, and the objective are from prediction; and its size."""
        factors, move = self._factors, self._factors.move(step)
        there = self._system.first_order_near(self._theta + move)
        rise = np.vecdot(step, factors.score + factors.curvature * step / 2)
        in_score = factors.prediction_error(move, there.score)
        return in_score, there.value - self._value - rise, there.size

    def _is_slight(self, misses: tuple[Array, ...], step: Array, tolerance: float) -> Array:
        in_score, in_value, size = misses
        allowed = tolerance * np.minimum(self._size(step), 1.0) + self._rounding
        is_slight = self._size(in_score) <= allowed
        if not self._system.is_objective:
            return is_slight
        bend = np.vecdot(step, self._factors.curvature * step)
        allowed = (tolerance + self._rounding) * bend + ROUNDING * size
        return is_slight & (np.abs(in_value) <= allowed)

    def integrate(self, step: np.ndarray, stays: Callable[[Array], bool] | None) -> Disagreement:
        system, factors = self._system, self._factors
        for _ in range(_MAX_SHORTENINGS):
            move = factors.move(step)
            evaluations, changes = zip(*(self._at(t, step) for t in _NODES), strict=True)
            values, sizes, scores = map(np.array, zip(*evaluations, strict=True))
            is_usable = (self._size(np.array(changes)) <= _NEAR_A_POLE * self._size(step)).all(0)
            is_usable &= np.isfinite(values + scores.sum(-1)).all(0)
            if stays is not None:
                is_usable &= stays(self._theta + move) & stays(self._theta - move)
            if is_usable.all():
                break
            step = step / np.where(is_usable, 1.0, 4.0)[..., None]
        unit = np.minimum(self._size(step), 1.0)
        mean, centre = (np.tensordot(own, changes, 1) for own in (_WEIGHTS, _TO_CENTRE))
        real = factors.solve(scores[-1] - scores[0]) / 2
        miss = (self._size(real - mean) - self._rounding) / unit
        spike = (self._size(centre - step) - self._rounding) / unit
        rise = (values[-1] - values[0]) / 2 - _WEIGHTS @ np.vecdot(scores, move)
        bend = np.vecdot(step, factors.curvature * step)
        allowed = (_NEGLIGIBLE + abs(miss) + abs(spike) + self._rounding) * bend
        return Disagreement(
            is_usable & (miss > np.clip(spike, _NEGLIGIBLE, _CURVATURE)),
            is_usable & system.is_objective & (np.abs(rise) > allowed + ROUNDING * sizes.max(0)),
            is_usable & (spike > _SPIKE),
        )

    def _at(self, share: float, step: np.ndarray) -> tuple[FirstOrder, Array]:
        """Part of the way along: the `FirstOrder`, and the Jacobian times the step, as a step."""
        system, factors, move = self._system, self._factors, self._factors.move(step)
        theta = self._theta + share * move
        if system.checks_with_hessian(theta):
            derivatives = system.second_order(theta, factors.left, factors.right)
            change = np.matvec(derivatives.jacobian, step) * factors.compliance
            return FirstOrder(*derivatives[:3]), change
        whole = system.full(self._theta + move) - system.full(self._theta)
        here, change = system.sum(secants.slope_and_change, theta, whole)
        change = factors.solve(change[..., system.equations])
        return here._replace(score=here.score[..., system.equations]), change

    def _size(self, step: np.ndarray) -> np.ndarray:
        return np.abs(np.matvec(self._gauge, step)).max(-1)

"""Profile intervals: the values of one parameter at which the best fit is not much worse.

With f the mean objective, minimised over the other parameters, the interval for parameter j is
`{t: 2 n (f(t) - f(estimate)) <= c_j q^2}`, where q is the normal or t quantile. c_j is the ratio
of the fit's variance to the inverse Hessian's, which gives the statistic its chi-square limit
whether or not the model is right. The classical interval takes c_j = 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from mest_jax.engine import kernels
from mest_jax.errors import InputError
from mest_jax.inference.covariances import meat
from mest_jax.inference.covariances.kinds import Covariance
from mest_jax.inference.delta_method.estimates import Estimates
from mest_jax.inference.fitted import Fitted
from mest_jax.inference.testing.wald import critical_value
from mest_jax.problem.columns import as_numbers
from mest_jax.problem.model import sign_of
from mest_jax.problem.sample import Sample
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.loop import Stop
from mest_jax.solvers.methods import newton
from mest_jax.solvers.strategy.multistart import batch_size

_MAX_ROUNDS = 100
_MAX_STEPS = 200
_MAX_BATCH = 64
# An end is found if the root of its rise is this near to 1, or its bracket is this narrow a share.
_ROOT_TOL, _BRACKET_TOL = 1e-6, 1e-12
# Without a bracket, the distance grows by `_LEAP` while that root is below `_FLAT`.
_FLAT, _LEAP = 1e-3, 1e3
_MOST_NEWTON_GROWTH = 10
_LEAST_INSIDE = 1e-4  # As a share of the outer end of a bracket, for a geometric mean.


def trusts_likelihood(fitted: Fitted) -> bool:
    """Whether the function is the likelihood of the sample, if the model is right."""
    sample = fitted.sample
    is_simple = sample.clusters is None and sample.weights is None and not sample.is_complex
    return fitted.kind == "loglik" and is_simple


def interval(
    fitted: Fitted, estimates: Estimates, covariance: Covariance, level: float, robust: bool
) -> np.ndarray:
    """p by 2. An end is infinite, or on a bound, if the objective never rises enough."""
    _check(fitted)
    solution = fitted.solution
    quantile = np.broadcast_to(critical_value(level, estimates.df), len(fitted.theta))
    calibration, first_step = _calibrate(fitted, estimates, covariance, quantile, robust)
    result = np.where(fitted.parameters.free, np.nan, solution.estimate)[:, None].repeat(2, axis=1)
    is_known = ~solution.unidentified & (calibration > 0) & np.isfinite(quantile)
    wanted = np.flatnonzero(fitted.parameters.free & is_known)
    ends = np.array([(j, side) for j in wanted for side in (0, 1)]).reshape(-1, 2)
    for batch in _batches(len(ends), _batch_size(fitted)):
        which, side = ends[batch].T
        rise = calibration[which] * quantile[which] ** 2 / (2 * fitted.sample.n_obs)
        result[which, side] = _find_ends(fitted, which, 2.0 * side - 1, rise, first_step[which])
    return result


def signed_roots(fitted: Fitted, estimates: Estimates, wald: np.ndarray) -> np.ndarray:
    """In place of Wald's statistics of zero, those that the default intervals invert.

    They let a parameter leave its bound, which Wald's treat as known.
    """
    solution, tested, result = fitted.solution, np.flatnonzero(np.isfinite(wald)), wald.copy()
    _, lowest = _pinned_fits(fitted, tested, np.zeros(len(tested)), _batch_size(fitted))
    rise = np.maximum(lowest - solution.candidate.derivatives.value, 0)
    roots = np.sign(wald[tested]) * np.sqrt(2 * rise * np.sum(solution.right**2, axis=1)[tested])
    # The function may be undefined at zero, as it is for a scale.
    result[tested] = np.where(np.isnan(lowest), wald[tested], roots / estimates.se[tested])
    return result


@dataclass(frozen=True)
class Profile:
    """The best fit at each value of one parameter.

    Attributes:
        estimates: All parameters at each value; NaN where there is no solution.
        objectives: The mean of the function as written.
        statistics: Twice the rise in the total objective, divided by c_j: chi-square(1).
        df: Of the t quantile whose square bounds the statistic; infinite for a normal one.
    """

    name: str
    values: np.ndarray
    estimates: np.ndarray
    objectives: np.ndarray
    statistics: np.ndarray
    df: float


def curve(
    fitted: Fitted,
    estimates: Estimates,
    covariance: Covariance,
    name: str | int,
    values: ArrayLike | None,
    robust: bool,
) -> Profile:
    """By default at 41 values, three standard errors either way and within the bounds."""
    _check(fitted)
    solved, parameters = fitted.solution.candidate, fitted.parameters
    j = parameters.layout.position(name)
    if j not in solved.system.free or fitted.solution.unidentified[j]:
        raise InputError(f"{name} is fixed or not identified, so it has no profile.")
    calibration, reach = (a[j] for a in _calibrate(fitted, estimates, covariance, 3.0, robust))
    limits = parameters.lower[j], parameters.upper[j]
    if values is None:
        low, high = np.clip(fitted.solution.estimate[j] + np.array([-reach, reach]), *limits)
        values = np.linspace(low, high, 41)
    values = np.array(as_numbers(values, "values"), float).ravel()
    if not len(values) or not (np.clip(values, *limits) == values).all():
        raise InputError(f"values must be numbers within the bounds of {name}.")
    size = batch_size(solved.system, _MAX_BATCH)
    path, lowest = _pinned_fits(fitted, np.full(len(values), j), values, size)
    rise = np.maximum(lowest - solved.derivatives.value, 0)
    statistics = 2 * fitted.sample.n_obs * rise / calibration
    df = float(np.broadcast_to(estimates.df, len(estimates.se))[j])
    objective = sign_of(fitted.kind) * lowest
    return Profile(parameters.layout.names[j], values, path, objective, statistics, df)


def _check(fitted: Fitted) -> None:
    if fitted.kind == "equations":
        raise InputError("A profile needs a loss or a likelihood.")
    if fitted.solution.nonsmooth is not None:
        raise InputError("A profile needs a smooth objective. Use the bootstrap.")


def _batch_size(fitted: Fitted) -> int:
    system = fitted.solution.system
    return batch_size(system, min(4 * len(system.free) - 1, _MAX_BATCH))


def _batches(count: int, size: int) -> Iterator[np.ndarray]:
    """The numbers below `count`. The last batch repeats its own, so that all have one shape."""
    return (np.resize(np.arange(k, min(k + size, count)), size) for k in range(0, count, size))


def _pinned_fits(
    fitted: Fitted, which: np.ndarray, values: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The parameters and the objective with each of `which` at its value; NaN if unsolved."""
    thetas, lowest = np.empty((len(which), len(fitted.theta))), np.empty(len(which))
    for batch in _batches(len(which), size):
        starts = np.tile(fitted.solution.candidate.estimate, (size, 1))
        found = _solve_pinned(fitted, which[batch], values[batch], starts)
        is_solved = found.is_stationary
        thetas[batch] = np.where(is_solved[:, None], found.system.full(found.estimate), np.nan)
        lowest[batch] = np.where(is_solved, found.derivatives.value, np.nan)
    return thetas, lowest


def _solve_pinned(
    fitted: Fitted, which: np.ndarray, values: np.ndarray, starts: np.ndarray
) -> Candidate:
    """A batch of fits, each with one parameter held at a value by its own bounds."""
    system = fitted.solution.system
    is_pinned = np.arange(len(system.base)) == which[:, None]
    values = np.clip(values, system.lower[which], system.upper[which])[:, None]
    lower, upper = (np.where(is_pinned, values, bound) for bound in (system.lower, system.upper))
    return newton.propose(replace(system, lower=lower, upper=upper), starts, _MAX_STEPS)


def _calibrate(
    fitted: Fitted,
    estimates: Estimates,
    covariance: Covariance,
    quantile: float | np.ndarray,
    robust: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """c_j, and a guess at the distance from the estimate to each end."""
    solution, n = fitted.solution, fitted.sample.n_obs
    model_variance = np.sum(solution.right**2, axis=1) / n
    calibration = estimates.se**2 / model_variance
    slope = np.zeros(len(calibration))
    for j in np.flatnonzero(solution.on_bound).tolist():
        calibration[j], slope[j] = _calibrate_on_bound(fitted, covariance, j)
    if trusts_likelihood(fitted) and not covariance.is_serial:
        # Samples that end on a bound tend to understate the variance of its score.
        calibration = np.where(solution.on_bound, np.fmax(calibration, 1.0), calibration)
        if not robust or covariance.kind == "model":
            calibration = np.ones(len(calibration))
    by_curvature = quantile * np.sqrt(calibration * model_variance)
    by_slope = calibration * quantile**2 / (2 * n * np.abs(slope))
    step = np.where(by_curvature > 0, by_curvature, by_slope)
    return calibration, np.where(np.isfinite(step), step, 1.0)


def _calibrate_on_bound(fitted: Fitted, covariance: Covariance, j: int) -> tuple[float, float]:
    """c_j from the score along the profile, and the objective's slope there."""
    solution, sample, theta = fitted.solution, fitted.sample, fitted.theta
    others = solution.right * (np.arange(len(theta)) != j)[:, None]
    frame = np.column_stack([others, np.arange(len(theta)) == j])
    derivatives = fitted.rows.sum(kernels.second_order, theta, frame.T, frame)
    hessian = np.nan_to_num(derivatives.jacobian)
    path = np.append(-np.linalg.lstsq(hessian[:-1, :-1], hessian[:-1, -1])[0], 1.0)
    directions = np.array([frame @ path, frame[:, -1]])
    scores, own = fitted.projected_scores(directions)
    shares, estimator, curvature = sample.row_weights, covariance.estimator, path @ hessian @ path

    def variance(values: np.ndarray, design: Sample) -> float:
        return sample.n_obs * meat.variance(values[None], design, estimator)[0].item()

    is_usable = curvature > 0 and (sample.n_clusters or sample.n_obs) > 1
    if is_usable and own.min() < 0 < own.max():
        return variance(scores - scores @ shares, sample) / curvature, derivatives.score[j]
    # When every row pushes one way, as with a coin that shows only heads, the scores' spread says
    # nothing. Their size is all there is; for a likelihood, only what the design makes of it.
    clusters = sample.clusters if sample.replicates is None else sample.replicates.units
    units = Sample(sample.positions, sample.weights, sample.counts, clusters)
    units = replace(units, more_ways=sample.more_ways)
    estimator = estimator._replace(corrected=False)
    if fitted.kind == "loglik":
        return variance(own, units) / (own**2 @ shares), derivatives.score[j]
    return variance(scores, units) / curvature if is_usable else np.nan, derivatives.score[j]


def _find_ends(
    fitted: Fitted, which: np.ndarray, side: np.ndarray, rise: np.ndarray, distance: np.ndarray
) -> np.ndarray:
    """Bracketed Newton steps on the root of the profile's rise, for a batch of ends."""
    solved, theta = fitted.solution.candidate, fitted.theta
    system, members = solved.system, np.arange(len(which))
    room = np.abs(np.where(side > 0, system.upper[which], system.lower[which]) - theta[which])
    inside, outside = np.zeros(len(which)), np.full(len(which), np.inf)
    starts, done = np.tile(solved.estimate, (len(which), 1)), room == 0
    distance = np.minimum(distance, room)
    for _ in range(_MAX_ROUNDS):
        found = _solve_pinned(fitted, which, theta[which] + side * distance, starts)
        root = np.sqrt(np.maximum(found.derivatives.value - solved.derivatives.value, 0.0) / rise)
        root = np.where(np.isin(found.stop, (Stop.NOT_FINITE, Stop.RUNNING)), np.inf, root)
        is_inside = root < 1
        inside = np.where(is_inside, distance, inside)
        outside = np.where(is_inside, outside, distance)
        starts = np.where(is_inside[:, None], found.theta, starts)
        slope = side * found.derivatives.score[members, np.searchsorted(system.free, which)]
        guess = distance + (1 - root) * 2 * root * rise / slope
        geometric = np.sqrt(np.maximum(inside, _LEAST_INSIDE * outside) * outside)
        middle = np.where(outside > 4 * inside, geometric, (inside + outside) / 2)
        fallback = np.where(np.isinf(outside), np.where(root < _FLAT, _LEAP, 4) * distance, middle)
        furthest = np.minimum(outside, _MOST_NEWTON_GROWTH * distance)
        usable = (inside <= guess) & (guess <= furthest) & (root < 2)
        following = np.minimum(np.where(usable, guess, fallback), room)
        is_cornered = (np.minimum(outside, room) - inside) <= _BRACKET_TOL * distance
        arrived = (np.abs(root - 1) < _ROOT_TOL) | is_cornered
        distance = np.where(done, distance, following)
        done |= arrived
        if done.all():
            break
    limit = np.where(side > 0, fitted.parameters.upper[which], fitted.parameters.lower[which])
    reaches_limit = (distance >= room) | (~done & np.isinf(outside))
    return np.where(reaches_limit, limit, np.where(done, theta[which] + side * distance, np.nan))

"""The generalised method of moments: minimise `gbar' W gbar`, for more moments than parameters.

Once solved, the problem is restated as just-identified equations with recentred moments, by
`compose.with_multipliers`. Covariances, tests and resampling then follow as for any fit.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from mest_jax.engine import faults, kernels, kinks, moments
from mest_jax.engine.nudges import nudged
from mest_jax.engine.rows import Rows
from mest_jax.errors import EstimationError, InputError, listing
from mest_jax.inference import meat
from mest_jax.inference.covariance import estimator_for
from mest_jax.inference.fitted import Fitted, Moments
from mest_jax.inference.hac import HAC
from mest_jax.inference.hypotheses import Test, quadratic_test
from mest_jax.problem.data import Copied
from mest_jax.problem.model import Weighting
from mest_jax.problem.parameters import Parameters
from mest_jax.solvers import failure
from mest_jax.solvers.attempt import Attempt, attempt
from mest_jax.solvers.loop import Trace
from mest_jax.solvers.moments import Criterion, restated
from mest_jax.solvers.solution import standard_errors, unit_frame
from mest_jax.solvers.system import System

_MAX_STEPS = 2000
_MAX_ITERATIONS = 500
_TOLERANCE = 1e-10


def fit_moments(
    rows: Rows, parameters: Parameters, weighting: Weighting, kind: str | HAC, data: Copied
) -> Fitted:
    sample, theta = rows.sample, parameters.start
    faults.check_indexing(rows, theta)

    @lru_cache(2)
    def remembered(point: bytes) -> moments.Sums:
        return rows.sum(moments.sums, np.frombuffer(point))

    def sums_at(theta: np.ndarray) -> moments.Sums:
        return remembered(theta.tobytes())

    if not np.isfinite(sums_at(theta).mean).all():
        faults.check_finite(rows, theta)
    surfaces, _ = kinks.find_surfaces(rows, theta)
    if surfaces and not kinks.are_untouched(rows, surfaces, theta):
        raise InputError(
            "Moments with steps need as many as there are parameters: use mx.equations."
        )

    base, estimator = System.of(rows, parameters), meat.Estimator()
    attempts: list[Attempt] = []

    def variance(values: np.ndarray) -> np.ndarray:
        centred = values - (values @ sample.row_weights)[:, None] if weighting.centered else values
        return sample.n_obs * meat.variance(centred, sample, estimator)[0]

    def variance_at(theta: np.ndarray) -> np.ndarray:
        if sample.ways or sample.is_complex or estimator.kernel or weighting.centered:
            return variance(rows.by_column(kernels.row_outputs, theta))
        return sample.n_obs * sums_at(theta).meat

    def minimise(root: np.ndarray | None) -> np.ndarray:
        weights: Any = (lambda _: root, None)
        if root is None:
            weights = (lambda theta: _inverse_root(variance_at(theta)), variance)
        system = Criterion(**base.parts, sums_at=sums_at, root_at=weights[0], variance=weights[1])
        found = _minimum(system, theta[base.free], is_first=not attempts)
        if not found.is_stationary:
            raise failure.explain(found, parameters.layout.names, _MAX_STEPS)
        attempts.append(found)
        return system.full(found.theta if found.gap.distance <= _TOLERANCE else found.estimate)

    def efficient_root() -> np.ndarray:
        matrix = variance_at(theta)
        _check_vary(matrix.diagonal() / sample.n_obs, sums_at(theta).jacobian, attempts[-1])
        return _checked_root(matrix, sample.n_units)

    root = _first_root(rows, theta, weighting)
    theta = minimise(root)
    if weighting.method != "fixed":
        estimator = estimator_for(kind, rows, theta)._replace(corrected=False)
        for _ in range(_MAX_ITERATIONS):
            root, previous = efficient_root(), theta
            theta = minimise(root)
            moved = np.matvec(attempts[-1].diagonal.right_inverse, (theta - previous)[base.free])
            if weighting.method != "iterated" or np.linalg.norm(moved) <= 1e-9 * np.linalg.norm(
                attempts[-1].gap.se
            ):
                break
        else:
            message = 'Iterated GMM did not settle. Use weighting="two-step" or "cue".'
            raise EstimationError(message, theta, attempts[-1].trace)
        if weighting.method == "cue":
            theta = minimise(None)
            root = efficient_root()
    if ((theta <= base.lower) | (theta >= base.upper))[base.free].any():
        message = "The GMM estimate lies on a bound, where its inference is not valid. Use fixed=."
        raise EstimationError(message, theta, attempts[-1].trace)

    sums, path = sums_at(theta), Trace.join([found.trace for found in attempts])
    extended = parameters.extended(theta, np.zeros(len(root)), "multiplier")
    record = Moments(rows, parameters.layout, weighting.method, root, sums.mean, variance, path)
    solution = restated(rows, extended, root, sums)
    return Fitted("equations", extended, solution, data, record, len(root))


def _minimum(system: Criterion, start: np.ndarray, is_first: bool) -> Attempt:
    """A boldness of 0 stays at the start, which a model may have solved for already."""
    for boldness, max_steps in [(0.0, 2)] * is_first + [(1.0, _MAX_STEPS), (0.03, _MAX_STEPS)]:
        options: Any = {"tolerance": _TOLERANCE, "boldness": boldness, "confirm": False}
        found = attempt(system, start, max_steps, **options)
        if found.is_stationary and (boldness or found.gap.distance <= _TOLERANCE):
            break
    return found


def j_test(fitted: Fitted, estimator: meat.Estimator) -> Test:
    """Hansen's `n gbar' W gbar`. For a fixed W, the same form in gbar's own covariance."""
    gmm, sample = fitted.moments, fitted.sample
    if gmm is None or len(gmm.centre) == fitted.rank:
        raise InputError("The J test needs more moments than parameters; see mx.moments.")
    residual, df = gmm.root @ gmm.centre, len(gmm.centre) - fitted.rank
    if gmm.method == "fixed":
        # The multipliers are the weighted mean moments, so their covariance is the one needed.
        left = fitted.solution.right[gmm.layout.size :] @ fitted.solution.left
        values = fitted.rows.by_column(kernels.row_projected_scores, fitted.theta, left)
        cov, _ = meat.variance(values, sample, estimator._replace(corrected=False))
        return quadratic_test("J test", residual, cov, df, np.inf)
    return Test.of("J test", sample.n_obs * float(residual @ residual), df)


def _first_root(rows: Rows, theta: np.ndarray, weighting: Weighting) -> np.ndarray:
    """The root of the given W; by default of `(Z'Z)^-1`, or of the moments' inverse mean square."""
    count = rows.program.outputs
    if (matrix := weighting.matrix) is not None:
        scale = np.sqrt(np.abs(np.diag(matrix))) if matrix.shape == (count, count) else None
        if scale is None or not np.allclose(
            (matrix - matrix.T) / np.outer(scale, scale), 0, atol=1e-6
        ):
            raise InputError(f"The weight matrix must be symmetric and {count} by {count}.")
        try:
            return np.linalg.cholesky((matrix + matrix.T) / 2).T
        except np.linalg.LinAlgError as error:
            raise InputError("The weight matrix must be positive definite.") from error
    if (products := moments.instrument_products(rows, theta)) is not None:
        return _checked_root(products, rows.sample.n_rows)
    values = rows.by_column(kernels.row_outputs, nudged(theta, 1e-6))
    return np.diag(1 / _scales((values * rows.sample.row_weights) @ values.T))


def _check_vary(variances: np.ndarray, jacobian: np.ndarray, last: Attempt) -> None:
    """Refuse mean moments whose variance is rounding error, which would become their weight."""
    se = np.nan_to_num(standard_errors(*unit_frame(last)[1:]), posinf=0.0)
    by_error, by_size = np.abs([se, last.system.full(last.theta)]) @ np.abs(jacobian).T
    if len(
        still := np.flatnonzero(np.sqrt(variances) < np.minimum(1e-7 * by_error, 1e-9 * by_size))
    ):
        raise InputError(
            f"The moments' covariance is singular: moment {listing(still)} (counting from 0) does "
            "not vary, as when it rests on one row or cluster that is fitted exactly. Drop it "
            "with its parameter, or pass a fixed weight matrix."
        )


def _checked_root(variance: np.ndarray, n_units: int) -> np.ndarray:
    root = _inverse_root(variance)
    if not np.isfinite(root).all():
        cause = (
            f"{n_units} units are too few for"
            if n_units <= len(root)
            else "some are redundant among"
        )
        raise InputError(f"The moments' covariance is singular: {cause} the {len(root)} moments.")
    return root


def _inverse_root(variance: np.ndarray) -> np.ndarray:
    """R with `R variance R'` the identity; NaN if the variance is singular."""
    if not np.isfinite(variance).all():
        return variance * np.nan
    scale = _scales(variance)
    values, axes = np.linalg.eigh(variance / np.outer(scale, scale))
    return axes.T / np.sqrt(np.where(values > 1e-14, values, np.nan))[:, None] / scale


def _scales(variance: np.ndarray) -> np.ndarray:
    return np.sqrt(np.where(np.diag(variance) > 0, np.diag(variance), 1.0))

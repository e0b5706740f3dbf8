"""The generalised method of moments: minimise `gbar' W gbar`, for more moments than parameters.

Once solved, the problem is restated as just-identified equations with recentred moments, by
`compose.with_multipliers`. Covariances, tests and resampling then follow as for any fit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mest_jax.engine import compose, faults, kernels, kinks
from mest_jax.engine.instruments import find_instruments
from mest_jax.engine.kernels import Local, Slope
from mest_jax.engine.passes import Kernel
from mest_jax.engine.rows import Rows
from mest_jax.errors import EstimationError, InputError
from mest_jax.inference import meat
from mest_jax.inference.covariance import estimator_for
from mest_jax.inference.fitted import Fitted, Moments
from mest_jax.inference.hac import HAC
from mest_jax.inference.hypotheses import Test, quadratic_test
from mest_jax.problem.data import Copied
from mest_jax.problem.model import Weighting
from mest_jax.problem.parameters import Parameters
from mest_jax.solvers import failure
from mest_jax.solvers.attempt import Attempt, attempt, nudged
from mest_jax.solvers.loop import Trace
from mest_jax.solvers.solve import solve
from mest_jax.solvers.system import System

_MAX_STEPS = 2000
_MAX_ITERATIONS = 500
_TOLERANCE = 1e-10


@dataclass(frozen=True)
class _Criterion(System):
    """`|root @ gbar|^2 / 2` as an objective, with the Gauss-Newton Hessian.

    Attributes:
        root: Its fixed root of W; or None if `variance` gives W^-1 anew at each point.
        variance: Of the rows' values, with rows on the last axis.
    """

    root: Any = None
    variance: Any = None

    @property
    def is_objective(self) -> bool:
        return True

    def sum(self, kernel: Kernel, theta: Any, *frame: Any) -> Any:
        rows, theta = self.rows, self.full(theta)
        identity = np.eye(len(theta))
        right = frame[1] if frame else identity
        root = self.root
        if root is None:
            root = _inverse_root(self.variance(rows.by_column(kernels.row_outputs, theta)))
        residual, slopes = rows.sum(kernels.score_and_jacobian, theta, root, identity)
        value, score = residual @ residual / 2, slopes.T @ residual
        if self.root is None:
            # The weights move with the parameters too.
            combined = rows.by_column(kernels.row_combination, theta, residual @ root)
            score = score - self.variance(combined)[0, 1:]
        slope = Slope(value, value, score)
        if not frame:
            return slope if kernel is kernels.slope else score
        curvature = (slopes @ right).T @ (slopes @ right)
        spread = rows.sum(kernels.meat, theta, (slopes @ right).T @ root)
        return Local(*slope, curvature, spread, 0 * score)


def fit_moments(
    rows: Rows, parameters: Parameters, weighting: Weighting, kind: str | HAC, data: Copied
) -> Fitted:
    sample, theta = rows.sample, parameters.start
    faults.check_indexing(rows, theta)
    faults.check_finite(rows, theta)
    surfaces, _ = kinks.find_surfaces(rows, [nudged(theta, share) for share in (1e-2, 1e-6)])
    if surfaces and not kinks.are_untouched(rows, surfaces, theta):
        raise InputError(
            "Moments with steps need as many as there are parameters: use mx.equations."
        )

    def variance_under(estimator: meat.Estimator) -> Callable[[np.ndarray], np.ndarray]:
        def variance(values: np.ndarray) -> np.ndarray:
            centre = values @ sample.row_weights * weighting.centered
            return sample.n_obs * meat.variance(values - centre[:, None], sample, estimator)[0]

        return variance

    base, variance = System.of(rows, parameters), variance_under(meat.Estimator())
    attempts: list[Attempt] = []

    def minimise(root: np.ndarray | None) -> np.ndarray:
        system = _Criterion(
            rows, theta, base.free, base.free, base.lower, base.upper, root=root, variance=variance
        )
        for boldness in (1.0, 0.03):
            found = attempt(
                system,
                theta[base.free],
                _MAX_STEPS,
                tolerance=_TOLERANCE,
                boldness=boldness,
                confirm=False,
            )
            if found.is_stationary:
                attempts.append(found)
                return system.full(found.estimate)
        raise failure.explain(found, parameters.layout.names, _MAX_STEPS)

    def efficient_root() -> np.ndarray:
        return _checked_root(variance(rows.by_column(kernels.row_outputs, theta)), sample.n_units)

    root = _first_root(rows, theta, weighting)
    theta = minimise(root)
    if weighting.method != "fixed":
        estimator = estimator_for(kind, rows, theta)._replace(corrected=False)
        variance = variance_under(estimator)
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

    centre = rows.sum(kernels.score, theta)
    restated = rows.under(
        rows.program.derived(compose.with_multipliers), [*rows.consts, root, centre]
    )
    extended = parameters.extended(theta, 0 * centre, "multiplier")
    solution = solve(restated, extended, is_loss=False)
    path = Trace.join([found.trace for found in attempts])
    moments = Moments(rows, parameters.layout, weighting.method, root, centre, variance, path)
    return Fitted("equations", extended, solution, data, moments, len(centre))


def j_test(fitted: Fitted, estimator: meat.Estimator) -> Test:
    """Hansen's `n gbar' W gbar`. For a fixed W, the same form in gbar's own covariance."""
    moments, sample = fitted.moments, fitted.sample
    if moments is None or len(moments.centre) == fitted.rank:
        raise InputError("The J test needs more moments than parameters; see mx.moments.")
    residual, df = moments.root @ moments.centre, len(moments.centre) - fitted.rank
    if moments.method == "fixed":
        # The multipliers are the weighted mean moments, so their covariance is the one needed.
        left = fitted.solution.right[moments.layout.size :] @ fitted.solution.left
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
    values = find_instruments(rows, theta)
    if values is None:
        values = rows.by_column(kernels.row_outputs, nudged(theta, 1e-6))
        return np.diag(1 / _scales((values * rows.sample.row_weights) @ values.T))
    return _checked_root((values * rows.sample.row_weights) @ values.T, rows.sample.n_rows)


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

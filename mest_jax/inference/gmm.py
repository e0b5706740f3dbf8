"""The generalised method of moments: minimise `gbar' W gbar`, for more moments than parameters.

Once solved, the problem is restated as just-identified equations with recentred moments, by
`compose.with_multipliers`. Covariances, tests and resampling then follow as for any fit.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NoReturn, cast

import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.nonsmooth import kinks
from mest_jax.engine.rows import checks
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.structure import moment_sums
from mest_jax.engine.tile import outer_sum
from mest_jax.errors import EstimationError, InputError, listing
from mest_jax.inference.covariances import meat
from mest_jax.inference.covariances.covariance import estimator_for
from mest_jax.inference.covariances.hac import HAC
from mest_jax.inference.fitted import FirstStep, Fitted, Moments
from mest_jax.problem.data import StoredColumns
from mest_jax.problem.model import Weighting
from mest_jax.problem.parameters import Parameters
from mest_jax.problem.sample import Sample
from mest_jax.runtime.perturb import perturbed
from mest_jax.runtime.settings import Route
from mest_jax.solvers.candidate import Candidate
from mest_jax.solvers.gmm import Criterion, restated
from mest_jax.solvers.irregular import messages
from mest_jax.solvers.loop import Stop, Trace
from mest_jax.solvers.methods import newton
from mest_jax.solvers.slope import slope_check
from mest_jax.solvers.strategy.proposers import CAUTIOUS
from mest_jax.solvers.system import System

_MAX_STEPS = 2000
_MAX_ITERATIONS = 500
# In standard errors: of each minimum, and of the move at which iterated GMM has settled.
_TOLERANCE, _SETTLED = 1e-10, 1e-9
_PERTURBATION = 1e-6  # Of the start, at which the moments' mean squares are taken.
_SYMMETRY_TOL, _SINGULAR = 1e-6, 1e-14  # For matrices scaled to a unit diagonal.
# A moment's spread is rounding error below these shares of what the parameters' standard errors,
# and their sizes, contribute to it.
_SHARE_OF_ERROR, _SHARE_OF_SIZE = 1e-7, 1e-9

_SumsAt = Callable[[np.ndarray], moment_sums.MomentSums]


def fit_moments(
    rows: Rows, parameters: Parameters, weighting: Weighting, kind: str | HAC, data: StoredColumns
) -> Fitted:
    sample, theta, sums_at = rows.sample, parameters.start, _remembering(rows)
    checks.check_indexing(rows, theta)
    if not np.isfinite(sums_at(theta).mean).all():
        checks.check_finite(rows, theta)
    surfaces = kinks.find_surfaces(rows, theta)
    if surfaces and not kinks.are_untouched(rows, surfaces, theta):
        raise InputError(
            "Moments with steps need as many as there are parameters: use mx.equations."
        )

    def variance_from(theta: np.ndarray) -> _Variance:
        if weighting.method == "fixed":
            return _Variance(sample, meat.Estimator())
        return _Variance(sample, estimator_for(kind, rows, theta)._replace(corrected=False))

    steps = _Steps(rows, parameters, sums_at, theta)
    record = steps.run(weighting, variance_from)
    extended = parameters.extended(steps.theta, np.zeros(len(record.root)), "multiplier")
    solution = restated(rows, extended, record.root, sums_at(steps.theta))
    solution = solution.by_way_of(Route.GAUSS_NEWTON)
    return Fitted("equations", extended, solution, data, record, len(record.root))


def repeated(fitted: Fitted, rows: Rows, changed: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The estimate from every step again, on reweighted rows; NaN if it is not unique.

    S is the variance of `changed(values)`. What the fit holds along a flat set is held here too.
    """
    gmm = fitted.moments
    assert gmm is not None
    variance, weighting = replace(cast(_Variance, gmm.variance), changed=changed), gmm.weighting
    weighting = replace(weighting, matrix=None) if weighting.is_projection else weighting
    parameters = replace(gmm.parameters, free=fitted.moving)
    steps = _Steps(rows, parameters, _remembering(rows), fitted.theta[: gmm.layout.size])
    steps.run(weighting, lambda _: variance)
    return steps.theta if steps.attempts[-1].stop == Stop.CONVERGED else steps.theta * np.nan


@dataclass(frozen=True)
class _Variance:
    """S, from values with rows on the last axis. With `shares`, less their mean under those."""

    sample: Sample
    estimator: meat.Estimator
    shares: np.ndarray | None = None
    changed: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def is_sum_of_squares(self) -> bool:
        is_plain = self.shares is None and self.changed is None and not self.estimator.kernel
        return is_plain and not (self.sample.ways or self.sample.is_complex)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        values = values if self.shares is None else values - (values @ self.shares)[:, None]
        values = values if self.changed is None else self.changed(values)
        return self.sample.n_obs * meat.variance(values, self.sample, self.estimator)[0]


def _remembering(rows: Rows) -> _SumsAt:
    @lru_cache(2)
    def remembered(point: bytes) -> moment_sums.MomentSums:
        return rows.sum(moment_sums.sums, np.frombuffer(point))

    return lambda theta: remembered(theta.tobytes())


class _Steps:
    """The minimisations of one fit, each of which moves `theta` on from the last."""

    def __init__(
        self, rows: Rows, parameters: Parameters, sums_at: _SumsAt, theta: np.ndarray
    ) -> None:
        self._rows, self._parameters, self._sums_at = rows, parameters, sums_at
        self._base = replace(System.of(rows, parameters), base=theta)
        self.theta, self.attempts = theta, list[Candidate]()

    def run(
        self, weighting: Weighting, variance_from: Callable[[np.ndarray], _Variance]
    ) -> Moments:
        """`variance_from` takes the first step's estimate."""
        source, start, root = _first_weight(self._rows, self._parameters.start, weighting)
        self._minimise(root)
        first = FirstStep(source, start, root, self.theta, self._on_bound)
        variance = variance_from(self.theta)
        if weighting.centered:
            variance = replace(variance, shares=self._rows.sample.row_weights)
        method = weighting.method
        last = root if method == "fixed" else self._efficiently(method, variance)
        if self._on_bound.any():
            self._fail(
                "The GMM estimate lies on a bound, where its inference is not valid.", "fixed="
            )
        criterion = cast(Criterion, self.attempts[-1].system.form)
        path = Trace.join([found.trace for found in self.attempts])
        ending = last, self._sums_at(self.theta).mean, variance, criterion, path
        return Moments(self._rows, self._parameters, weighting, first, *ending)

    def _efficiently(self, method: str, variance: _Variance) -> np.ndarray:
        """The steps after the first. Returns the last root."""
        for _ in range(_MAX_ITERATIONS):
            root, previous = self._efficient_root(variance), self.theta
            found = self._minimise(root)
            moved = found.factors.right_inverse @ (self.theta - previous)[self._base.free]
            settled = _SETTLED * np.linalg.norm(found.gap.se)
            if method != "iterated" or np.linalg.norm(moved) <= settled:
                break
        else:
            self._fail("Iterated GMM did not settle.", 'weighting="two-step" or "cue"')
        if method != "cue":
            return root
        self._minimise(variance)
        return self._efficient_root(variance)

    def _minimise(self, weight: np.ndarray | _Variance) -> Candidate:
        """Under a root of W, or under the inverse of a variance that moves with the parameters."""

        def root_at(theta: np.ndarray) -> np.ndarray:
            if isinstance(weight, np.ndarray):
                return weight
            return _inverse_root(self._variance_at(weight, theta))

        variance = None if isinstance(weight, np.ndarray) else weight
        system = replace(self._base, form=Criterion(self._rows, self._sums_at, root_at, variance))
        found = _minimum(system, self.theta[system.free], is_first=not self.attempts)
        if not found.is_stationary:
            error = messages.explain(found, self._parameters.layout.names, _MAX_STEPS)
            raise slope_check.with_suspects(error, system)
        self.attempts.append(found)
        is_there = found.gap.distance <= _TOLERANCE
        self.theta = system.full(found.theta if is_there else found.estimate)
        return found

    def _variance_at(self, variance: _Variance, theta: np.ndarray) -> np.ndarray:
        if variance.is_sum_of_squares:
            return self._rows.sample.n_obs * self._sums_at(theta).meat
        return variance(self._rows.by_column(kernels.row_outputs, theta))

    def _efficient_root(self, variance: _Variance) -> np.ndarray:
        sample, matrix = self._rows.sample, self._variance_at(variance, self.theta)
        jacobian = self._sums_at(self.theta).jacobian
        _check_vary(matrix.diagonal() / sample.n_obs, jacobian, self.attempts[-1])
        # Centring within strata, or among replicates, lowers the rank that the units allow.
        return _checked_root(matrix, int(min(sample.n_units, meat.denominator_df(sample) + 1)))

    @property
    def _on_bound(self) -> np.ndarray:
        is_out = (self.theta <= self._base.lower) | (self.theta >= self._base.upper)
        return is_out & self._parameters.free

    def _fail(self, problem: str, remedy: str) -> NoReturn:
        raise EstimationError(f"{problem} Use {remedy}.", self.theta, self.attempts[-1].trace)


def _minimum(system: System, start: np.ndarray, is_first: bool) -> Candidate:
    """The first step may start at its minimum, for which a model has solved already."""
    if is_first:
        found = newton.evaluate(system, start, 2, tolerance=_TOLERANCE)
        if found.is_stationary and found.gap.distance <= _TOLERANCE:
            return found
    found = newton.propose(system, start, _MAX_STEPS, tolerance=_TOLERANCE)
    if found.is_stationary:
        return found
    return newton.propose(system, start, _MAX_STEPS, None, CAUTIOUS, _TOLERANCE)


def _first_weight(
    rows: Rows, theta: np.ndarray, weighting: Weighting
) -> tuple[str, np.ndarray, np.ndarray]:
    """The given W; by default `(Z'Z)^-1`, or the moments' inverse mean square. See `FirstStep`."""
    if weighting.matrix is not None:
        root = _given_root(weighting.matrix, rows.program.outputs)
        return "instruments" if weighting.is_projection else "given", theta, root
    if (products := moment_sums.instrument_products(rows, theta)) is not None:
        if weighting.is_projection:
            # An instrument that only the rows left out held is simply not needed.
            return "instruments", theta, np.nan_to_num(_inverse_root(products))
        return "instruments", theta, _checked_root(products, rows.sample.n_rows)
    theta = perturbed(theta, _PERTURBATION)
    values = rows.by_column(kernels.row_outputs, theta)
    return "squares", theta, np.diag(1 / meat.scales(outer_sum(values, rows.sample.row_weights)))


def _given_root(matrix: np.ndarray, count: int) -> np.ndarray:
    scale = np.sqrt(np.abs(np.diag(matrix))) if matrix.shape == (count, count) else None
    asymmetry = np.inf if scale is None else np.abs(matrix - matrix.T) / np.outer(scale, scale)
    if not np.all(asymmetry <= _SYMMETRY_TOL):
        raise InputError(f"The weight matrix must be symmetric and {count} by {count}.")
    try:
        return np.linalg.cholesky((matrix + matrix.T) / 2).T
    except np.linalg.LinAlgError as error:
        raise InputError("The weight matrix must be positive definite.") from error


def _check_vary(variances: np.ndarray, jacobian: np.ndarray, last: Candidate) -> None:
    """Refuse mean moments whose variance is rounding error, which would become their weight."""
    se = np.nan_to_num(last.standard_errors(), posinf=0.0)
    by_error, by_size = np.abs([se, last.system.full(last.theta)]) @ np.abs(jacobian).T
    rounding = np.minimum(_SHARE_OF_ERROR * by_error, _SHARE_OF_SIZE * by_size)
    if len(still := np.flatnonzero(np.sqrt(variances) < rounding)):
        raise InputError(
            f"The moments' covariance is singular: moment {listing(still)} (counting from 0) does "
            "not vary, as when it rests on one row or cluster that is fitted exactly. Drop it "
            "with its parameter, or pass a fixed weight matrix."
        )


def _checked_root(variance: np.ndarray, n_units: int) -> np.ndarray:
    root = _inverse_root(variance)
    if not np.isfinite(root).all():
        is_few = n_units <= len(root)
        cause = f"{n_units} units are too few for" if is_few else "some are redundant among"
        raise InputError(f"The moments' covariance is singular: {cause} the {len(root)} moments.")
    return root


def _inverse_root(variance: np.ndarray) -> np.ndarray:
    """R with `R variance R'` the identity; NaN if the variance is singular."""
    if not np.isfinite(variance).all():
        return variance * np.nan
    values, axes = meat.correlation_eigh(variance)
    roots = np.sqrt(np.where(values > _SINGULAR, values, np.nan))
    return axes.T / roots[:, None] / meat.scales(variance)

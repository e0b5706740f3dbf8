"""Tests of hypotheses about the parameters, and of the likelihood itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from numpy.typing import ArrayLike

from mest_jax.engine import kernels
from mest_jax.engine.structure import information_test as gaps
from mest_jax.errors import NEEDS_ROWS, InputError, listing
from mest_jax.inference.covariances import meat
from mest_jax.inference.covariances.kinds import Covariance
from mest_jax.inference.delta_method.estimates import Estimates
from mest_jax.inference.fitted import Fitted
from mest_jax.inference.testing.distributions import chi_square_tail, weighted_chi_square_tail
from mest_jax.inference.testing.profile import trusts_likelihood
from mest_jax.problem.columns import as_numbers
from mest_jax.problem.parameters import Layout, read_fixed
from mest_jax.problem.pytrees import flatten_values
from mest_jax.problem.sample import Sample
from mest_jax.types import PyTree, Restriction, Transform

MAX_INFORMATION_TEST_PARAMETERS = 40
_UNITS_FOR_AN_ENTRY = 1000
# Among restrictions of length 1: a redundant one's singular value, and a contradiction's share.
_REDUNDANT, _CONTRADICTION = 1e-9, 1e-6
_OBJECTIVE_ROUNDING = 1e-9  # As a share of the objective's size.
# In the frame the entries are of order 1, so a variance at rounding level is an identity.
_IDENTICAL = 1e-14
_SLOW_TO_SETTLE = (
    "At this sample size the p-value can be much too small. Before rejecting the model, compare "
    "the statistic with those of fits to data simulated from it."
)


@dataclass(frozen=True)
class Test:
    """The outcome of a test.

    Attributes:
        statistic: On the chi-square scale.
        denominator_df: If finite, `statistic / df` is referred to an F distribution.
        weights: If not None, the reference is a sum of chi-squares with these weights.
        note: What a reader of the p-value needs to know.
    """

    __test__ = False

    name: str
    statistic: float
    df: int
    pvalue: float
    denominator_df: float = np.inf
    weights: tuple[float, ...] | None = None
    note: str = ""

    @staticmethod
    def of(name: str, statistic: float, df: int, denominator_df: float = np.inf) -> "Test":
        pvalue = float(chi_square_tail(statistic, df, denominator_df))
        return Test(name, statistic, df, pvalue, denominator_df)

    def __repr__(self) -> str:
        reference = f"{'weighted ' * (self.weights is not None)}chi-square({self.df})"
        if np.isfinite(self.denominator_df):
            reference += f" with {self.denominator_df:.4g} denominator df"
        figures = f"{self.name}: {self.statistic:.6g} on {reference}, p = {self.pvalue:.4g}"
        return f"{figures}\n{self.note}" if self.note else figures


def quadratic_test(
    name: str, value: np.ndarray, cov: np.ndarray, rank: int | None, df: float
) -> Test:
    """`value' cov^- value`. The covariance must have the given rank, if one is given."""
    _require_df(name, df)
    if not np.isfinite(cov).all() or (np.diag(cov) < 0).any():
        raise InputError(f"{name}: the variance is not finite and positive under the hypothesis.")
    scale, (variances, axes) = meat.scales(cov), meat.correlation_eigh(cov)
    kept = variances > meat.RANK_TOL * variances.max()
    if not kept.any() or (rank is not None and kept.sum() < rank):
        raise InputError(
            f"The covariance has rank {kept.sum()}, too low to test {rank or len(cov)} "
            "restrictions. There are too few clusters or rows for that many."
        )
    kept[: len(kept) - (rank or len(kept))] = False
    statistic = float(np.sum((axes[:, kept].T @ (value / scale)) ** 2 / variances[kept]))
    return Test.of(name, statistic, int(kept.sum()), df)


def restriction(
    layout: Layout, hypothesis: Transform | Restriction | ArrayLike, value: ArrayLike
) -> Transform:
    """The function of the parameters that is zero under a hypothesis, in any of its forms."""

    def flat(params: PyTree) -> jax.Array:
        return flatten_values(hypothesis(params) if callable(hypothesis) else params)[1]

    if callable(hypothesis):
        return lambda params: flat(params) - np.asarray(value, float).ravel()
    names = [hypothesis] if isinstance(hypothesis, str) else hypothesis
    if isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names):
        positions = [j for name in names for j in layout.positions(name, "The hypothesis")]
        matrix = np.eye(layout.size)[positions]
    elif isinstance(hypothesis, Mapping):
        values = read_fixed(layout, hypothesis)
        matrix, value = np.eye(layout.size)[list(values)], list(values.values())
    else:
        matrix = np.atleast_2d(as_numbers(hypothesis, "The hypothesis"))
    if matrix.shape[1:] != (layout.size,) or np.size(value) not in (1, len(matrix)):
        raise InputError(
            f"A hypothesis is a function, names, a dict of values, or a matrix with {layout.size} "
            "columns; value has one entry for each restriction."
        )
    return lambda params: matrix @ flat(params) - np.asarray(value, float).ravel()


def wald(estimates: Estimates) -> Test:
    """That the estimand is zero. Redundant restrictions count once, but must agree."""
    target = estimates.target
    if np.isnan(estimates.se).any() or target.constant.any():
        reasons = " ".join(estimates.notes) or "It involves only fixed parameters."
        raise InputError(f"The hypothesis cannot be tested. {reasons}")
    lengths = np.linalg.norm(target.right, axis=1)
    axes, sizes, _ = np.linalg.svd(target.right / lengths[:, None], full_matrices=False)
    axes, value = axes[:, sizes > _REDUNDANT], target.estimate / lengths
    if np.linalg.norm(value - axes @ (axes.T @ value)) > _CONTRADICTION * np.linalg.norm(value):
        raise InputError("The restrictions contradict each other.")
    df = float(np.min(estimates.df))
    return quadratic_test("Wald test", target.estimate, estimates.cov, axes.shape[1], df)


def score(fitted: Fitted, covariance: Covariance, fixed: Restriction) -> Test:
    """Boos's generalised score test: the tested scores, net of what the others explain."""
    tested, theta, restricted = restrict(fitted, fixed)
    if fitted.solution.unidentified[tested].any():
        raise InputError("A parameter that is not identified cannot be tested.")
    left = np.eye(len(theta))[tested]
    rows = curved = fitted.rows_as_written
    right = left.T
    if restricted is not None:
        solution, rows, curved = restricted.solution, restricted.rows, restricted.curved_rows
        if solution.not_normal.any():
            raise InputError("The score test needs an asymptotically normal restricted estimate.")
        _, slopes = curved.sum(kernels.score_and_jacobian, theta, left, solution.right)
        left = left - slopes @ solution.left
    values = rows.by_column(kernels.row_projected_scores, theta, left)
    sample = fitted.sample
    mean = values @ sample.row_weights
    if covariance.kind == "model":
        cov = curved.sum(kernels.score_and_jacobian, theta, left, right)[1] / sample.n_obs
    else:
        cov = _under_the_null(values, sample, covariance.estimator)
    return quadratic_test("Score test", mean, cov, len(tested), meat.denominator_df(sample))


def likelihood_ratio(
    fitted: Fitted, covariance: Covariance, fixed: Restriction, classical: bool
) -> Test:
    """Twice the rise in the total objective under the restriction.

    Its limit is a sum of chi-squares, weighted by the eigenvalues of the tested parameters'
    sandwich covariance relative to their block of the inverse Hessian.
    """
    if fitted.kind not in ("loss", "loglik"):
        raise InputError("A likelihood-ratio test needs an objective. Use wald_test or score_test.")
    if classical and (not trusts_likelihood(fitted) or covariance.is_serial):
        raise InputError("The classical test needs a likelihood of independent, unweighted rows.")
    solution, n = fitted.solution, fitted.sample.n_obs
    tested, theta, restricted = restrict(fitted, fixed)
    invalid = solution.unidentified | solution.not_normal | (solution.on_bound & (not classical))
    invalid = invalid | (covariance.rests_on_one_unit(solution.right) & (not classical))
    if invalid[tested].any() or (covariance.problem and not classical):
        raise InputError(
            "The test needs a standard error for each tested parameter. For one on a bound of a "
            "likelihood, pass classical=True."
        )
    if restricted is None:
        value = fitted.rows_as_written.sum(kernels.first_order, theta).value
    else:
        value = restricted.solution.value
    statistic = 2 * n * float(value - solution.value)
    if statistic < -2 * _OBJECTIVE_ROUNDING * n * abs(solution.candidate.derivatives.size):
        raise InputError(
            "The restricted fit is better, so this one is only a local optimum. Use starts=."
        )
    statistic, name = max(statistic, 0.0), "Likelihood-ratio test"
    if classical or covariance.kind == "model":
        return _on_the_boundary(Test.of(name, statistic, len(tested)), fitted, tested, theta)
    basis = np.linalg.qr(solution.right[tested].T)[0]
    weights = np.linalg.eigvalsh(n * basis.T @ covariance.meat @ basis)
    df = float(np.min(covariance.df_of(solution.right[tested])))
    _require_df(name, df)
    pvalue = weighted_chi_square_tail(statistic, weights, df)
    test = Test(name, statistic, len(tested), pvalue, df, tuple(weights.tolist()))
    return _on_the_boundary(test, fitted, tested, theta)


def information(fitted: Fitted, covariance: Covariance) -> Test:
    """White's test that the scores' outer product equals the information.

    The variance of the difference allows for the estimate's own, through third derivatives.
    """
    solution, sample = fitted.solution, fitted.sample
    fitted.require_regular("The information matrix test")
    if fitted.kind != "loglik":
        raise InputError("The information matrix test is for a function wrapped in mx.loglik.")
    size = len(solution.left)
    pairs = np.triu_indices(size)
    most = min(sample.design_df, sample.n_obs - 1)
    if size > MAX_INFORMATION_TEST_PARAMETERS or len(pairs[0]) > most:
        raise InputError(
            f"The test compares {len(pairs[0]):,} entries, which takes more independent units than "
            f"that, and at most {MAX_INFORMATION_TEST_PARAMETERS} parameters."
        )
    rows, frame = fitted.rows, (fitted.theta, solution.left)
    slopes = rows.sum(gaps.gap_slopes, *frame)
    if sample.ways or sample.is_complex or covariance.is_serial:
        values = rows.by_column(gaps.row_gaps, *frame, slopes)
        mean = values @ sample.row_weights
        cov = _under_the_null(values, sample, covariance.estimator)
    else:
        mean, cov = rows.sum(gaps.gap_moments, *frame, slopes)
    varies = np.diag(cov) > _IDENTICAL / sample.n_obs
    if not varies.any():
        raise InputError(
            "The two matrices agree identically in this model: there is nothing to test."
        )
    mean, cov = mean[varies], cov[np.ix_(varies, varies)]
    test = quadratic_test("Information matrix test", mean, cov, None, meat.denominator_df(sample))
    # The variance rests on the scores' fourth moments, which a sample cannot tell it understates.
    return replace(test, note=_SLOW_TO_SETTLE * (most < _UNITS_FOR_AN_ENTRY * test.df))


def j_test(fitted: Fitted, estimator: meat.Estimator) -> Test:
    """Hansen's `n gbar' W gbar`. For a fixed W, the same form in gbar's own covariance."""
    gmm, sample = fitted.moments, fitted.sample
    if gmm is None or len(gmm.centre) == fitted.rank:
        raise InputError("The J test needs more moments than parameters; see mx.moments.")
    residual, df = gmm.root @ gmm.centre, len(gmm.centre) - fitted.rank
    if gmm.method == "fixed":
        # The multipliers are the weighted mean moments, so their covariance is the one needed.
        left = fitted.solution.right[gmm.layout.size :] @ fitted.solution.left
        cov = _under_the_null(fitted.projected_scores(left), sample, estimator)
        return quadratic_test("J test", residual, cov, df, meat.denominator_df(sample))
    statistic = sample.n_obs * float(residual @ residual)
    return Test.of("J test", statistic, df, meat.denominator_df(sample))


def restrict(fitted: Fitted, fixed: Restriction) -> tuple[np.ndarray, np.ndarray, Fitted | None]:
    """The tested positions, the restricted estimate, and its fit unless nothing is left free."""
    parameters = fitted.parameters
    names = [fixed] if isinstance(fixed, str) else fixed
    by_name = dict.fromkeys(names, 0.0) if isinstance(names, Sequence) else names
    values = read_fixed(parameters.layout, by_name)
    tested, start = np.array(list(values), int), fitted.theta.copy()
    start[tested] = list(values.values())
    outside = (start < parameters.lower) | (start > parameters.upper) | ~parameters.free
    if not values:
        raise InputError('The hypothesis names no parameter. Write it as {"theta[1]": 0.0}.')
    if outside[tested].any():
        at_fault = listing([parameters.layout.names[j] for j in tested[outside[tested]]])
        raise InputError(f"{at_fault} is fixed already, or its value is outside its bounds.")
    free = parameters.free & ~np.isin(np.arange(len(start)), tested)
    if not free.any():
        return tested, start, None
    restricted = fitted.refit(replace(parameters, start=start, free=free))
    return tested, restricted.theta, restricted


def _under_the_null(values: np.ndarray, sample: Sample, estimator: meat.Estimator) -> np.ndarray:
    """The variance of their mean. That mean is known, so only strata need centring's factor."""
    return meat.variance(values, sample, estimator._replace(corrected=False))[0]


def _require_df(name: str, df: float) -> None:
    if np.isnan(df):
        raise InputError(f"{name}: its degrees of freedom are not known. {NEEDS_ROWS}")
    if df < 1:
        raise InputError(f"{name}: the design leaves no degrees of freedom for a test.")


def _on_the_boundary(test: Test, fitted: Fitted, tested: np.ndarray, theta: np.ndarray) -> Test:
    """One parameter tested at its bound: the statistic is 0 half of the time."""
    bounds = fitted.parameters.lower[tested], fitted.parameters.upper[tested]
    if len(tested) == 1 and np.isin(theta[tested], bounds).all() and test.statistic > 0:
        return replace(test, name=f"{test.name} at a bound", pvalue=test.pvalue / 2)
    return test

"""Covariances of the estimate. Each is `right @ meat @ right.T` for its own meat."""

from dataclasses import replace

import numpy as np

from mest_jax.engine import kernels
from mest_jax.engine.rows.sample import Rows
from mest_jax.engine.structure import group_effects
from mest_jax.errors import InputError
from mest_jax.inference.covariances import kinds, leverage, meat, replication
from mest_jax.inference.covariances.hac import HAC, automatic_bandwidth
from mest_jax.inference.covariances.kinds import LEVERAGE_POWERS, Covariance
from mest_jax.inference.covariances.leverage_one import leverage_one_directions
from mest_jax.inference.fitted import Fitted
from mest_jax.problem.sample import Sample

_PARALLEL = 1 - 1e-10  # The cosine from which two scores are multiples of each other.
_REPAIRED = (
    "The multiway covariance was not positive semi-definite. In the directions where it was "
    "negative, the sum of the one-way covariances replaces it."
)


def estimator_for(kind: str | HAC, rows: Rows, theta: np.ndarray) -> meat.Estimator:
    if not isinstance(kind, HAC):
        return meat.Estimator(corrected=kind not in ("HC0", "CR0", "efficient"))
    if kind.lag is not None:
        return meat.Estimator(False, kind.kernel, kind.lag + 1)
    scores = rows.by_column(kernels.row_scores, theta)
    # The intercept's score is left out, as is usual, unless it is the only one.
    scores = np.delete(scores, _intercepts(rows, scores), axis=0) * rows.sample.unit_weights
    bandwidth = automatic_bandwidth(kind.kernel, meat.in_time_order(scores, rows.sample))
    return meat.Estimator(False, kind.kernel, bandwidth)


def covariance(
    fitted: Fitted, kind: str | HAC, estimator: meat.Estimator | None = None
) -> Covariance:
    """`estimator` carries over a bandwidth that was chosen before."""
    solution, sample = fitted.solution, fitted.sample
    n, rank = sample.n_obs, fitted.rank
    if kind in ("model", "opg"):
        return kinds.of_likelihood(fitted.linearised, str(kind))
    rows = fitted.rows if fitted.moments is None else fitted.moments.rows
    estimator = estimator or estimator_for(kind, rows, fitted.theta[: rows.program.size])
    plain = Covariance(kind, estimator, solution.meat, sample.design_df, None, _remarks(sample))

    if problem := kinds.too_few(n, rank):
        return plain.unavailable(problem)
    is_one_unit = sample.replicates is not None and not sample.replicates.units.any()
    if is_one_unit or (sample.ways and sample.fewest_units < 2):
        return plain.unavailable("1 cluster cannot show the variation between clusters.")
    if not rank:
        return plain
    if kind == "efficient":
        return replace(plain, meat=_efficient(fitted))
    if kind == "replicates":
        refits = replication.refit(fitted)
        if refits.problem is not None:
            return plain.unavailable(refits.problem)
        notes = plain.notes + refits.notes
        return replace(plain, meat=refits.meat, notes=notes, leverage_one=refits.leverage_one)
    if kind in LEVERAGE_POWERS:
        return _with_leverage(fitted, plain, LEVERAGE_POWERS[str(kind)])

    matrix, repaired = solution.meat, False
    if len(sample.ways) == 1:
        totals = group_effects.unit_totals(fitted.rows, fitted.theta, solution.left)
        matrix = meat.of_clusters(totals.T, sample, estimator)
    elif sample.is_complex or isinstance(kind, HAC):
        matrix, repaired = meat.variance(fitted.projected_scores(solution.left), sample, estimator)
    if kind != "HC1" or sample.strata is None:
        matrix = matrix * kinds.rank_factor(kind, n, rank)
    leverage_one = leverage_one_directions(fitted, matrix if sample.ways else solution.meat)
    notes = plain.notes + [_REPAIRED] * repaired
    return replace(plain, meat=matrix, notes=notes, leverage_one=leverage_one)


def effective_parameters(fitted: Fitted, chosen: Covariance) -> float:
    """`tr(A^-1 B)` under the sample's design, without small-sample corrections."""
    if fitted.sample.replicates is not None:
        return float(fitted.sample.n_obs * np.trace(chosen.meat))
    plain = chosen.kind if chosen.is_serial else "HC0" if fitted.sample.clusters is None else "CR0"
    return float(fitted.sample.n_obs * np.trace(covariance(fitted, plain).meat))


def _remarks(sample: Sample) -> list[str]:
    """What a reader needs to know of a survey's design."""
    if sample.is_census:
        return ["fpc says that every unit was observed, so there is no sampling variance."]
    notes = []
    if sample.is_complex and sample.design_df < 1:
        notes.append(
            "No intervals or p-values: the rows used lie in one unit of each stratum, which "
            "leaves the design no degrees of freedom."
        )
    if sample.weights is None and sample.fractions is not None and np.ptp(sample.fractions):
        notes.append(
            "The strata were sampled at different rates, but the fit is unweighted: fpc sets no "
            "weights. To describe the population, pass weights=, the inverse sampling fractions."
        )
    return notes


def _efficient(fitted: Fitted) -> np.ndarray:
    """The meat that gives `(G' S^-1 G)^-1 / n`, with S the moments' variance at the estimate."""
    moments = fitted.moments
    assert moments is not None
    if moments.method == "fixed" or fitted.solution.flat_set is not None:
        raise InputError('cov="efficient" needs efficient weighting, and identified parameters.')
    rows, theta = moments.rows, fitted.theta[: moments.layout.size]
    right = fitted.solution.right[: len(theta)][fitted.parameters.free[: len(theta)]]
    basis = np.linalg.qr(right.T)[0]
    directions = fitted.solution.right[: len(theta)] @ basis
    _, slopes = rows.sum(kernels.score_and_jacobian, theta, moments.root, directions)
    variance = moments.variance(rows.by_column(kernels.row_projected_scores, theta, moments.root))
    information = slopes.T @ np.linalg.solve(variance, slopes)
    return basis @ np.linalg.solve(information, basis.T) / fitted.sample.n_obs


def _with_leverage(fitted: Fitted, plain: Covariance, power: float) -> Covariance:
    sample, parts = fitted.sample, []
    if not sample.ways and (summed := leverage.meat_of_many_rows(fitted, power)) is not None:
        return replace(plain, meat=summed)

    def over(clusters: np.ndarray | None) -> np.ndarray:
        parts.append(leverage.adjusted(fitted, clusters, power))
        repeats = sample.counts if clusters is None else None
        return meat.of_units(parts[-1].totals.T, sample, repeats)

    matrix, repaired = meat.multiway(sample, over) if sample.ways else (over(None), False)
    df = parts[0].shares if len(parts) == 1 else None
    notes, leverage_one = [_REPAIRED] * repaired, np.vstack([p.leverage_one for p in parts])
    return replace(plain, meat=matrix, notes=notes, satterthwaite=df, leverage_one=leverage_one)


def _intercepts(rows: Rows, scores: np.ndarray) -> list[int]:
    """The score, if there is one, that gives each of the others when multiplied by a column."""
    if len(scores) == 1:
        return []
    data, typical = rows.typical_rows(), scores[:, rows.typical_positions]
    for j, own in enumerate(typical):
        products = data.T * own
        products /= np.linalg.norm(products, axis=1, keepdims=True)
        others = np.delete(typical, j, axis=0)
        alignment = np.nan_to_num(np.abs(others @ products.T)).max(1)
        if own.any() and (alignment >= _PARALLEL * np.linalg.norm(others, axis=1)).all():
            return [j]
    return []

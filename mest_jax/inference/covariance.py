"""Covariances of the estimate. Each is `right @ meat @ right.T` for its own meat."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mest_jax.engine import kernels, sparse
from mest_jax.engine.rows import Rows
from mest_jax.errors import InputError, listing
from mest_jax.inference import leverage, meat, replication
from mest_jax.inference.blind import blind_directions
from mest_jax.inference.fitted import Fitted
from mest_jax.inference.hac import HAC, automatic_bandwidth
from mest_jax.problem.model import Kind
from mest_jax.problem.sample import Sample

_INDEPENDENT = ("HC0", "HC1", "HC2", "HC3")
_CLUSTERED = ("CR0", "CR1", "CR1S", "CR2", "CR3")
_LIKELIHOOD = ("model", "opg")
_LEVERAGE_POWERS = {"HC2": 0.5, "HC3": 1.0, "CR2": 0.5, "CR3": 1.0}
_REPAIRED = (
    "The multiway covariance was not positive semi-definite. In the directions where it was "
    "negative, the sum of the one-way covariances replaces it."
)


@dataclass(frozen=True)
class Covariance:
    """A meat in the solution's frame.

    Attributes:
        estimator: The same design without leverage, for other means over the rows.
        df: The degrees of freedom of its t quantiles; infinite for normal ones.
        problem: Why it is not available, if `meat` is NaN.
        adjusted: The units' scores after correction for leverage.
        blind: Directions, as rows, that rest on one unit alone.
    """

    kind: str | HAC
    estimator: meat.Estimator
    meat: np.ndarray
    df: float = np.inf
    problem: str | None = None
    notes: list[str] = field(default_factory=list)
    adjusted: leverage.Adjusted | None = None
    blind: np.ndarray | None = None

    @property
    def name(self) -> str:
        return "HAC" if isinstance(self.kind, HAC) else self.kind

    @property
    def is_serial(self) -> bool:
        return isinstance(self.kind, HAC)

    def df_of(self, right: np.ndarray) -> Any:
        """One number, or Satterthwaite's for each row of `right`."""
        if self.adjusted is None or self.adjusted.shares is None:
            return self.df
        return leverage.satterthwaite(self.adjusted, right)

    def is_blind_to(self, right: np.ndarray) -> np.ndarray:
        """Which rows of `right` rest in part on a single unit, of leverage 1."""
        if (blind := self.blind) is None:
            return np.zeros(len(right), bool)
        lengths = np.outer(np.linalg.norm(right, axis=1), np.linalg.norm(blind, axis=1))
        return np.asarray((np.abs(right @ blind.T) > 1e-6 * lengths).any(1))


def read_kind(kind: Any, model: Kind, sample: Sample) -> str | HAC:
    """Check that the covariance `kind` suits the model and the sampling."""
    clustered, stratified = sample.clusters is not None, sample.strata is not None
    is_replicated = sample.replicates is not None
    if is_replicated and clustered:
        raise InputError(
            "replicate_weights cannot be combined with cluster: they and their scale stand for "
            "the whole design. Pass one or the other."
        )
    if kind is None and is_replicated:
        return "replicates"
    if kind is None:
        return "CR1" if clustered else "HC1" if stratified else "HC0"
    known: dict[str, str | HAC] = {
        n.lower(): n for n in (*_INDEPENDENT, *_CLUSTERED, *_LIKELIHOOD, "efficient", "replicates")
    }
    if not isinstance(kind, HAC):
        if not isinstance(kind, str) or kind.lower() not in (*known, "hac"):
            raise InputError(
                f"cov must be one of {listing(known.values(), 20)} or mx.HAC(), not {kind!r}."
            )
        kind = known.get(kind.lower(), HAC())
    name = "mx.HAC" if isinstance(kind, HAC) else f'cov="{kind}"'
    is_hac, is_likelihood = isinstance(kind, HAC), kind in _LIKELIHOOD
    conflicts = {
        "needs replicate_weights=": kind == "replicates" and not is_replicated,
        "would ignore the replicate weights. Leave cov= out, or fit without them": (
            is_replicated and kind not in ("replicates", "efficient")
        ),
        "needs cluster labels. Pass cluster=": kind in _CLUSTERED and not clustered,
        f"would ignore the clusters. Use one of {listing(_CLUSTERED)}, or fit without cluster=": (
            clustered and kind not in (*_CLUSTERED, "efficient")
        ),
        "is for mx.moments": kind == "efficient" and model != "moments",
        f"is not defined with strata or fpc. Use {'CR1' if clustered else 'HC1'}": (
            stratified and (is_hac or is_likelihood or kind in _LEVERAGE_POWERS)
        ),
        "holds only for a log-likelihood. If the function is one, wrap it in mx.loglik": (
            is_likelihood and model != "loglik"
        ),
        "does not hold under sampling weights. Use the sandwich, or pass counts as freq_weights": (
            is_likelihood and sample.weights is not None
        ),
        "needs one row for each time, so it cannot take freq_weights": (
            is_hac and sample.counts is not None
        ),
        f"needs a lag below the {sample.n_rows:,} rows": is_hac
        and (kind.lag or 0) >= sample.n_rows,
    }
    for conflict, holds in conflicts.items():
        if holds:
            raise InputError(f"{name} {conflict}.")
    return kind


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
    rows = fitted.rows if fitted.moments is None else fitted.moments.rows
    estimator = estimator or estimator_for(kind, rows, fitted.theta[: rows.program.size])
    plain = Covariance(kind, estimator, solution.meat, sample.design_df, None, _remarks(sample))

    def unavailable(problem: str) -> Covariance:
        return replace(plain, meat=solution.meat * np.nan, df=np.inf, problem=problem, notes=[])

    if kind == "model":
        return replace(plain, meat=np.eye(rank) / n)
    if n <= rank:
        return unavailable(
            f"{n} observation{'s' * (n > 1)} cannot show the sampling variation of "
            f"{rank} parameter{'s' * (rank > 1)}."
        )
    is_one_unit = sample.replicates is not None and not sample.replicates.units.any()
    if is_one_unit or (sample.ways and sample.fewest_units < 2):
        return unavailable("1 cluster cannot show the variation between clusters.")
    if kind == "opg":
        if rank and np.linalg.cond(solution.meat) > 1e12:
            return unavailable("The outer product of the scores is singular.")
        return replace(plain, meat=np.linalg.inv(solution.meat) / n**2)
    if not rank:
        return plain
    if kind == "efficient":
        return replace(plain, meat=_efficient(fitted))
    if kind == "replicates":
        refits = replication.refit(fitted)
        if refits.problem is not None:
            return unavailable(refits.problem)
        return replace(
            plain, meat=refits.meat, notes=plain.notes + refits.notes, blind=refits.blind
        )
    if kind in _LEVERAGE_POWERS:
        return _with_leverage(fitted, plain, _LEVERAGE_POWERS[str(kind)])

    matrix, repaired = solution.meat, False
    if len(sample.ways) == 1:
        matrix = meat.of_clusters(unit_totals(fitted, solution.left).T, sample, estimator)
    elif sample.is_complex or isinstance(kind, HAC):
        scores = fitted.rows.by_column(kernels.row_projected_scores, fitted.theta, solution.left)
        matrix, repaired = meat.variance(scores, sample, estimator)
    if (kind == "HC1" and sample.strata is None) or (isinstance(kind, HAC) and kind.adjust):
        matrix = matrix * n / (n - rank)
    if kind == "CR1S":
        matrix = matrix * (n - 1) / (n - rank)
    blind = blind_directions(fitted, matrix if sample.ways else solution.meat)
    return replace(plain, meat=matrix, notes=plain.notes + [_REPAIRED] * repaired, blind=blind)


def effective_parameters(fitted: Fitted, chosen: Covariance) -> float:
    """`tr(A^-1 B)` under the sample's design, without small-sample corrections."""
    if fitted.sample.replicates is not None:
        return float(fitted.sample.n_obs * np.trace(chosen.meat))
    plain = chosen.kind if chosen.is_serial else "HC0" if fitted.sample.clusters is None else "CR0"
    return float(fitted.sample.n_obs * np.trace(covariance(fitted, plain).meat))


def unit_totals(fitted: Fitted, left: np.ndarray) -> np.ndarray:
    """Each cluster's share of `left @ mean psi`; without clusters, one observation's per row."""
    return sparse.unit_totals(fitted.rows, fitted.theta, left)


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
    if moments.method == "fixed" or fitted.solution.ridge is not None:
        raise InputError('cov="efficient" needs efficient weighting, and identified parameters.')
    theta = fitted.theta[: moments.layout.size]
    right = fitted.solution.right[: len(theta)][fitted.parameters.free[: len(theta)]]
    basis = np.linalg.qr(right.T)[0]
    directions = fitted.solution.right[: len(theta)] @ basis
    _, slopes = moments.rows.sum(kernels.score_and_jacobian, theta, moments.root, directions)
    variance = moments.variance(
        moments.rows.by_column(kernels.row_projected_scores, theta, moments.root)
    )
    return (
        basis
        @ np.linalg.solve(slopes.T @ np.linalg.solve(variance, slopes), basis.T)
        / fitted.sample.n_obs
    )


def _with_leverage(fitted: Fitted, plain: Covariance, power: float) -> Covariance:
    sample, parts = fitted.sample, []
    if not sample.ways and (summed := leverage.meat_of_many_rows(fitted, power)) is not None:
        return replace(plain, meat=summed)

    def over(clusters: np.ndarray | None) -> np.ndarray:
        parts.append(leverage.adjusted(fitted, clusters, power))
        totals = parts[-1].totals
        is_repeated = clusters is None and sample.counts is not None
        return (totals.T * sample.counts if is_repeated else totals.T) @ totals

    matrix, repaired = (
        (over(None), False) if sample.clusters is None else meat.multiway(sample, over)
    )
    adjusted, blind = parts[0] if len(parts) == 1 else None, np.vstack([p.blind for p in parts])
    return replace(plain, meat=matrix, notes=[_REPAIRED] * repaired, adjusted=adjusted, blind=blind)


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
        if own.any() and (alignment >= (1 - 1e-10) * np.linalg.norm(others, axis=1)).all():
            return [j]
    return []

"""The kinds of covariance: which suit a design, and what follows for each without the rows."""

from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import numpy as np

from mest_jax.errors import InputError, listing
from mest_jax.inference.covariances import meat
from mest_jax.inference.covariances.hac import HAC
from mest_jax.inference.covariances.satterthwaite import Satterthwaite
from mest_jax.inference.linearised import Linearised
from mest_jax.problem.model import Kind
from mest_jax.problem.sample import DesignFacts
from mest_jax.solvers.linalg import inverse_root

_Sandwich: TypeAlias = Literal["HC0", "HC1", "HC2", "HC3", "CR0", "CR1", "CR1S", "CR2", "CR3"]
CovarianceChoice: TypeAlias = (
    _Sandwich | Literal["model", "opg", "efficient", "replicates"] | str | HAC
)

_INDEPENDENT = ("HC0", "HC1", "HC2", "HC3")
_CLUSTERED = ("CR0", "CR1", "CR1S", "CR2", "CR3")
_LIKELIHOOD = ("model", "opg")
LEVERAGE_POWERS = {"HC2": 0.5, "HC3": 1.0, "CR2": 0.5, "CR3": 1.0}
# These follow from the meat of independent rows alone.
OF_ROWS = ("HC0", "HC1", *_LIKELIHOOD)
# Without strata or a second way, the kinds in each of these differ only by a factor.
_PROPORTIONAL = ({"HC0", "HC1"}, {"CR0", "CR1", "CR1S"})
_MAX_CONDITION = 1e12
# The cosine below which an estimate does not rest on a direction.
_ORTHOGONAL = 1e-6


@dataclass(frozen=True)
class Covariance:
    """A meat in the solution's frame.

    Attributes:
        estimator: The same design without leverage, for other means over the rows.
        df: The degrees of freedom of its t quantiles; infinite for normal ones.
        problem: Why it is not available, if `meat` is NaN.
        satterthwaite: What gives each estimate degrees of freedom of its own, if anything does.
        leverage_one: Directions, as rows, that rest on one unit alone.
    """

    kind: str | HAC
    estimator: meat.Estimator
    meat: np.ndarray
    df: float = np.inf
    problem: str | None = None
    notes: list[str] = field(default_factory=list)
    satterthwaite: Satterthwaite | None = None
    leverage_one: np.ndarray | None = None

    @property
    def name(self) -> str:
        return "HAC" if isinstance(self.kind, HAC) else self.kind

    @property
    def is_serial(self) -> bool:
        return isinstance(self.kind, HAC)

    def df_of(self, right: np.ndarray) -> float | np.ndarray:
        """One number, or Satterthwaite's for each row of `right`."""
        return self.df if self.satterthwaite is None else self.satterthwaite(right)

    def unavailable(self, problem: str) -> "Covariance":
        return replace(self, meat=self.meat * np.nan, df=np.inf, problem=problem, notes=[])

    def rests_on_one_unit(self, right: np.ndarray) -> np.ndarray:
        """Which rows of `right` rest in part on a single unit, of leverage 1."""
        if (leverage_one := self.leverage_one) is None:
            return np.zeros(len(right), bool)
        lengths = np.outer(np.linalg.norm(right, axis=1), np.linalg.norm(leverage_one, axis=1))
        return np.asarray((np.abs(right @ leverage_one.T) > _ORTHOGONAL * lengths).any(1))


def read_kind(kind: CovarianceChoice | None, model: Kind, sample: DesignFacts) -> str | HAC:
    """Check that the covariance `kind` suits the model and the sampling."""
    clustered, stratified = sample.n_ways > 0, sample.has_strata
    is_replicated = sample.has_replicates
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
            stratified and (is_hac or is_likelihood or kind in LEVERAGE_POWERS)
        ),
        "holds only for a log-likelihood. If the function is one, wrap it in mx.loglik": (
            is_likelihood and model != "loglik"
        ),
        "does not hold under sampling weights. Use the sandwich, or pass counts as freq_weights": (
            is_likelihood and sample.has_weights
        ),
        "needs one row for each time, so it cannot take freq_weights": (
            is_hac and sample.has_counts
        ),
        f"needs a lag below the {sample.n_rows:,} rows": isinstance(kind, HAC)
        and (kind.lag or 0) >= sample.n_rows,
    }
    for conflict, holds in conflicts.items():
        if holds:
            raise InputError(f"{name} {conflict}.")
    return kind


def from_rows(kind: str, of_rows: np.ndarray, n: float | np.ndarray, rank: int) -> np.ndarray:
    """One of `OF_ROWS`, from the meat of independent rows: for one fit, or for each of many."""
    if kind == "model":
        return np.eye(rank) / n
    if kind == "opg":
        whiten, _ = inverse_root(of_rows)
        return whiten.mT @ whiten / n**2
    return of_rows * rank_factor(kind, n, rank)


def rank_factor(kind: str | HAC, n: float | np.ndarray, rank: int) -> float | np.ndarray:
    """The small-sample factor for the parameters estimated."""
    if kind == "HC1" or (isinstance(kind, HAC) and kind.adjust):
        return n / (n - rank)
    return (n - 1) / (n - rank) if kind == "CR1S" else 1.0


def of_likelihood(fit: Linearised, kind: str) -> Covariance:
    """The covariances that trust the likelihood, which hold for independent rows only."""
    n, plain = fit.design.n_obs, Covariance(kind, meat.Estimator(True), fit.meat)
    if kind == "opg" and (problem := too_few(n, fit.rank)):
        return plain.unavailable(problem)
    if kind == "opg" and fit.rank and np.linalg.cond(fit.meat) > _MAX_CONDITION:
        return plain.unavailable("The outer product of the scores is singular.")
    return replace(plain, meat=from_rows(kind, fit.meat, n, fit.rank))


def too_few(n: int, rank: int) -> str | None:
    if n > rank:
        return None
    return (
        f"{n} observation{'s' * (n > 1)} cannot show the sampling variation of "
        f"{rank} parameter{'s' * (rank > 1)}."
    )


def without_rows(fit: Linearised, known: Covariance, kind: str | HAC) -> Covariance | None:
    """The covariance `kind`, if it follows from one that is known."""
    design = fit.design

    def factor(kind: str | HAC) -> float | np.ndarray:
        of_clusters = design.n_drawn / (design.n_drawn - 1) if kind in ("CR1", "CR1S") else 1.0
        return of_clusters * rank_factor(kind, design.n_obs, fit.rank)

    if kind == known.kind:
        return known
    if kind in _LIKELIHOOD:
        return of_likelihood(fit, str(kind))
    is_proportional = any({kind, known.kind} <= own for own in _PROPORTIONAL)
    if design.has_strata or design.n_ways > 1 or not is_proportional:
        return None
    matrix = known.meat if known.problem else known.meat * (factor(kind) / factor(known.kind))
    estimator = meat.Estimator(corrected=kind not in ("HC0", "CR0"))
    return replace(known, kind=kind, estimator=estimator, meat=matrix)
